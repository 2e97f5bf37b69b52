import pytest

from synthehr.cohort.people.person_map import apply_person_map
from synthehr.errors import InputError
from tests.cohort.people.subjects import cohort_of


@pytest.mark.parametrize(
    "content",
    [
        "subject_id,person\n1,a\n2,a\n3,b\n",
        "\ufeffLinks;\r\n\r\nMRN ;Subject ID\r\n a ;1.0\r\na;2\r\nb;3\r\n;\r\n",
        "subject_id\tregion\tuniquepid\n1\tx\t007\n2\ty\t007\n3\tx\t7\n4\tx\t\n0\tx\t\n77\tx\t7",
    ],
)
def test_a_person_map_groups_subjects(file, content):
    assert apply_person_map(cohort_of(5), file(content)).subjects["person"].to_list() == [0, 1, 1, 3, 4]


@pytest.mark.parametrize(
    "content", ["subject_id\n1", "a,b\n1,2", "subject_id,person\n9,a", "subject_id,person\n1,a\n1,b"]
)
def test_an_unusable_person_map_is_refused(file, content):
    with pytest.raises(InputError, match=r"list\.csv"):
        apply_person_map(cohort_of(5), file(content))

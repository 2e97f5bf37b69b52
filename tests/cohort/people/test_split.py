from dataclasses import replace

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort.people.split import DP_SHARES, SplitShares, default_shares, hash_uniforms, split_people
from synthehr.cohort.read import SPLITS
from synthehr.errors import InputError
from tests.cohort.people.subjects import cohort_of, ids


def sizes(cohort):
    return [cohort.split(name).people for name in SPLITS]


@pytest.mark.parametrize(
    ("people", "held_out"), [(20_000, 0.1), (3000, 0.19), (1800, 0.32), (1000, 1 / 3), (90, 1 / 3)]
)
def test_500_people_are_held_out_where_a_third_of_the_cohort_allows(people, held_out):
    cohort = cohort_of(people)
    assert default_shares(cohort) == SplitShares(held_out=held_out, tuning=0.1)
    _, tuning, held = sizes(split_people(cohort, default_shares(cohort)))
    assert held >= 500 or people < 1800
    for count, share in ((held, held_out), (tuning, 0.1)):
        assert abs(count - share * people) < 3 * (share * people) ** 0.5


def test_a_persons_uniform_is_the_sha_256_of_the_id_on_every_machine():
    # printf split:0 | sha256sum
    assert hash_uniforms(cohort_of(1), "split")["uniform"].item() == pytest.approx(0x241B94E1 / 2**32, abs=1e-9)


@given(subjects=st.integers(1, 200), per_person=st.integers(1, 4))
def test_a_person_is_in_one_split_whatever_the_row_order(subjects, per_person):
    cohort = cohort_of(subjects, per_person)
    assigned = split_people(cohort, DP_SHARES)
    again = split_people(replace(cohort, subjects=cohort.subjects.reverse()), DP_SHARES)
    assert sum(sizes(assigned)) == cohort.people
    assert assigned.subjects.equals(again.subjects.reverse())


def test_a_larger_share_takes_people_only_from_train():
    before = split_people(cohort_of(500), SplitShares(held_out=0.1, tuning=0.1)).subjects["split"]
    after = split_people(cohort_of(500), SplitShares(held_out=0.3, tuning=0.2)).subjects["split"]
    assert set(before.filter(before != after)) == {"train"}


def test_the_sources_splits_are_kept_and_a_missing_one_is_filled_from_train():
    cohort = split_people(cohort_of(100, split=pl.Series(["held_out"] * 5 + ["train"] * 95)), DP_SHARES)
    assert ids(cohort.split("held_out")) == [0, 1, 2, 3, 4]
    assigned = ids(split_people(cohort_of(100), DP_SHARES).split("tuning"))
    assert assigned and ids(cohort.split("tuning")) == [subject for subject in assigned if subject > 4]
    with pytest.raises(InputError, match="two splits"):
        split_people(cohort_of(2, per_person=2, split=pl.Series(["train", "held_out"])), DP_SHARES)

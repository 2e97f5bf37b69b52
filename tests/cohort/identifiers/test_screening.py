from dataclasses import replace

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort.identifiers.screening import Reason, Screening, screened
from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from tests.records import frame

CODES = ["A", "B", "C", "D"]
EVENTS = frame(
    [(None, "A", 95.0), (1, "B", 3.0), (2, "C"), (3, "D", 91.0)],
    [(0, "A", 20.0)],
    [(0, "B", 100.0), (0, "A"), (5, "B", 1.0)],
    [(None, "D"), (4, "C", 99.0)],
)
SOME = st.sets(st.sampled_from(CODES))


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("cohort")
    splits = pl.DataFrame({"subject_id": range(4), "split": ["train", "train", "held_out", "train"]})
    write_cohort(root, [EVENTS], {}, {code: code.lower() for code in CODES}, splits)
    return open_cohort(root)


@given(withheld=SOME, capped=SOME, renamed=SOME, dropped=SOME)
def test_a_view_reads_as_the_events_screened_one_by_one(cohort, withheld, capped, renamed, dropped):
    screening = Screening(
        withheld=dict.fromkeys(withheld, Reason.NUMBER),
        capped=dict.fromkeys(capped, 90),
        renamed=dict.fromkeys(renamed, "NEW"),
        dropped_descriptions=tuple(dropped),
    )
    expected = []
    for subject, time, code, value in EVENTS.iter_rows():
        if code in renamed:
            expected.append((subject, time, "NEW", None))
        elif code not in withheld:
            expected.append((subject, time, code, min(value, 90) if value and code in capped else value))
    view = screened(cohort, Screening.model_validate_json(screening.model_dump_json()))
    assert view.frame().rows() == expected
    assert sorted(row[::2] for part in view.batches(2) for row in part.rows()) == sorted(row[::2] for row in expected)
    subjects = [row[0] for row in expected]
    assert dict(view.subjects.select("subject_id", "events").rows()) == {s: subjects.count(s) for s in subjects}
    assert set(view.codes()) == {row[2] for row in expected}
    assert view.descriptions().keys() == set(CODES) - withheld - renamed - dropped
    for part in (view.split("held_out"), view.only([2]), replace(view, subjects=view.only([2]).subjects)):
        assert part.frame().rows() == [row for row in expected if row[0] == 2]


def test_an_empty_screening_changes_nothing_and_undoes_no_other(cohort):
    assert screened(cohort, Screening()).frame().equals(EVENTS)
    assert (Screening().log_lines(), Screening().reasons()) == ([], [])
    without_a = screened(cohort, Screening(withheld={"A": Reason.NUMBER}))
    assert set(screened(without_a, Screening()).frame()["code"]) == {"B", "C", "D"}


def test_thousands_of_codes_make_a_short_log():
    withheld = {f"F{number % 40}//{7_000_000 + number}": Reason.NUMBER for number in range(4000)}
    screening = Screening(withheld=withheld, capped={"AGE": 90})
    assert screening.reasons() == [Reason.NUMBER, "ages over 89 as values"]
    assert screening.log_lines()[0].endswith("F7 (100 codes) and 32 more.")

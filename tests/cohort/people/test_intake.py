from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synthehr.cohort.people.ids import source_ids
from synthehr.cohort.people.intake import group_and_split
from synthehr.cohort.people.split import DP_SHARES
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import SCHEMA
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.tables.importer import import_tables

PROFILE = load_profile()


def import_and_split(ids, people=None, **options):
    """Import one event for each id, and return the shares and each id's split."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        pl.DataFrame({"subject_id": ids, "time": None, "code": "A"}).write_csv(folder / "events.csv")
        if people:
            pl.DataFrame({"subject_id": list(people), "person": list(people.values())}).write_csv(folder / "map.csv")
        meds = import_tables(folder / "events.csv", folder / "meds").out
        intake = group_and_split(meds, profile=PROFILE, person_map=people and folder / "map.csv", **options)
        subjects = intake.cohort.subjects.join(source_ids(intake.cohort), on="subject_id")
        return intake.shares, dict(subjects.select("source_id", "split").rows())


@settings(max_examples=8)
@given(
    odd=st.lists(st.text("05Aa-", min_size=1, max_size=3), min_size=1, max_size=6, unique=True),
    mapped=st.booleans(),
    dp=st.booleans(),
    data=st.data(),
)
def test_removing_a_person_changes_no_one_elses_split(odd, mapped, dp, data):
    ids = list(dict.fromkeys([*odd, *map(str, range(100, 220))]))
    people = {name: f"p{place % 70}" for place, name in enumerate(ids)}
    shares, before = import_and_split(ids, people if mapped else None, dp=dp)
    leaving = data.draw(st.sampled_from(odd))
    rest = [name for name in ids if (people[name] != people[leaving] if mapped else name != leaving)]
    _, after = import_and_split(rest, people if mapped else None, dp=dp, shares=None if dp else shares)
    assert after == {name: before[name] for name in rest}


def test_a_mapped_person_keeps_their_split_when_their_first_stay_is_gone():
    people = {str(stay): f"p{stay % 60}" for stay in range(120)}
    _, before = import_and_split(list(people), people, dp=True)
    shares, after = import_and_split(list(people)[60:], people, dp=True)
    assert after.items() <= before.items() and shares == DP_SHARES


@settings(max_examples=12)
@given(first=st.integers(0, 10**6), people=st.integers(1, 30))
def test_a_tiny_cohort_can_train_and_tune_or_is_refused(first, people):
    events = pl.select(subject_id=pl.int_range(first, first + people), time=None, code=pl.lit("A"), numeric_value=None)
    with TemporaryDirectory() as folder:
        write_cohort(Path(folder), [events.cast(SCHEMA)], {})
        try:
            splits = set(group_and_split(folder, profile=PROFILE).cohort.subjects["split"])
        except InputError as error:
            assert "Too few patients" in str(error) and people < 15
        else:
            assert {"train", "tuning"} <= splits


@pytest.mark.parametrize("at_import", [False, True])
def test_an_opt_out_drops_a_second_copy_of_the_record_too(tmp_path, at_import):
    rows = [(subject, "LAB", subject % 40 + step / 16) for subject in range(41) for step in range(14)]
    events = pl.DataFrame(rows, ["subject_id", "code", "numeric_value"], orient="row").with_columns(time=None)
    events.write_csv(tmp_path / "events.csv")
    (listed := tmp_path / "list.txt").write_text("40\n")
    summary = import_tables(tmp_path / "events.csv", tmp_path / "meds", exclude_patients=listed if at_import else None)
    cohort = group_and_split(summary.out, profile=PROFILE, exclude_patients=None if at_import else listed).cohort
    assert sorted(cohort.subjects["subject_id"]) == list(range(1, 40))
    assert [entry.rows for entry in summary.skipped] == [28] * at_import

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from synthehr.cohort.profile import is_code, load_profile
from synthehr.durations import parse_duration
from synthehr.errors import InputError
from synthehr.fidelity.features import feature_table, history_features
from synthehr.fidelity.metrics.usefulness import find_cases
from synthehr.fidelity.patient_arrays import CommonCodes, common_codes, patient_arrays
from synthehr.stats.auc import auc
from synthehr.stats.bootstrap import bootstrap_interval

PROFILE = load_profile()
CODES = CommonCodes(common=("HR", "DRUG", "BAD"), measured=("HR",))
ROWS = [(1, 0, "HR", 80), (1, 1, "HR", 80), (1, 3, "HR", 70), (1, 3, "DRUG", None), (2, 5, "DRUG", None)]


def at(*pairs):
    rows = [(subject, datetime(2020, 1, 1) + timedelta(hours=hours)) for subject, hours in pairs]
    return pl.DataFrame(rows, {"subject_id": pl.Int64, "prediction_time": pl.Datetime("us")}, orient="row")


def test_features_of_a_worked_record(events_of):
    first, second = feature_table(patient_arrays(events_of(ROWS), CODES, PROFILE)).to_dicts()
    expected = {"events: record": 4, "duration: record": 3, "longest gap: record": 2, "count: HR": 3}
    expected |= {"last value: HR": 70, "drift: HR": -10, "size of change: HR": 5, "repeated values: HR": 0.5}
    assert {name: first[name] for name in expected} == expected
    assert second["count: HR"] == 0
    assert np.isnan(second["mean value: HR"])


def test_history_features_keep_the_order_of_their_rows_and_allow_an_empty_history(events_of):
    table = history_features(events_of(ROWS), at((1, 3), (2, 0), (1, 2), (99, 1)), CODES, PROFILE)
    assert np.array_equal(table["last value: HR"], [70, np.nan, 80, np.nan], equal_nan=True)
    assert np.array_equal(table["elapsed: record"], [3, np.nan, 2, np.nan], equal_nan=True)
    assert history_features(events_of(ROWS), at(), CODES, PROFILE).schema == table.schema


EVENT = st.tuples(
    st.integers(1, 3), st.integers(0, 9), st.sampled_from(["HR", "DRUG", "MEDS_DEATH"]), st.integers(0, 3)
)


@given(rows=st.lists(EVENT, min_size=1, max_size=20), hours=st.integers(0, 9))
def test_history_features_never_see_the_future(events_of, rows, hours):
    times = at((1, hours), (2, hours), (3, hours))
    whole, past = (events_of(kept) for kept in (rows, [row for row in rows if row[1] <= hours]))
    ours, theirs = (history_features(events, times, CODES, PROFILE).to_numpy() for events in (whole, past))
    assert np.array_equal(ours, theirs, equal_nan=True)


def test_a_death_with_no_time_is_no_history(events_of):
    codes, living = CommonCodes(("MEDS_DEATH", "HR"), ()), [(1, 0, "HR", None)]
    cohorts = events_of(living), events_of([*living, (1, None, "MEDS_DEATH", None)])
    first, second = (history_features(events, at((1, 24)), codes, PROFILE) for events in cohorts)
    assert first.equals(second)


def test_codes_are_common_by_people_not_by_subjects(events_of):
    events = events_of(
        [(subject, 0, code, 1) for subject in range(20) for code in ("ALL", "HALF")[: 2 - subject // 12]]
    )
    subjects = pl.DataFrame({"subject_id": range(20), "person": range(20)})
    assert common_codes(events, subjects).common == ("ALL", "HALF")
    paired = subjects.with_columns(pl.col("person").clip(2))
    assert common_codes(events, paired) == CommonCodes(("ALL",), ("ALL",))


def test_cases_leave_out_outcomes_already_seen_and_records_already_over(events_of):
    ends = {1: (30, "BAD"), 2: (30, "DRUG"), 3: (10, "DRUG"), 4: (30, "DRUG"), 5: (40, "BAD//WORSE")}
    rows = [row for s, (hours, code) in ends.items() for row in [(s, 0, "HR", 1), (s, hours, code, None)]]
    events = events_of([*rows, (4, 24, "BAD", None)])
    arrays = patient_arrays(events, CODES, PROFILE)
    cases = find_cases(events, arrays, np.arange(1, 6), is_code("BAD"), parse_duration("24h"), PROFILE)
    assert dict(zip(cases.people, cases.labels, strict=True)) == {1: True, 2: False, 5: True}


@pytest.mark.parametrize("text", ["24", "-1h", "soon", "99999y"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(InputError, match="no length of time"):
        parse_duration(text)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), max_size=30))
def test_auc_agrees_with_scikit_learn_under_ties(pairs):
    labels, scores = map(np.array, zip(*pairs, (True, 2), (False, 1), strict=True))
    assert auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores))


def test_an_interval_has_the_textbook_width_and_repeated_rows_of_a_person_do_not_narrow_it():
    values = np.random.default_rng(0).normal(size=400)
    once = bootstrap_interval(np.mean, values)
    assert once.high - once.low == pytest.approx(2 * 1.96 / 20, rel=0.2)
    assert bootstrap_interval(np.mean, values.repeat(9), people=np.arange(400).repeat(9)) == once

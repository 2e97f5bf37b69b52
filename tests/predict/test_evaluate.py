from unittest import mock

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from synthehr.predict.estimates import RISK
from synthehr.predict.evaluation.evaluate import ZERO_SHOT, calibration_bins, evaluate, scorable_cases
from synthehr.predict.task import code_task, load_task
from synthehr.stats.metrics import calibration_error, probability_metrics

TASK = code_task("X", within="1d")


def cases_of(*groups):
    """Each group is (race, people with the outcome, people without)."""
    rows = []
    for race, positive, negative in groups:
        rows += [(race, True)] * positive + [(race, False)] * negative
    table = pl.DataFrame(rows, ["race", "boolean_value"], orient="row").with_row_index("person")
    return table.with_columns(pl.Series(RISK, np.random.default_rng(0).random(table.height)), sex=pl.lit("female"))


def test_the_metrics_match_scikit_learn_with_tied_risks():
    rng = np.random.default_rng(0)
    risks = rng.random(400).round(1)
    labels = rng.random(400) < risks
    found = probability_metrics(labels, risks)
    for name, reference in (("auroc", roc_auc_score), ("auprc", average_precision_score), ("brier", brier_score_loss)):
        assert found[name].low < found[name].value == pytest.approx(reference(labels, risks), abs=1e-6)
    assert calibration_error(labels, risks) < 0.07 < 0.2 < calibration_error(labels, risks / 2)


def test_ten_people_with_the_outcome_are_not_scored_however_many_cases_they_have():
    cases = cases_of(("A", 10, 100))
    assert scorable_cases(pl.concat([cases] * 3), TASK) is None
    assert scorable_cases(cases_of(("A", 11, 100)), TASK) is not None


def test_a_small_group_cannot_be_found_by_subtraction_and_a_rare_race_is_not_named():
    cases = cases_of(("A", 40, 90), ("B", 20, 50), ("C", 3, 30))
    assert [g.name for g in evaluate(TASK, cases, {}, "ABC").groups] == ["female", "A", "other or unknown race"]
    two_large_groups = cases_of(("A", 40, 90), ("B", 20, 50))
    names = [group.name for group in evaluate(TASK, two_large_groups, {}, races=["A"]).groups]
    assert names == ["female", "A", "other or unknown race"]


@given(st.integers(11, 150), st.integers(11, 150))
def test_calibration_bins_hold_everyone_and_no_small_count(positive, negative):
    with mock.patch("synthehr.predict.evaluation.evaluate.rounded_count", int):
        bins = calibration_bins(cases_of(("A", positive, negative)).rename({RISK: ZERO_SHOT}), TASK)
    assert sum(part.cases for part in bins) == positive + negative
    assert all(10.4 < part.cases * part.observed.value < 1.01 * part.cases - 10.5 for part in bins)


def test_two_tasks_that_differ_by_a_few_cases_do_not_show_how_many():
    first, second = (evaluate(TASK, cases_of(("A", 60 + few, 437)), {}, "A") for few in (0, 2))
    for report in (first, second):
        assert {(group.cases, group.observed) for group in (report.everyone, *report.groups)} == {(500, 0.12)}
        assert all(part.cases % 20 == 0 for part in report.calibration)


def test_top_k_accuracy_reveals_no_small_count():
    ranked = [["a", "b"]] * 30 + [["b", "a"]] * 17 + [["b"]] * 3
    cases = pl.DataFrame({"classes": ranked}).with_row_index("person")
    cases = cases.with_columns(categorical_value=pl.lit("a"), sex=pl.lit("male"), race=pl.lit(None, pl.String))
    scores = evaluate(load_task("drg"), cases, {}, []).everyone.scores[ZERO_SHOT]
    assert (scores["top_1"].value, scores["top_3"]) == (0.6, "all but fewer than 11 people")

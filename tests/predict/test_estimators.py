"""The estimators and their intervals, on worked examples that need no model."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest, norm

from synthehr.conventions import HOUR
from synthehr.generate.sample.engine import Continuations
from synthehr.generate.sample.rows import CAPPED, ENDED
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import CLASS, NUMBER, TaskEstimates, prediction_table, risk_interval
from synthehr.predict.estimators import SampledFutures, TaskAccumulator
from synthehr.predict.history import Histories
from synthehr.predict.task import Task
from synthehr.timeline.tokens import RECORD, STEP, Timelines

OTHER, OUTCOME, STOP = range(3)


def estimate_one_future(hours, codes, probabilities, estimator, status=ENDED, longer_than=None):
    """Estimate "OUTCOME before STOP" from a future with one of these codes each hour."""
    task = Task(name="t", outcome="OUTCOME", stop="STOP", longer_than=longer_than)
    vocabulary = np.arange(3)
    encoded = EncodedTask(task, outcome=vocabulary == OUTCOME, stop=vocabulary == STOP, unless=np.zeros(3, bool))
    steps = np.zeros(len(codes), STEP)
    steps["code"] = codes
    steps["clock"] = HOUR * np.arange(1, len(codes) + 1)
    records = np.zeros(1, RECORD)
    records["steps"] = len(codes)
    future = Timelines(steps, records)
    probabilities = np.array(probabilities)[:, None]

    at = pl.DataFrame({"prediction_time": [hours(0)], encoded.start_column: [hours(0)]})
    first = np.zeros(1, int)
    accumulator = TaskAccumulator(encoded, Histories(at, future, now=first), 1, estimator, tokenizer=None)
    shard = Continuations(future, np.array([status]), first, probabilities)
    accumulator.add(SampledFutures(shard), probabilities, history=first, column=first)
    return accumulator.estimates


@pytest.mark.parametrize(
    ("estimator", "codes", "risk", "weighted_hours"),
    [
        ("count", [OTHER, OUTCOME, STOP], 1, 2),
        ("count", [OTHER, STOP, OUTCOME], 0, 0),
        ("scope", [OTHER, OUTCOME, STOP], 0.1 + 0.2, 0.1 * 1 + 0.2 * 2),
        ("reach", [OTHER, STOP, OTHER], 1 - 0.9 * 0.8, 0.1 * 1 + 0.9 * 0.2 * 2),
    ],
)
def test_each_estimator_follows_its_formula_up_to_the_outcome_or_stop(hours, estimator, codes, risk, weighted_hours):
    estimates = estimate_one_future(hours, codes, [0.1, 0.2, 0.4], estimator)
    assert estimates.values.item() == pytest.approx(risk)
    assert estimates.weighted_hours.item() == pytest.approx(weighted_hours)
    assert estimates.unfinished_futures.item() == 0


def test_a_prolonged_stay_takes_the_risk_that_the_outcome_left(hours):
    estimates = estimate_one_future(hours, [OTHER, OTHER, STOP], [0.1, 0.2, 0.4], "reach", longer_than="90m")
    assert estimates.values.item() == pytest.approx(1)
    assert estimates.weighted_hours.item() == pytest.approx(0.1 * 1 + 0.9 * 1.5)


@pytest.mark.parametrize("status", [CAPPED, ENDED])
def test_a_future_that_never_meets_its_stop_leaves_the_rest_of_the_risk_undecided(hours, status):
    estimates = estimate_one_future(hours, [OTHER, OTHER], [0.1, 0.2], "reach", status)
    assert estimates.unfinished_futures.item() == 1
    assert estimates.undecided_risk.item() == pytest.approx(0.9 * 0.8)


def estimates_of(values, classes=1):
    """Return the estimates of finished futures with these [histories, futures] values."""
    estimates = TaskEstimates.empty(*values.shape, classes)
    estimates.values[:] = values
    estimates.futures[:] = values.shape[1]
    return estimates


@pytest.mark.parametrize("draw", [lambda rng, n: rng.random(n) < 0.2, lambda rng, n: rng.beta(1, 4, n)])
def test_intervals_cover_the_true_risk(draw):
    _, low, high = risk_interval(estimates_of(draw(np.random.default_rng(0), (2000, 20))))
    assert 0.92 < ((low <= 0.2) & (high >= 0.2)).mean() < 0.995


def test_many_counted_futures_get_wilsons_interval():
    _, low, high = risk_interval(estimates_of(np.arange(1000)[None] < 30))
    assert (low.item(), high.item()) == pytest.approx(binomtest(30, 1000).proportion_ci(method="wilson"), abs=1e-4)


def test_a_number_is_the_median_and_its_interval_covers_the_true_one():
    values = norm.rvs(size=(2000, 30), random_state=0)
    values[:, :5] = np.nan  # futures with no number
    table = prediction_table(estimates_of(values), "number", [])
    assert table[NUMBER].to_numpy() == pytest.approx(np.nanmedian(values, 1), abs=1e-6)
    assert 0.94 < ((table["low"] <= 0) & (table["high"] >= 0)).mean() < 0.98


def test_classes_are_ranked_given_that_one_comes_and_impossible_ones_are_not_listed():
    estimates = estimates_of(np.zeros((2, 4)), classes=3)
    estimates.class_probabilities[0] = [0.5, 0, 1.5]
    table = prediction_table(estimates, "class", ["a", "b", "c"])
    assert table.select(CLASS, "classes", "class_probabilities").rows() == [
        ("c", ["c", "a"], [0.75, 0.25]),
        (None, [], []),
    ]

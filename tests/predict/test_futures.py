from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from synthehr.cohort.histories import histories
from synthehr.conventions import DAY
from synthehr.generate.sample.engine import Prompts, sample
from synthehr.generate.sample.params import SamplingParams
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import mean_and_error, risk_interval
from synthehr.predict.futures import SimulationConfig, random_keys, simulate
from synthehr.predict.history import encode_histories
from synthehr.predict.labels import prediction_times, true_labels
from synthehr.predict.task import Task, load_task
from synthehr.timeline.decode import decode
from synthehr.timeline.tokens import concatenate

LONG_OR_ICU = Task(name="either", start="@hospital.start", outcome="@icu.start", longer_than="4d", stop="@hospital.end")
WARD_DAYS = Task(
    name="days",
    answer="number",
    measure="days",
    start="@hospital.start",
    outcome="@hospital.end",
    unless="@death",
    within="60d",
)
HISTORIES = 6
KEYS = random_keys(0, np.arange(HISTORIES))


@pytest.fixture(scope="module")
def admissions(checkpoint, few_patients):
    """The histories at the first few admissions."""
    profile = checkpoint.tokenizer.profile
    at = prediction_times(few_patients, load_task("hospital-mortality"), profile).head(HISTORIES)
    return encode_histories(histories(few_patients, at, profile), at, checkpoint.tokenizer)


@pytest.fixture(scope="module")
def estimate(checkpoint, admissions):
    """Estimate tasks from shared futures of those admissions."""

    def run(tasks, estimator, simulation):
        encoded = [EncodedTask.of(load_task(task), checkpoint.tokenizer) for task in tasks]
        at = admissions.at.with_columns(pl.col("start_time").alias(task.start_column) for task in encoded)
        return simulate(checkpoint, encoded, replace(admissions, at=at), KEYS, simulation, estimator)

    return run


def decoded_futures(checkpoint, admissions, copies):
    """Return the events of each history followed by each of its futures, as subjects of their own, and their cases."""
    now = admissions.now
    prompts = Prompts(admissions.timelines, copies, drop_controls=True, after=now, horizon=now + 900 * DAY, keys=KEYS)
    shards = sample(checkpoint.model, [prompts], SamplingParams(exact=True, keyed=True), 0)
    futures = concatenate([shard.timelines for shard in shards])
    rows = np.arange(HISTORIES).repeat(copies)
    subjects = np.arange(len(rows))
    whole = admissions.timelines[rows].followed_by(futures[np.argsort(futures.records["id"])])
    whole.records["id"] = subjects
    events = decode(whole, checkpoint.tokenizer, np.random.default_rng(0))
    return events, admissions.at[rows].with_columns(subject_id=subjects)


def test_counting_agrees_with_the_true_labels_of_the_same_futures_decoded(checkpoint, admissions, estimate):
    tasks = [*map(load_task, ["hospital-mortality", "icu-admission", "composite"]), LONG_OR_ICU, WARD_DAYS]
    results = estimate(tasks, "count", SimulationConfig(10))
    events, at = decoded_futures(checkpoint, admissions, copies=10)
    for task, estimates in zip(tasks, results, strict=True):
        truth = true_labels(events, at, task, checkpoint.tokenizer.profile)[task.column].cast(pl.Float32).to_numpy()
        is_known = ~np.isnan(truth)
        assert is_known.mean() > 0.6
        assert estimates.values.ravel()[is_known] == pytest.approx(truth[is_known], abs=1e-4)


def mean_hours(estimates):
    return estimates.weighted_hours.sum() / estimates.outcome_probability.sum()


@pytest.mark.parametrize("task", ["icu-admission", LONG_OR_ICU])
def test_the_estimators_share_a_mean_and_reach_varies_least(estimate, task):
    count, scope, reach = (estimate([task], name, SimulationConfig(150))[0] for name in ("count", "scope", "reach"))
    count_risk, count_error, _ = mean_and_error(count.values)
    reach_risk, reach_error, _ = mean_and_error(reach.values)
    assert count_risk.mean() > 0.02
    assert reach_risk.mean() == pytest.approx(count_risk.mean(), abs=0.04)
    assert scope.values.mean() == pytest.approx(count_risk.mean(), abs=0.04)
    assert reach_error.mean() < count_error.mean()
    assert mean_hours(reach) == pytest.approx(mean_hours(count), rel=0.5)


def test_a_task_gets_the_same_answer_alone_as_from_shared_futures(estimate):
    (alone,) = estimate(["icu-admission"], "scope", SimulationConfig(5))
    shared, _ = estimate(["icu-admission", "hospital-mortality"], "scope", SimulationConfig(5))
    assert shared.values == pytest.approx(alone.values, abs=1e-4)


def test_only_risks_near_the_threshold_get_more_futures(estimate):
    few_futures = SimulationConfig(8, max_futures=30)
    (first,) = estimate(["icu-admission"], "reach", few_futures)
    risk, low, high = risk_interval(first)
    threshold = float(risk.max())
    (more,) = estimate(["icu-admission"], "reach", replace(few_futures, threshold=threshold))
    unsure = (low < threshold) & (threshold < high)
    assert 0 < unsure.sum() < HISTORIES
    assert np.array_equal(more.futures > 8, unsure) and more.futures.max() <= 30
    assert np.array_equal(more.values[:, :8], first.values)
    assert not np.array_equal(more.values[unsure, 8:16], first.values[unsure])


def test_unfinished_futures_are_counted_and_widen_the_interval(estimate):
    (estimates,) = estimate(["hospital-mortality"], "reach", SimulationConfig(10, max_events=2))
    _, _, high = risk_interval(estimates)
    assert (estimates.unfinished_futures >= 8).all()
    assert (high > 0.75).all()

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from synthehr.cohort.histories import histories
from synthehr.conventions import DAY
from synthehr.generate.sample.engine import Prompts, sample
from synthehr.generate.sample.step import SamplingParams
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import TaskEstimates, mean_and_error, risk_interval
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


@pytest.fixture(scope="module")
def draw(trained, few):
    """Simulate the first few admissions."""
    profile = trained.tokenizer.profile
    at = prediction_times(few, load_task("hospital-mortality"), profile).head(6)

    def run(tasks, estimator, simulation):
        questions = [EncodedTask.of(load_task(task), trained.tokenizer) for task in tasks]
        starts = at.with_columns(pl.col("start_time").alias(q.start_column) for q in questions)
        known = encode_histories(histories(few, at, profile), starts, trained.tokenizer)
        return known, simulate(trained, questions, known, random_keys(0, np.arange(6)), simulation, estimator)

    return run


def test_counting_agrees_with_the_true_labels_of_the_same_futures_decoded(trained, draw):
    tasks = [*map(load_task, ["hospital-mortality", "icu-admission", "composite"]), LONG_OR_ICU, WARD_DAYS]
    known, results = draw(tasks, "count", SimulationConfig(10))
    keys, rows = random_keys(0, np.arange(6)), np.arange(6).repeat(10)
    prompts = Prompts(
        known.timelines, copies=10, drop_controls=True, after=known.now, horizon=known.now + 900 * DAY, keys=keys
    )
    rest = concatenate(
        [s.timelines for s in sample(trained.model, [prompts], SamplingParams(exact=True, keyed=True), 0)]
    )
    whole = known.timelines[rows].followed_by(rest[np.argsort(rest.records["id"])])
    whole.records["id"] = np.arange(60)
    events = decode(whole, trained.tokenizer, np.random.default_rng(0))
    at = known.at[rows].with_columns(subject_id=np.arange(60))
    for task, drawn in zip(tasks, results, strict=True):
        truth = true_labels(events, at, task, trained.tokenizer.profile)[task.column].cast(pl.Float32).to_numpy()
        told = ~np.isnan(truth)
        assert told.mean() > 0.6
        assert drawn.values.ravel()[told] == pytest.approx(truth[told], abs=1e-4)


@pytest.mark.parametrize("task", ["icu-admission", LONG_OR_ICU])
def test_the_estimators_share_a_mean_and_reach_varies_least(draw, task):
    results = {name: draw([task], name, SimulationConfig(150))[1][0] for name in ("count", "scope", "reach")}
    (count, count_error, _), (reach, reach_error, _) = (mean_and_error(results[n].values) for n in ("count", "reach"))
    assert count.mean() > 0.02
    assert reach.mean() == pytest.approx(count.mean(), abs=0.04)
    assert results["scope"].values.mean() == pytest.approx(count.mean(), abs=0.04)
    assert reach_error.mean() < count_error.mean()
    timing = [
        results[name].weighted_hours.sum() / results[name].outcome_probability.sum() for name in ("count", "reach")
    ]
    assert timing[1] == pytest.approx(timing[0], rel=0.5)


def test_a_task_gets_the_same_answer_alone_as_from_shared_futures(draw):
    (alone,), (shared, _) = (
        draw(tasks, "scope", SimulationConfig(5))[1]
        for tasks in (["icu-admission"], ["icu-admission", "hospital-mortality"])
    )
    assert shared.values == pytest.approx(alone.values, abs=1e-4)


def test_only_risks_near_the_threshold_get_more_futures(draw):
    few_futures = SimulationConfig(8, max_futures=30)
    (first,) = draw(["icu-admission"], "reach", few_futures)[1]
    risk, low, high = risk_interval(first)
    threshold = float(risk.max())
    (more,) = draw(["icu-admission"], "reach", replace(few_futures, threshold=threshold))[1]
    unsure = (low < threshold) & (threshold < high)
    assert 0 < unsure.sum() < 6
    assert np.array_equal(more.futures > 8, unsure) and more.futures.max() <= 30
    assert np.array_equal(more.values[:, :8], first.values)
    assert not np.array_equal(more.values[unsure, 8:16], first.values[unsure])


def test_unfinished_futures_are_counted_and_widen_the_interval(draw):
    (drawn,) = draw(["hospital-mortality"], "reach", SimulationConfig(10, max_events=2))[1]
    assert (drawn.unfinished_futures >= 8).all()
    assert (risk_interval(drawn)[2] > 0.75).all()


@pytest.mark.parametrize("sample_of", [lambda rng, n: rng.random(n) < 0.2, lambda rng, n: rng.beta(1, 4, n)])
def test_intervals_cover_the_true_risk(sample_of):
    drawn = TaskEstimates.empty(2000, 20, 1)
    drawn.values[:], drawn.futures[:] = sample_of(np.random.default_rng(0), (2000, 20)), 20
    _, low, high = risk_interval(drawn)
    assert 0.92 < ((low <= 0.2) & (high >= 0.2)).mean() < 0.995

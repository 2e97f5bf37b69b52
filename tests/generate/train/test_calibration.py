"""Calibration moves a sample's moments to the data's, keeps to its time, and exposes no member."""

import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from synthehr.cohort.hospital import write_hospital
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.generate.settings import Training
from synthehr.generate.train import calibration, corrections, moments
from synthehr.generate.train.calibration import calibrate, calibration_seconds
from synthehr.generate.train.corrections import estimate_corrections
from synthehr.generate.train.moments import MomentLayout, measure_moments, statistics_by_person
from synthehr.model.corpus import build_corpus
from synthehr.pipeline.audit import audit_cohort
from synthehr.pipeline.generate import generate_cohort, train_generator
from synthehr.run.folder import Run
from synthehr.timeline.vocab_arrays import NO_BIN


def is_calibrated(model):
    return bool(model.code_calibration.any() or model.gap_calibration.any())


@pytest.fixture
def target(checkpoint, timelines, monkeypatch):
    """The training set's moments. The test hospital is too small for any to be usable by default."""
    monkeypatch.setattr(moments, "min_people_per_moment", lambda people: 50)
    vocab = checkpoint.model.vocab
    return measure_moments(build_corpus(timelines, vocab), np.arange(len(timelines)), vocab)


@pytest.fixture
def raised_lab(checkpoint, timelines, target):
    """Raise the target values of the commonest lab for the second commonest outcome, as the model has never seen."""
    vocab = checkpoint.model.vocab
    layout = MomentLayout.of(vocab)
    steps = timelines.steps
    is_measurement = (steps["bin"] != NO_BIN) & (steps["code"] >= vocab.first_event)
    code = np.bincount(steps["code"][is_measurement]).argmax()
    records_with_lab = target.sums[:, layout.has_code[code]]
    usual, raised = np.argsort(-records_with_lab)[:2]
    target.sums[raised, [layout.first_score[code], layout.mean_score[code]]] += 1.5 * records_with_lab[raised]
    return SimpleNamespace(code=code, usual_outcome=usual, raised_outcome=raised)


def test_a_small_cohort_is_not_calibrated(checkpoint):
    assert not is_calibrated(checkpoint.model)


@pytest.mark.parametrize(("seconds", "expected"), [(48, 0), (60, 20), (200, 30), (6000, 720)])
def test_calibration_gets_a_share_of_the_time_or_none_if_that_is_too_little(seconds, expected):
    assert calibration_seconds(seconds) == pytest.approx(expected)


def test_a_sample_with_the_datas_own_moments_asks_for_no_correction(checkpoint, timelines, target):
    vocab = checkpoint.model.vocab
    sample = statistics_by_person(timelines, np.arange(len(timelines)), vocab, target.longest)
    correction, precision = estimate_corrections(sample, target, MomentLayout.of(vocab))
    assert precision.any() and not correction.any()


def test_making_the_highest_code_rarer_ends_the_instant_sooner_after_the_others():
    """The mean change is -1/4 over all three codes, -1/3 over the last two, and -1 for the last."""
    changes = corrections._continuation_changes(np.array([[0.0, 0.0, -1.0]]), np.array([10.0, 20.0, 10.0]))
    assert changes[0] == pytest.approx([-1 / 3 + 1 / 4, -1 + 1 / 4])


@pytest.mark.parametrize("rounds_in_time", [0, 2])
def test_a_deadline_cuts_a_round_short_and_keeps_the_earlier_ones(
    checkpoint, target, raised_lab, monkeypatch, rounds_in_time
):
    deadline = 1000
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    finished = []
    sample_statistics = calibration._sample_statistics

    def sample_on_the_clock(*arguments):
        clock.now += 1 if len(finished) < rounds_in_time else deadline + 1
        finished.append(sample_statistics(*arguments))
        return finished[-1]

    monkeypatch.setattr(calibration, "time", clock)
    monkeypatch.setattr(calibration, "_sample_statistics", sample_on_the_clock)
    monkeypatch.setattr(calibration, "_MAX_SAMPLE_PATIENTS", 50)
    calibrate(checkpoint, target, deadline)
    assert len(finished) == rounds_in_time
    assert is_calibrated(checkpoint.model) == (rounds_in_time > 0)


def test_calibration_brings_out_what_sets_an_outcome_apart(checkpoint, target, raised_lab, monkeypatch):
    monkeypatch.setattr(calibration, "_ROUNDS_RANGE", (5, 5))
    monkeypatch.setattr(calibration, "_MAX_SAMPLE_PATIENTS", 400)
    calibrate(checkpoint, target, time.monotonic() + 3600)
    model = checkpoint.model
    assert not model.code_calibration[0].any() and not model.gap_calibration[0].any()  # what prediction reads

    plan = calibration._outcome_balanced_plan(checkpoint, target.longest)
    sample = calibration._sample_statistics(model, plan, 1000, np.random.default_rng(9), np.inf)
    sampled_sums = sample.sum(0).reshape(target.sums.shape)
    layout = MomentLayout.of(model.vocab)

    def mean_score(sums):
        return sums[layout.mean_score[raised_lab.code]] / sums[layout.has_code[raised_lab.code]]

    for outcome in (raised_lab.usual_outcome, raised_lab.raised_outcome):
        assert mean_score(sampled_sums[outcome]) == pytest.approx(mean_score(target.sums[outcome]), abs=0.5)


def remove_calibration(run):
    checkpoint = load_checkpoint(run.model, torch.device("cpu"))
    assert is_calibrated(checkpoint.model)
    checkpoint.model.code_calibration.zero_()
    checkpoint.model.gap_calibration.zero_()
    model_id = checkpoint.save(run.model)
    run.record(model=run.manifest().model.model_copy(update={"id": model_id}))


def membership_checks(run):
    generate_cohort(run)
    return {check.name: check for check in audit_cohort(run).checks if check.group == "membership"}


@pytest.mark.slow
def test_calibration_gives_membership_attacks_no_advantage(tmp_path):
    """One model's cohort is audited with its biases and without. Small cohorts are the most exposed."""
    write_hospital(tmp_path / "meds", patients=3000, seed=1)
    train_generator(tmp_path / "with", Training(tmp_path / "meds", size=1, train_minutes=3), device="cpu")
    remove_calibration(Run(shutil.copytree(tmp_path / "with", tmp_path / "without")))
    calibrated = membership_checks(tmp_path / "with")
    uncalibrated = membership_checks(tmp_path / "without")

    assert {check.verdict for check in calibrated.values()} == {"PASS"}
    attacks = [name for name, check in calibrated.items() if "auc" in check.figures]
    assert attacks
    for name in attacks:
        assert calibrated[name].figures["auc"]["value"] <= uncalibrated[name].figures["auc"]["value"] + 0.03

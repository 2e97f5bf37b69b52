"""When a training ends: by its tuning loss on any machine, and by the clock only under a cap."""

import math

import pytest
import torch

from synthehr.model.training import optimise, schedule
from synthehr.model.training.optimise import ValidationScore, fit
from synthehr.model.training.schedule import TrainConfig
from tests.model.test_optimise import regression


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr(schedule, "_STEPS_BETWEEN_CHECKS", 10)


def train(monkeypatch, loss_at, seconds_per_step=1.0, **limits):
    model, backward, _, calls = regression()
    monkeypatch.setattr(optimise.time, "monotonic", lambda: seconds_per_step * len(calls))
    config = TrainConfig(**{"steps": 300, "until_plateau": True} | limits)
    return model, fit(model, backward, lambda: ValidationScore(loss_at(len(calls))), config)


def levelling_off(step):
    return 3 + math.exp(-step / 10)


def test_a_slow_machine_ends_at_the_same_step_with_the_same_weights_as_a_fast_one(monkeypatch):
    fast, fast_result = train(monkeypatch, levelling_off, seconds_per_step=0.001)
    slow, slow_result = train(monkeypatch, levelling_off, seconds_per_step=1000)
    assert 40 < fast_result.steps == slow_result.steps == math.ceil(1.5 * fast_result.plateau_step) < 150
    assert fast_result.cut_short_at is slow_result.cut_short_at is None
    torch.testing.assert_close(slow.state_dict(), fast.state_dict(), atol=0, rtol=0)


def test_a_loss_that_keeps_falling_is_trained_to_the_limit_of_steps(monkeypatch):
    _, result = train(monkeypatch, lambda step: 10 * step**-0.1)
    assert (result.steps, result.plateau_step, result.cut_short_at) == (300, None, None)


def test_a_training_that_the_clock_ends_says_how_far_it_got(monkeypatch):
    _, result = train(monkeypatch, lambda step: 10 * step**-0.1, seconds=75)
    assert (result.steps, result.cut_short_at) == (75, 0.25)


def test_a_cap_that_is_never_reached_changes_nothing(monkeypatch):
    free, _ = train(monkeypatch, levelling_off)
    capped, result = train(monkeypatch, levelling_off, seconds=1000)
    assert result.cut_short_at is None
    torch.testing.assert_close(capped.state_dict(), free.state_dict(), atol=0, rtol=0)

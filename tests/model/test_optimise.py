import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from synthehr.errors import InputError
from synthehr.model import optimise as fitting
from synthehr.model.optimise import TrainConfig, ValidationScore, fit


def problem(fail_at=None):
    torch.manual_seed(0)
    model, calls = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 1)), []

    def backward(rng):
        calls.append(1)
        if len(calls) == fail_at:
            raise KeyboardInterrupt
        x = torch.as_tensor(rng.normal(size=(16, 32)), dtype=torch.float32)
        (model(x)[:, 0] - x[:, 0]).square().mean().backward()

    def validate():
        return ValidationScore((model(torch.eye(32))[:, 0] - torch.eye(32)[0]).square().sum().item())

    return model, backward, validate, calls


def test_a_resumed_training_ends_where_an_unbroken_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_SECONDS_BETWEEN_SAVES", 0)
    budget, checkpoint = TrainConfig(steps=60, checks=4), tmp_path / "checkpoint"
    unbroken, *rest, _ = problem()
    assert fit(unbroken, *rest, budget).best_loss < 0.7
    with pytest.raises(KeyboardInterrupt):
        fit(*problem(fail_at=41)[:3], budget, checkpoint)
    resumed, *rest, calls = problem()
    fit(resumed, *rest, budget, checkpoint)
    assert len(calls) == 20
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ([ValidationScore(3), ValidationScore(1), ValidationScore(2), ValidationScore(2), ValidationScore(2)], 1),
        ([ValidationScore(3), ValidationScore(2), ValidationScore(1, memorising=True)], 1),
    ],
    ids=["no longer improving", "memorising"],
)
def test_training_stops_and_keeps_the_best_safe_checkpoint(scores, kept):
    model, backward, _, _ = problem()
    seen = []

    def validate():
        seen.append(model[0].weight.clone())
        return scores[len(seen) - 1]

    fitted = fit(model, backward, validate, TrainConfig(steps=100, checks=10))
    assert fitted.stopped_early and len(seen) == len(scores)
    assert torch.equal(model[0].weight, seen[kept])


def test_the_clock_ends_a_training_that_has_steps_left(monkeypatch):
    model, backward, validate, calls = problem()
    monkeypatch.setattr(fitting.time, "monotonic", lambda: float(len(calls)))
    assert fit(model, backward, validate, TrainConfig(steps=10**6, seconds=30)).steps == 30


@settings(max_examples=10)
@example([math.nan, math.inf, -math.inf])
@given(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 1.0, 2.0, 3.0]), min_size=3, max_size=3))
def test_the_best_checkpoint_has_the_lowest_finite_loss(losses):
    model, backward, _, _ = problem()
    scores, budget = map(ValidationScore, losses), TrainConfig(steps=3, checks=3)
    if finite := [loss for loss in losses if math.isfinite(loss)]:
        assert fit(model, backward, lambda: next(scores), budget).best_loss == min(finite)
    else:
        with pytest.raises(InputError, match="diverged"):
            fit(model, backward, lambda: next(scores), budget)


def diverging(step):
    model, backward, _, calls = problem()

    def spoiled(rng):
        backward(rng)
        if len(calls) == step:
            model[1].bias.grad.fill_(math.nan)

    return model, spoiled, calls


def test_nan_weights_are_never_the_best_whatever_they_score(caplog):
    model, backward, calls = diverging(step=12)
    fitted = fit(model, backward, lambda: ValidationScore(-len(calls)), TrainConfig(steps=40, checks=8))
    assert (fitted.best_loss, len(calls)) == (-10, 15)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert "diverged" in caplog.text


def test_a_training_that_diverges_before_its_first_check_fails_and_can_be_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_SECONDS_BETWEEN_SAVES", -1)
    budget, checkpoint = TrainConfig(steps=10, checks=2), tmp_path / "checkpoint"
    with pytest.raises(InputError, match="diverged"):
        fit(*diverging(step=3)[:2], lambda: ValidationScore(0.0), budget, checkpoint)
    model, backward, validate, calls = problem()
    assert math.isfinite(fit(model, backward, validate, budget, checkpoint).best_loss)
    assert len(calls) == 8

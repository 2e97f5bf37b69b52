"""The optimisation loop, on a small regression: resuming, stopping, and training that diverges."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from synthehr.errors import InputError
from synthehr.model.training import optimise
from synthehr.model.training.optimise import ValidationScore, fit
from synthehr.model.training.schedule import TrainConfig


def regression(fail_at=None):
    """Return a model, `fit`'s two callbacks for it, and a list with one item for each call of `backward`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 1))
    calls = []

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
    monkeypatch.setattr(optimise, "_SECONDS_BETWEEN_SAVES", 0)
    config = TrainConfig(steps=60, checks=4)
    checkpoint = tmp_path / "checkpoint"
    unbroken, *rest, _ = regression()
    assert fit(unbroken, *rest, config).best_loss < 0.7
    with pytest.raises(KeyboardInterrupt):
        fit(*regression(fail_at=41)[:3], config, checkpoint)
    resumed, *rest, calls = regression()
    fit(resumed, *rest, config, checkpoint)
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
    model, backward, _, _ = regression()
    seen = []

    def validate():
        seen.append(model[0].weight.clone())
        return scores[len(seen) - 1]

    result = fit(model, backward, validate, TrainConfig(steps=100, checks=10))
    assert result.stopped_early and len(seen) == len(scores)
    assert torch.equal(model[0].weight, seen[kept])


def test_the_clock_ends_a_training_that_has_steps_left(monkeypatch):
    model, backward, validate, calls = regression()
    monkeypatch.setattr(optimise.time, "monotonic", lambda: float(len(calls)))
    assert fit(model, backward, validate, TrainConfig(steps=10**6, seconds=30)).steps == 30


@settings(max_examples=10)
@example([math.nan, math.inf, -math.inf])
@given(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 1.0, 2.0, 3.0]), min_size=3, max_size=3))
def test_the_best_checkpoint_has_the_lowest_finite_loss(losses):
    model, backward, _, _ = regression()
    scores = map(ValidationScore, losses)
    config = TrainConfig(steps=3, checks=3)
    finite = [loss for loss in losses if math.isfinite(loss)]
    if finite:
        assert fit(model, backward, lambda: next(scores), config).best_loss == min(finite)
    else:
        with pytest.raises(InputError, match="diverged"):
            fit(model, backward, lambda: next(scores), config)


def diverging_regression(step):
    """Return a model, a `backward` whose gradient is NaN at this step, and the list of its calls."""
    model, backward, _, calls = regression()

    def spoiled(rng):
        backward(rng)
        if len(calls) == step:
            model[1].bias.grad.fill_(math.nan)

    return model, spoiled, calls


def test_nan_weights_are_never_the_best_whatever_they_score(caplog):
    model, backward, calls = diverging_regression(step=12)
    result = fit(model, backward, lambda: ValidationScore(-len(calls)), TrainConfig(steps=40, checks=8))
    assert (result.best_loss, len(calls)) == (-10, 15)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert "diverged" in caplog.text


def test_a_training_that_diverges_before_its_first_check_fails_and_can_be_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(optimise, "_SECONDS_BETWEEN_SAVES", -1)
    config = TrainConfig(steps=10, checks=2)
    checkpoint = tmp_path / "checkpoint"
    with pytest.raises(InputError, match="diverged"):
        fit(*diverging_regression(step=3)[:2], lambda: ValidationScore(0.0), config, checkpoint)
    model, backward, validate, calls = regression()
    assert math.isfinite(fit(model, backward, validate, config, checkpoint).best_loss)
    assert len(calls) == 8

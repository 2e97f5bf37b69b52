"""DP-SGD: what one person's gradient is made of, and that a training depends on no clock."""

import time
from itertools import count
from operator import itemgetter

import numpy as np
import pytest
import torch

from benchmarks.toy import toy_generator, toy_prompts
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.train.dp import loss as dp_loss
from synthehr.generate.train.dp import person_windows, schedule
from synthehr.generate.train.dp.dp_sgd import per_person_gradients, sum_clipped_gradients, train_by_dp_sgd
from synthehr.generate.train.dp.loss import PersonLoss
from synthehr.generate.train.dp.noisy_statistics import TokenRates
from synthehr.generate.train.dp.person_windows import PersonWindows
from synthehr.generate.train.dp.plan import SGDPlan
from synthehr.model.corpus import build_corpus
from synthehr.model.heads import LENGTH_STAGES
from synthehr.model.transformer import ModelConfig
from synthehr.privacy import clipping
from synthehr.privacy.accounting import SampledGaussian
from synthehr.torch_internals import tree_map


def random_rates(vocab):
    rng = np.random.default_rng(0)
    return TokenRates(*(rng.dirichlet(np.ones(size), LENGTH_STAGES).tolist() for size in (vocab.gaps, vocab.codes)))


def toy_loss(clusters=None):
    model = toy_generator(ModelConfig(1, 32, 1, 8), codes=6, bins=3, clusters=clusters)
    return PersonLoss(model, random_rates(model.vocab), np.zeros(model.vocab.codes, bool))


@pytest.fixture
def loss(checkpoint, monkeypatch):
    """The loss of the simulated hospital's model, in float32."""
    monkeypatch.setattr(dp_loss, "mixed_precision", lambda device: torch.autocast("cpu", enabled=False))
    tokenizer = checkpoint.tokenizer
    is_discharge = tokenizer.with_role(tokenizer.profile.stays["hospital"].end)
    return PersonLoss(checkpoint.model, random_rates(checkpoint.model.vocab), is_discharge)


def seeded_people(loss, timelines, person):
    people = PersonWindows(loss.model, build_corpus(timelines, loss.model.vocab), person, windows=3)
    people.rng = np.random.default_rng(0)
    return people


def flattened(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.mark.parametrize("clip", [1.0, 1e9])
def test_clipped_gradients_equal_a_plain_loop_over_people(loss, timelines, clip, monkeypatch):
    people = seeded_people(loss, timelines[np.arange(8)], person=np.array([5, 5, 1, 2, 5, 3, 4, 4]))
    assert len(people) == 5
    windows, weights = people.draw(np.arange(5))
    expected = 0
    for person in range(5):
        loss.zero_grad()
        loss(tree_map(lambda tensor, person=person: tensor[person], windows), weights[person]).backward()
        gradient = flattened(parameter.grad for parameter in loss.parameters())
        expected += gradient * min(1, clip / float(gradient.norm()))

    monkeypatch.setattr(people, "draw", lambda some: tree_map(lambda tensor: tensor[some], (windows, weights)))
    total = flattened(sum_clipped_gradients(loss, people, np.arange(5), clip))
    assert (total - expected).norm() < 1e-3 * expected.norm()


def test_a_gradient_does_not_depend_on_the_neighbouring_timelines(loss, timelines):
    gradients = []
    for neighbours in ([0, 1, 2], [3, 1, 4], [5, 1]):
        people = seeded_people(loss, timelines[np.array(neighbours)], person=np.arange(len(neighbours)))
        gradients.append(flattened(sum_clipped_gradients(loss, people, np.array([1]), 1.0)))
    assert float(gradients[0].norm()) == pytest.approx(1, rel=1e-4)
    assert all((gradient - gradients[0]).norm() < 1e-5 for gradient in gradients[1:])


@pytest.mark.parametrize("tiles", [1, 2, 3, 12])
def test_on_average_the_weights_count_every_tile_after_the_first_alike(tiles):
    draws = 1000
    tile_counts = np.full((draws, 1), tiles)
    offsets = (np.arange(draws)[:, None] + 0.5) / draws
    chosen = person_windows._choose_tiles(tile_counts, 5, offsets)
    weights = person_windows._window_weights(tile_counts, 5)
    mean_weights = np.bincount(chosen.ravel(), weights.ravel()) / draws
    assert len(mean_weights) == tiles
    assert mean_weights[1:] == pytest.approx(mean_weights[-1], rel=0.01)
    assert mean_weights[0] >= max(1, mean_weights[-1])


def test_weighting_rare_tokens_skews_no_probability():
    truth = torch.tensor([0.7, 0.2, 0.1])
    logits = truth.log().requires_grad_()
    losses = dp_loss._weighted_log_loss(logits.expand(3, 3), torch.arange(3), torch.tensor([1.0, 5.0, 25.0]))
    (losses @ truth).backward()
    assert logits.grad.abs().max() < 1e-5


def test_with_the_same_noise_a_slow_training_gives_the_weights_of_a_fast_one(tmp_path, monkeypatch):
    for module in (clipping, person_windows):
        monkeypatch.setattr(module, "secret_rng", lambda: np.random.default_rng(0))
    plan = SGDPlan(SampledGaussian(1.0, 0.5, 14), windows=3, people=4)

    def train(seconds_per_clock_reading):
        loss = toy_loss()
        timelines = sample_all(loss.model, Prompts(toy_prompts(4)), SamplingParams(max_steps=10), seed=0)
        corpus = build_corpus(timelines, loss.model.vocab)
        folder = tmp_path / str(seconds_per_clock_reading)
        monkeypatch.setattr(time, "monotonic", count(0, seconds_per_clock_reading).__next__)
        result = train_by_dp_sgd(loss, corpus, np.arange(4), plan, 1, folder / "reference", folder / "resume")
        assert result.steps == 14
        return loss.model.state_dict(), (folder / "reference").read_bytes()

    fast_weights, fast_reference = train(0)
    slow_weights, slow_reference = train(25)
    torch.testing.assert_close(slow_weights, fast_weights, atol=0, rtol=0)
    assert slow_reference == fast_reference


def test_a_schedule_stops_at_a_hundred_epochs_however_long_the_time():
    rate, steps, _ = schedule.plan_schedule(toy_loss(), windows=3, people=1000, seconds=10**8)
    assert rate * steps == pytest.approx(100) and 0 < rate < 1


@pytest.mark.parametrize(("per_gradient", "per_update"), [(0.001, 0.01), (0.01, 0.01), (0.01, 2.0)])
def test_a_schedule_fits_its_time_even_if_updating_the_weights_is_slow(monkeypatch, per_gradient, per_update):
    monkeypatch.setattr(schedule, "_seconds_per_gradient", lambda *given: per_gradient)
    monkeypatch.setattr(schedule, "_seconds_per_update", lambda *given: per_update)
    rate, steps, _ = schedule.plan_schedule(toy_loss(), windows=3, people=10_000, seconds=300)
    assert 200 < steps * (per_update + rate * 10_000 * per_gradient) < 300


def test_without_a_cap_the_schedule_is_the_same_on_any_machine(monkeypatch):
    monkeypatch.delattr(schedule, "_seconds_per_gradient")
    rate, steps, cut_short_at = schedule.plan_schedule(toy_loss(), windows=3, people=10_000, seconds=np.inf)
    assert rate * steps == pytest.approx(15) and cut_short_at is None


def test_a_cap_that_allows_fewer_gradients_than_usual_is_reported(monkeypatch):
    monkeypatch.setattr(schedule, "_seconds_per_gradient", lambda *given: 0.001)
    monkeypatch.setattr(schedule, "_seconds_per_update", lambda *given: 1e-9)
    assert schedule.plan_schedule(toy_loss(), windows=3, people=10_000, seconds=95)[2] == 0.5


def test_each_persons_gradient_is_their_own_with_rare_codes_too(monkeypatch):
    monkeypatch.setattr(dp_loss, "mixed_precision", lambda device: torch.autocast("cpu", enabled=False))
    loss = toy_loss(clusters=[0, 1, 2, 2, 3, 3])
    timelines = sample_all(loss.model, Prompts(toy_prompts(3)), SamplingParams(max_steps=30), seed=0)
    windows, weights = seeded_people(loss, timelines, np.arange(3)).draw(np.arange(3))
    together = per_person_gradients(loss, windows, weights)
    for person in range(3):
        own_loss = loss(tree_map(itemgetter(person), windows), weights[person])
        expected = torch.autograd.grad(own_loss, list(loss.parameters()), materialize_grads=True)
        own = flattened([gradient[person] for gradient in together])
        torch.testing.assert_close(own, flattened(expected), atol=1e-3, rtol=1e-3)

"""A private training owes nothing to the clock."""

import time
from itertools import count

import numpy as np
import pytest
import torch

from benchmarks.toy import toy_generator, toy_prompts
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.step import SamplingParams
from synthehr.generate.train.dp import dp_sgd
from synthehr.generate.train.dp.loss import PersonLoss
from synthehr.generate.train.dp.noisy_statistics import TokenRates
from synthehr.model.corpus import build_corpus
from synthehr.model.heads import LENGTH_STAGES
from synthehr.model.transformer import ModelConfig
from synthehr.privacy import accounting


def toy_loss():
    model = toy_generator(ModelConfig(1, 32, 1, 8), codes=6, bins=3)
    rates = TokenRates(*([[1 / size] * size] * LENGTH_STAGES for size in (model.vocab.gaps, model.vocab.codes)))
    return PersonLoss(model, rates, np.zeros(model.vocab.codes, bool))


def test_with_the_same_noise_a_slow_training_gives_the_weights_of_a_fast_one(tmp_path, monkeypatch):
    for module in (accounting, dp_sgd):
        monkeypatch.setattr(module, "secret_rng", lambda: np.random.default_rng(0))
    plan, results = dp_sgd.Plan(accounting.SampledGaussian(1.0, 0.5, 14), windows=3, people=4), []
    for seconds_a_reading in (0, 25):
        loss, folder = toy_loss(), tmp_path / str(seconds_a_reading)
        timelines = sample_all(loss.model, Prompts(toy_prompts(4)), SamplingParams(max_steps=10), seed=0)
        monkeypatch.setattr(time, "monotonic", count(0, seconds_a_reading).__next__)
        corpus, files = build_corpus(timelines, loss.model.vocab), (folder / "reference", folder / "checkpoint")
        assert dp_sgd.pretrain_privately(loss, corpus, np.arange(4), plan, 1, *files).steps == 14
        results.append((loss.model.state_dict(), files[0].read_bytes()))
    (fast, fast_reference), (slow, slow_reference) = results
    torch.testing.assert_close(slow, fast, atol=0, rtol=0)
    assert slow_reference == fast_reference


@pytest.mark.parametrize(("a_person", "a_step"), [(0.001, 0.01), (0.01, 0.01), (0.01, 2.0)])
def test_the_plan_fits_its_time_even_if_updating_the_weights_is_slow(monkeypatch, a_person, a_step):
    monkeypatch.setattr(dp_sgd, "_seconds_a_person", lambda *given: a_person)
    monkeypatch.setattr(dp_sgd, "_seconds_an_empty_step", lambda *given: a_step)
    rate, steps = dp_sgd.schedule(toy_loss(), windows=3, people=10_000, minutes=5)
    assert 200 < steps * (a_step + rate * 10_000 * a_person) < 300

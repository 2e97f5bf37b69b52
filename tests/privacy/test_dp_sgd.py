import math
import sys

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import norm

from synthehr.errors import InputError
from synthehr.privacy.accounting import SampledGaussian, calibrate_noise, epsilon_spent
from synthehr.privacy.clipping import DPGradients, clipped_sum


def test_epsilon_matches_the_reference_value():
    assert epsilon_spent([SampledGaussian(noise=1, rate=0.01, steps=1000)], 1e-5) == pytest.approx(1.84, abs=0.005)


def test_one_gaussian_query_costs_what_the_exact_formula_says():
    """Balle and Wang (2018), theorem 8."""
    exact = brentq(lambda e: norm.cdf(0.25 - 2 * e) - math.exp(e) * norm.cdf(-0.25 - 2 * e) - 1e-5, 0, 10)
    assert exact <= epsilon_spent([SampledGaussian(2.0)], 1e-5) <= exact + 0.02


@pytest.mark.parametrize("epsilon", [0.5, 8])
def test_calibration_spends_the_budget_and_no_more(epsilon):
    earlier = SampledGaussian(30 / epsilon)
    mechanism = calibrate_noise(epsilon, 1e-5, 0.05, 200, [earlier])
    assert 0.97 * epsilon < epsilon_spent([earlier, mechanism], 1e-5) <= epsilon


def test_a_budget_that_is_already_spent_is_refused():
    with pytest.raises(InputError, match="too small"):
        calibrate_noise(1, 1e-5, 0.05, 10, [SampledGaussian(1.0)])


def test_a_missing_accountant_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus.accountants", None)
    with pytest.raises(InputError, match=r"pip install '\.\[dp\]'"):
        epsilon_spent([SampledGaussian(1.2345)])


def test_gradients_are_clipped_one_person_at_a_time():
    weight = torch.zeros(2, requires_grad=True)
    slopes = torch.tensor([[3.0, 4.0], [0.1, 0.0], [math.nan, 1.0], [0.0, 0.0]])
    (total,) = clipped_sum([weight], lambda person: weight @ slopes[person], np.arange(4), clip=1.0)
    assert total.tolist() == pytest.approx([0.6 + 0.1, 0.8])


def steps_of(mechanism, people=1000):
    weight, samples = torch.zeros(20_000), []

    def nothing(sampled, clip):
        samples.append(sampled)
        return [torch.zeros_like(weight)]

    return DPGradients([weight], nothing, people, mechanism, batch=10, clip=3), weight, samples


def test_people_are_sampled_independently_and_the_noise_has_its_size():
    backward, weight, samples = steps_of(SampledGaussian(2.0, 0.1, 300))
    for _ in range(300):
        backward()
    sizes = [len(sample) for sample in samples]
    assert np.mean(sizes) == pytest.approx(100, abs=4)
    assert np.var(sizes) == pytest.approx(90, rel=0.5)  # a fixed batch would have none
    assert float(weight.grad.std()) == pytest.approx(2 * 3 / 10, rel=0.03)
    with pytest.raises(RuntimeError, match="budget"):
        backward()


def test_no_seed_repeats_the_noise_or_the_sample():
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        backward, weight, samples = steps_of(SampledGaussian(1.0, 0.5, 1))
        backward(np.random.default_rng(0))
        results.append((weight.grad.tolist(), samples[0].tolist()))
    assert results[0][0] != results[1][0] and results[0][1] != results[1][1]

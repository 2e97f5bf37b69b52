"""The privacy accountant, against published values and exact formulas."""

import math
import sys

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from synthehr.errors import InputError
from synthehr.privacy.accounting import SampledGaussian, calibrate_noise, epsilon_spent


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

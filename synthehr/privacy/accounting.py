"""DP-SGD with the person as the unit (Abadi et al., 2016), and its accounting.

Neighbouring data sets differ by adding or removing one person, with all of their records.
"""

import math
import secrets
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from synthehr.errors import InputError

DEFAULT_DELTA = 1e-5
EPSILONS = (0.1, 50.0)  # the range in which the accountant is both quick and exact
_LEAST_NOISE = 0.4


class SampledGaussian(NamedTuple):
    """`steps` noisy sums over people, each of whom takes part in a step with probability `rate`."""

    noise: float  # standard deviation, in units of the most that one person can add
    rate: float = 1.0
    steps: int = 1


def validate_budget(epsilon: float, delta: float = DEFAULT_DELTA) -> None:
    if not EPSILONS[0] <= epsilon <= EPSILONS[1]:
        raise InputError(f"--epsilon must be a number from {EPSILONS[0]} to {EPSILONS[1]:.0f}.")
    if not 1e-10 <= delta <= 1e-3:
        raise InputError("--delta must be a number from 1e-10 to 0.001.")


def secret_rng() -> np.random.Generator:
    """Seed from the operating system. Whoever knew the seed could subtract the noise, so it is never kept."""
    return np.random.default_rng(secrets.randbits(128))  # torch's CPU generator would keep only 32 of the bits


@cache
def _spent(history: tuple[SampledGaussian, ...], delta: float, error: float) -> float:
    try:
        from opacus.accountants import PRVAccountant
    except ImportError:
        raise InputError("Differential privacy needs the `dp` extra: pip install '.[dp]'.") from None
    accountant = PRVAccountant()
    accountant.history = list(history)
    # It takes log(0) at a rate of 1, and remarks on the RDP orders with which it only sizes its grid.
    with warnings.catch_warnings(action="ignore"):
        return float(accountant.get_epsilon(delta, eps_error=error))


def epsilon_spent(mechanisms: Iterable[SampledGaussian], delta: float = DEFAULT_DELTA) -> float:
    """Return an upper bound on the ε of all these together, by opacus's PRV accountant (Gopi et al., 2021)."""
    history = tuple(mechanism for mechanism in mechanisms if mechanism.steps)
    return _spent(history, delta, 0.01) if history else 0.0


def calibrate_noise(
    epsilon: float, delta: float, rate: float = 1.0, steps: int = 1, besides: Sequence[SampledGaussian] = ()
) -> SampledGaussian:
    """Return the mechanism with the least noise that, together with those `besides` it, spends at most `epsilon`."""
    from scipy.optimize import brentq  # it takes half a second, which every training would pay

    def excess(log_noise: float, error: float = min(0.1, epsilon / 40)) -> float:
        # The accountant's bound includes its error, so take that off a coarse, quick answer.
        return (
            _spent((*besides, SampledGaussian(math.exp(log_noise), rate, steps)), delta, error) - error + 0.01 - epsilon
        )

    high = math.log(max(1.0, 8 * rate * math.sqrt(steps) / epsilon))
    while excess(high) > 0:
        if (high := high + 1) > 12:
            raise InputError(f"A budget of ε = {epsilon:g} is too small for this; raise --epsilon.")
    low = high - 0.4
    while excess(low) < 0 and low > math.log(_LEAST_NOISE):
        low, high = low - 0.4, low
    found = low if excess(low) < 0 else brentq(excess, low, high, xtol=0.002)
    while excess(found, 0.01) > 0:
        found += 0.003
    return SampledGaussian(math.exp(found), rate, steps)

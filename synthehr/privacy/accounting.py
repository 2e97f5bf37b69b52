"""Differential privacy's accounting: what Gaussian mechanisms cost in ε, and how much noise a budget calls for.

The unit is the person: neighbouring data sets differ by adding or removing one person, with all of their records.
"""

import math
import secrets
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from synthehr.errors import InputError

DEFAULT_DELTA = 1e-5
EPSILON_RANGE = (0.1, 50.0)  # in which the accountant is both quick and exact
_EPSILON_ERROR = 0.01  # that the accountant may make in a reported ε, and adds to it; a smaller one takes longer

# The search for a noise multiplier works on its logarithm.
_MIN_NOISE = 0.4  # the search stops going down once it is below this
_MAX_LOG_NOISE = 12  # a budget that needs more noise than this is refused
_STEP_UP = 1
_STEP_DOWN = 0.4
_SEARCH_TOLERANCE = 0.002
_FINAL_STEP_UP = 0.003


class SampledGaussian(NamedTuple):
    """The sampled Gaussian mechanism: `steps` noisy sums, in each of which a person takes part with chance `rate`.

    With the defaults it is one noisy sum over everyone.
    """

    noise: float  # the noise multiplier: a standard deviation, in units of the most that one person can add
    rate: float = 1.0
    steps: int = 1


def validate_budget(epsilon: float, delta: float = DEFAULT_DELTA) -> None:
    """Raise an InputError if ε or δ is outside the supported range, or is NaN."""
    lowest, highest = EPSILON_RANGE
    if not lowest <= epsilon <= highest:
        raise InputError(f"--epsilon must be a number from {lowest} to {highest:.0f}.")
    if not 1e-10 <= delta <= 1e-3:
        raise InputError("--delta must be a number from 1e-10 to 0.001.")


def secret_rng() -> np.random.Generator:
    """Return a random generator that is seeded by the operating system, for noise and for sampling people.

    Whoever knew the seed could subtract the noise, so it is never kept.
    """
    return np.random.default_rng(secrets.randbits(128))  # torch's CPU generator would keep only 32 of the bits


def epsilon_spent(mechanisms: Iterable[SampledGaussian], delta: float = DEFAULT_DELTA) -> float:
    """Return an upper bound on the ε of all these together, by opacus's PRV accountant (Gopi et al., 2021)."""
    used = tuple(mechanism for mechanism in mechanisms if mechanism.steps)
    return _epsilon_bound(used, delta, _EPSILON_ERROR) if used else 0.0


def calibrate_noise(
    epsilon: float, delta: float, rate: float = 1.0, steps: int = 1, besides: Sequence[SampledGaussian] = ()
) -> SampledGaussian:
    """Return the mechanism with the least noise that, together with those `besides` it, spends at most `epsilon`.

    A root search on a coarse, quick bound finds the noise. It is then raised until `epsilon_spent`'s own bound holds.
    """
    from scipy.optimize import brentq  # importing it takes half a second, which every training would pay

    def overspend(log_noise: float, error: float = min(0.1, epsilon / 40)) -> float:
        """Return by how much this noise would exceed `epsilon`, by an accountant that may be off by `error`."""
        bound = _epsilon_bound((*besides, SampledGaussian(math.exp(log_noise), rate, steps)), delta, error)
        # The bound includes its error, so swap that for the error which a reported ε includes.
        return bound - error + _EPSILON_ERROR - epsilon

    first_guess = max(1.0, 8 * rate * math.sqrt(steps) / epsilon)
    enough = math.log(first_guess)
    while overspend(enough) > 0:
        enough += _STEP_UP
        if enough > _MAX_LOG_NOISE:
            raise InputError(f"A budget of ε = {epsilon:g} is too small for this; raise --epsilon.")

    low, high = _bracket_from_above(overspend, enough)
    is_floor_enough = overspend(low) < 0
    log_noise = low if is_floor_enough else brentq(overspend, low, high, xtol=_SEARCH_TOLERANCE)
    while overspend(log_noise, _EPSILON_ERROR) > 0:
        log_noise += _FINAL_STEP_UP
    return SampledGaussian(math.exp(log_noise), rate, steps)


def _bracket_from_above(overspend: Callable[[float], float], high: float) -> tuple[float, float]:
    """Step down from `high`, a log noise that fits the budget, until one does not or the noise is below _MIN_NOISE.

    Returns the last two log noises that were tried, the lower one first.
    """
    low = high - _STEP_DOWN
    while overspend(low) < 0 and low > math.log(_MIN_NOISE):
        high = low
        low = low - _STEP_DOWN
    return low, high


@cache
def _epsilon_bound(mechanisms: tuple[SampledGaussian, ...], delta: float, error: float) -> float:
    """Ask opacus for an upper bound on the ε of these mechanisms together: its estimate plus `error`."""
    try:
        from opacus.accountants import PRVAccountant
    except ImportError:
        raise InputError("Differential privacy needs the `dp` extra: pip install '.[dp]'.") from None
    accountant = PRVAccountant()
    # Its history is a list of (noise multiplier, sample rate, steps), which is the order of our fields.
    accountant.load_state_dict({"mechanism": accountant.mechanism(), "history": list(mechanisms)})
    # It warns of log(0) at a rate of 1, and about the RDP orders with which it only sizes its grid.
    with warnings.catch_warnings(action="ignore"):
        return float(accountant.get_epsilon(delta, eps_error=error))

"""Compare the rate of something among members with its rate among non-members."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import stats

from synthehr.stats.interval import Interval
from synthehr.stats.roc import UNCORRECTED, WANTED_CHANCE

_DRAWS = 40_000  # more place a corrected bound more exactly, and take longer
_GROWTHS = (1.5, 2, 3, 5, 10, 20, 50, 100)  # coarse, so that advice does not give a small count away
_UNLUCKY = float(stats.norm.sf(stats.norm.isf(UNCORRECTED) + stats.norm.ppf(WANTED_CHANCE)))  # a bound after bad luck

Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Rate(NamedTuple):
    """A share, and the number of independent trials that would measure it as precisely (its effective sample size)."""

    share: float
    size: float


def difference(rate: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    return np.asarray(rate - baseline)


def odds_ratio(rate: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    return np.asarray(rate * (1 - baseline) / (baseline * (1 - rate)))


def attack_risk(rate: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Return anonymeter's risk: the excess over the baseline, as a share of the room that the baseline leaves."""
    return np.asarray((rate - baseline) / (1 - baseline))


@lru_cache(maxsize=16)
def _draws(rate: Rate, seed: int) -> np.ndarray:
    """Draw from a rate's posterior under Jeffreys's prior."""
    return np.random.default_rng(seed).beta(rate.share * rate.size + 0.5, (1 - rate.share) * rate.size + 0.5, _DRAWS)


def compare_rates(
    statistic: Statistic, rate: Rate, baseline: Rate, level: float, high: float = UNCORRECTED
) -> Interval:
    """Return a statistic of two rates, with a lower bound at the one-sided `level` and an upper one at `high`.

    The bounds are Jeffreys's, by seeded draws. Unlike a normal approximation, they stay wide when a rate is 0 or 1.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        value = statistic(np.array(rate.share), np.array(baseline.share))
        bounds = np.quantile(statistic(_draws(rate, 0), _draws(baseline, 1)), [level, 1 - high], method="nearest")
    return Interval(float(value), *map(float, bounds))


def growth_needed(statistic: Statistic, rate: Rate, baseline: Rate, bound: float) -> float:
    """Return how many times as many people would put the upper bound under `bound`, 19 times in 20 with no leak."""
    # Half a trial each way keeps a baseline of 0 or 1 from promising too much.
    share = (baseline.share * baseline.size + 0.5) / (baseline.size + 1)
    for growth in _GROWTHS:
        grown = Rate(share, growth * rate.size)
        grown_baseline = Rate(share, growth * baseline.size)
        if compare_rates(statistic, grown, grown_baseline, UNCORRECTED, high=_UNLUCKY).high < bound:
            break
    return growth


def stratified_rate(hits: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> Rate:
    """Return the weighted mean of the rates of strata that were sampled apart. Each array has an entry a stratum."""
    weights = weights / weights.sum()
    smoothed = (hits + 0.5) / (sizes + 1)  # a stratum of all hits or all misses is uncertain too
    variance = np.sum(weights**2 * smoothed * (1 - smoothed) / sizes)
    mean = weights @ smoothed
    return Rate(min(float(weights @ (hits / sizes)), 1.0), float(mean * (1 - mean) / variance))


def _design_effect(found: np.ndarray, held: np.ndarray) -> float:
    """Return how many of a person's items count as one independent trial, since they are often found together."""
    share = found.sum() / held.sum()
    if share in (0, 1):  # nothing shows how they vary, so assume that they all go together
        return float(np.sum(held**2) / held.sum())
    return max(float(np.sum((found - share * held) ** 2) / (share * (1 - share) * held.sum())), 1.0)


def clustered_rate(found: np.ndarray, held: np.ndarray, among: np.ndarray) -> Rate:
    """Return the share of some people's items that were found, with the person as the unit of sampling."""
    items = held[among].sum()
    if not items:
        return Rate(0.0, 0.0)
    effect = max(_design_effect(found, held), _design_effect(found[among], held[among]))
    return Rate(float(found[among].sum() / items), float(items / effect))

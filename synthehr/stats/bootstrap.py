"""95% intervals from resampling people."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import sparse

from synthehr.conventions import MIN_PEOPLE
from synthehr.stats.auc import auc

REPLICATES = 200  # more give steadier bounds, and take longer
GROUPS = 100  # of people, resampled in their place; more are closer to resampling people, and take longer
_AT_ONCE = 20  # replicates; bounds memory when there are many keys

Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of real and other means: (..., keys) twice -> (...)


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float


def _rounded(*numbers: float) -> Estimate:
    return Estimate(*(round(float(number), 6) for number in numbers))


def bootstrap_interval(
    statistic: Callable[..., float], *columns: np.ndarray, people: np.ndarray | None = None
) -> Estimate:
    """Return `statistic(*columns)` with a percentile interval. Rows with one value in `people` are drawn together.

    Resamples on which the statistic is NaN are left out.
    """
    rows = np.arange(len(columns[0]))
    rng = np.random.default_rng(0)
    distinct, person = np.unique(rows if people is None else people, return_inverse=True)
    values = []
    for _ in range(REPLICATES):
        times = np.bincount(rng.integers(len(distinct), size=len(distinct)), minlength=len(distinct))
        drawn = np.repeat(rows, times[person])
        values.append(statistic(*(column[drawn] for column in columns)))
    return _rounded(statistic(*columns), *np.nanquantile(values, [0.025, 0.975]))


def auc_gap(labels: np.ndarray, first: np.ndarray, second: np.ndarray, people: np.ndarray) -> Estimate:
    """Return the AUC of the first scores less that of the second, with a paired interval."""
    return bootstrap_interval(lambda y, a, b: auc(y, a) - auc(y, b), labels, first, second, people=people)


def has_enough_of_each_label(labels: np.ndarray, people: np.ndarray, least: int = MIN_PEOPLE) -> bool:
    """Say whether enough people have a true label, and enough a false one, to publish a figure."""
    return all(len(np.unique(people[side])) >= least for side in (labels, ~labels))


def random_groups(people: np.ndarray, groups: int = GROUPS) -> np.ndarray:
    """Give each row a group number at random, the same for all the rows of one person."""
    distinct, person = np.unique(people, return_inverse=True)
    return np.random.default_rng(0).permutation(len(distinct))[person] % groups


@dataclass(frozen=True)
class GroupTotals:
    """Per-patient amounts, summed within random groups of people.

    Resampling the groups stands in for resampling the people, at a cost that does not grow with the cohort.
    """

    sums: np.ndarray  # (groups, keys)
    patients: np.ndarray  # (groups,)

    @classmethod
    def of(cls, amounts: sparse.csr_array | np.ndarray, people: np.ndarray, chosen: np.ndarray) -> "GroupTotals":
        """Sum the `chosen` rows (a mask) of `amounts`, which has one row a patient."""
        rows = np.flatnonzero(chosen)
        groups = random_groups(people[rows])
        member = sparse.csr_array((np.ones(len(rows), np.float32), (groups, rows)), (groups.max() + 1, len(people)))
        sums = member @ amounts
        return cls((sums.toarray() if sparse.issparse(sums) else sums).astype(float), np.bincount(groups))

    def mean(self) -> np.ndarray:
        return self.sums.sum(0) / self.patients.sum()

    def weighted_means(self, weights: np.ndarray) -> np.ndarray:
        """Return the mean amounts of a patient, (replicates, keys), under weights of shape (replicates, groups)."""
        return weights @ self.sums / (weights @ self.patients)[:, None]


@cache
def _resamples(groups: int, side: int) -> list[np.ndarray]:
    """Return how often each group is drawn in each replicate. The two sides of a comparison draw independently."""
    times = np.random.default_rng(side).multinomial(groups, np.full(groups, 1 / groups), REPLICATES)
    return np.split(times.astype(float), REPLICATES // _AT_ONCE)


def bootstrap_comparison(
    statistic: Statistic, real: GroupTotals, other: GroupTotals, floor: float = -np.inf
) -> Estimate:
    """Return a statistic that is at most 1, with an interval from resampling both cohorts.

    Resampling adds noise, and noise only ever widens a distance, so the replicates are centred on the figure itself.
    """
    value = float(statistic(real.mean(), other.mean()))
    real_means = map(real.weighted_means, _resamples(len(real.patients), 0))
    other_means = map(other.weighted_means, _resamples(len(other.patients), 1))
    draws = list(map(statistic, real_means, other_means))
    low, middle, high = np.quantile(np.concatenate(draws), [0.025, 0.5, 0.975])
    return _rounded(value, max(value + low - middle, floor), min(value + high - middle, 1))


def statistic_at_size(statistic: Statistic, real: GroupTotals, other: GroupTotals, share: float) -> float:
    """Return what the statistic would be, on average, if `other` had only this share of its patients."""
    groups = len(other.patients)
    kept = np.arange(groups) < max(1, round(groups * share))
    weights = np.random.default_rng(0).permuted(np.tile(kept, (_AT_ONCE, 1)), axis=1).astype(float)
    return round(float(statistic(real.mean()[None], other.weighted_means(weights)).mean()), 6)

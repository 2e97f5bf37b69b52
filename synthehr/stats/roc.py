"""An attack's true-positive rate (TPR) at a fixed false-positive rate (FPR), with exact bounds.

A higher score always means "member". Where a function takes `least`, its result reveals no count under that.
"""

import numpy as np
from scipy import stats

from synthehr.stats.interval import Interval

UNCORRECTED = 0.025  # one side of a 95% interval
POWER = 0.8  # the chance of finding a leak of the size that a report calls detectable
WANTED_CHANCE = 0.95  # of a PASS with no leak at the advised size; higher asks for more people, lower wastes more runs
LOW_FPR = 0.01  # the false-positive rate at which the true-positive rate is judged


def true_positives(members: np.ndarray, non_members: np.ndarray, false_positives: np.ndarray) -> np.ndarray:
    """Count the members who outscore all but each given number of non-members."""
    descending = np.append(np.sort(non_members)[::-1], -np.inf)
    thresholds = descending[np.minimum(false_positives, len(non_members))]
    return len(members) - np.searchsorted(np.sort(members), thresholds, "right")


def most_false_positives(non_members: int, fpr: float) -> int:
    """Return how many non-members may, by bad luck, pass a threshold whose true false-positive rate is `fpr`."""
    return int(stats.binom.isf(UNCORRECTED / 2, non_members, fpr))


def tpr_upper_bound(hits: np.ndarray | int, members: int, least: int) -> np.ndarray:
    """Return the Clopper-Pearson upper bound of each rate, widened so that it reveals no count under `least`."""
    most = np.maximum(hits, least)
    enough_misses = most < members - max(least - 1, 0)
    return np.where(enough_misses, stats.beta.isf(UNCORRECTED / 2, most + 1, members - most), 1.0)


def _tied_positives(members: np.ndarray, non_members: np.ndarray, false_positives: int) -> int:
    """Count the members at the threshold itself whom an attacker would name by breaking ties at random."""
    if false_positives >= len(non_members):
        return 0
    threshold = np.sort(non_members)[-1 - false_positives]
    share = (false_positives + 1 - np.sum(non_members > threshold)) / (np.sum(non_members == threshold) + 1)
    return int(np.ceil(share * np.sum(members == threshold)))


def tpr_at(members: np.ndarray, non_members: np.ndarray, fpr: float, level: float, least: int = 0) -> Interval:
    """Return the true-positive rate at `fpr`, bounded for the luck of both samples (Clopper-Pearson).

    So that no figure reveals a count under `least`, such a count makes the rate NaN and widens the bounds.
    """
    total = len(members)
    negatives = len(non_members)
    # The fewest and the most false positives that a threshold with a true rate of `fpr` may have in this sample.
    strict = max(int(stats.binom.ppf(level / 2, negatives, fpr)) - 1, 0)
    lenient = most_false_positives(negatives, fpr)
    hits, fewest, most = true_positives(members, non_members, np.array([int(fpr * negatives), strict, lenient]))
    fewest = min(fewest, total - least) if fewest >= least else 0
    # Where even the strictest threshold may err more often than `fpr`, the attacker keeps a random part of its hits.
    kept = min(1.0, fpr / stats.beta.isf(level / 2, strict + 1, negatives - strict))
    low = kept * stats.beta.ppf(level / 2, fewest, total - fewest + 1) if fewest > 0 else 0.0
    high = tpr_upper_bound(most + _tied_positives(members, non_members, lenient), total, least)
    hidden = 0 < hits < least or 0 < total - hits < least
    return Interval(np.nan if hidden else float(hits / total), float(low), float(high))

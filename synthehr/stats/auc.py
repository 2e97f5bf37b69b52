"""The area under the ROC curve (AUC): the chance that a positive case outscores a negative one, a tie counting half.

This needs only numpy, so that training can use it too.
"""

import numpy as np


def _placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the share of `others` below each score, a tie counting half."""
    others = np.sort(others)
    below = np.searchsorted(others, scores, "left")
    at_or_below = np.searchsorted(others, scores, "right")
    return (below + at_or_below) / (2 * len(others))


def auc_of_groups(positive: np.ndarray, negative: np.ndarray) -> float:
    """Return the AUC of two groups' scores, or NaN if either group is empty."""
    if not (len(positive) and len(negative)):
        return np.nan
    return float(_placements(positive, negative).mean())


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the AUC of scores against Boolean labels, or NaN if the labels are all alike."""
    return auc_of_groups(scores[labels], scores[~labels])


def auc_with_error(members: np.ndarray, non_members: np.ndarray) -> tuple[float, float]:
    """Return the AUC and its standard error: DeLong's, or the error under no leak where that is larger.

    DeLong's estimate shrinks when a small sample separates by luck, which would raise false alarms.
    """
    above = _placements(members, non_members)
    below = _placements(non_members, members)
    delong_variance = above.var(ddof=1) / len(members) + below.var(ddof=1) / len(non_members)

    pooled = np.concatenate([members, non_members])
    no_leak_variance = _placements(pooled, pooled).var(ddof=1) * (1 / len(members) + 1 / len(non_members))
    return float(above.mean()), float(np.sqrt(max(delong_variance, no_leak_variance)))


def chance_error(positives: float, negatives: float) -> float:
    """Return the standard error of the AUC of random scores without ties, for groups of these sizes."""
    return float(np.sqrt((1 / positives + 1 / negatives) / 12))

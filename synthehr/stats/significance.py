"""One-sided tests of whether something is more common in one group than in another."""

import numpy as np
from scipy import stats


def excess_p(count: int, total: int, baseline: int, baseline_total: int) -> float:
    """Return the chance of so high a `count` if both samples share one rate (Fisher's exact test, one-sided)."""
    return float(stats.hypergeom.sf(count - 1, total + baseline_total, count + baseline, total))


def ratio_excess_p(found: np.ndarray, held: np.ndarray, is_member: np.ndarray) -> float:
    """Test whether members' items are found more often than non-members', with the person as the unit.

    This is the normal limit of a permutation test, so it compares the two groups as if they were of one size.
    """
    residuals = found - held * found.sum() / held.sum()
    variance = residuals.var(ddof=1) * is_member.sum() * (1 - is_member.mean())
    return float(stats.norm.sf(residuals[is_member].sum() / np.sqrt(variance))) if variance > 0 else 1.0

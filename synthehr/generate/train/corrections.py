"""Estimate the change of each bias that would close the gap between a sample and the data."""

import numpy as np
from scipy import sparse

from synthehr.generate.train.moments import MomentLayout, TargetMoments
from synthehr.timeline.vocab_arrays import SAME_INSTANT

_SLACK = 0.025


def _beyond_doubt(error: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Shrink errors, and drop those within one standard error (the non-negative garrote)."""
    return np.nan_to_num(error * (1 - variance / error**2).clip(min=0))


@np.errstate(all="ignore")
def estimate_corrections(
    sample: sparse.csr_array, wanted: TargetMoments, at: MomentLayout
) -> tuple[np.ndarray, np.ndarray]:
    """Return [outcomes, columns] twice: roughly the tilt that would close each gap, and how well it is known."""
    sums, squares = (amounts.sum(0).reshape(wanted.sums.shape) for amounts in (sample, sample.power(2)))
    (base, records), (real_base, _), (base_noise, _) = map(at.bases, (sums, wanted.sums, wanted.noise))
    got, aim = sums / base, wanted.sums / np.where(real_base > 3 * base_noise, real_base, np.nan)
    variance = (squares - sums**2 / records + 1) / base**2 * (1 + base / real_base) + (wanted.noise / real_base) ** 2

    # The few records that lack what nearly all have are nearly empty. Holding a code back in all would not make those.
    variance[:, at.has] += (_SLACK * got[:, at.has]) ** 2

    # How far a mean moves for a tilt of 1. A first event is a hazard, and a level carries over to later values.
    slope = (got + aim.clip(min=0)) / 2
    lacking = (1 - slope[:, at.has]).clip(min=0.05)
    slope[:, at.has] = -lacking * np.log(lacking)
    slope[:, at.goes_on] = (slope[:, at.goes_on] * (1 - slope[:, at.goes_on])).clip(min=0.02)
    slope[:, at.first], slope[:, at.level] = 1, 1.2 * np.sqrt(1 + sums[:, at.again] / sums[:, at.has])
    error, precision = ((aim - got) / slope).clip(-1, 1), slope**2 / variance
    known = wanted.usable & np.isfinite(error) & np.isfinite(precision) & (records >= 5)
    known[:, at.gap[SAME_INSTANT]] = False  # `goes_on` sets that
    error, precision = np.where(known, error, 0), np.where(known, precision, 0)
    shared = _beyond_doubt((error * precision).sum(0) / precision.sum(0), 1 / precision.sum(0))
    return shared + _beyond_doubt(error - shared, 1 / precision), precision

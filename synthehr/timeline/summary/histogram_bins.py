"""Fit bins to a series that is known only by its histograms, by fitting them to made-up values."""

from collections.abc import Sequence

import numpy as np

from synthehr.conventions import DAY, MIN_PEOPLE, MINUTE, POOLED_AGE
from synthehr.timeline.bins import GAP_BINS, PRECISION_SHARE, VALUE_BINS, Bins, fit_bins
from synthehr.timeline.clock import MAX_CLOCK
from synthehr.timeline.summary.summarise import GAP
from synthehr.timeline.summary.values import CELLS_PER_OCTAVE, Distribution
from synthehr.timeline.tokens import positions_within_runs

LARGEST_VALUE = 3e38  # about the largest float32

_RANGE_OF_KIND = {"age": (0, POOLED_AGE), "clock": (0, DAY // MINUTE - 1), GAP: (1, MAX_CLOCK)}
_WHOLE_NUMBER_KINDS = (GAP, "clock", "length")
_MAX_LENGTH_CELL_WIDTH = 3  # a length is an exponent, so a coarse cell would reach to absurd numbers of steps

# How many values are made up for a series. More follow the histogram more closely, and take longer to fit.
_VALUES_PER_CELL = 400  # on average
_MIN_VALUES = 2_000
_MAX_VALUES = 40_000
_MIN_VALUES_IN_A_CELL = 2 * MIN_PEOPLE  # each value counts as a person, so that any cell can have a bin of its own

# A histogram with few cells has no detail for many bins to keep.
_BASE_BINS = 8
_BINS_PER_CELL = 2

# Finer cells show where a coarse cell's values lie if there are this many of them, with this share of the count.
_MIN_FINER_CELLS = 3
_MIN_FINER_SHARE = 1 / 4
_MARGIN = 1 / 4  # how far a coarse cell may then reach beyond them, as a share of their range


def fit_bins_to_histograms(
    kind: str, histograms: Sequence[Distribution], ceiling: float = LARGEST_VALUE
) -> Bins | None:
    """Return bins for one series, given its histogram from each summary that has one, or None if there is no cell.

    `kind` is an entry's kind, or GAP. `ceiling` is the highest value that a MEDS code may have.
    """
    cells = np.array([cell for histogram in histograms for cell in histogram.cells])
    if not len(cells):
        return None
    limits = _RANGE_OF_KIND.get(kind, (-LARGEST_VALUE, ceiling))
    level, low, high, count = cells.T
    low = low.clip(*limits)
    high = high.clip(*limits)
    if kind == "length":
        high = np.minimum(high, low + _MAX_LENGTH_CELL_WIDTH)
    _narrow_coarse_cells(level, low, high, count)

    values, cell = _spread_through_cells(low, high, count)
    precision = _precision(histograms, values)
    if kind in _WHOLE_NUMBER_KINDS:
        precision = max(precision, 1)
    if precision > 0:  # zero stands for a precision too fine to count
        is_interval = (low < high)[cell]
        values = np.where(is_interval, np.round(values / precision) * precision, values)
    bins = GAP_BINS if kind == GAP else min(VALUE_BINS, _BASE_BINS + _BINS_PER_CELL * len(cells))
    return fit_bins(values.clip(*limits), person=np.arange(len(values)), count=bins)


def _narrow_coarse_cells(level: np.ndarray, low: np.ndarray, high: np.ndarray, count: np.ndarray) -> None:
    """Shrink each coarse cell, in place, to a little more than the range of the finer cells, if it overlaps that.

    A pH that falls in the cell from 4 to 16 is near 7.4 like the others, not 15.
    """
    for coarse in CELLS_PER_OCTAVE:
        is_finer = level < coarse
        if is_finer.sum() < _MIN_FINER_CELLS or count[is_finer].sum() < _MIN_FINER_SHARE * count.sum():
            continue
        finer_low = low[is_finer].min()
        finer_high = high[is_finer].max()
        margin = _MARGIN * (finer_high - finer_low)
        lowest = finer_low - margin
        highest = finer_high + margin
        overlaps = (level == coarse) & (low < highest) & (high > lowest)
        low[overlaps] = low[overlaps].clip(min=lowest)
        high[overlaps] = high[overlaps].clip(max=highest)


def _spread_through_cells(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make up values, evenly spaced through each cell and in proportion to its count. Returns them and their cells."""
    total = np.clip(_VALUES_PER_CELL * len(count), _MIN_VALUES, _MAX_VALUES)
    sizes = (count / count.sum() * total).astype(int).clip(min=_MIN_VALUES_IN_A_CELL)
    cell = np.repeat(np.arange(len(count)), sizes)
    fraction_of_cell = (positions_within_runs(sizes) + 0.5) / sizes[cell]
    return low[cell] + fraction_of_cell * (high - low)[cell], cell


def _precision(histograms: Sequence[Distribution], values: np.ndarray) -> float:
    """Return the coarsest precision that most values are at. If none was counted, give the median three digits."""
    coarsest_first = sorted((step for histogram in histograms for step in histogram.steps), reverse=True)
    if not coarsest_first:
        leading_digit = np.floor(np.log10(np.median(np.abs(values)) + 1e-30))
        return float(10 ** (leading_digit - 2))
    at_or_coarser = np.cumsum([count for _, count in coarsest_first])
    precision, _ = coarsest_first[int(np.searchsorted(at_or_coarser, PRECISION_SHARE * at_or_coarser[-1]))]
    return precision

"""Look up values' bins, and draw values from bins, for many series at once."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import logit

from synthehr.timeline.bins import Bins, first_multiple
from synthehr.timeline.tokens import run_starts
from synthehr.timeline.vocab_arrays import LOGISTIC_SPREAD

_MAX_SCORE = 30.0  # stands in for the infinite quantile score at each end of a series
_MAGNITUDE_BITS = 0x7FFFFFFF  # all of a float32 but its sign


class BinTable:
    """The bins of many series under one numbering, which starts at `first`. A series' number is its place in the list.

    Each bin is a mixture of components: one for each of its common values, and one for its uniform density over the
    multiples of its precision.

    A quantile score is the logit of a value's quantile in its series, divided by LOGISTIC_SPREAD. The model draws
    scores from logistic distributions, whose tails would give far too many extreme values on a normal scale.
    """

    # These are all [bins], and indexed by a bin's number minus `first`.
    series: np.ndarray  # the bin's series, ascending
    low: np.ndarray  # the quantile score of the bin's lower edge
    middle: np.ndarray  # of its median
    high: np.ndarray  # of its upper edge
    tie_chance: np.ndarray  # the chance that two draws from the bin are equal

    def __init__(self, all_bins: Sequence[Bins | None], first: int) -> None:
        self.first = first
        series_numbers = np.array([number for number, bins in enumerate(all_bins) if bins], dtype=np.int64)
        present = [bins for bins in all_bins if bins]
        self.series = np.repeat(series_numbers, [len(bins.smooth) for bins in present])
        is_lowest = np.diff(self.series, prepend=-1) != 0  # the first bin of its series

        # A series' lowest bin also takes every value below it.
        lower_edges = _flatten(bins.edges[:-1] for bins in present)
        upper_edges = _flatten(bins.edges[1:] for bins in present)
        self._search_keys = _sort_keys(self.series, np.where(is_lowest, -np.inf, lower_edges))

        # A bin's density is uniform over `_multiples` consecutive multiples of its precision.
        self._precision = _flatten(bins.steps for bins in present)
        self._first_multiple = first_multiple(lower_edges, self._precision)
        self._multiples = np.maximum(first_multiple(upper_edges, self._precision) - self._first_multiple, 1)

        self._component_value, component_bin, component_share = self._components(series_numbers, present)
        bin_share = np.bincount(component_bin, weights=component_share, minlength=len(self.series))
        self._component_chance = component_share / bin_share[component_bin]
        self._component_start = _interval_starts(component_bin, self._component_chance)

        distinct_draws = np.where(np.isnan(self._component_value), self._multiples[component_bin], 1)
        component_ties = self._component_chance**2 / distinct_draws
        self.tie_chance = np.bincount(component_bin, weights=component_ties, minlength=len(self.series))
        self.low, self.middle, self.high = _quantile_scores(self.series, is_lowest, bin_share)

    def _components(
        self, series_numbers: np.ndarray, present: Sequence[Bins]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each component's value (NaN for a density), its bin counted from 0, and its share of its series.

        Components are sorted by bin, and those with no share are left out.
        """
        common = _flatten(bins.common for bins in present)
        common_series = np.repeat(series_numbers, [len(bins.common) for bins in present])
        bin_count = len(self.series)
        value = np.concatenate([common, np.full(bin_count, np.nan)])
        bin = np.concatenate([self.locate(common_series, common) - self.first, np.arange(bin_count)])
        share = np.concatenate([_flatten(bins.shares for bins in present), _flatten(bins.smooth for bins in present)])
        order = np.argsort(bin, kind="stable")
        order = order[share[order] > 0]
        return value[order], bin[order], share[order]

    def locate(self, series: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the number of the bin that each value falls in, within its own series."""
        return np.searchsorted(self._search_keys, _sort_keys(series, values), "right") - 1 + self.first

    def draw(self, bin: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Draw a value from each bin by inverse transform sampling. `uniform` has one number in [0, 1) for each."""
        bin = bin - self.first
        point = bin + uniform * (1 - 1e-9)  # the factor keeps rounding from reaching the next bin
        component = np.searchsorted(self._component_start, point, "right") - 1
        values = self._component_value[component]

        # Where the component is a density, the point's place within it picks one of the multiples.
        rows = np.flatnonzero(np.isnan(values))
        bin = bin[rows]
        component = component[rows]
        place = (point[rows] - self._component_start[component]) / self._component_chance[component]
        multiple = self._first_multiple[bin] + np.floor(place.clip(0, 1 - 1e-12) * self._multiples[bin])
        values[rows] = multiple * self._precision[bin]
        return values


def _flatten(lists: Iterable[Sequence[float]]) -> np.ndarray:
    return np.array([number for numbers in lists for number in numbers], dtype=np.float64)


def _sort_keys(series: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort like the pairs (series, value as a float32), so that one search serves all series."""
    floats = values.astype(np.float32) + np.float32(0)  # adding 0 turns -0.0 into 0.0
    bits = floats.view(np.int32).astype(np.int64)
    # Read as integers, negative floats sort backwards. Flipping their magnitude's bits puts them in order.
    flip_if_negative = (bits >> 31) & _MAGNITUDE_BITS
    return (series.astype(np.int64) << 32) + (bits ^ flip_if_negative)


def _interval_starts(component_bin: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """Divide the interval [b, b + 1) among the components of each bin b by their chances, and return their starts."""
    starts = run_starts(chance)
    first_of_bin = np.searchsorted(component_bin, component_bin)
    return starts + (component_bin - starts[first_of_bin])


def _quantile_scores(
    series: np.ndarray, is_lowest: np.ndarray, bin_share: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the quantile scores of each bin's lower edge, median and upper edge."""
    share_below = run_starts(bin_share)
    share_below -= share_below[is_lowest][np.cumsum(is_lowest) - 1]  # start again from zero in each series
    series_total = np.bincount(series, weights=bin_share)[series] if len(bin_share) else bin_share

    def score_at(fraction_of_bin: float) -> np.ndarray:
        quantile = ((share_below + fraction_of_bin * bin_share) / series_total).clip(0, 1)
        return (logit(quantile) / LOGISTIC_SPREAD).clip(-_MAX_SCORE, _MAX_SCORE)

    high = score_at(1)
    is_highest = np.roll(is_lowest, -1)
    high[is_highest] = _MAX_SCORE  # rounding may leave the last quantile just under 1
    return score_at(0), score_at(0.5), high

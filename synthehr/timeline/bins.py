"""Fit bins to one series of numbers, such as a code's values.

A table of real values would leak the rare ones, and snapping to common values is easy to spot. So a bin keeps the
values that many people share, and stands in for the rest with a uniform density at the source's precision.
Values and edges are float32 throughout, as in MEDS.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from synthehr.conventions import MIN_PEOPLE

# About how many bins a series gets. More keep finer detail, but each rests on fewer people.
VALUE_BINS = 128
GAP_BINS = 24

# The precisions that a source may record numbers at, coarsest first. A value is at a precision if it is a multiple.
PRECISIONS = (1000.0, 100.0, 10.0, 5.0, *(10.0**-power for power in range(13)))
PRECISION_SHARE = 0.9  # a set of values has the coarsest precision that this share of them are at

_OWN_BIN_SHARE = 0.005  # a common value with this share of the series gets a bin to itself
_MAX_TAIL_SHARE = 0.4  # caps the outermost quantiles of a tiny series, so that they do not cross at the median
_LIMIT_TOLERANCE = 5  # a series' limit is rounded to a unit at least this many times smaller than it and its range
_QUICK_CHECK_ROWS = 200  # a bin's first rows nearly always hold enough people, which saves counting them all


@dataclass(frozen=True)
class Bins:
    """The bins of one series. `smooth` and `shares` together sum to 1. The fields are keys of tokenizer.json."""

    edges: list[float]  # bin i is [edges[i], edges[i + 1]); numbers beyond the ends count to the outer bins
    smooth: list[float]  # for each bin, the share of the series that its uniform density stands in for
    steps: list[float]  # for each bin, the precision of that density
    common: list[float]  # the values that enough people share, ascending
    shares: list[float]  # for each common value, its share of the series


@dataclass(frozen=True)
class _SortedSeries:
    """A series sorted by value, with the counts of its distinct values."""

    values: np.ndarray  # [events] ascending
    person: np.ndarray  # [events] whose value it is
    distinct: np.ndarray  # [distinct] ascending
    events: np.ndarray  # [distinct] how often each occurs
    people: np.ndarray  # [distinct] how many people have each
    min_people: int

    @property
    def is_common(self) -> np.ndarray:
        return self.people >= self.min_people


def fit_bins(
    values: np.ndarray,
    person: np.ndarray,
    count: int,
    inner_edges: np.ndarray | None = None,
    means: bool = False,
    min_people: int = MIN_PEOPLE,
) -> Bins:
    """Fit about `count` bins, finer in the tails, or start from the given `inner_edges`.

    `person` says whose each value is. Every bin and every stored value rests on `min_people` people, so at least that
    many must have a value. With `means`, each bin decodes to its mean, as in the published scheme.
    """
    series = _sort_series(values, person, min_people)
    low, high = _trimmed_range(series)
    if inner_edges is None:
        inner_edges = _propose_edges(series, low, high, count)
    inner_edges = np.unique(inner_edges.astype(np.float32))
    in_range = (inner_edges > low) & (inner_edges <= high)
    inner_edges = _merge_small_bins(series, inner_edges[in_range])
    edges = np.concatenate([[low], inner_edges, _just_above(np.array([high]))]).astype(np.float32)
    bin_of_distinct = np.searchsorted(inner_edges, series.distinct, "right")
    if means:
        return _bins_of_means(series, edges, bin_of_distinct, low, high)
    return _bins_of_densities(series, edges, bin_of_distinct)


def first_multiple(edge: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Return the least whole k for which k * precision, as a float32, is not below the edge."""
    k = np.ceil(edge / precision)
    previous_rounds_up = ((k - 1) * precision).astype(np.float32) >= edge
    return np.where(previous_rounds_up, k - 1, k)


def _sort_series(values: np.ndarray, person: np.ndarray, min_people: int) -> _SortedSeries:
    values = values.astype(np.float32)
    order = np.lexsort((person, values))
    values = values[order]
    person = person[order]
    new_value = np.concatenate([[True], values[1:] != values[:-1]])
    new_person = np.diff(person, prepend=person[0]) != 0
    first_rows = np.flatnonzero(new_value)
    return _SortedSeries(
        values=values,
        person=person,
        distinct=values[first_rows],
        events=np.diff(first_rows, append=len(values)),
        people=np.add.reduceat(new_value | new_person, first_rows, dtype=np.int64),
        min_people=min_people,
    )


def _just_above(values: np.ndarray) -> np.ndarray:
    """Return the next float32 after each value."""
    return np.nextafter(values.astype(np.float32), np.float32(np.inf))


def _round_within(values: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Round to the largest power of ten within `tolerance`, so that an edge gives away no one's exact value."""
    unit = 10 ** np.floor(np.log10(np.maximum(tolerance, 1e-30)))
    return (np.round(values / unit) * unit).astype(np.float32)


def _first_row_of_each_person(person: np.ndarray) -> np.ndarray:
    """Return the rows at which a person appears for the first time, ascending."""
    _, rows = np.unique(person, return_index=True)
    return np.sort(rows)


def _trimmed_range(series: _SortedSeries) -> tuple[np.float32, np.float32]:
    """Return the lowest and highest value that the bins cover, leaving out the most extreme people on each side.

    That is `min_people` - 1 people a side, or a quarter of all if that is fewer. A limit is rounded unless it is a
    common value, and the range always reaches the outermost common values.
    """
    from_below = _first_row_of_each_person(series.person)
    from_above = _first_row_of_each_person(series.person[::-1])
    left_out = min(series.min_people - 1, len(from_below) // 4)
    limits = np.array([series.values[from_below[left_out]], series.values[::-1][from_above[left_out]]], np.float64)

    width = limits[1] - limits[0]
    scale = np.minimum(np.abs(limits), width) if width > 0 else np.abs(limits)
    rounded = _round_within(limits, scale / _LIMIT_TOLERANCE)
    common = series.distinct[series.is_common]
    low, high = np.where(np.isin(limits.astype(np.float32), common), limits, rounded).astype(np.float32)
    return min([low, high, *common[:1]]), max([low, high, *common[-1:]])


def _propose_edges(series: _SortedSeries, low: np.float32, high: np.float32, count: int) -> np.ndarray:
    """Return candidate inner edges, unsorted: rounded quantiles, and a pair around each very frequent value.

    The quantiles are evenly spaced in normal scores, which makes the bins in the tails hold fewer values.
    """
    size = len(series.values)
    count = min(count, 2 + size // series.min_people)
    tail_share = min(series.min_people / size, _MAX_TAIL_SHARE)
    outermost_score = -ndtri(tail_share)
    probabilities = ndtr(np.linspace(-outermost_score, outermost_score, count))
    quantiles = series.values[(probabilities * size).astype(int)].astype(np.float64)
    quantiles = np.unique(np.concatenate([[low, high], quantiles]))

    spacing = np.diff(quantiles)
    to_nearest_neighbour = np.minimum(spacing[1:], spacing[:-1])
    rounded = _round_within(quantiles[1:-1], to_nearest_neighbour * 2)
    frequent = series.distinct[series.is_common & (series.events >= _OWN_BIN_SHARE * size)]
    return np.concatenate([rounded, frequent, _just_above(frequent)])


def _merge_small_bins(series: _SortedSeries, inner_edges: np.ndarray) -> np.ndarray:
    """Drop inner edges, from the lowest up, until every bin holds the values of `min_people` people."""

    def has_enough_people(start: int, stop: int) -> bool:
        return len(set(series.person[start:stop].tolist())) >= series.min_people

    kept = []
    start = 0
    for edge, stop in zip(inner_edges, np.searchsorted(series.values, inner_edges), strict=True):
        if has_enough_people(start, min(stop, start + _QUICK_CHECK_ROWS)) or has_enough_people(start, stop):
            kept.append(edge)
            start = stop
    if len(np.unique(series.person[start:])) < series.min_people:  # the top bin joins the one below it
        kept = kept[:-1]
    return np.array(kept, dtype=np.float32)


def _bins_of_means(
    series: _SortedSeries, edges: np.ndarray, bin_of_distinct: np.ndarray, low: np.float32, high: np.float32
) -> Bins:
    """Return bins that have no density, and one stored value each: the mean of their values within the range."""
    sizes = np.bincount(bin_of_distinct, weights=series.events)
    sums = np.bincount(bin_of_distinct, weights=series.events * series.distinct.clip(low, high).astype(np.float64))
    return Bins(
        edges=edges.tolist(),
        smooth=[0.0] * len(sizes),
        steps=[1.0] * len(sizes),
        common=(sums / sizes).tolist(),
        shares=(sizes / len(series.values)).tolist(),
    )


def _bins_of_densities(series: _SortedSeries, edges: np.ndarray, bin_of_distinct: np.ndarray) -> Bins:
    """Return bins that store the common values, and give the rare values' share to a uniform density."""
    size = len(series.values)
    is_common = series.is_common
    rare_events = np.where(is_common, 0, series.events)
    return Bins(
        edges=edges.tolist(),
        smooth=(np.bincount(bin_of_distinct, weights=rare_events, minlength=len(edges) - 1) / size).tolist(),
        steps=_precision_of_bins(series, edges, bin_of_distinct).tolist(),
        common=series.distinct[is_common].tolist(),
        shares=(series.events[is_common] / size).tolist(),
    )


def _precision_of_bins(series: _SortedSeries, edges: np.ndarray, bin_of_distinct: np.ndarray) -> np.ndarray:
    """Return for each bin the coarsest precision that most of its rare values are at, and that has a multiple in it.

    A value counts once for each person who has it. A series with too few rare values is judged by all its values.
    """
    rare_people = np.where(series.is_common, 0, series.people)
    weights = rare_people if rare_people.sum() >= series.min_people else series.people
    precisions = np.array(PRECISIONS)
    distinct = series.distinct[:, None]
    is_multiple = (np.round(distinct / precisions) * precisions).astype(np.float32) == distinct

    counts = np.zeros((len(edges) - 1, len(precisions)))  # [bins, precisions]
    np.add.at(counts, bin_of_distinct, is_multiple * weights[:, None])
    totals = np.bincount(bin_of_distinct, weights=weights, minlength=len(counts))[:, None]
    # Shrink each bin's shares towards those of the whole series, so that a few odd values cannot set a precision.
    pseudo_counts = series.min_people * counts.sum(0) / totals.sum()
    shares = (counts + pseudo_counts) / (totals + series.min_people)

    first_multiples = first_multiple(edges[:, None].astype(np.float64), precisions)
    has_a_multiple = np.diff(first_multiples, axis=0) > 0
    usable = (shares >= PRECISION_SHARE) & has_a_multiple
    finest = len(precisions) - 1
    return precisions[np.where(usable.any(1), usable.argmax(1), finest)]

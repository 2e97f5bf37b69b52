"""Bins for one series of numbers, and what to draw inside each.

A table of real values would leak the rare ones, and snapping to common values is easy to spot. So a bin keeps the
values that many people share, and stands in for the rest with an even density at the source's precision.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logit, ndtr, ndtri

from synthehr.conventions import MIN_PEOPLE
from synthehr.timeline.vocab_arrays import LOGISTIC_SPREAD

_STEPS = np.array([1000, 100, 10, 5, *(10.0**-power for power in range(13))])
_OWN_BIN_SHARE = 0.005  # a common value this frequent gets a bin to itself
_STEP_SHARE = 0.9
_MAX_SCORE = 30.0


@dataclass(frozen=True)
class Bins:
    edges: list[float]  # bin i is [edges[i], edges[i + 1]); numbers beyond the ends count to the outer bins
    smooth: list[float]  # one a bin: the share of the series that its density stands in for
    steps: list[float]  # one a bin: the precision of that density
    common: list[float]  # ascending
    shares: list[float]  # one a common value


def _above(values: np.ndarray) -> np.ndarray:
    return np.nextafter(values.astype(np.float32), np.float32(np.inf))


def _rounded(values: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Round to the power of ten that fits in `room`, so that an edge tells no one's exact value."""
    unit = 10 ** np.floor(np.log10(np.maximum(room, 1e-30)))
    return (np.round(values / unit) * unit).astype(np.float32)


def _first_multiple(edge: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return the least k for which k * step, as a float32, is not below the edge."""
    k = np.ceil(edge / step)
    return k - (((k - 1) * step).astype(np.float32) >= edge)


def _limits(
    values: np.ndarray, people: np.ndarray, common: np.ndarray, min_people: int
) -> tuple[np.float32, np.float32]:
    """Return a range that leaves out the most extreme people on each side."""
    lowest = np.sort(np.unique(people, return_index=True)[1])
    highest = np.sort(np.unique(people[::-1], return_index=True)[1])
    depth = min(min_people - 1, len(lowest) // 4)
    ends = np.array([values[lowest[depth]], values[::-1][highest[depth]]], dtype=np.float64)
    room = np.minimum(np.abs(ends), ends[1] - ends[0]) / 5 if ends[1] > ends[0] else np.abs(ends) / 5
    low, high = np.where(np.isin(ends.astype(np.float32), common), ends, _rounded(ends, room)).astype(np.float32)
    return min([low, high, *common[:1]]), max([low, high, *common[-1:]])


def _merged(inner: np.ndarray, values: np.ndarray, people: np.ndarray, min_people: int) -> np.ndarray:
    """Drop edges until every bin holds enough people."""
    kept, first = [], 0
    for edge, cut in zip(inner, np.searchsorted(values, inner), strict=True):
        if any(len(set(people[first:stop].tolist())) >= min_people for stop in (min(cut, first + 200), cut)):
            kept.append(edge)
            first = cut
    return np.array(kept if len(np.unique(people[first:])) >= min_people else kept[:-1], dtype=np.float32)


def _precisions(
    distinct: np.ndarray, weights: np.ndarray, bin: np.ndarray, edges: np.ndarray, min_people: int
) -> np.ndarray:
    """Return each bin's coarsest step that most of its values, by `weights`, are multiples of."""
    exact = (np.round(distinct[:, None] / _STEPS) * _STEPS).astype(np.float32) == distinct[:, None]
    counts = np.zeros((len(edges) - 1, len(_STEPS)))
    np.add.at(counts, bin, exact * weights[:, None])
    totals = np.bincount(bin, weights, len(counts))[:, None]
    # The series as a whole counts for a bin's worth of values, so a few odd ones cannot set a precision.
    shares = (counts + min_people * counts.sum(0) / totals.sum()) / (totals + min_people)
    multiples = _first_multiple(edges[:, None].astype(np.float64), _STEPS)
    usable = (shares >= _STEP_SHARE) & (np.diff(multiples, axis=0) > 0)
    return _STEPS[np.where(usable.any(1), usable.argmax(1), len(_STEPS) - 1)]


def fit_bins(
    values: np.ndarray,
    people: np.ndarray,
    count: int,
    inner: np.ndarray | None = None,
    means: bool = False,
    min_people: int = MIN_PEOPLE,
) -> Bins:
    """Fit about `count` bins, finer in the tails, or use the `inner` edges. `means` decodes a bin to its mean.

    Every bin and every remembered value rests on `min_people` people, so at least that many must have a value.
    """
    order = np.lexsort((people, values.astype(np.float32)))
    values, people = values[order].astype(np.float32), people[order]
    opens = np.concatenate([[True], values[1:] != values[:-1]])
    firsts = np.flatnonzero(opens)
    distinct, events = values[firsts], np.diff(firsts, append=len(values))
    holders = np.add.reduceat(opens | (np.diff(people, prepend=people[0]) != 0), firsts, dtype=np.int64)
    is_common = holders >= min_people
    low, high = _limits(values, people, distinct[is_common], min_people)

    if inner is None:
        count = min(count, 2 + len(values) // min_people)
        reach = -ndtri(min(min_people / len(values), 0.4))
        quantiles = values[(ndtr(np.linspace(-reach, reach, count)) * len(values)).astype(int)].astype(np.float64)
        quantiles = np.unique(np.concatenate([[low, high], quantiles]))
        own = distinct[is_common & (events >= _OWN_BIN_SHARE * len(values))]
        room = np.minimum(np.diff(quantiles)[1:], np.diff(quantiles)[:-1]) * 2
        inner = np.concatenate([_rounded(quantiles[1:-1], room), own, _above(own)])
    inner = np.unique(inner.astype(np.float32))
    inner = _merged(inner[(inner > low) & (inner <= high)], values, people, min_people)
    edges = np.concatenate([[low], inner, _above(np.array([high]))]).astype(np.float32)
    bin = np.searchsorted(inner, distinct, "right")

    if means:
        sizes = np.bincount(bin, events)
        middles = np.bincount(bin, events * distinct.clip(low, high).astype(np.float64)) / sizes
        nothing = [0.0] * len(sizes)
        return Bins(edges.tolist(), nothing, [1.0] * len(sizes), middles.tolist(), (sizes / len(values)).tolist())
    rare = holders * ~is_common
    return Bins(
        edges=edges.tolist(),
        smooth=(np.bincount(bin, events * ~is_common, len(edges) - 1) / len(values)).tolist(),
        steps=_precisions(distinct, rare if rare.sum() >= min_people else holders, bin, edges, min_people).tolist(),
        common=distinct[is_common].tolist(),
        shares=(events[is_common] / len(values)).tolist(),
    )


def _keys(series: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return integers that sort like (series, value)."""
    bits = (values.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)  # adding 0 turns -0.0 into 0.0
    return (series.astype(np.int64) << 32) + (bits ^ (bits >> 31) & 0x7FFFFFFF)


class BinTable:
    """The bins of many series under one numbering, which starts at `first`."""

    def __init__(self, all_bins: Sequence[Bins | None], first: int) -> None:
        present = [(index, bins) for index, bins in enumerate(all_bins) if bins]

        def column(pick: str, part: slice = slice(None)) -> np.ndarray:
            return np.array([number for _, bins in present for number in getattr(bins, pick)[part]], dtype=np.float64)

        self.first, owners = first, np.array([index for index, _ in present], dtype=np.int64)
        self.series = np.repeat(owners, [len(bins.smooth) for _, bins in present])
        opens = np.diff(self.series, prepend=-1) != 0
        lows, self._steps, smooth = column("edges", slice(-1)), column("steps"), column("smooth")
        self._keys = _keys(self.series, np.where(opens, -np.inf, lows))
        self._from = _first_multiple(lows, self._steps)
        self._choices = np.maximum(_first_multiple(column("edges", slice(1, None)), self._steps) - self._from, 1)

        # An atom is a common value, or (as NaN) a bin's density.
        common = column("common")
        bin = self.locate(np.repeat(owners, [len(bins.common) for _, bins in present]), common) - first
        bin = np.concatenate([bin, np.arange(len(smooth))])
        atoms, shares = np.concatenate([common, smooth * np.nan]), np.concatenate([column("shares"), smooth])
        order = np.argsort(bin, kind="stable")
        order = order[shares[order] > 0]
        self._atoms, bin, shares = atoms[order], bin[order], shares[order]
        mass = np.bincount(bin, shares, len(smooth))
        self._widths = shares / mass[bin]
        self._starts = np.cumsum(self._widths) - self._widths
        self._starts += bin - self._starts[np.searchsorted(bin, bin)]
        spread = np.where(np.isnan(self._atoms), self._choices[bin], 1)
        self.ties = np.bincount(bin, self._widths**2 / spread, len(smooth))

        below = np.cumsum(mass) - mass
        below -= below[opens][np.cumsum(opens) - 1]
        total = np.bincount(self.series, mass)[self.series] if len(mass) else mass
        # The model draws scores from logistics. On a normal scale their tails would give far too many extreme values.
        scores = (logit(((below + part * mass) / total).clip(0, 1)) / LOGISTIC_SPREAD for part in (0, 0.5, 1))
        self.low, self.middle, self.high = (score.clip(-_MAX_SCORE, _MAX_SCORE) for score in scores)
        self.high[np.roll(opens, -1)] = _MAX_SCORE

    def locate(self, series: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._keys, _keys(series, values), "right") - 1 + self.first

    def draw(self, bin: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Turn numbers in [0, 1) into values inside the bins."""
        bin = bin - self.first
        point = bin + uniform * (1 - 1e-9)
        atom = np.searchsorted(self._starts, point, "right") - 1
        values = self._atoms[atom]
        smooth = np.flatnonzero(np.isnan(values))
        bin, atom = bin[smooth], atom[smooth]
        within = ((point[smooth] - self._starts[atom]) / self._widths[atom]).clip(0, 1 - 1e-12)
        values[smooth] = (self._from[bin] + np.floor(within * self._choices[bin])) * self._steps[bin]
        return values

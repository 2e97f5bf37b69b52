"""The histograms that a report shows: with round edges, and without any bin that few training people fall in."""

import numpy as np

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.metrics.ks import QUANTITIES
from synthehr.fidelity.metrics.r2 import shares
from synthehr.fidelity.patient_arrays import Observations, PatientArrays, distinct_people
from synthehr.fidelity.result import Histogram, rounded_count

MAX_DRAWN_CODES = 12
ROUND_NUMBERS = np.outer(10.0 ** np.arange(-2, 8), [1, 1.5, 2, 3, 5, 7]).ravel().round(4)  # on a logarithmic scale
_TARGET_BINS = 24
_MIN_RELATIVE_WIDTH = 1e-5  # of a bin, against the values in it; they are stored in single precision

# For each KS figure that gets a histogram: its title and its edges.
_RECORD_HISTOGRAMS = {
    "events_ks": ("Events in a record", ROUND_NUMBERS),
    "span_ks": ("Duration of a record (hours)", ROUND_NUMBERS),
    "gap_ks": ("Gap between events (hours)", ROUND_NUMBERS),
    "age_ks": ("Age at the start (years)", np.arange(0.0, 100, 5)),
    "start_hour_ks": ("Hour of day at the start", np.arange(25.0)),
}


def _round_edges(values: np.ndarray) -> np.ndarray:
    """Return evenly spaced edges that cover the middle 98% of the values, at 1, 2 or 5 times a power of ten apart."""
    low, high = np.quantile(values, [0.01, 0.99])
    min_width = max((high - low) / _TARGET_BINS, _MIN_RELATIVE_WIDTH * abs(high)) or 1
    all_whole_numbers = (values == values.round()).all()
    if all_whole_numbers:
        min_width = max(min_width, 1)
    power = 10 ** np.floor(np.log10(min_width))
    width = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_width)
    edges = width * np.arange(low // width - 1, high // width + 3)  # with a spare bin at each end
    edges = np.array([float(f"{edge:.9g}") for edge in edges])  # 0.7, not 0.7000000000000001
    return edges[np.abs(edges) < np.finfo(np.float32).max]


def _bin_indices(edges: np.ndarray, observed: Observations) -> np.ndarray:
    """Return how many of the edges are at or below each value: 0 before the first bin, and 1 in it."""
    # Values are stored in single precision, and 0.7 has to fall in the bin that starts at 0.7.
    return np.searchsorted(edges.astype(np.float32), observed.value.astype(np.float32), "right")


def histogram(
    name: str, edges: np.ndarray, real: Observations, synthetic: Observations, people: np.ndarray
) -> Histogram | None:
    """Return both cohorts' shares of each bin, hiding any bin of too few real people; None if all would be hidden.

    The shares are of the shown bins alone, so that a hidden one cannot be had by subtraction.
    """
    real_bins = _bin_indices(edges, real)
    people_in_bin = np.array([distinct_people(real.row[real_bins == index], people) for index in range(1, len(edges))])
    shown = people_in_bin >= MIN_PEOPLE
    if not shown.any():
        return None
    first, last = np.flatnonzero(shown)[[0, -1]]

    def counts_between_edges(bins: np.ndarray) -> np.ndarray:
        return np.bincount(bins, minlength=len(edges) + 1)[1:-1]

    def heights(counts: np.ndarray) -> list[float | None]:
        share = shares(counts * shown)
        return [round(float(share[index]), 3) if shown[index] else None for index in range(first, last + 1)]

    real_counts = np.array([rounded_count(count) for count in counts_between_edges(real_bins)])
    synthetic_counts = counts_between_edges(_bin_indices(edges, synthetic))
    return Histogram(
        name=name,
        logarithmic=edges is ROUND_NUMBERS,
        edges=edges[first : last + 2].tolist(),
        real=heights(real_counts),
        synthetic=heights(synthetic_counts),
    )


def record_histograms(training: PatientArrays, synthetic: PatientArrays, people: np.ndarray) -> list[Histogram]:
    """Return histograms of records' lengths, durations, gaps, ages and starting hours."""
    histograms = []
    for quantity, (title, edges) in _RECORD_HISTOGRAMS.items():
        (real_values,) = QUANTITIES[quantity](training)
        (synthetic_values,) = QUANTITIES[quantity](synthetic)
        histograms.append(histogram(title, edges, real_values, synthetic_values, people))
    return list(filter(None, histograms))


def value_histograms(training: PatientArrays, synthetic: PatientArrays, people: np.ndarray) -> list[Histogram]:
    """Return histograms of the values of the commonest measured codes."""
    histograms = []
    for code in training.codes.measured[:MAX_DRAWN_CODES]:
        real_values = training.values[code]
        edges = _round_edges(real_values.value)
        histograms.append(histogram(code, edges, real_values, synthetic.values[code], people))
    return list(filter(None, histograms))

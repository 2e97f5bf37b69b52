"""Kolmogorov-Smirnov distances, read from histograms so that they can be summed over patients and resampled."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from synthehr.fidelity.metrics.r2 import shares
from synthehr.fidelity.patient_arrays import Observations, PatientArrays, count_matrix

EDGES = 100  # distributions are compared at this many quantiles of the training data
_BINS = 2 * EDGES + 1  # one below and one on each edge, and one beyond the last

# What each KS figure observes: one distribution for each measured code, or a single one.
QUANTITIES: dict[str, Callable[[PatientArrays], list[Observations]]] = {
    "value_ks": lambda arrays: list(arrays.values.values()),
    "change_ks": lambda arrays: [values.changes() for values in arrays.values.values()],
    "gap_ks": lambda arrays: [arrays.gaps],
    "events_ks": lambda arrays: [Observations.one_per_patient(arrays.event_counts)],
    "span_ks": lambda arrays: [Observations.one_per_patient(arrays.span_hours)],
    "age_ks": lambda arrays: [Observations.one_per_patient(arrays.age)],
    "start_hour_ks": lambda arrays: [Observations.one_per_patient(arrays.start_hour)],
}


def quantile_edges(values: np.ndarray) -> np.ndarray:
    """Return EDGES evenly spaced quantiles. The last is the maximum, so that overshooting a ceiling (100%) shows."""
    if not len(values):
        return np.zeros(EDGES)
    ranks = np.linspace(0, len(values) - 1, EDGES).astype(int)
    return np.sort(values)[ranks]


def patient_histograms(quantity: str, edges: Sequence[np.ndarray], arrays: PatientArrays) -> sparse.csr_array:
    """Return (patients, distributions * bins): each patient's histograms of a quantity's distributions, side by side.

    Bins 2k and 2k + 1 hold what lies just below and exactly on edge k, so that a frequent value gets a bin of its own.
    """
    histograms = []
    for observed, own_edges in zip(QUANTITIES[quantity](arrays), edges, strict=True):
        next_edge = np.searchsorted(own_edges, observed.value)
        on_edge = np.append(own_edges, np.inf)[next_edge] == observed.value
        bins = 2 * next_edge + on_edge
        histograms.append(count_matrix(observed.row, bins, (len(arrays), _BINS)))
    return sparse.hstack(histograms, format="csr")


def _by_distribution(histograms: np.ndarray) -> np.ndarray:
    """Reshape (..., distributions * bins) to (..., distributions, bins)."""
    return histograms.reshape(*histograms.shape[:-1], -1, _BINS)


def ks_distances(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return (..., distributions): the KS distances between two cohorts' totals of `patient_histograms`.

    A distance is 1 where only one side has observations.
    """
    difference = shares(_by_distribution(real)) - shares(_by_distribution(other))
    return np.abs(np.cumsum(difference, -1)).max(-1)


def weighted_mean_ks(weights: np.ndarray, real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Average `ks_distances` by `weights`, over the distributions that `real` has: a stratum may lack a code."""
    is_observed = _by_distribution(real).any(-1)
    return (ks_distances(real, other) * shares(weights * is_observed)).sum(-1)

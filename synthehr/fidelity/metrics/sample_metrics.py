"""Fit the metrics that are computed on a bounded sample of each cohort.

All have one form: amounts for each patient, and a statistic of two cohorts' mean amounts. So any of them can be
restricted to a stratum, or resampled for an interval, without reading an event again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy import sparse

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.metrics.code_pairs import (
    bigram_counts,
    cooccurrence_codes,
    correlation_r2,
    presence_of_codes_and_pairs,
)
from synthehr.fidelity.metrics.ks import QUANTITIES, patient_histograms, quantile_edges, weighted_mean_ks
from synthehr.fidelity.metrics.r2 import share_r2
from synthehr.fidelity.metrics.survival import comparison_times, exit_counts, survival_gap
from synthehr.fidelity.patient_arrays import PatientArrays, distinct_people
from synthehr.stats.bootstrap import Statistic

Amounts: TypeAlias = sparse.csr_array | np.ndarray  # (patients, keys)


@dataclass(frozen=True)
class SampleMetric:
    """A figure, fitted to the training patients: what to count for each patient, and how to compare the means."""

    amounts: Callable[[PatientArrays], Amounts]
    statistic: Statistic
    floor: float = -np.inf  # the lowest value that the statistic can take


def _common_code_counts(arrays: PatientArrays) -> sparse.csr_array:
    return arrays.common_counts


def _common_code_shares(arrays: PatientArrays) -> sparse.csr_array:
    """Return each common code's share of each patient's events."""
    return sparse.csr_array(sparse.diags_array(1 / arrays.event_counts) @ arrays.common_counts)


def _fit_ks(quantity: str, training: PatientArrays, people: np.ndarray) -> SampleMetric | None:
    """Fit a KS figure that weights each of the quantity's distributions by its people; None if none has enough."""
    distributions = QUANTITIES[quantity](training)
    weights = np.array([distinct_people(observed.row, people) for observed in distributions])
    weights[weights < MIN_PEOPLE] = 0
    if not weights.any():
        return None
    edges = [quantile_edges(observed.value) for observed in distributions]
    return SampleMetric(partial(patient_histograms, quantity, edges), partial(weighted_mean_ks, weights), floor=0)


def fit_sample_metrics(training: PatientArrays, people: np.ndarray) -> dict[str, SampleMetric]:
    """Return the metrics that these training patients support, by name. One with too few people is left out."""
    metrics = {}
    if training.codes.common:
        metrics["unigram_r2"] = SampleMetric(_common_code_counts, share_r2)
        metrics["dimwise_r2"] = SampleMetric(_common_code_shares, share_r2)
        rows_with_bigrams, _ = bigram_counts(training).nonzero()
        if distinct_people(rows_with_bigrams, people) >= MIN_PEOPLE:
            metrics["bigram_r2"] = SampleMetric(bigram_counts, share_r2)

    paired = cooccurrence_codes(training)
    if len(paired) > 2:  # two codes make one pair, and R² needs several
        metrics["cooccurrence_r2"] = SampleMetric(
            partial(presence_of_codes_and_pairs, paired), partial(correlation_r2, len(paired))
        )

    for quantity in QUANTITIES:
        if metric := _fit_ks(quantity, training, people):
            metrics[quantity] = metric

    times = comparison_times(training, people)
    if len(times):
        metrics["survival_gap"] = SampleMetric(partial(exit_counts, times), survival_gap, floor=0)
    return metrics

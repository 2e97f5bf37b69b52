"""Statistics of pairs of codes: which follows which (bigrams), and which occur in the same patient."""

import numpy as np
from scipy import sparse

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.metrics.r2 import r2
from synthehr.fidelity.patient_arrays import PatientArrays, count_matrix

BIGRAM_CODES = 200
COOCCURRENCE_CODES = 50


def bigram_counts(arrays: PatientArrays) -> sparse.csr_array:
    """Return (patients, codes * codes): how often each of the commonest codes directly follows each other.

    The events of one instant have no order, so they are sorted by code first.
    """
    codes = min(len(arrays.codes.common), BIGRAM_CODES)
    code = np.minimum(arrays.event_code, codes)  # the index `codes` stands for every other code
    row = arrays.event_hours.row
    starts_an_instant = (np.diff(arrays.event_hours.value, prepend=-1) != 0) | (np.diff(row, prepend=-1) != 0)
    instant = np.cumsum(starts_an_instant)
    # One sort of (instant, code), packed into a number, orders the codes within every instant.
    code = np.sort(instant * (codes + 1) + code, kind="stable") % (codes + 1)

    is_common = code < codes
    is_counted = (row[1:] == row[:-1]) & is_common[1:] & is_common[:-1]
    bigram = code[:-1] * codes + code[1:]
    return count_matrix(row[1:][is_counted], bigram[is_counted], (len(arrays), codes**2))


def cooccurrence_codes(training: PatientArrays) -> np.ndarray:
    """Return the indices of the common codes whose prevalence is nearest a half, with enough patients on each side."""
    patients_with = np.bincount(training.common_counts.indices, minlength=len(training.codes.common))
    smaller_side = np.minimum(patients_with, len(training) - patients_with)
    usable = (smaller_side >= MIN_PEOPLE).sum()
    return np.argsort(-smaller_side, kind="stable")[: min(COOCCURRENCE_CODES, usable)]


def presence_of_codes_and_pairs(codes: np.ndarray, arrays: PatientArrays) -> np.ndarray:
    """Return (patients, codes + pairs): whether each patient has each of these codes, and then both of each pair."""
    has = arrays.counts[:, codes].toarray() > 0
    first, second = np.triu_indices(len(codes), 1)
    return np.hstack([has, has[:, first] & has[:, second]])


def correlation_r2(codes: int, real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the R² between two cohorts' correlations of codes, given their means of `presence_of_codes_and_pairs`."""
    first, second = np.triu_indices(codes, 1)

    def phi_coefficients(means: np.ndarray) -> np.ndarray:
        p_first = means[..., first]
        p_second = means[..., second]
        p_both = means[..., codes:]
        product_of_variances = p_first * (1 - p_first) * p_second * (1 - p_second)
        return (p_both - p_first * p_second) / np.sqrt(product_of_variances.clip(1e-12))

    return r2(phi_coefficients(real), phi_coefficients(other))

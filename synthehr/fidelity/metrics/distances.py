"""Figures that compare distributions: of values, changes, gaps, lengths, bigrams, pairs of codes and deaths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy import sparse

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.metrics.r2 import r2, share_r2, shares
from synthehr.fidelity.patient_arrays import Observations, PatientArrays
from synthehr.stats.bootstrap import Statistic

EDGES = 100  # distributions are compared at this many quantiles of the training data
BIGRAM_CODES, PAIRED_CODES = 200, 50
Amounts: TypeAlias = sparse.csr_array | np.ndarray  # (patients, keys)

QUANTITIES: dict[str, Callable[[PatientArrays], list[Observations]]] = {
    "value_ks": lambda records: list(records.values.values()),
    "change_ks": lambda records: [values.changes() for values in records.values.values()],
    "gap_ks": lambda records: [records.gaps],
    "events_ks": lambda records: [Observations.one_each(records.events)],
    "span_ks": lambda records: [Observations.one_each(records.span)],
    "age_ks": lambda records: [Observations.one_each(records.patients["age"].to_numpy())],
    "start_hour_ks": lambda records: [Observations.one_each(records.start_hour)],
}


@dataclass(frozen=True)
class Measure:
    """A figure, fitted to the training patients: what to count for each patient, and how to compare the means."""

    amounts: Callable[[PatientArrays], Amounts]
    statistic: Statistic
    floor: float = -np.inf


def people_behind(rows: np.ndarray, people: np.ndarray) -> int:
    """Count the people that these patients (row numbers, perhaps repeated) are."""
    return len(np.unique(people[np.bincount(rows, minlength=len(people)) > 0]))


def _counted(row: np.ndarray, key: np.ndarray, patients: int, keys: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(row), np.float32), (row, key)), (patients, keys))


def _quantiles(values: np.ndarray) -> np.ndarray:
    """Return the edges. The last is the greatest value, so that overshooting a ceiling such as 100% shows."""
    return np.sort(values)[np.linspace(0, len(values) - 1, EDGES).astype(int)] if len(values) else np.zeros(EDGES)


def _histograms(quantity: str, edges: Sequence[np.ndarray], records: PatientArrays) -> sparse.csr_array:
    """Bins 2k and 2k + 1 hold what lies just below and exactly on edge k, so that a common value is seen as one."""
    parts = []
    for draws, inner in zip(QUANTITIES[quantity](records), edges, strict=True):
        below = np.searchsorted(inner, draws.value)
        on_edge = np.append(inner, np.inf)[below] == draws.value
        parts.append(_counted(draws.row, 2 * below + on_edge, len(records), 2 * EDGES + 1))
    return sparse.hstack(parts, format="csr")


def each_ks(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the Kolmogorov-Smirnov distance of each histogram: 1 where only one side has observations."""
    ours, theirs = (shares(side.reshape(*side.shape[:-1], -1, 2 * EDGES + 1)) for side in (real, other))
    return np.abs(np.cumsum(ours - theirs, -1)).max(-1)


def _mean_ks(weights: np.ndarray, real: np.ndarray, other: np.ndarray) -> np.ndarray:
    observed = real.reshape(*real.shape[:-1], len(weights), -1).any(-1)  # a stratum may lack a code
    return (each_ks(real, other) * shares(weights * observed)).sum(-1)


def _bigrams(records: PatientArrays) -> sparse.csr_array:
    """Count successive codes. Events of one instant have no order, so they are put in a fixed one."""
    size, hours = min(len(records.codes.common), BIGRAM_CODES) + 1, records.hours
    instant = np.cumsum((np.diff(hours.value, prepend=-1) != 0) | (np.diff(hours.row, prepend=-1) != 0))
    code = np.sort(instant * size + np.minimum(records.code, size - 1), kind="stable") % size
    named = code < size - 1
    kept = (hours.row[1:] == hours.row[:-1]) & named[1:] & named[:-1]
    return _counted(hours.row[1:][kept], (code[:-1] * (size - 1) + code[1:])[kept], len(records), (size - 1) ** 2)


def _pairs(columns: np.ndarray, records: PatientArrays) -> np.ndarray:
    """Say which of the codes, and then which pairs of them, each patient has."""
    has = records.counts[:, columns].toarray() > 0
    first, second = np.triu_indices(len(columns), 1)
    return np.hstack([has, has[:, first] & has[:, second]])


def _correlation_r2(codes: int, real: np.ndarray, other: np.ndarray) -> np.ndarray:
    first, second = np.triu_indices(codes, 1)

    def correlations(means: np.ndarray) -> np.ndarray:
        a, b = means[..., first], means[..., second]
        return (means[..., codes:] - a * b) / np.sqrt((a * (1 - a) * b * (1 - b)).clip(1e-12))

    return r2(correlations(real), correlations(other))


def exits(records: PatientArrays) -> tuple[Observations, np.ndarray]:
    """Return when each patient leaves follow-up, in hours, and whether by death. Others leave at their last event."""
    death = records.patients["death"].to_numpy()
    leaving = Observations.one_each(np.where(np.isnan(death), records.span, death))
    return leaving, ~np.isnan(death[leaving.row])


def exit_counts(times: np.ndarray, records: PatientArrays) -> sparse.csr_array:
    """Count censored patients, and then deaths, in the steps of time that end at `times` and in one beyond."""
    leaving, died = exits(records)
    # A patient censored on a step's last moment is at risk for that step; one censored earlier is not.
    step = np.where(died, np.searchsorted(times, leaving.value), np.searchsorted(times, leaving.value, "right"))
    return _counted(leaving.row, step + died * (len(times) + 1), len(records), 2 * (len(times) + 1))


def kaplan_meier(counts: np.ndarray) -> np.ndarray:
    """Return the share alive at each of the times that `exit_counts` was given."""
    censored, deaths = np.split(counts, 2, axis=-1)
    at_risk = np.cumsum((censored + deaths)[..., ::-1], -1)[..., ::-1] - censored
    return np.cumprod(1 - deaths / np.maximum(at_risk, 1e-12), -1)[..., :-1]


def survival_times(records: PatientArrays, people: np.ndarray) -> np.ndarray:
    """Return the times of death while a tenth of the patients are still followed; none if too few people die."""
    leaving, died = exits(records)
    if not died.any():
        return np.empty(0)
    early = died & (leaving.value <= np.quantile(leaving.value, 0.9))
    if people_behind(leaving.row[early], people) < MIN_PEOPLE:
        return np.empty(0)
    times = np.unique(leaving.value[early])
    return times[np.unique(np.linspace(0, len(times) - 1, 10 * EDGES).astype(int))]


def _survival_gap(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.abs(kaplan_meier(real) - kaplan_meier(other)).max(-1)


def _common_counts(records: PatientArrays) -> sparse.csr_array:
    return records.counts[:, :-1]


def _common_shares(records: PatientArrays) -> sparse.csr_array:
    return sparse.csr_array(sparse.diags_array(1 / records.events) @ _common_counts(records))


def fit_measures(real: PatientArrays, people: np.ndarray) -> dict[str, Measure]:
    """Return the figures that these training patients support; one that too few of them bear on is left out."""
    measures = {}
    if real.codes.common:
        measures["unigram_r2"] = Measure(_common_counts, share_r2)
        measures["dimwise_r2"] = Measure(_common_shares, share_r2)
        if people_behind(_bigrams(real).nonzero()[0], people) >= MIN_PEOPLE:
            measures["bigram_r2"] = Measure(_bigrams, share_r2)
    having = np.bincount(_common_counts(real).indices, minlength=len(real.codes.common))
    fewer = np.minimum(having, len(real) - having)
    paired = np.argsort(-fewer, kind="stable")[: min(PAIRED_CODES, (fewer >= MIN_PEOPLE).sum())]
    if len(paired) > 2:
        measures["cooccurrence_r2"] = Measure(partial(_pairs, paired), partial(_correlation_r2, len(paired)))
    for name, observe in QUANTITIES.items():
        observed = observe(real)
        weights = np.array([people_behind(draws.row, people) for draws in observed])
        weights[weights < MIN_PEOPLE] = 0
        if weights.any():
            edges = [_quantiles(draws.value) for draws in observed]
            measures[name] = Measure(partial(_histograms, name, edges), partial(_mean_ks, weights), 0)
    if len(times := survival_times(real, people)):
        measures["survival_gap"] = Measure(partial(exit_counts, times), _survival_gap, 0)
    return measures

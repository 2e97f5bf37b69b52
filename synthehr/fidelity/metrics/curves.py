"""Histograms and survival curves, coarsened until every part rests on enough training people."""

import numpy as np

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.metrics.distances import (
    QUANTITIES,
    exit_counts,
    exits,
    kaplan_meier,
    people_behind,
    survival_times,
)
from synthehr.fidelity.metrics.r2 import shares
from synthehr.fidelity.patient_arrays import Observations, PatientArrays
from synthehr.fidelity.result import Histogram, SurvivalCurves, rounded_count

DRAWN_CODES = 12
_BINS = 24
_ROUND_NUMBERS = np.outer(10.0 ** np.arange(-2, 8), [1, 1.5, 2, 3, 5, 7]).ravel().round(4)
_FIXED_EDGES = {
    "events_ks": ("Events in a record", _ROUND_NUMBERS),
    "span_ks": ("Duration of a record (hours)", _ROUND_NUMBERS),
    "gap_ks": ("Gap between events (hours)", _ROUND_NUMBERS),
    "age_ks": ("Age at the start (years)", np.arange(0.0, 100, 5)),
    "start_hour_ks": ("Hour of day at the start", np.arange(25.0)),
}


def _round_edges(values: np.ndarray) -> np.ndarray:
    """Cover the bulk of the values in steps of 1, 2 or 5 times a power of ten."""
    low, high = np.quantile(values, [0.01, 0.99])
    wanted = max((high - low) / _BINS, 1e-5 * abs(high)) or 1
    if (values == values.round()).all():
        wanted = max(wanted, 1)
    power = 10 ** np.floor(np.log10(wanted))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
    edges = np.array([float(f"{edge:.9g}") for edge in step * np.arange(low // step - 1, high // step + 3)])
    return edges[np.abs(edges) < np.finfo(np.float32).max]


def histogram(
    name: str, edges: np.ndarray, real: Observations, synthetic: Observations, people: np.ndarray
) -> Histogram | None:
    """Shares are of the shown bins alone, so that the hidden ones cannot be had by subtraction."""
    # Values are stored in single precision, and 0.7 has to fall in the bin that starts at 0.7.
    ours, theirs = (
        np.searchsorted(edges.astype(np.float32), draws.value.astype(np.float32), "right")
        for draws in (real, synthetic)
    )
    behind = np.array([people_behind(real.row[ours == number], people) for number in range(1, len(edges))])
    shown = behind >= MIN_PEOPLE
    if not shown.any():
        return None
    first, last = np.flatnonzero(shown)[[0, -1]]

    def heights(counts: np.ndarray) -> list[float | None]:
        share = shares(counts * shown)
        return [round(float(share[k]), 3) if shown[k] else None for k in range(first, last + 1)]

    ours, theirs = (np.bincount(bins, minlength=len(edges) + 1)[1:-1] for bins in (ours, theirs))
    bars = heights(np.array(list(map(rounded_count, ours)))), heights(theirs)
    return Histogram(name, edges is _ROUND_NUMBERS, edges[first : last + 2].tolist(), *bars)


def distributions(real: PatientArrays, synthetic: PatientArrays, people: np.ndarray) -> list[Histogram]:
    drawn = (
        histogram(name, edges, QUANTITIES[key](real)[0], QUANTITIES[key](synthetic)[0], people)
        for key, (name, edges) in _FIXED_EDGES.items()
    )
    return list(filter(None, drawn))


def value_distributions(real: PatientArrays, synthetic: PatientArrays, people: np.ndarray) -> list[Histogram]:
    drawn = (
        histogram(code, _round_edges(real.values[code].value), real.values[code], synthetic.values[code], people)
        for code in real.codes.measured[:DRAWN_CODES]
    )
    return list(filter(None, drawn))


def survival(real: PatientArrays, synthetic: PatientArrays, people: np.ndarray) -> SurvivalCurves | None:
    """Read both curves at round numbers of days, with enough real deaths between them and enough people beyond."""
    times = survival_times(real, people)
    if not len(times):
        return None
    leaving, died = exits(real)
    days, previous = [], -1.0
    for day in _ROUND_NUMBERS:
        hours = 24 * day
        dying = leaving.row[died & (leaving.value > previous) & (leaving.value <= hours)]
        if min(people_behind(rows, people) for rows in (dying, leaving.row[leaving.value > hours])) >= MIN_PEOPLE:
            days.append(float(day))
            previous = hours
        if hours >= times[-1]:
            break
    if not days:
        return None
    marks = 24 * np.array(days)
    curves = []
    for records in (real, synthetic):
        leaving, died = exits(records)
        steps = np.union1d(leaving.value[died], marks)
        curves.append(kaplan_meier(exit_counts(steps, records).sum(axis=0))[np.searchsorted(steps, marks)])
    return SurvivalCurves(days, *(curve.astype(float).round(3).tolist() for curve in curves))

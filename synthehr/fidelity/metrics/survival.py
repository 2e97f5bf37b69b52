"""Kaplan-Meier survival: the widest gap between two cohorts' curves, and the coarse curves that a report may show."""

import numpy as np
from scipy import sparse

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.metrics.histograms import ROUND_NUMBERS
from synthehr.fidelity.patient_arrays import Observations, PatientArrays, count_matrix, distinct_people
from synthehr.fidelity.result import SurvivalCurves

_FOLLOW_UP_QUANTILE = 0.9  # the curves are compared until this share of the training patients has left follow-up
_MAX_TIMES = 1000  # at which they are compared
_HOURS_A_DAY = 24


def follow_up_ends(arrays: PatientArrays) -> tuple[Observations, np.ndarray]:
    """Return the hour at which each patient leaves follow-up, and whether by death. Others leave at the last event."""
    death = arrays.patients["death"].to_numpy()
    ends = Observations.one_per_patient(np.where(np.isnan(death), arrays.span_hours, death))
    return ends, ~np.isnan(death[ends.row])


def exit_counts(times: np.ndarray, arrays: PatientArrays) -> sparse.csr_array:
    """Return (patients, 2 * intervals): the interval in which each patient is censored (first half) or dies (second).

    The intervals end at `times`, in hours, and one more lies beyond the last.
    """
    ends, died = follow_up_ends(arrays)
    intervals = len(times) + 1
    death_interval = np.searchsorted(times, ends.value)
    # A patient censored exactly at an interval's end was at risk throughout it, and so leaves in the next.
    censoring_interval = np.searchsorted(times, ends.value, "right")
    column = np.where(died, intervals + death_interval, censoring_interval)
    return count_matrix(ends.row, column, (len(arrays), 2 * intervals))


def kaplan_meier(counts: np.ndarray) -> np.ndarray:
    """Return the share alive at each of the times that `exit_counts` was given, from its totals over a cohort."""
    censored, deaths = np.split(counts, 2, axis=-1)
    leaving_now_or_later = np.cumsum((censored + deaths)[..., ::-1], -1)[..., ::-1]
    at_risk = leaving_now_or_later - censored
    hazard = deaths / np.maximum(at_risk, 1e-12)
    return np.cumprod(1 - hazard, -1)[..., :-1]


def comparison_times(training: PatientArrays, people: np.ndarray) -> np.ndarray:
    """Return the hours at which to compare survival: those of deaths while a tenth of the patients are still followed.

    There are none if too few people die by then.
    """
    ends, died = follow_up_ends(training)
    if not died.any():
        return np.empty(0)
    died_early = died & (ends.value <= np.quantile(ends.value, _FOLLOW_UP_QUANTILE))
    if distinct_people(ends.row[died_early], people) < MIN_PEOPLE:
        return np.empty(0)
    times = np.unique(ends.value[died_early])
    evenly_thinned = np.unique(np.linspace(0, len(times) - 1, _MAX_TIMES).astype(int))
    return times[evenly_thinned]


def survival_gap(real: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the widest gap between two cohorts' Kaplan-Meier curves, given their totals of `exit_counts`."""
    return np.abs(kaplan_meier(real) - kaplan_meier(other)).max(-1)


def _days_to_show(training: PatientArrays, people: np.ndarray) -> list[float]:
    """Return round numbers of days, each with enough real deaths since the one before and enough people beyond it."""
    times = comparison_times(training, people)
    if not len(times):
        return []
    ends, died = follow_up_ends(training)
    days = []
    previous_hours = -1.0
    for day in ROUND_NUMBERS:
        hours = _HOURS_A_DAY * day
        dying = ends.row[died & (ends.value > previous_hours) & (ends.value <= hours)]
        still_followed = ends.row[ends.value > hours]
        if distinct_people(dying, people) >= MIN_PEOPLE and distinct_people(still_followed, people) >= MIN_PEOPLE:
            days.append(float(day))
            previous_hours = hours
        if hours >= times[-1]:
            break
    return days


def _survival_on(days: list[float], arrays: PatientArrays) -> list[float]:
    """Return a cohort's exact Kaplan-Meier estimate on each of these days, rounded."""
    hours = _HOURS_A_DAY * np.array(days)
    ends, died = follow_up_ends(arrays)
    times = np.union1d(ends.value[died], hours)
    curve = kaplan_meier(exit_counts(times, arrays).sum(axis=0))
    return curve[np.searchsorted(times, hours)].astype(float).round(3).tolist()


def survival_curves(training: PatientArrays, synthetic: PatientArrays, people: np.ndarray) -> SurvivalCurves | None:
    """Return both cohorts' curves at points so far apart that none reveals a few real deaths; None if there is none."""
    days = _days_to_show(training, people)
    if not days:
        return None
    return SurvivalCurves(days, real=_survival_on(days, training), synthetic=_survival_on(days, synthetic))

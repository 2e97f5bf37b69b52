"""Fit the metrics to the training patients, and read any cohort into the statistics that those metrics compare."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import ScreenedCohort, Screening, screened
from synthehr.cohort.profile import Profile, has_role, is_code
from synthehr.cohort.read import Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.fidelity.features import feature_table
from synthehr.fidelity.metrics.ks import QUANTITIES
from synthehr.fidelity.metrics.sample_metrics import Amounts, SampleMetric, fit_sample_metrics
from synthehr.fidelity.metrics.usefulness import OutcomeCases, find_cases
from synthehr.fidelity.patient_arrays import (
    CommonCodes,
    PatientArrays,
    bounded_sample,
    common_codes,
    distinct_people,
    patient_arrays,
)
from synthehr.fidelity.subgroups import StratumRule, choose_strata
from synthehr.fidelity.token_counts import TokenCounts, count_codes_and_tokens
from synthehr.fidelity.token_scheme import TokenScheme, fit_deciles
from synthehr.progress import track
from synthehr.stats.bootstrap import GroupTotals


@dataclass(frozen=True)
class CohortStats:
    """All that is compared of one cohort. `counts` covers every patient; the rest covers a bounded sample of them."""

    cohort: Cohort
    counts: TokenCounts
    arrays: PatientArrays
    people: np.ndarray  # the person of each row of `arrays`
    amounts: dict[str, Amounts]  # by metric
    strata: dict[str | None, np.ndarray]  # masks over the rows; the key None is everyone
    features: pl.DataFrame
    cases: OutcomeCases

    def totals(self, metric: str, stratum: str | None, real: bool = True) -> GroupTotals | None:
        """Return a metric's amounts in a stratum, summed for resampling; None if too few people stand behind them.

        In a `real` cohort, only the people with some amount count towards that.
        """
        amounts = self.amounts[metric]
        in_stratum = self.strata[stratum]
        counted = in_stratum & (amounts.sum(axis=1) > 0) if real else in_stratum
        if distinct_people(np.flatnonzero(counted), self.people) < MIN_PEOPLE:
            return None
        return GroupTotals.of(amounts, self.people, in_stratum)

    def people_by_code(self, metric: str) -> np.ndarray:
        """Count, for each measured code, the people who have an observation for `value_ks` or `change_ks`."""
        return np.array([distinct_people(observed.row, self.people) for observed in QUANTITIES[metric](self.arrays)])


@dataclass(frozen=True)
class FittedMetrics:
    """Whatever is fitted to the training patients, and then applied to every cohort alike."""

    profile: Profile
    codes: CommonCodes
    scheme: TokenScheme
    metrics: dict[str, SampleMetric]
    strata: dict[str, StratumRule]
    outcome: pl.Expr  # selects the events that the outcome test predicts
    after: timedelta  # from a record's start to its prediction time
    screening: Screening  # a report must not show identifiers or ages over 89

    def read_cohort(
        self, cohort: Cohort, name: str, sample: tuple[pl.DataFrame, PatientArrays] | None = None
    ) -> CohortStats:
        """Screen a cohort and compute its statistics. `name` labels the progress.

        For a cohort that is already screened and sampled, `sample` gives the events and arrays of its bounded sample.
        """
        if sample is None:
            cohort = screened(cohort, self.screening)
        with track(f"Reading the {name} patients", 2 * cohort.events) as update:  # counting is about half the work
            counts = count_codes_and_tokens(cohort, self.scheme, update)
            if sample is None:
                events = bounded_sample(cohort).frame()
                arrays = patient_arrays(events, self.codes, self.profile)
            else:
                events, arrays = sample
            people = cohort.person_of(arrays.patients["subject_id"])
            amounts = {key: metric.amounts(arrays) for key, metric in self.metrics.items()}
            strata: dict[str | None, np.ndarray] = {stratum: rule(arrays) for stratum, rule in self.strata.items()}
            strata[None] = np.ones(len(arrays), bool)
            cases = find_cases(events, arrays, people, self.outcome, self.after, self.profile)
        return CohortStats(cohort, counts, arrays, people, amounts, strata, feature_table(arrays), cases)


def _validate_outcome(outcome: str, sample: Cohort, events: pl.DataFrame, codes: CommonCodes) -> None:
    """Refuse an outcome code that too few people of the training sample have."""
    with_outcome = sample.only(events.filter(is_code(outcome))["subject_id"].unique())
    if with_outcome.people < MIN_PEOPLE:
        nearest = difflib.get_close_matches(outcome, codes.common)
        advice = f"did you mean {' or '.join(nearest)}?" if nearest else "name a commoner code."
        raise InputError(f"Fewer than {MIN_PEOPLE} training people have the outcome `{outcome}`; {advice}")


def fit_metrics(
    training: Cohort, profile: Profile, outcome: str | None, after: timedelta, conditions: Sequence[str]
) -> tuple[FittedMetrics, CohortStats]:
    """Fit the metrics to the training patients, and return them with those patients' own statistics.

    With no `outcome`, it is death. Training patients who come unscreened, as outside data does, are screened for
    identifiers here, and every other cohort is then screened in the same way.
    """
    screening = Screening() if isinstance(training, ScreenedCohort) else find_identifiers(training, profile)
    training = screened(training, screening)
    sample = bounded_sample(training)
    if sample.people < MIN_PEOPLE:
        raise InputError(f"Fidelity needs at least {MIN_PEOPLE} training people to compare with, and there are fewer.")
    events = sample.frame()
    codes = common_codes(events, sample.subjects)
    if outcome is not None:
        _validate_outcome(outcome, sample, events, codes)

    arrays = patient_arrays(events, codes, profile)
    people = sample.person_of(arrays.patients["subject_id"])
    fitted = FittedMetrics(
        profile=profile,
        codes=codes,
        scheme=TokenScheme(profile, fit_deciles(events)),
        metrics=fit_sample_metrics(arrays, people),
        strata=choose_strata(arrays, people, profile, conditions),
        outcome=has_role(profile.death) if outcome is None else is_code(outcome),
        after=after,
        screening=screening,
    )
    return fitted, fitted.read_cohort(training, "training", (events, arrays))

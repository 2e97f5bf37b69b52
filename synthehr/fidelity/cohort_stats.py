"""Read a cohort once, into everything that the comparisons need."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import ScreenedCohort, Screening, screened
from synthehr.cohort.profile import Profile, has_role, is_code
from synthehr.cohort.read import ID, Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.fidelity.features import feature_table
from synthehr.fidelity.metrics.distances import QUANTITIES, Amounts, Measure, fit_measures, people_behind
from synthehr.fidelity.metrics.usefulness import OutcomeCases, find_cases
from synthehr.fidelity.patient_arrays import CommonCodes, PatientArrays, bounded_sample, common_codes, patient_arrays
from synthehr.fidelity.subgroups import Members, choose_strata
from synthehr.fidelity.tokens import Scheme, TokenCounts, fit_deciles, take_census
from synthehr.progress import track
from synthehr.stats.bootstrap import GroupTotals


@dataclass(frozen=True)
class CohortStats:
    """The census covers every patient. The rest covers a bounded sample, one row a patient."""

    cohort: Cohort
    census: TokenCounts
    records: PatientArrays
    people: np.ndarray
    amounts: dict[str, Amounts]
    strata: dict[str | None, np.ndarray]  # masks; None is everyone
    features: pl.DataFrame
    cases: OutcomeCases

    def totals(self, measure: str, stratum: str | None, real: bool = True) -> GroupTotals | None:
        """Return None if the stratum has too few people, or too few real ones who bear on the measure."""
        amounts, chosen = self.amounts[measure], self.strata[stratum]
        bearing = chosen & (amounts.sum(axis=1) > 0) if real else chosen
        if people_behind(np.flatnonzero(bearing), self.people) < MIN_PEOPLE:
            return None
        return GroupTotals.of(amounts, self.people, chosen)

    def people_by_code(self, quantity: str) -> np.ndarray:
        return np.array([people_behind(draws.row, self.people) for draws in QUANTITIES[quantity](self.records)])


@dataclass(frozen=True)
class FittedMetrics:
    """Whatever is fitted to the training patients, and then applied to every cohort alike."""

    profile: Profile
    codes: CommonCodes
    scheme: Scheme
    measures: dict[str, Measure]
    strata: dict[str, Members]
    outcome: pl.Expr
    after: timedelta
    screening: Screening  # a report must not show identifiers or ages over 89

    def portray(self, cohort: Cohort, name: str, read: tuple[pl.DataFrame, PatientArrays] | None = None) -> CohortStats:
        """`read` is the cohort's bounded sample, if that has been read already."""
        cohort = cohort if read else screened(cohort, self.screening)
        with track(f"Reading the {name} patients", 2 * cohort.events) as update:  # the census is about half the work
            census = take_census(cohort, self.scheme, update)
            events = read[0] if read else bounded_sample(cohort).frame()
            records = read[1] if read else patient_arrays(events, self.codes, self.profile)
            people = _people(records, cohort)
            amounts = {name: measure.amounts(records) for name, measure in self.measures.items()}
            strata: dict[str | None, np.ndarray] = {name: members(records) for name, members in self.strata.items()}
            strata[None] = np.ones(len(records), bool)
            cases = find_cases(events, records, people, self.outcome, self.after, self.profile)
        return CohortStats(cohort, census, records, people, amounts, strata, feature_table(records), cases)


def _people(records: PatientArrays, cohort: Cohort) -> np.ndarray:
    return (
        records.patients.select(ID).join(cohort.subjects, on="subject_id", maintain_order="left")["person"].to_numpy()
    )


def fit_yardstick(
    training: Cohort, profile: Profile, outcome: str | None, after: timedelta, conditions: Sequence[str]
) -> tuple[FittedMetrics, CohortStats]:
    """Return the yardstick and the training patients' own portrait. With no `outcome`, it is death.

    Training patients who come unscreened, as outside data does, are screened here, and every other cohort like them.
    """
    screening = Screening() if isinstance(training, ScreenedCohort) else find_identifiers(training, profile)
    training = screened(training, screening)
    sample = bounded_sample(training)
    if sample.people < MIN_PEOPLE:
        raise InputError(f"Fidelity needs at least {MIN_PEOPLE} training people to compare with, and there are fewer.")
    events = sample.frame()
    codes = common_codes(events, sample.subjects)
    selector = is_code(outcome) if outcome is not None else has_role(profile.death)
    if outcome is not None and sample.only(events.filter(selector)["subject_id"].unique()).people < MIN_PEOPLE:
        nearest = difflib.get_close_matches(outcome, codes.common)
        advice = f"did you mean {' or '.join(nearest)}?" if nearest else "name a commoner code."
        raise InputError(f"Fewer than {MIN_PEOPLE} training people have the outcome `{outcome}`; {advice}")
    records = patient_arrays(events, codes, profile)
    people = _people(records, sample)
    scheme, measures = Scheme(profile, fit_deciles(events)), fit_measures(records, people)
    strata = choose_strata(records, people, profile, conditions)
    yardstick = FittedMetrics(profile, codes, scheme, measures, strata, selector, after, screening)
    return yardstick, yardstick.portray(training, "training", (events, records))

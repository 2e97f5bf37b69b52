"""`measure_fidelity`: choose a real cohort's training and unseen patients, and score a synthetic one by them."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

import polars as pl

from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING, Cohort
from synthehr.cohort.strata import match_steering
from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.compare import DEFAULT_AFTER, compare, prepare_reference
from synthehr.fidelity.result import FidelityReport
from synthehr.run.shortfall import shortfall_notes


def _training_and_unseen(real: Cohort) -> tuple[Cohort, Cohort]:
    """Split real patients into those that a generator may have trained on, and those that it cannot have seen."""
    real = replace(real, subjects=real.subjects.with_columns(pl.col("split").fill_null(TRAIN)))
    training = real.split(TRAIN)
    # A source may split by stay. Another stay of a training person is not unseen.
    other_people = real.only(real.subjects.join(training.subjects, on="person", how="anti")["subject_id"])
    unseen = other_people.split(HELD_OUT)
    if unseen.people < MIN_PEOPLE:
        unseen = other_people.split(HELD_OUT, TUNING)
    return training, unseen


def measure_fidelity(
    real: Cohort,
    synthetic: Cohort,
    *,
    outcome: str | None = None,
    after: str | timedelta = DEFAULT_AFTER,
    profile: Profile | None = None,
    conditions: Sequence[str] = (),
) -> FidelityReport:
    """Compare two cohorts and write nothing. Real subjects with no split count as training patients.

    The unseen patients are the held_out split, with tuning added if that is too small.
    A steered cohort is compared with the real patients of its strata. Each code prefix in `conditions` is a stratum.
    """
    profile = profile or load_profile()
    training, unseen = _training_and_unseen(real)
    training = match_steering(training, synthetic, profile)
    unseen = match_steering(unseen, synthetic, profile)
    reference = prepare_reference(
        training, unseen, outcome=outcome, after=after, profile=profile, conditions=conditions
    )
    report = compare(reference, synthetic)

    sampling = synthetic.metadata().get("synthehr", {})
    cut_short_at = sampling.get("cut_short_at")
    notes = [*shortfall_notes(cut_short_at if isinstance(cut_short_at, float) else None), *report.notes]
    if sampling.get("where") or sampling.get("mix"):
        notes = ["This cohort was steered, so it is compared with real patients of the same strata and mix.", *notes]
    return replace(report, notes=notes, demo=bool(sampling.get("demo")))

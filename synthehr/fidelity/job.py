"""`synthehr fidelity`: score a run's candidate, or any generator's cohort, and write the report."""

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
    real = replace(real, subjects=real.subjects.with_columns(pl.col("split").fill_null(TRAIN)))
    trained = real.split(TRAIN)
    # A source may split by stay. Another stay of a training person is not unseen.
    others = real.only(real.subjects.join(trained.subjects, on="person", how="anti")["subject_id"])
    held_out = others.split(HELD_OUT)
    sides = trained, held_out if held_out.people >= MIN_PEOPLE else others.split(HELD_OUT, TUNING)
    training, unseen = (match_steering(side, synthetic, profile) for side in sides)
    made = synthetic.metadata().get("synthehr", {})
    reference = prepare_reference(
        training, unseen, outcome=outcome, after=after, profile=profile, conditions=conditions
    )
    report = compare(reference, synthetic)
    notes = report.notes
    if made.get("where") or made.get("mix"):
        notes = ["This cohort was steered, so it is compared with real patients of the same strata and mix.", *notes]
    return replace(report, notes=notes, demo=bool(made.get("demo")))

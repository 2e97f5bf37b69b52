"""Find a cohort's identifiers, by their spelling and by what the data shows."""

from collections.abc import Sequence

import polars as pl

from synthehr.cohort.identifiers import classify, dp_vote
from synthehr.cohort.identifiers.actions import actions_per_code, build_screening
from synthehr.cohort.identifiers.screening import Screening
from synthehr.cohort.identifiers.spelling import read_spelling
from synthehr.cohort.identifiers.summaries import batches_with_people, sample_summaries, summarise_batches
from synthehr.cohort.profile import Profile, is_code
from synthehr.cohort.read import Cohort
from synthehr.errors import InputError


def read_cohort_spelling(cohort: Cohort, profile: Profile, allowed: Sequence[str]) -> pl.DataFrame:
    """Read the spelling of every code in the cohort's files. Refuse an allowed name that matches none of them."""
    spelling = read_spelling(cohort.codes(), cohort.descriptions(), profile)
    for name in allowed:
        if spelling.filter(is_code(name)).is_empty():
            raise InputError(f"--allow-code {name} matches no code; check its spelling and letter case.")
    return spelling


def find_identifiers(cohort: Cohort, profile: Profile, allowed: Sequence[str] = ()) -> Screening:
    """Return the screening that takes the identifiers out of a cohort, except the `allowed` codes.

    The data is judged on the cohort's own subjects. The screening covers every code in its files, so one that is
    found on the training split can be applied to all splits.
    """
    spelling = read_cohort_spelling(cohort, profile, allowed)
    verdicts = classify.classify_series(sample_summaries(batches_with_people(cohort), spelling))
    return build_screening(actions_per_code(spelling, verdicts, allowed), allowed)


def find_identifiers_dp(train: Cohort, profile: Profile, gate: dp_vote.Gate, allowed: Sequence[str] = ()) -> Screening:
    """Do what `find_identifiers` does, with one query to a differentially private gate.

    What becomes of a code follows from its spelling and from the gate's answer alone. The screening's lists of codes
    still tell which codes occur, so they and their counts are outside the guarantee.
    """
    spelling = read_cohort_spelling(train, profile, allowed)
    verdicts = dp_vote.classify_series_dp(summarise_batches(batches_with_people(train), spelling), spelling, gate)
    return build_screening(actions_per_code(spelling, verdicts, allowed), allowed)

"""Find a cohort's identifiers, by their spelling and by what the data shows."""

from collections.abc import Sequence

import polars as pl

from synthehr.cohort.identifiers.actions import actions_per_code, build_screening
from synthehr.cohort.identifiers.classify import classify_series
from synthehr.cohort.identifiers.dp_vote import classify_series_dp
from synthehr.cohort.identifiers.screening import Screening
from synthehr.cohort.identifiers.spelling import read_spelling
from synthehr.cohort.identifiers.summaries import batches_with_people, sample_summaries, summarise_batches
from synthehr.cohort.profile import Profile, is_code
from synthehr.cohort.read import Cohort
from synthehr.errors import InputError
from synthehr.privacy.counts import GaussianMechanism


def read_cohort_spelling(cohort: Cohort, profile: Profile, allowed: Sequence[str]) -> pl.DataFrame:
    """Return `read_spelling` for every code in the cohort's files. Refuse an allowed name that matches none of them."""
    spelling = read_spelling(cohort.codes(), cohort.descriptions(), profile)
    for name in allowed:
        if spelling.filter(is_code(name)).is_empty():
            raise InputError(f"--allow-code {name} matches no code; check its spelling and letter case.")
    return spelling


def find_identifiers(cohort: Cohort, profile: Profile, allowed: Sequence[str] = ()) -> Screening:
    """Return the screening that takes the identifiers out of a cohort, except the `allowed` codes.

    The statistics come from the cohort's own subjects. The screening covers every code in its files, so one that is
    found on the training split can be applied to all splits.
    """
    spelling = read_cohort_spelling(cohort, profile, allowed)
    summaries = sample_summaries(batches_with_people(cohort), spelling)
    findings = classify_series(summaries)
    return build_screening(actions_per_code(spelling, findings, allowed), allowed)


def find_identifiers_dp(
    train: Cohort, profile: Profile, mechanism: GaussianMechanism, allowed: Sequence[str] = ()
) -> Screening:
    """Do what `find_identifiers` does under differential privacy, with one query to `mechanism`.

    What becomes of a code follows from its spelling and from that query's noisy counts alone. The screening's lists of
    codes still tell which codes occur, so they and their counts are outside the guarantee.
    """
    spelling = read_cohort_spelling(train, profile, allowed)
    summaries = summarise_batches(batches_with_people(train), spelling)
    findings = classify_series_dp(summaries, spelling, mechanism)
    return build_screening(actions_per_code(spelling, findings, allowed), allowed)

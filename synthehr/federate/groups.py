"""Group people by a code, so that simulated sites can be unlike each other."""

import polars as pl

from synthehr.cohort.profile import has_prefix
from synthehr.cohort.read import CODE, ID, Cohort
from synthehr.errors import InputError


def first_codes(cohort: Cohort, prefix: str) -> pl.DataFrame:
    """Return person and code: the first that the person has with this prefix."""
    firsts = pl.concat(
        events.filter(has_prefix([prefix])).group_by(ID).agg(CODE.first()) for events in cohort.batches()
    )
    if firsts.is_empty():
        raise InputError(f"--by {prefix} matches no code; check its spelling and letter case.")
    return firsts.join(cohort.subjects, on="subject_id").sort(ID).group_by("person").agg(CODE.first())

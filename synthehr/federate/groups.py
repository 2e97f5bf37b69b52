"""Group people by a code, so that simulated sites can be unlike each other."""

import polars as pl

from synthehr.cohort.profile import has_prefix
from synthehr.cohort.read import CODE, ID, Cohort
from synthehr.errors import InputError


def first_code_by_person(cohort: Cohort, prefix: str) -> pl.DataFrame:
    """Return the columns person and code: each person's first code with this prefix, for those who have one.

    A person with several subjects gets the code of the subject with the lowest id.
    """
    by_subject = pl.concat(
        events.filter(has_prefix([prefix])).group_by(ID).agg(CODE.first()) for events in cohort.batches()
    )
    if by_subject.is_empty():
        raise InputError(f"--by {prefix} matches no code; check its spelling and letter case.")
    return by_subject.join(cohort.subjects, on="subject_id").sort(ID).group_by("person").agg(CODE.first())

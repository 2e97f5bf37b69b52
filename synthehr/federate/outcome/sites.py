"""Deal one cohort into sites of unequal size, for a simulation."""

import numpy as np
import polars as pl

from synthehr.cohort.profile import has_prefix
from synthehr.cohort.read import CODE, ID, Cohort
from synthehr.errors import InputError


def site_shares(sites: int) -> np.ndarray:
    """One large site; of the others, half are half its size and the rest a quarter."""
    sizes = np.array([4] + [2] * ((sites - 1) // 2) + [1] * (sites // 2))
    return sizes / sizes.sum()


def first_codes(cohort: Cohort, prefix: str) -> pl.DataFrame:
    """Return person and code: the first that the person has with this prefix."""
    firsts = pl.concat(
        events.filter(has_prefix([prefix])).group_by(ID).agg(CODE.first()) for events in cohort.batches()
    )
    if firsts.is_empty():
        raise InputError(f"--by {prefix} matches no code; check its spelling and letter case.")
    return firsts.join(cohort.subjects, on="subject_id").sort(ID).group_by("person").agg(CODE.first())


def deal_sites(cohort: Cohort, sites: int, by: str | None = None, seed: int = 0) -> pl.DataFrame:
    """Return person and site, numbered from 0.

    With `by`, people are lined up by their first code with that prefix, the commonest code first, before the line is
    cut. Each site then sees only one kind of patient, or a few.
    """
    people = cohort.subjects.select(pl.col("person").unique().sort().shuffle(seed))
    if by:
        people = people.join(first_codes(cohort, by), on="person", how="left", maintain_order="left")
        people = people.sort(pl.len().over(CODE), CODE, descending=True, maintain_order=True)
    ends = np.cumsum(site_shares(sites))[:-1] * people.height
    return people.select("person", site=np.searchsorted(ends.round(), np.arange(people.height), "right"))

"""Deal one cohort into sites of unequal size, for a simulation."""

import numpy as np
import polars as pl

from synthehr.cohort.read import CODE, Cohort
from synthehr.federate.groups import first_codes


def site_shares(sites: int) -> np.ndarray:
    """One large site; of the others, half are half its size and the rest a quarter."""
    sizes = np.array([4] + [2] * ((sites - 1) // 2) + [1] * (sites // 2))
    return sizes / sizes.sum()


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

"""Deal one cohort into sites of unequal size, for a simulation."""

import numpy as np
import polars as pl

from synthehr.cohort.people.split import draw_lots
from synthehr.cohort.read import CODE, Cohort
from synthehr.federate.groups import first_codes


def site_shares(sites: int) -> np.ndarray:
    """One large site; of the others, half are half its size and the rest a quarter."""
    sizes = np.array([4] + [2] * ((sites - 1) // 2) + [1] * (sites // 2))
    return sizes / sizes.sum()


def assign_sites(cohort: Cohort, sites: int, by: str | None = None, seed: int = 0) -> pl.DataFrame:
    """Return person and site, numbered from 0.

    Each person goes by a hash of their own id. With `by`, people are instead lined up by their first code with that
    prefix, the commonest code first, and the line is cut. Each site then sees only one kind of patient, or a few.
    """
    people = draw_lots(cohort, f"site {seed}")
    if by:
        people = people.join(first_codes(cohort, by), on="person", how="left")
        people = people.sort(pl.len().over(CODE), CODE, "lot", "person", descending=True)
        people = people.with_columns(lot=(pl.int_range(pl.len()) + 0.5) / pl.len())
    ends = np.cumsum(site_shares(sites))[:-1]
    return people.select("person", site=np.searchsorted(ends, people["lot"].to_numpy(), "right"))

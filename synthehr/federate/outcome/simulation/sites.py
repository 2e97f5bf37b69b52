"""Split one cohort into simulated sites of unequal size."""

import numpy as np
import polars as pl

from synthehr.cohort.people.split import hash_uniforms
from synthehr.cohort.read import CODE, HELD_OUT, TRAIN, Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.federate.groups import first_code_by_person
from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.predict.task import Task


def site_shares(sites: int) -> np.ndarray:
    """Return each site's share of the people: one large site, and the others at a half or a quarter of its size."""
    medium_sites = (sites - 1) // 2
    small_sites = sites // 2
    sizes = np.array([4] + [2] * medium_sites + [1] * small_sites)
    return sizes / sizes.sum()


def assign_sites(cohort: Cohort, sites: int, by: str | None = None, seed: int = 0) -> pl.DataFrame:
    """Return the columns person and site, with sites numbered from 0.

    Each person gets a number in [0, 1) from a hash of their own id, and each site takes an interval of those. With
    `by`, people are instead sorted by their first code with that prefix, the commonest code first, and the number is
    their place in that order. Each site then sees only one kind of patient, or a few.
    """
    people = hash_uniforms(cohort, f"site {seed}")
    if by:
        people = people.join(first_code_by_person(cohort, by), on="person", how="left")
        people_with_code = pl.len().over(CODE)
        people = people.sort(people_with_code, CODE, "uniform", "person", descending=True)
        people = people.with_columns(uniform=(pl.int_range(pl.len()) + 0.5) / pl.len())
    boundaries = np.cumsum(site_shares(sites))[:-1]
    return people.select("person", site=np.searchsorted(boundaries, people["uniform"].to_numpy(), "right"))


def examples_by_site(examples: OutcomeExamples, assignment: pl.DataFrame, sites: int) -> list[OutcomeExamples]:
    """Return each site's examples, given the result of `assign_sites`."""
    parts = []
    for site in range(sites):
        people = assignment.filter(site=site)["person"].implode()
        parts.append(examples.where(pl.col("person").is_in(people)))
    return parts


def require_enough_people(examples: OutcomeExamples, sites: list[OutcomeExamples], task: Task) -> None:
    """Refuse a study with too few people of either label to train or test on, or with too small a site."""
    for split in (TRAIN, HELD_OUT):
        if not examples.split(split).is_scorable():
            raise InputError(
                f"In the {split} split, fewer than {MIN_PEOPLE} people have the outcome `{task.name}` after the "
                "prediction time, or fewer lack it; check the code's spelling and the times."
            )
    if any(site.split(TRAIN).count_people() < MIN_PEOPLE for site in sites):
        raise InputError(f"A site would have fewer than {MIN_PEOPLE} training people; pass fewer --sites.")

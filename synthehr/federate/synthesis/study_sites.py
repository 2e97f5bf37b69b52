"""Deal one data set into the published study's sites: big (80%), small (20%), and little (half of small)."""

from itertools import accumulate

import numpy as np
import polars as pl

from synthehr.cohort.read import CODE, TRAIN, TUNING, Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.federate.groups import first_codes

BIG, SMALL, LITTLE = "big", "small", "little"
_SMALL_SHARE = 0.2
_FEWEST = 5 * MIN_PEOPLE


def _small_groups(groups: pl.DataFrame, people: int, prefix: str) -> list[str]:
    """Choose the run of groups, in order of size, that comes nearest to the small site's share."""
    sizes = groups["code"].value_counts().sort("count", "code").rows()
    if len(sizes) < 2:
        raise InputError(f"--by {prefix} must match at least two different codes; check its spelling.")
    runs = (
        (abs(total / people - _SMALL_SHARE), first, first + length)
        for first in range(len(sizes))
        for length, total in enumerate(accumulate(count for _, count in sizes[first:]), start=1)
    )
    _, first, stop = min(runs)
    return [code for code, _ in sizes[first:stop]]


def split_into_sites(cohort: Cohort, by: str | None, seed: int) -> dict[str, Cohort]:
    """Deal the training and tuning people at random, or give small whole groups of those with a code."""
    cohort, rng = cohort.split(TRAIN, TUNING), np.random.default_rng(seed)
    people = cohort.subjects.select("person", "split").unique().sort("person")
    lot = (pl.col("lot").rank("ordinal") / pl.len()).over("split")
    people = people.with_columns(lot=rng.random(people.height))
    if by is None:
        small = people.filter(lot <= _SMALL_SHARE)
    else:
        groups = first_codes(cohort, by)
        inside = groups.filter(CODE.is_in(_small_groups(groups, people.height, by)))
        small = people.join(inside, on="person", how="semi")
    dealt = {BIG: people.join(small, on="person", how="anti"), SMALL: small, LITTLE: small.filter(lot <= 0.5)}
    sites = {
        name: cohort.only(cohort.subjects.join(own, on="person", how="semi")["subject_id"])
        for name, own in dealt.items()
    }
    for name, site in sites.items():
        if site.split(TRAIN).people < _FEWEST or not len(site.split(TUNING)):
            raise InputError(f"The {name} site would have fewer than {_FEWEST} training people; the study needs more.")
    return sites

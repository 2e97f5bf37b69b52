"""Split one data set into the published study's sites: big (80%), small (20%), and little (half of small)."""

from itertools import accumulate

import numpy as np
import polars as pl

from synthehr.cohort.read import CODE, TRAIN, TUNING, Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.federate.groups import first_code_by_person

BIG, SMALL, LITTLE = "big", "small", "little"
_SMALL_SHARE = 0.2  # of all the people
_LITTLE_SHARE = 0.5  # of small's
_MIN_TRAINING_PEOPLE = 5 * MIN_PEOPLE


def _codes_for_small_site(first_codes: pl.DataFrame, total_people: int, prefix: str) -> list[str]:
    """Choose the codes whose people make up the small site.

    With the codes sorted by their number of people, take the consecutive ones that come nearest to the site's share.
    """
    by_size = first_codes["code"].value_counts().sort("count", "code")
    if by_size.height < 2:
        raise InputError(f"--by {prefix} must match at least two different codes; check its spelling.")
    counts = by_size["count"].to_list()
    candidates = (
        (abs(people / total_people - _SMALL_SHARE), start, stop)
        for start in range(len(counts))
        for stop, people in enumerate(accumulate(counts[start:]), start=start + 1)
    )
    _, start, stop = min(candidates)
    return by_size["code"][start:stop].to_list()


def split_into_sites(cohort: Cohort, by: str | None, seed: int) -> dict[str, Cohort]:
    """Return each site's cohort of training and tuning people.

    They are split at random or, with the code prefix `by`, so that no first code with it occurs at both big and small.
    """
    cohort = cohort.split(TRAIN, TUNING)
    people = cohort.subjects.select("person", "split").unique().sort("person")
    people = people.with_columns(uniform=np.random.default_rng(seed).random(people.height))
    # A person's random rank in (0, 1], within their split and within the frame that is being filtered.
    random_quantile = (pl.col("uniform").rank("ordinal") / pl.len()).over("split")
    if by is None:
        small = people.filter(random_quantile <= _SMALL_SHARE)
    else:
        first_codes = first_code_by_person(cohort, by)
        small_codes = _codes_for_small_site(first_codes, people.height, by)
        small = people.join(first_codes.filter(CODE.is_in(small_codes)), on="person", how="semi")
    people_by_site = {
        BIG: people.join(small, on="person", how="anti"),
        SMALL: small,
        LITTLE: small.filter(random_quantile <= _LITTLE_SHARE),
    }

    sites = {}
    for name, site_people in people_by_site.items():
        site = cohort.only(cohort.subjects.join(site_people, on="person", how="semi")["subject_id"])
        if site.split(TRAIN).people < _MIN_TRAINING_PEOPLE or not len(site.split(TUNING)):
            raise InputError(
                f"The {name} site would have fewer than {_MIN_TRAINING_PEOPLE} training people; the study needs more."
            )
        sites[name] = site
    return sites

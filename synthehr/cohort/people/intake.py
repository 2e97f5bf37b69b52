"""Decide who is in a cohort, who is one person and who is in which split, in the one way that every command does."""

from dataclasses import dataclass
from pathlib import Path

from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.people.exclude import without_patients
from synthehr.cohort.people.person_map import read_person_map
from synthehr.cohort.people.split import DP_SHARES, SplitShares, default_shares, split_people
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING, Cohort, open_cohort
from synthehr.errors import InputError


@dataclass(frozen=True)
class SplitCohort:
    """A cohort that is ready to learn from, and how it was split."""

    cohort: Cohort  # grouped into people, without those who opted out, and split
    shares: SplitShares  # pass them to a later call on the same data, and no one changes split
    used_shares: bool  # whether the source lacked a split, so that people were assigned to it by `shares`


def group_and_split(
    data: str | Path,
    *,
    profile: Profile,
    person_map: str | Path | None = None,
    exclude_patients: str | Path | None = None,
    resplit: bool = False,
    encoding: str | None = None,
    shares: SplitShares | None = None,
    dp: bool = False,
) -> SplitCohort:
    """Open a MEDS folder, group its subjects into people, drop those who opted out, and split the rest.

    `encoding` is that of the person map and the opt-out list. With `dp` (differential privacy), nothing about one
    person follows from the others: the shares are constants, and subjects merge only on the evidence of their own
    records.
    """
    cohort = open_cohort(data, use_splits=not resplit)
    user_map = None
    if person_map:
        user_map = read_person_map(person_map, cohort, encoding)
        cohort = user_map.group(cohort)
    cohort = merge_duplicates(cohort, profile, dp=dp)
    if exclude_patients:
        cohort = without_patients(cohort, exclude_patients, encoding, user_map)

    used_shares = not {TUNING, HELD_OUT}.issubset(cohort.subjects["split"])
    keys = user_map.keys if user_map else None
    if shares is None:
        shares = DP_SHARES if dp else default_shares(cohort, keys)
    cohort = split_people(cohort, shares, keys)
    for name in (TRAIN, TUNING):
        if not len(cohort.split(name)):
            raise InputError(f"Too few patients: the {name} split is empty, and a release needs about a thousand.")
    return SplitCohort(cohort, shares, used_shares)

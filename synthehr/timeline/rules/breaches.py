"""Find, in a batch of events, what the grammar's constraints are about: sexes, ages, static codes and stays.

A subject is given by its index in the batch, and may be listed more than once.
"""

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile, StayPatterns
from synthehr.conventions import YEAR
from synthehr.timeline.records import TidyEvents, matches
from synthehr.timeline.vocab_arrays import AGE_BANDS

SEX_GROUP = "sex"


def subjects_by_sex(events: TidyEvents, profile: Profile) -> list[np.ndarray]:
    """Return two masks over the subjects: those with a code for female, and those with one for male."""
    return [events.subjects_with(events.with_role(pattern)) for pattern in (profile.female, profile.male)]


def decades_of_age(events: TidyEvents) -> np.ndarray:
    """Return the subject's decade of age at each event, from 0. It is NaN for a static event, or with no birth."""
    age = (events.time - events.birth[events.owner]) / YEAR
    return np.where(events.static, np.nan, (age // 10).clip(0, AGE_BANDS - 1))


def static_group(name: str, profile: Profile) -> str:
    """Return the group of a static code: SEX_GROUP, or else the code up to its first slash, such as RACE."""
    return SEX_GROUP if matches(profile.sex, [name])[0] else name.split("/")[0]


def several_of_a_group(events: TidyEvents, profile: Profile) -> tuple[np.ndarray, pl.Series]:
    """Return pairs of a subject and a group of static codes of which that subject has two or more."""
    statics = pl.DataFrame({"owner": events.owner[events.static], "code": events.code[events.static]}).unique()
    groups = {code: static_group(events.names[code], profile) for code in statics["code"].unique()}
    pairs = statics.select("owner", group=pl.col("code").replace_strict(groups, return_dtype=pl.String))
    pairs = pairs.filter(pairs.is_duplicated())
    return pairs["owner"].to_numpy(), pairs["group"]


def last_discharges(events: TidyEvents, profile: Profile) -> tuple[np.ndarray, pl.Series]:
    """Return the subjects who have a hospital discharge, and the code of each one's last."""
    rows = events.last_rows(events.with_role(profile.stays["hospital"].end))
    return events.owner[rows], events.names_of(events.code[rows])


def stay_irregularities(events: TidyEvents, stay: StayPatterns) -> list[np.ndarray]:
    """Return five arrays of subjects: those with this kind of stay, then those with each irregularity of StayRules."""
    is_start = events.with_role(stay.start) & ~events.static
    is_end = events.with_role(stay.end) & ~events.static
    rows = np.flatnonzero(is_start | is_end)
    rows = rows[np.lexsort((is_end[rows], events.time[rows], events.owner[rows]))]  # in an instant, starts come first
    owner = events.owner[rows]
    is_start = is_start[rows]

    # Count the open stays after each row. An end without a start closes nothing, so the count never goes below zero.
    changes = pl.DataFrame({"owner": owner, "change": np.where(is_start, 1, -1)})
    balance = pl.col("change").cum_sum()
    unmatched_ends = -balance.cum_min().clip(upper_bound=0)
    open_after = changes.select((balance + unmatched_ends).over("owner")).to_series().to_numpy()

    is_subjects_first = np.diff(owner, prepend=-1) != 0
    is_subjects_last = np.diff(owner, append=-1) != 0
    open_before = np.where(is_subjects_first, 0, np.roll(open_after, 1))
    time_passes = ~is_subjects_last & (np.diff(events.time[rows], append=0) > 0)

    starts_while_open = is_start & (open_before > 0)
    ends_while_closed = ~is_start & (open_before == 0)
    stays_open = is_subjects_last & (open_after > 0)
    overlaps = time_passes & (open_after > 1)
    return [owner, owner[starts_while_open], owner[ends_while_closed], owner[stays_open], owner[overlaps]]

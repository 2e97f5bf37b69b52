"""Tidy MEDS events into what a timeline can hold: demographics first, nothing before birth, death last."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.conventions import DAY, POOLED_AGE, YEAR
from synthehr.timeline.clock import MAX_CLOCK

GRACE = DAY  # a birth or death may be a bare date, so the same day's events can lie on its wrong side
NO_BIRTH = -1
_NEVER = np.iinfo(np.int64).max // 2


def matches(pattern: str, names: Sequence[str]) -> np.ndarray:
    search = re.compile(pattern).search
    return np.array([search(name) is not None for name in names], dtype=bool)


def last_of(among: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """Return the position of each owner's last marked row."""
    rows = np.flatnonzero(among)
    return rows[np.diff(owner[rows], append=-1) != 0]


@dataclass(frozen=True)
class TidyEvents:
    names: list[str]  # of the codes
    ids: np.ndarray  # one a subject
    birth: np.ndarray  # seconds since 1970, or NaN
    birth_code: np.ndarray  # index into names, or NO_BIRTH
    owner: np.ndarray  # one an event: index into ids, ascending
    code: np.ndarray  # index into names
    static: np.ndarray
    time: np.ndarray  # seconds since 1970; ascending over a subject's timed events
    value: np.ndarray  # NaN if there is none
    outside_life: int  # events left out because they came before birth or after death

    def where(self, keep: np.ndarray) -> "TidyEvents":
        columns = ("owner", "code", "static", "time", "value")
        return replace(self, **{name: getattr(self, name)[keep] for name in columns})

    def earliest(self, among: np.ndarray) -> np.ndarray:
        """Return each subject's first time among these events."""
        first = np.full(len(self.ids), _NEVER)
        np.minimum.at(first, self.owner[among], self.time[among])
        return first

    def latest(self, among: np.ndarray) -> np.ndarray:
        last = np.full(len(self.ids), -_NEVER)
        np.maximum.at(last, self.owner[among], self.time[among])
        return last

    def having(self, among: np.ndarray) -> np.ndarray:
        return np.bincount(self.owner[among], minlength=len(self.ids)) > 0

    def births(self, person: np.ndarray) -> pl.DataFrame:
        """Return `person` and `name`: the codes that give each person's date of birth. `person` has one a subject."""
        born = self.birth_code != NO_BIRTH
        names = pl.Series(self.names, dtype=pl.String).gather(self.birth_code[born])
        return pl.DataFrame({"person": person[born], "name": names}).unique()

    def starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the time of each subject's first event (0 if there is none), and the pooled age then."""
        start = self.earliest(~self.static)
        age = np.where(start == _NEVER, np.nan, (start - self.birth) / YEAR)
        return np.where(start == _NEVER, 0, start), age.round(2).clip(0, POOLED_AGE)


def read_codes(events: pl.DataFrame, profile: Profile) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the distinct codes, each event's index into them, and whether a timeline holds the event as static."""
    names = events["code"].unique().sort().to_list()
    code = events["code"].cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int32)
    demographic = (matches(profile.sex, names) | matches(profile.race, names))[code]
    dead = matches(profile.death, names)[code]
    return names, code, (events["time"].is_null().to_numpy() | demographic) & ~dead


def tidy(events: pl.DataFrame, profile: Profile) -> TidyEvents:
    """Read one of `Cohort.batches`."""
    names, code, static = read_codes(events, profile)
    ids = events["subject_id"].rle().struct.unnest()
    undated = events["time"].is_null().to_numpy()
    born, dead = (matches(pattern, names)[code] for pattern in (profile.birth, profile.death))
    records = TidyEvents(
        names=names,
        ids=ids["value"].to_numpy(),
        birth=np.empty(0),
        birth_code=np.full(ids.height, NO_BIRTH),
        owner=np.repeat(np.arange(ids.height, dtype=np.int32), ids["len"].to_numpy()),
        code=code,
        static=static,
        time=events["time"].dt.epoch("us").fill_null(0).to_numpy() // 1_000_000,
        value=events["numeric_value"].to_numpy(),
        outside_life=0,
    )
    births = last_of(born & ~undated, records.owner)
    records.birth_code[records.owner[births]] = code[births]
    birth, death = records.earliest(born & ~undated), records.latest(dead & ~undated)
    earliest = np.where(birth == _NEVER, -_NEVER, birth - GRACE)[records.owner]
    latest = np.where(death == -_NEVER, _NEVER, death + GRACE)[records.owner]
    clinical = ~records.static & ~born & ~undated
    alive = clinical & (records.time >= earliest) & ((records.time <= latest) | dead)

    # One death closes the record: the last one given, moved to the last event that it had grace for.
    deaths = last_of(dead, records.owner)
    records.time[deaths] = records.latest(alive)[records.owner[deaths]]
    keep = (records.static | alive) & ~born & ~dead
    keep[deaths] = records.time[deaths] > -_NEVER
    records = replace(
        records, birth=np.where(birth == _NEVER, np.nan, birth), outside_life=int((clinical & ~alive).sum())
    )
    order = np.flatnonzero(keep)
    return _capped(records.where(order[np.argsort(2 * records.owner[order] + dead[order], kind="stable")]))


def _capped(records: TidyEvents) -> TidyEvents:
    """Hold events that lie absurdly far from the start at the longest life there is."""
    start, _ = records.starts()
    return replace(records, time=np.minimum(records.time, start[records.owner] + MAX_CLOCK - DAY))

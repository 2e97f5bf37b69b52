"""Tidy MEDS events into what a timeline can hold: sex and race as static codes, nothing before birth, death last."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import Cohort
from synthehr.conventions import DATE_GRACE, DAY, POOLED_AGE, YEAR
from synthehr.timeline.clock import MAX_CLOCK

NO_BIRTH = -1
_INFINITY = np.iinfo(np.int64).max // 2  # later than any time, with room to add to it


def matches(pattern: str, names: Sequence[str]) -> np.ndarray:
    """Mark the names in which a regular expression is found."""
    search = re.compile(pattern).search
    return np.array([search(name) is not None for name in names], dtype=bool)


@dataclass(frozen=True)
class TidyEvents:
    """A batch of subjects' events as arrays. Births are held apart, and are not among the events.

    In the methods, `among` is a mask over the events.
    """

    names: list[str]  # the distinct MEDS codes
    ids: np.ndarray  # [subjects]
    birth: np.ndarray  # [subjects] seconds since 1970, or NaN
    birth_code: np.ndarray  # [subjects] index into names, or NO_BIRTH
    owner: np.ndarray  # [events] the event's subject, as an index into ids; ascending
    code: np.ndarray  # [events] index into names
    static: np.ndarray  # [events] whether the event belongs in the header
    time: np.ndarray  # [events] seconds since 1970; ascending over a subject's timed events
    value: np.ndarray  # [events] NaN if there is none
    outside_life: int  # how many events were left out because they came before birth or after death

    def select(self, rows: np.ndarray) -> "TidyEvents":
        """Keep these events, given as a mask or as positions. Every subject stays."""
        columns = ("owner", "code", "static", "time", "value")
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    def with_role(self, pattern: str) -> np.ndarray:
        """Mark the events whose code matches one of the profile's patterns."""
        return matches(pattern, self.names)[self.code]

    def names_of(self, code: np.ndarray | pl.Series) -> pl.Series:
        """Turn indices into `names` back into MEDS codes."""
        return pl.Series(self.names, dtype=pl.String).gather(code)

    def subjects_with(self, among: np.ndarray) -> np.ndarray:
        """Mark the subjects who have any of these events."""
        return np.bincount(self.owner[among], minlength=len(self.ids)) > 0

    def last_rows(self, among: np.ndarray) -> np.ndarray:
        """Return the position of each subject's last one of these events, for the subjects who have one."""
        rows = np.flatnonzero(among)
        is_subjects_last = np.diff(self.owner[rows], append=-1) != 0
        return rows[is_subjects_last]

    def earliest(self, among: np.ndarray) -> np.ndarray:
        """Return each subject's first time among these events, or _INFINITY."""
        first = np.full(len(self.ids), _INFINITY)
        np.minimum.at(first, self.owner[among], self.time[among])
        return first

    def latest(self, among: np.ndarray) -> np.ndarray:
        """Return each subject's last time among these events, or -_INFINITY."""
        last = np.full(len(self.ids), -_INFINITY)
        np.maximum.at(last, self.owner[among], self.time[among])
        return last

    def birth_codes(self, person: np.ndarray) -> pl.DataFrame:
        """Return the distinct pairs of a `person` and the `name` of a code that gives their date of birth.

        The argument holds each subject's person.
        """
        has_birth = self.birth_code != NO_BIRTH
        return pl.DataFrame({"person": person[has_birth], "name": self.names_of(self.birth_code[has_birth])}).unique()

    def start_times_and_ages(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the time of each subject's first timed event, and the age then in years, at most POOLED_AGE.

        A subject with no timed event starts at 0. The age is NaN for such a subject, and for one with no birth.
        """
        start = self.earliest(~self.static)
        has_start = start != _INFINITY
        age = np.where(has_start, (start - self.birth) / YEAR, np.nan)
        return np.where(has_start, start, 0), age.round(2).clip(0, POOLED_AGE)


def read_codes(events: pl.DataFrame, profile: Profile) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the distinct codes, each event's index into them, and whether a timeline holds the event as static.

    An event is static if it has no time, or states a sex or a race. A death never is.
    """
    names = events["code"].unique().sort().to_list()
    code = events["code"].cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int32)
    is_undated = events["time"].is_null().to_numpy()
    is_demographic = (matches(profile.sex, names) | matches(profile.race, names))[code]
    is_death = matches(profile.death, names)[code]
    return names, code, (is_undated | is_demographic) & ~is_death


def tidy_batches(cohort: Cohort, profile: Profile) -> Iterator[tuple[TidyEvents, np.ndarray]]:
    """Yield a cohort's events batch by batch, each batch with the person of each of its subjects."""
    for batch in cohort.batches():
        events = tidy(batch, profile)
        yield events, cohort.person_of(events.ids)


def tidy(batch: pl.DataFrame, profile: Profile) -> TidyEvents:
    """Tidy one of `Cohort.batches`.

    Births are taken out of the events. Events more than DATE_GRACE before birth or after death are left out, and a
    subject keeps at most one death, as the last event.
    """
    events = _as_arrays(batch, profile)
    is_dated = batch["time"].is_not_null().to_numpy()
    is_birth = events.with_role(profile.birth)
    is_death = events.with_role(profile.death)

    birth = events.earliest(is_birth & is_dated)
    death = events.latest(is_death & is_dated)
    birth_rows = events.last_rows(is_birth & is_dated)
    events.birth_code[events.owner[birth_rows]] = events.code[birth_rows]
    life_starts = np.where(birth == _INFINITY, -_INFINITY, birth - DATE_GRACE)[events.owner]
    life_ends = np.where(death == -_INFINITY, _INFINITY, death + DATE_GRACE)[events.owner]
    is_clinical = is_dated & ~events.static & ~is_birth
    is_within_life = is_clinical & (events.time >= life_starts) & ((events.time <= life_ends) | is_death)

    # The last death given closes the record, so it moves to the time of the last event within life.
    death_rows = events.last_rows(is_death)
    events.time[death_rows] = events.latest(is_within_life)[events.owner[death_rows]]
    keep = (events.static | is_within_life) & ~is_birth & ~is_death
    keep[death_rows] = events.time[death_rows] > -_INFINITY  # an undated death needs some event to take its time from
    rows = np.flatnonzero(keep)
    by_subject_with_death_last = np.argsort(2 * events.owner[rows] + is_death[rows], kind="stable")

    events = replace(
        events.select(rows[by_subject_with_death_last]),
        birth=np.where(birth == _INFINITY, np.nan, birth),
        outside_life=int((is_clinical & ~is_within_life).sum()),
    )
    return _cap_times(events)


def _as_arrays(batch: pl.DataFrame, profile: Profile) -> TidyEvents:
    """Convert every event of a batch as it stands, with births not yet read and an undated event at time 0."""
    names, code, static = read_codes(batch, profile)
    subjects = batch["subject_id"].rle().struct.unnest()  # `value` is the id, and `len` its number of events
    return TidyEvents(
        names=names,
        ids=subjects["value"].to_numpy(),
        birth=np.full(subjects.height, np.nan),
        birth_code=np.full(subjects.height, NO_BIRTH),
        owner=np.repeat(np.arange(subjects.height, dtype=np.int32), subjects["len"].to_numpy()),
        code=code,
        static=static,
        time=batch["time"].dt.epoch("us").fill_null(0).to_numpy() // 1_000_000,
        value=batch["numeric_value"].to_numpy(),
        outside_life=0,
    )


def _cap_times(events: TidyEvents) -> TidyEvents:
    """Move events that lie absurdly long after their record's start back to the last day that a clock can show."""
    start, _ = events.start_times_and_ages()
    return replace(events, time=np.minimum(events.time, start[events.owner] + MAX_CLOCK - DAY))

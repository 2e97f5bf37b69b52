"""End the follow-up of sampled patients before they turn 91, so that no record shows an age over the pooled one.

This is administrative censoring. A timeline is sampled to its own end and cut afterwards, so a patient who would have
died later leaves the cohort alive, and the hazard of every event at younger ages stays as the model has it.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from synthehr.conventions import DAY, MIN_PEOPLE, POOLED_AGE, YEAR
from synthehr.timeline.decode import birth_clocks
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines, take_rows
from synthehr.timeline.vocab_arrays import NO_BIN

# By the calendar, leap days can bring the 91st birthday almost two days sooner than 91 years of average length.
_LIFETIME = (POOLED_AGE + 1) * YEAR - 2 * DAY
# How regularly a code must end records to be their exit. Less would take a frequent visit for one, and more would
# miss the exit of a briefly trained model.
_EXIT_SHARE = 0.8


@dataclass(frozen=True)
class Censored:
    timelines: Timelines
    cut: np.ndarray  # one a timeline: it lost events
    spoiled: np.ndarray  # it lost every event, or the cut moved it to another stratum


def _oldest_stated_ages(tokenizer: Tokenizer) -> np.ndarray:
    """Return, for each bin of values, the highest age in years that it can state; NaN if its code is no age."""
    table, pattern = tokenizer.values, tokenizer.profile.age
    ages = np.full(table.first + len(table.series), np.nan)
    for code in np.flatnonzero(tokenizer.with_role(pattern) | tokenizer.with_role(pattern, "static")):
        if bins := tokenizer.entries[code].bins:
            ages[table.first + np.flatnonzero(table.series == code)] = bins.edges[1:]
    return ages.clip(0, POOLED_AGE)


def _count(timelines: Timelines, among: np.ndarray) -> np.ndarray:
    """Count each timeline's marked steps."""
    return np.bincount(timelines.owners[among], minlength=len(timelines))


class Censor:
    """Cuts the shards of one cohort. `strata` are those of --where and --mix."""

    def __init__(self, tokenizer: Tokenizer, strata: Collection[str] = ()) -> None:
        profile = tokenizer.profile
        self.is_event = tokenizer.of_kind("event")
        self.is_death = tokenizer.with_role(profile.death)
        self.stated_ages = _oldest_stated_ages(tokenizer)
        self.conditions = [tokenizer.codes_meeting(name) for name in tokenizer.conditions if name in strata]
        # For each kind of stay, 1 at a code that opens one and -1 at a code that closes one.
        self.stays = [
            tokenizer.with_role(stay.start).astype(np.int64) - tokenizer.with_role(stay.end)
            for stay in profile.stays.values()
        ]
        bare = np.array([entry.may_lack_value for entry in tokenizer.entries])
        self.may_be_exit = self.is_event & bare & ~self.is_death & ~np.any(self.stays, axis=0)
        # Over the survivors sampled so far: each code's events, and those in the last instant of their timeline.
        self.survivors = 0
        self.events = np.zeros(len(bare), np.int64)
        self.final_events = np.zeros(len(bare), np.int64)

    def _note_endings(self, timelines: Timelines) -> None:
        code, clock, owner = timelines.steps["code"], timelines.steps["clock"], timelines.owners
        last = timelines.offsets[1:] - 1
        survives = self.is_event[code[last]] & ~self.is_death[code[last]]
        final = clock == clock[last][owner]
        self.survivors += int(survives.sum())
        self.events += np.bincount(code[survives[owner]], minlength=len(self.events))
        self.final_events += np.bincount(code[survives[owner] & final], minlength=len(self.events))

    def _exit_code(self) -> int | None:
        """Return the code, if there is one, that ends survivors' records and comes nowhere else, such as STUDY_EXIT."""
        shares = self.may_be_exit * self.final_events / np.maximum(self.events, max(self.survivors, MIN_PEOPLE))
        return int(shares.argmax()) if shares.max() >= _EXIT_SHARE else None

    def _limits(self, timelines: Timelines) -> np.ndarray:
        """Return the clock at which each patient turns 91.

        With no date of birth, a patient is as old as any age that the record states, and at least as old as the record.
        """
        clock = timelines.steps["clock"]
        stated = np.nan_to_num(self.stated_ages[timelines.steps["bin"]])
        implied = np.minimum.reduceat(clock - stated * YEAR, timelines.offsets[:-1])
        born = np.where(np.isnan(timelines.records["age"]), implied, birth_clocks(timelines))
        return np.asarray(born.astype(np.int64) + _LIFETIME)

    def _before_open_stays(self, timelines: Timelines, limits: np.ndarray) -> np.ndarray:
        """Move each limit back to the start of any stay that it would part from its end."""
        code, owner = timelines.steps["code"], timelines.owners
        changes = {str(kind): change[code] for kind, change in enumerate(self.stays)}
        steps = pl.DataFrame({"owner": owner, "clock": timelines.steps["clock"], "limit": limits[owner], **changes})
        instants = steps.group_by("owner", "clock", "limit", maintain_order=True).sum()
        in_a_stay = pl.lit(False)
        for kind in changes:
            net = pl.col(kind).cum_sum()
            depth = net - net.cum_min().clip(upper_bound=0)  # an end without a start closes nothing
            in_a_stay |= depth > depth.cum_min(reverse=True)  # a stay that never ends has no end to lose
        instants = instants.with_columns(may_cut_before=~in_a_stay.shift(fill_value=False).over("owner"))
        reached = (pl.col("clock") < pl.col("limit")).shift(fill_value=True).over("owner")
        cuts = instants.filter("may_cut_before", reached).group_by("owner", maintain_order=True).last()
        return np.asarray(np.minimum(cuts["clock"].to_numpy(), limits))

    def _cut_at(self, timelines: Timelines, limits: np.ndarray) -> Timelines:
        """Drop the events from each limit on. If records end with an exit code, put that on the last day followed."""
        steps, firsts = timelines.steps.copy(), timelines.offsets[:-1]
        kept = ~self.is_event[steps["code"]] | (steps["clock"] < limits[timelines.owners])
        sizes = _count(timelines, kept)
        if (exit_code := self._exit_code()) is not None:
            has_exit = _count(timelines, kept & (steps["code"] == exit_code)) > 0
            exiting = (sizes < timelines.records["steps"]) & ~has_exit
            start = steps["clock"][firsts[exiting]]
            last_day = start + (limits[exiting] - 1 - start) // DAY * DAY
            place = (firsts + sizes)[exiting]  # of the first dropped step
            steps["code"][place] = exit_code
            steps["bin"][place] = NO_BIN
            steps["clock"][place] = np.maximum(last_day, steps["clock"][place - 1])
            kept[place] = True
        records = timelines.records.copy()
        records["steps"] = _count(timelines, kept)
        return Timelines(take_rows(steps, kept), records)

    def __call__(self, timelines: Timelines) -> Censored:
        self._note_endings(timelines)
        limits, clock = self._limits(timelines), timelines.steps["clock"]
        cut = clock[timelines.offsets[1:] - 1] >= limits
        if not cut.any():
            return Censored(timelines, cut, cut)
        limits[cut] = self._before_open_stays(timelines[np.flatnonzero(cut)], limits[cut])
        shortened = self._cut_at(timelines, limits)
        spoiled = limits <= clock[timelines.offsets[:-1]]
        for meeting in self.conditions:
            before, after = (_count(side, meeting[side.steps["code"]]) > 0 for side in (timelines, shortened))
            spoiled |= before != after
        return Censored(shortened, cut, spoiled)

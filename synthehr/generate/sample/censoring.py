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
_SECONDS_UNTIL_91 = (POOLED_AGE + 1) * YEAR - 2 * DAY
# How regularly a code must end records to be their exit code. Less would take a frequent visit for one, and more would
# miss the exit code of a briefly trained model.
_MIN_EXIT_SHARE = 0.8


@dataclass(frozen=True)
class Censored:
    """Timelines after censoring, and two masks over them."""

    timelines: Timelines
    cut: np.ndarray  # it lost events
    spoiled: np.ndarray  # it lost every event, or the cut moved it to another stratum, so it must be replaced


def _oldest_stated_ages(tokenizer: Tokenizer) -> np.ndarray:
    """Return, for each bin of values, the highest age in years that it can state; NaN if its code is no age."""
    table = tokenizer.value_bins
    age_pattern = tokenizer.profile.age
    states_an_age = tokenizer.with_role(age_pattern) | tokenizer.with_role(age_pattern, "static")
    ages = np.full(table.first + len(table.series), np.nan)
    for code in np.flatnonzero(states_an_age):
        bins = tokenizer.entries[code].bins
        if bins:
            ages[table.first + np.flatnonzero(table.series == code)] = bins.edges[1:]
    return ages.clip(0, POOLED_AGE)


def _count_steps(timelines: Timelines, marked: np.ndarray) -> np.ndarray:
    """Count each timeline's steps that the mask `marked` [steps] selects."""
    return np.bincount(timelines.owners[marked], minlength=len(timelines))


def _has_any(timelines: Timelines, codes: np.ndarray) -> np.ndarray:
    """Mark the timelines that have one of the codes in the mask `codes`."""
    return _count_steps(timelines, codes[timelines.steps["code"]]) > 0


class Censor:
    """Censors the shards of one cohort in turn, and learns from them whether records end with an exit code.

    `strata` are those of --where and --mix. A cut that moves a patient out of one of them spoils the timeline.
    """

    def __init__(self, tokenizer: Tokenizer, strata: Collection[str] = ()) -> None:
        profile = tokenizer.profile
        self.is_event = tokenizer.of_kind("event")
        self.is_death = tokenizer.with_role(profile.death)
        self.stated_ages = _oldest_stated_ages(tokenizer)
        self.condition_codes = [tokenizer.codes_meeting(name) for name in tokenizer.conditions if name in strata]
        # For each kind of stay, 1 at a code that opens one and -1 at a code that closes one.
        self.stay_changes = [
            tokenizer.with_role(stay.start).astype(np.int64) - tokenizer.with_role(stay.end)
            for stay in profile.stays.values()
        ]
        may_lack_value = np.array([entry.may_lack_value for entry in tokenizer.entries])
        opens_or_closes_a_stay = np.any(self.stay_changes, axis=0)
        self.may_be_exit = self.is_event & may_lack_value & ~self.is_death & ~opens_or_closes_a_stay
        # Over the survivors sampled so far: each code's events, and those in the last instant of their timeline.
        self.survivors = 0
        self.event_counts = np.zeros(len(tokenizer.entries), np.int64)
        self.final_event_counts = np.zeros(len(tokenizer.entries), np.int64)

    def __call__(self, timelines: Timelines) -> Censored:
        """Cut each timeline before the 91st birthday, or before the start of a stay that would last until then."""
        self._count_endings(timelines)
        limits = self._birthday_limits(timelines)
        first_clock = timelines.steps["clock"][timelines.offsets[:-1]]
        last_clock = timelines.steps["clock"][timelines.offsets[1:] - 1]
        cut = last_clock >= limits
        if not cut.any():
            return Censored(timelines, cut=cut, spoiled=cut)

        limits[cut] = self._before_open_stays(timelines[np.flatnonzero(cut)], limits[cut])
        shortened = self._cut_at(timelines, limits)
        spoiled = limits <= first_clock
        for codes in self.condition_codes:
            spoiled |= _has_any(timelines, codes) != _has_any(shortened, codes)
        return Censored(shortened, cut, spoiled)

    def _count_endings(self, timelines: Timelines) -> None:
        """Add the timelines that end alive to the counts from which `_exit_code` is found."""
        code = timelines.steps["code"]
        clock = timelines.steps["clock"]
        owner = timelines.owners
        last_step = timelines.offsets[1:] - 1
        survives = self.is_event[code[last_step]] & ~self.is_death[code[last_step]]
        of_a_survivor = survives[owner]
        in_last_instant = clock == clock[last_step][owner]

        codes = len(self.event_counts)
        self.survivors += int(survives.sum())
        self.event_counts += np.bincount(code[of_a_survivor], minlength=codes)
        self.final_event_counts += np.bincount(code[of_a_survivor & in_last_instant], minlength=codes)

    def _exit_code(self) -> int | None:
        """Return the code, if there is one, that ends survivors' records and comes nowhere else, such as STUDY_EXIT."""
        # The final events must be most of the code's events, and also about as many as there are survivors.
        opportunities = np.maximum(self.event_counts, max(self.survivors, MIN_PEOPLE))
        shares = np.where(self.may_be_exit, self.final_event_counts / opportunities, 0)
        return int(shares.argmax()) if shares.max() >= _MIN_EXIT_SHARE else None

    def _birthday_limits(self, timelines: Timelines) -> np.ndarray:
        """Return the clock at which each patient turns 91.

        With no date of birth, a patient is as old as any age that the record states, and at least as old as the record.
        """
        stated_age = np.nan_to_num(self.stated_ages[timelines.steps["bin"]])  # 0 at a step that states none
        implied_births = timelines.steps["clock"] - stated_age * YEAR
        earliest_implied = np.minimum.reduceat(implied_births, timelines.offsets[:-1])
        born = np.where(np.isnan(timelines.records["age"]), earliest_implied, birth_clocks(timelines))
        return np.asarray(born.astype(np.int64) + _SECONDS_UNTIL_91)

    def _before_open_stays(self, timelines: Timelines, limits: np.ndarray) -> np.ndarray:
        """Move each limit back to the start of any stay that it would cut off from its end."""
        owner = timelines.owners
        changes = {str(kind): change[timelines.steps["code"]] for kind, change in enumerate(self.stay_changes)}
        steps = pl.DataFrame({"owner": owner, "clock": timelines.steps["clock"], "limit": limits[owner], **changes})
        instants = steps.group_by("owner", "clock", "limit", maintain_order=True).sum()

        # Whether a stay that will be closed later is open just after each instant.
        in_a_stay = pl.lit(False)
        for kind in changes:
            net_openings = pl.col(kind).cum_sum()
            depth = net_openings - net_openings.cum_min().clip(upper_bound=0)  # an end without a start closes nothing
            in_a_stay |= depth > depth.cum_min(reverse=True)  # a stay that never ends has no end to lose
        instants = instants.with_columns(may_cut_before=~in_a_stay.shift(fill_value=False).over("owner"))

        # Cut before the latest such instant, up to and including the first that is past the limit.
        previous_is_in_time = (pl.col("clock") < pl.col("limit")).shift(fill_value=True).over("owner")
        cuts = instants.filter("may_cut_before", previous_is_in_time).group_by("owner", maintain_order=True).last()
        return np.asarray(np.minimum(cuts["clock"].to_numpy(), limits))

    def _cut_at(self, timelines: Timelines, limits: np.ndarray) -> Timelines:
        """Drop the events from each limit on. If records end with an exit code, put that on the last day followed."""
        steps = timelines.steps.copy()
        kept = ~self.is_event[steps["code"]] | (steps["clock"] < limits[timelines.owners])

        exit_code = self._exit_code()
        if exit_code is not None:
            kept_counts = _count_steps(timelines, kept)
            has_exit = _count_steps(timelines, kept & (steps["code"] == exit_code)) > 0
            needs_exit = (kept_counts < timelines.records["steps"]) & ~has_exit
            first_step = timelines.offsets[:-1][needs_exit]
            start = steps["clock"][first_step]
            whole_days_followed = (limits[needs_exit] - 1 - start) // DAY
            # The exit takes the place of the first step that was dropped.
            exit_step = first_step + kept_counts[needs_exit]
            steps["code"][exit_step] = exit_code
            steps["bin"][exit_step] = NO_BIN
            steps["clock"][exit_step] = np.maximum(start + whole_days_followed * DAY, steps["clock"][exit_step - 1])
            kept[exit_step] = True

        records = timelines.records.copy()
        records["steps"] = _count_steps(timelines, kept)
        return Timelines(take_rows(steps, kept), records)

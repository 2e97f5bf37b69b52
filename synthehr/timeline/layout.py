"""Put tidy events into the order of a timeline, under a header. This needs a vocabulary, but no bins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from synthehr.conventions import DAY, MINUTE
from synthehr.timeline.clock import HOURLY_PHASE, MAX_CLOCK, PERIODS, SINCE_START, hourly_phases
from synthehr.timeline.published import INTERVAL_SECONDS
from synthehr.timeline.records import TidyEvents
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import RECORD, sort_into_series
from synthehr.timeline.vocab_arrays import LENGTH_BASE, START

WITHHELD = -1  # the code of an event that the vocabulary has no place for


class TimeGaps(NamedTuple):
    """The gaps of some timelines, before they are binned."""

    step: np.ndarray  # [gaps] the step that comes after the gap
    seconds: np.ndarray  # [gaps] its length
    on_resolution: np.ndarray  # [resolutions, gaps] whether it ends exactly on a unit of each time resolution


@dataclass(frozen=True)
class TimelineLayout:
    """Timelines end to end, with their steps in final order, and with values and times still as numbers."""

    records: np.ndarray  # [timelines] of RECORD
    owner: np.ndarray  # [steps] index into records
    code: np.ndarray  # [steps] index into the tokenizer's entries
    clock: np.ndarray  # [steps] seconds since the record's origin
    value: np.ndarray  # [steps] NaN if there is none
    repeat: np.ndarray  # [steps] the value equals the timeline's last one for this code
    withheld: int  # how many events were left out for having no place in the vocabulary

    def gaps(self) -> TimeGaps:
        """Find every place where time passes within a timeline."""
        is_first = self.code == START
        seconds = np.diff(self.clock, prepend=0)
        step = np.flatnonzero((seconds > 0) & ~is_first)
        arrival = self.clock[step]
        counted_from = {
            SINCE_START: self.clock[is_first][self.owner[step]],
            HOURLY_PHASE: hourly_phases(self.clock, is_first)[step - 1],
        }
        on_resolution = [
            (arrival - counted_from.get(resolution, 0)) % period == 0 for resolution, period in enumerate(PERIODS)
        ]
        return TimeGaps(step, seconds[step], np.stack(on_resolution))


def lay_out(events: TidyEvents, tokenizer: Tokenizer) -> TimelineLayout:
    """Give each subject a header, and sort the steps by instant and then by code. The tokenizer may be a draft."""
    events, withheld = _in_vocabulary(events, tokenizer)
    events = events.select(_without_repeated_statics(events, tokenizer))
    start, age = events.start_times_and_ages()
    if not tokenizer.is_draft and not tokenizer.has_ages:  # no sampled timeline will have an age, so no real one may
        age = np.full_like(age, np.nan)
    origin = start - start % DAY
    header_codes, header_values = _header_steps(events, tokenizer, start, age)
    header_instant, event_instant, event_time = _group_into_instants(events, start, _shortest_gap(tokenizer))

    def header_then_events(header: np.ndarray, of_events: np.ndarray) -> np.ndarray:
        """Make one column of all header steps, subject by subject, and then all events."""
        return np.concatenate([np.broadcast_to(header, header_codes.shape).T.ravel(), of_events])

    code = header_then_events(header_codes, events.code)
    order = np.argsort(header_then_events(header_instant, event_instant) * len(tokenizer.entries) + code, kind="stable")
    code = code[order]
    value = header_then_events(header_values, events.value)[order]
    clock = header_then_events(start - origin, event_time - origin[events.owner])[order]

    records: np.ndarray = np.zeros(len(events.ids), RECORD)
    records["id"] = events.ids
    records["steps"] = np.bincount(events.owner, minlength=len(records)) + len(header_codes)
    records["origin"] = origin
    records["age"] = age
    records["length"] = LENGTH_BASE ** header_values[-1]
    owner = np.repeat(np.arange(len(records)), records["steps"])
    repeat = _repeated_values(owner, code, value) if tokenizer.scheme == "fitted" else np.zeros(len(code), bool)
    return TimelineLayout(records, owner, code, clock, value, repeat, withheld)


def look_up_entries(
    names: Sequence[str], code: np.ndarray, static: np.ndarray, tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray]:
    """Return each event's number in the vocabulary, and whether that is the entry of its exact code.

    The first three arguments are what `read_codes` returns. A code that the vocabulary lacks falls back to its nearest
    ancestor there, or else is WITHHELD.
    """
    # A name may be both timed and static, so the tables have a column for each.
    entry = np.full((len(names), 2), WITHHELD, np.int32)
    is_exact = np.zeros((len(names), 2), bool)
    for row, name in enumerate(names):
        for column, kind in enumerate(("event", "static")):
            is_exact[row, column] = (kind, name) in tokenizer.index
            nearest_first = [name] if is_exact[row, column] else tokenizer.profile.lineage(name)[::-1]
            known = (tokenizer.index[kind, each] for each in nearest_first if (kind, each) in tokenizer.index)
            entry[row, column] = next(known, WITHHELD)
    flat_index = 2 * code + static
    return entry.ravel()[flat_index], is_exact.ravel()[flat_index]


def _in_vocabulary(events: TidyEvents, tokenizer: Tokenizer) -> tuple[TidyEvents, int]:
    """Renumber the events' codes as the tokenizer's entries. Returns the events that have one, and how many do not.

    An event with no value is also left out if its entry must have one.
    """
    code, is_exact = look_up_entries(events.names, events.code, events.static, tokenizer)
    # A value is in its own code's unit, so it does not move up to an ancestor.
    value = np.where(is_exact, events.value, np.float32(np.nan))
    needs_value = np.array([not entry.may_lack_value for entry in tokenizer.entries])
    is_withheld = (code == WITHHELD) | (needs_value[code] & np.isnan(value))
    renumbered = replace(events, names=tokenizer.names, code=code, value=value)
    return renumbered.select(~is_withheld), int(is_withheld.sum())


def _without_repeated_statics(events: TidyEvents, tokenizer: Tokenizer) -> np.ndarray:
    """Mark the events to keep: every timed one, and a subject's first of each static code or exclusive group."""
    # A code outside any group is a group by itself. The space keeps its label apart from the real groups' names.
    labels = [entry.group or f" {code}" for code, entry in enumerate(tokenizer.entries)]
    _, group_of_code = np.unique(labels, return_inverse=True)
    static_rows = np.flatnonzero(events.static)
    subject = events.owner[static_rows].astype(np.int64)
    subject_and_group = subject * len(group_of_code) + group_of_code[events.code[static_rows]]
    _, firsts = np.unique(subject_and_group, return_index=True)
    keep = ~events.static
    keep[static_rows[firsts]] = True
    return keep


def _header_steps(
    events: TidyEvents, tokenizer: Tokenizer, start: np.ndarray, age: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes and the values, each [slots, subjects], of the steps that every timeline has.

    The slots are START, age, time of day, each condition, the ending and, last, the length.
    """
    index = tokenizer.index
    subjects = len(events.ids)
    slots: list[tuple[int | np.ndarray, float | np.ndarray]] = [  # a code and its value
        (START, np.nan),
        (index["age", ""], age),
        (index["clock", ""], (start % DAY) // MINUTE),
    ]
    for name in tokenizer.conditions:
        has_condition = events.subjects_with(tokenizer.codes_meeting(name)[events.code])
        slots.append((np.where(has_condition, index["has", name], index["lacks", name]), np.nan))
    slots.append((_ending_codes(events, tokenizer), np.nan))
    steps = np.bincount(events.owner, minlength=subjects) + len(slots) + 1  # with the length token itself
    slots.append((index["length", ""], np.round(np.log(steps) / np.log(LENGTH_BASE))))

    codes = np.stack([np.broadcast_to(code, subjects) for code, _ in slots])
    values = np.stack([np.broadcast_to(value, subjects) for _, value in slots])
    return codes.astype(np.int32), values.astype(np.float32)


def _ending_codes(events: TidyEvents, tokenizer: Tokenizer) -> np.ndarray:
    """Return each subject's ending token: the one for its last hospital discharge, or the one for none."""
    no_ending = tokenizer.index["ending", ""]
    ending_of_code = np.array([tokenizer.index.get(("ending", name), no_ending) for name in tokenizer.names])
    last_discharges = events.last_rows(events.with_role(tokenizer.profile.stays["hospital"].end))
    ending = np.full(len(events.ids), no_ending)
    ending[events.owner[last_discharges]] = ending_of_code[events.code[last_discharges]]
    return ending


def _shortest_gap(tokenizer: Tokenizer) -> int:
    """Return the fewest seconds between two events that the tokenizer can express as a gap."""
    if not tokenizer.is_draft and not any(tokenizer.gaps):  # too few people had a second instant to fit any gap
        return MAX_CLOCK
    return INTERVAL_SECONDS[0] if tokenizer.scheme == "published" else 1


def _group_into_instants(
    events: TidyEvents, start: np.ndarray, shortest_gap: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Number the instants of the whole batch, in order of subject and time.

    An event joins the instant of the one before it unless `shortest_gap` seconds lie between them. The header and
    the static codes share their subject's first instant, where their low codes sort them first.
    Returns each header's instant [subjects], each event's instant [events], and the time of that instant [events].
    """
    timed = np.flatnonzero(~events.static)
    owner = events.owner[timed]
    time = events.time[timed]
    opens_instant = (np.diff(owner, prepend=-1) != 0) | (np.diff(time, prepend=0) >= shortest_gap)
    instant = np.cumsum(opens_instant) - 1
    event_time = start[events.owner]
    event_time[timed] = time[opens_instant][instant]

    # Adding the subject's index leaves a spare number for each subject, which one with no timed event needs.
    subjects = np.arange(len(events.ids))
    header_instant = np.searchsorted(owner[opens_instant], subjects) + subjects
    event_instant = header_instant[events.owner]
    event_instant[timed] = instant + owner
    return header_instant, event_instant, event_time


def _repeated_values(owner: np.ndarray, code: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Mark the steps whose value equals the last one that their timeline had for the same code."""
    with_value = np.flatnonzero(~np.isnan(value))
    order, opens_series = sort_into_series(owner[with_value], code[with_value])
    rows = with_value[order]
    series_values = value[rows]
    repeat = np.zeros(len(value), bool)
    repeat[rows] = (series_values == np.roll(series_values, 1)) & ~opens_series
    return repeat

"""Turn events into timelines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from synthehr.conventions import DAY, MINUTE
from synthehr.timeline.clock import HOURLY_PHASE, MAX_CLOCK, PERIODS, SINCE_START, hourly_phases, units_in_gap
from synthehr.timeline.published import INTERVAL_SECONDS
from synthehr.timeline.records import TidyEvents, last_of, matches, tidy
from synthehr.timeline.tokenizer import LENGTH_BASE, Tokenizer
from synthehr.timeline.tokens import RECORD, STEP, Timelines, sort_into_series
from synthehr.timeline.vocab_arrays import END, NO_BIN, START

WITHHELD = -1  # the code of an event that the vocabulary has no place for


@dataclass(frozen=True)
class Layout:
    """Timelines in their final order, with values and gaps still as numbers."""

    records: np.ndarray  # RECORD
    owner: np.ndarray  # one a step
    code: np.ndarray
    clock: np.ndarray
    value: np.ndarray
    repeat: np.ndarray
    withheld: int  # events whose code is too rare

    def gaps(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return the steps that come after a gap, its seconds, and for each grid whether the step lies on it."""
        opens = self.code == START
        seconds = np.diff(self.clock, prepend=0)
        steps = np.flatnonzero((seconds > 0) & ~opens)
        origins = {
            SINCE_START: self.clock[opens][self.owner[steps]],
            HOURLY_PHASE: hourly_phases(self.clock, opens)[steps - 1],
        }
        clock = self.clock[steps]
        return (
            steps,
            seconds[steps],
            [(clock - origins.get(grid, 0)) % period == 0 for grid, period in enumerate(PERIODS)],
        )


def entries_of(
    names: Sequence[str], code: np.ndarray, static: np.ndarray, tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray]:
    """Return each event's entry, and whether that is its own code's.

    A code that the vocabulary lacks falls back to its nearest ancestor there, or else is WITHHELD.
    """
    table = np.full((len(names), 2), WITHHELD, np.int32)
    own = np.zeros((len(names), 2), bool)
    for row, name in enumerate(names):
        for column, kind in enumerate(("event", "static")):
            own[row, column] = (kind, name) in tokenizer.index
            ancestors = [name] if own[row, column] else tokenizer.profile.lineage(name)[::-1]
            known = (tokenizer.index[kind, each] for each in ancestors if (kind, each) in tokenizer.index)
            table[row, column] = next(known, WITHHELD)
    cell = 2 * code + static
    return table.ravel()[cell], own.ravel()[cell]


def _look_up(records: TidyEvents, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Return each event's entry and the value that it keeps."""
    code, own = entries_of(records.names, records.code, records.static, tokenizer)
    # A value belongs to its own code's unit, so it does not move up to an ancestor.
    value = np.where(own, records.value, np.float32(np.nan))
    needs_value = np.array([not entry.may_lack_value for entry in tokenizer.entries])
    return np.where(needs_value[code] & np.isnan(value), WITHHELD, code), value


def _first_statics(records: TidyEvents, tokenizer: Tokenizer) -> np.ndarray:
    """Mark the rows to keep: every timed one, and a subject's first of each static code or group."""
    _, groups = np.unique(
        [entry.group or f" {code}" for code, entry in enumerate(tokenizer.entries)], return_inverse=True
    )
    rows, keep = np.flatnonzero(records.static), ~records.static
    _, firsts = np.unique(
        records.owner[rows].astype(np.int64) * len(groups) + groups[records.code[rows]], return_index=True
    )
    keep[rows[firsts]] = True
    return keep


def _header(
    records: TidyEvents, tokenizer: Tokenizer, start: np.ndarray, age: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes and values, [slots, subjects], of the steps that every timeline has. Length comes last."""
    index, count = tokenizer.index, len(records.ids)
    slots: list[tuple[int | np.ndarray, float | np.ndarray]] = [
        (START, np.nan),
        (index["age", ""], age),
        (index["clock", ""], start % DAY // MINUTE),
    ]
    for name in tokenizer.conditions:
        has = records.having(tokenizer.codes_meeting(name)[records.code])
        slots.append((np.where(has, index["has", name], index["lacks", name]), np.nan))
    endings = np.array([index.get(("ending", name), index["ending", ""]) for name in tokenizer.names])
    last = last_of(matches(tokenizer.profile.stays["hospital"].end, tokenizer.names)[records.code], records.owner)
    ending = np.full(count, index["ending", ""])
    ending[records.owner[last]] = endings[records.code[last]]
    steps = np.bincount(records.owner, minlength=count) + len(slots) + 2
    slots += [(ending, np.nan), (index["length", ""], np.round(np.log(steps) / np.log(LENGTH_BASE)))]
    codes, values = (np.stack([np.broadcast_to(slot[side], count) for slot in slots]) for side in (0, 1))
    return codes.astype(np.int32), values.astype(np.float32)


def _repeats(owner: np.ndarray, code: np.ndarray, value: np.ndarray) -> np.ndarray:
    valued = np.flatnonzero(~np.isnan(value))
    order, opens = sort_into_series(owner[valued], code[valued])
    rows, repeat = valued[order], np.zeros(len(value), bool)
    values = value[rows]
    repeat[rows] = (values == np.roll(values, 1)) & ~opens
    return repeat


def lay_out(records: TidyEvents, tokenizer: Tokenizer) -> Layout:
    code, value = _look_up(records, tokenizer)
    withheld = int((code == WITHHELD).sum())
    records = replace(records, code=code, value=value).where(code != WITHHELD)
    records = records.where(_first_statics(records, tokenizer))
    start, age = records.starts()
    fitted = bool(tokenizer.gaps)  # a draft has no bins yet
    if fitted and not tokenizer.has_ages:  # no sampled timeline will have an age, so no real one may
        age = np.full_like(age, np.nan)
    origin = start - start % DAY
    codes, values = _header(records, tokenizer, start, age)

    timed = np.flatnonzero(~records.static)
    shortest = INTERVAL_SECONDS[0] if tokenizer.scheme == "published" else 1
    if fitted and not any(tokenizer.gaps):  # too few people have a second instant to learn any gap from
        shortest = MAX_CLOCK
    opens = (np.diff(records.owner[timed], prepend=-1) != 0) | (np.diff(records.time[timed], prepend=0) >= shortest)
    instants = np.cumsum(opens) - 1
    clock = (start - origin)[records.owner]
    clock[timed] = records.time[timed][opens][instants] - origin[records.owner[timed]]
    # The header shares its subject's first instant, since its codes sort before every event's.
    subjects = np.arange(len(records.ids))
    first_instant = np.searchsorted(records.owner[timed][opens], subjects) + subjects
    instant = first_instant[records.owner]
    instant[timed] = instants + records.owner[timed]

    def with_header(header: np.ndarray, events: np.ndarray) -> np.ndarray:
        return np.concatenate([np.broadcast_to(header, codes.shape).T.ravel(), events])

    code = with_header(codes, records.code)
    order = np.argsort(with_header(first_instant, instant) * len(tokenizer.entries) + code, kind="stable")
    table: np.ndarray = np.zeros(len(subjects), RECORD)
    table["id"], table["origin"], table["age"], table["length"] = records.ids, origin, age, LENGTH_BASE ** values[-1]
    table["steps"] = np.bincount(records.owner, minlength=len(subjects)) + len(codes)
    owner, code, value = np.repeat(subjects, table["steps"]), code[order], with_header(values, records.value)[order]
    repeat = _repeats(owner, code, value) & (tokenizer.scheme == "fitted")
    return Layout(table, owner, code, with_header(start - origin, clock)[order], value, repeat, withheld)


def tokens_of(layout: Layout, tokenizer: Tokenizer) -> Timelines:
    steps = np.zeros(len(layout.code), STEP)
    valued = np.array([entry.bins is not None for entry in tokenizer.entries])[layout.code] & ~np.isnan(layout.value)
    bin, gap = np.full(len(steps), NO_BIN, np.int32), np.where(layout.code == START, END, 0)
    bin[valued] = tokenizer.value_bins.locate(layout.code[valued], layout.value[valued])
    if grids := [grid for grid, bins in enumerate(tokenizer.gaps) if bins]:
        after, seconds, lies_on = layout.gaps()
        grid = np.select([lies_on[grid] for grid in grids], grids, default=grids[-1])
        gap[after] = tokenizer.gap_bins.locate(grid, units_in_gap(seconds, grid))
    steps["gap"], steps["code"], steps["bin"], steps["clock"] = gap, layout.code, bin, layout.clock
    steps["repeat"] = layout.repeat & valued
    return Timelines(steps, layout.records)


def encode(events: pl.DataFrame, tokenizer: Tokenizer) -> Timelines:
    """Encode one of `Cohort.batches`. Time spanned by a withheld event stays in the next gap."""
    return tokens_of(lay_out(tidy(events, tokenizer.profile), tokenizer), tokenizer)

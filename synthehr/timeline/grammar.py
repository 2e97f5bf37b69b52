"""Compile a tokenizer into the arrays that the model and the sampler obey. `vocab_arrays` describes the state bits."""

from collections.abc import Hashable, Iterable
from itertools import groupby, pairwise

import numpy as np

from synthehr.timeline.bin_table import BinTable
from synthehr.timeline.tokenizer import DEATH, Tokenizer
from synthehr.timeline.vocab_arrays import (
    AGE_BIT,
    END,
    ENDING_BIT,
    LACKS_BIT,
    MAX_ENDINGS,
    NO_CONTROL,
    PENDING_BIT,
    SEX_BIT,
    START,
    STAY_BITS,
    VocabArrays,
    clusters_of,
)

_GAP_DRAWS = 256  # the quantiles of each gap's bin that the sampler picks among; more are finer, but take memory
_MAX_DEPTH = 7  # a code's embedding uses at most this many of its nearest levels, its own included
_MIN_BIN_WIDTH = 1e-4  # in quantile scores, so that every bin has some probability


def vocab_arrays_of(tokenizer: Tokenizer) -> VocabArrays[np.ndarray]:
    """Return the tokenizer's vocabulary, bins and grammar as arrays, with each code in a cluster of its own."""
    first_event = tokenizer.index["length", ""] + 1
    follow_from, follow_to = _successor_ranges(tokenizer, first_event)
    state = _StateRules(tokenizer)
    ancestors = _shared_ancestors(tokenizer)
    values = tokenizer.value_bins
    gaps = tokenizer.gap_bins

    def after_no_bin(of_no_bin: float, of_bins: np.ndarray) -> np.ndarray:
        return np.concatenate([[of_no_bin], of_bins]).astype(np.float32)

    return VocabArrays(
        first_control=tokenizer.index["clock", ""] + 1,
        first_event=first_event,
        end_banned_by=state.end_banned_by,
        wait_banned_by=state.wait_banned_by,
        allows_repeats=tokenizer.scheme == "fitted",
        clusters=clusters_of(np.arange(len(ancestors)), ancestors),
        ancestors=ancestors,
        follow_from=follow_from,
        follow_to=follow_to,
        may_wait=tokenizer.of_kind("event") & ~tokenizer.with_role(tokenizer.profile.death),
        may_end=tokenizer.of_kind("event", "length", "hidden"),
        sets=state.sets,
        clears=state.clears,
        raises=state.raises,
        lowers=state.lowers,
        banned_by=state.banned_by,
        outcome=_outcome_terms(tokenizer),
        may_lack_value=np.array([entry.may_lack_value for entry in tokenizer.entries]),
        may_have_value=np.array([entry.bins is not None for entry in tokenizer.entries]),
        bin_code=np.concatenate([[START], values.series]),
        bin_low=after_no_bin(-1, values.low),
        bin_high=after_no_bin(1, np.maximum(values.high, values.low + _MIN_BIN_WIDTH)),
        bin_middle=after_no_bin(0, values.middle),
        bin_tie_chance=after_no_bin(1, values.tie_chance),
        gap_resolution=np.concatenate([np.zeros(END + 1, np.int64), gaps.series]),
        gap_units=_gap_units(gaps),
    )


def _shared_ancestors(tokenizer: Tokenizer) -> np.ndarray:
    """Return [codes, depth]: the ids, from 1, of the levels of each code's hierarchy that it shares with another.

    These are the hierarchical tokens. Rows are padded with 0.
    """
    lineages = []
    for entry in tokenizer.entries:
        lineage = tokenizer.profile.lineage(entry.name)[-_MAX_DEPTH:] if entry.kind == "event" else []
        lineages.append([name.rstrip("/|.") for name in lineage])
    names, counts = np.unique([name for lineage in lineages for name in lineage], return_counts=True)
    ids = {name: number for number, name in enumerate(names[counts > 1], start=1)}
    rows = [[ids[name] for name in lineage if name in ids] for lineage in lineages]
    depth = max(1, *map(len, rows))
    return np.array([row + [0] * (depth - len(row)) for row in rows], dtype=np.int64)


def _slots(tokenizer: Tokenizer) -> list[list[int]]:
    """Split the codes into runs. A header holds at most one code of each run, and the last run is all the events."""

    def slot_of(code: int) -> Hashable:
        entry = tokenizer.entries[code]
        if entry.kind == "static":
            return entry.group or code
        if entry.kind in ("has", "lacks"):
            return "condition", entry.name
        return (entry.kind,)

    return [list(codes) for _, codes in groupby(range(len(tokenizer.entries)), slot_of)]


def _successor_ranges(tokenizer: Tokenizer, first_event: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each code, the start and the stop of the range of codes that may follow it in the same instant."""
    count = len(tokenizer.entries)
    # Events ascend within an instant, and a code may follow itself only if it may come twice.
    follow_from = np.array([code if entry.twice else code + 1 for code, entry in enumerate(tokenizer.entries)])
    follow_to = np.full(count, count)

    # A header goes on with the next slot. Static slots may be skipped, up to the age; the later slots may not.
    age = tokenizer.index["age", ""]
    for slot, next_slot in pairwise(_slots(tokenizer)):
        follow_from[slot] = next_slot[0]
        follow_to[slot] = max(next_slot[-1], age) + 1

    # NO_CONTROL is never sampled. It takes the place of the control tokens, so events follow it.
    follow_from[START] = NO_CONTROL + 1
    follow_from[NO_CONTROL] = first_event
    follow_to[NO_CONTROL] = count
    follow_from[tokenizer.with_role(tokenizer.profile.death)] = count  # an empty range
    return follow_from, follow_to


def _bit_mask(first_bit: int, offsets: Iterable[int]) -> int:
    """Return the integer that has the bit `first_bit + offset` set for each offset."""
    return sum(1 << (first_bit + offset) for offset in offsets)


class _StateRules:
    """How each code changes the grammar's state, and which states ban it. The attributes are those of VocabArrays."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.sets, self.clears, self.raises, self.lowers, self.banned_by = np.zeros(
            (5, len(tokenizer.entries)), np.int64
        )
        self.end_banned_by = 0
        self.wait_banned_by = 0
        self._add_stays(tokenizer)
        self._add_sex_and_age(tokenizer)
        self._add_conditions(tokenizer)
        self._add_endings(tokenizer)
        # Death ends the timeline, so whatever bans the end bans a death too, unless the death itself clears it.
        deaths = tokenizer.with_role(tokenizer.profile.death)
        self.banned_by[deaths] |= self.end_banned_by & ~self.clears[deaths]

    def _add_stays(self, tokenizer: Tokenizer) -> None:
        """Count the open stays of each kind, from none to two, and ban the irregularities that the data lacks."""
        for number, (name, stay) in enumerate(tokenizer.profile.stays.items()):
            none_open = 1 << (STAY_BITS * number)
            one_open = none_open << 1
            two_open = none_open << 2
            starts = tokenizer.with_role(stay.start)
            ends = tokenizer.with_role(stay.end)
            self.sets[START] |= none_open
            self.raises[starts] |= none_open | one_open
            self.lowers[ends & ~starts] |= one_open | two_open
            if not (starts.any() and ends.any()):  # without both codes, stays cannot come in pairs
                continue
            allowed = tokenizer.stays[name]
            if not allowed.starts_while_open:
                self.banned_by[starts] |= one_open
            if not allowed.ends_while_closed:
                self.banned_by[ends] |= none_open
            if not allowed.stays_open:
                self.banned_by[starts] |= two_open  # a third stay could not be counted, and so never be closed
                self.end_banned_by |= one_open | two_open
            if not allowed.overlaps:
                self.wait_banned_by |= two_open

    def _add_sex_and_age(self, tokenizer: Tokenizer) -> None:
        """Record the patient's sex, and ban each code in the sexes and decades that never have it."""
        for sex, pattern in enumerate((tokenizer.profile.female, tokenizer.profile.male)):
            self.sets[tokenizer.with_role(pattern, "static")] |= 1 << (SEX_BIT + sex)
        for code, entry in enumerate(tokenizer.entries):
            self.banned_by[code] |= _bit_mask(SEX_BIT, entry.never_in_sexes) | _bit_mask(AGE_BIT, entry.never_at_ages)

    def _add_conditions(self, tokenizer: Tokenizer) -> None:
        """Ban the end until each promised condition is met, and ban the codes of a condition that is ruled out."""
        for number, name in enumerate(tokenizer.conditions):
            pending = 1 << (PENDING_BIT + number)
            lacks = 1 << (LACKS_BIT + number)
            meets = tokenizer.codes_meeting(name)
            implies = np.array([name in entry.implies for entry in tokenizer.entries])
            self.sets[tokenizer.index["has", name]] = pending
            self.sets[tokenizer.index["lacks", name]] = lacks
            self.clears[meets] |= pending
            self.banned_by[meets | implies] |= lacks
            self.end_banned_by |= pending

    def _add_endings(self, tokenizer: Tokenizer) -> None:
        """Where records have one discharge, require the one that the header names, once, and ban those it does not."""
        endings = np.flatnonzero(tokenizer.of_kind("ending"))
        if not tokenizer.one_discharge or len(endings) > MAX_ENDINGS:
            return
        bits = 1 << (ENDING_BIT + np.arange(len(endings)))
        any_ending = bits.sum()
        none_due = bits[0]  # the first ending stands for no discharge, or a rare one
        self.sets[endings] = bits
        for ending, due in zip(endings[1:], bits[1:], strict=True):
            discharge = tokenizer.index["event", tokenizer.names[ending]]
            self.banned_by[discharge] |= any_ending & ~due
            self.clears[discharge] |= due
            self.sets[discharge] |= none_due
            self.end_banned_by |= int(due)


def _outcome_terms(tokenizer: Tokenizer) -> np.ndarray:
    """Return each code's term in the sum that gives a header's outcome class.

    The class is 1 + 2 * (the ending's rank) + (1 if the record has a death). The length token supplies the leading 1,
    so that class 0 is left for a timeline with no control tokens. Endings beyond MAX_ENDINGS share one rank.
    """
    terms = np.zeros(len(tokenizer.entries), np.int64)
    endings = np.flatnonzero(tokenizer.of_kind("ending"))
    terms[endings] = 2 * np.arange(len(endings)).clip(max=MAX_ENDINGS)
    terms[tokenizer.index["length", ""]] = 1
    if DEATH in tokenizer.conditions:
        terms[tokenizer.index["has", DEATH]] = 1
    return terms


def _gap_units(gaps: BinTable) -> np.ndarray:
    """Return [gaps, draws]: evenly spaced quantiles of each gap's bin, in whole units and ascending.

    The rows of SAME_INSTANT and END are all ones, as padding.
    """
    bins = np.arange(len(gaps.series)) + gaps.first
    probabilities = (np.arange(_GAP_DRAWS) + 0.5) / _GAP_DRAWS
    units = gaps.draw(bins.repeat(_GAP_DRAWS), np.tile(probabilities, len(bins))).reshape(-1, _GAP_DRAWS)
    padding = np.ones((END + 1, _GAP_DRAWS))
    return np.concatenate([padding, np.sort(units)]).round().clip(min=1).astype(np.int64)

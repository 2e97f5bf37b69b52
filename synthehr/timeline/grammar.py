"""Spell out a tokenizer's rules as the arrays that the model and the sampler obey."""

from itertools import groupby, pairwise
from typing import Any

import numpy as np

from synthehr.timeline import vocab_arrays as bits
from synthehr.timeline.tokenizer import DEATH, Entry, Tokenizer
from synthehr.timeline.vocab_arrays import END, NO_CONTROL, START, VocabArrays

_GAP_DRAWS = 256
_DEEPEST = 7


def _parts(tokenizer: Tokenizer) -> np.ndarray:
    """Number the ancestors that several codes share: the hierarchical tokens."""
    lineages = [
        [name.rstrip("/|.") for name in tokenizer.profile.lineage(entry.name)[-_DEEPEST:]]
        if entry.kind == "event"
        else []
        for entry in tokenizer.entries
    ]
    names, counts = np.unique([name for lineage in lineages for name in lineage], return_counts=True)
    ids = {name: number for number, name in enumerate(names[counts > 1], start=1)}
    shared = [[ids[name] for name in lineage if name in ids] for lineage in lineages]
    depth = max(1, *map(len, shared))
    return np.array([row + [0] * (depth - len(row)) for row in shared], dtype=np.int64)


def _slot(numbered: tuple[int, Entry]) -> object:
    """Codes of one slot exclude each other."""
    code, entry = numbered
    if entry.kind == "static":
        return entry.group or code
    return ("condition", entry.name) if entry.kind in ("has", "lacks") else (entry.kind,)


def _order(tokenizer: Tokenizer, first_event: int) -> tuple[np.ndarray, np.ndarray]:
    """Static slots may be skipped, the other header slots may not, and events ascend within an instant."""
    count, age = len(tokenizer.entries), tokenizer.index["age", ""]
    follow_from = np.arange(count) + [not entry.twice for entry in tokenizer.entries]
    follow_to = np.full(count, count)
    slots = [[code for code, _ in slot] for _, slot in groupby(enumerate(tokenizer.entries), _slot)]
    for slot, following in pairwise(slots):
        follow_from[slot], follow_to[slot] = following[0], max(following[-1], age) + 1
    follow_from[START], follow_from[NO_CONTROL], follow_to[NO_CONTROL] = NO_CONTROL + 1, first_event, count
    follow_from[tokenizer.with_role(tokenizer.profile.death)] = count
    return follow_from, follow_to


def _state_rules(tokenizer: Tokenizer) -> dict[str, Any]:
    profile = tokenizer.profile
    sets, clears, raises, lowers, banned_by = np.zeros((5, len(tokenizer.entries)), np.int64)
    end_banned_by = wait_banned_by = 0
    for number, (name, stay) in enumerate(profile.stays.items()):
        rules, starts, ends = tokenizer.stays[name], tokenizer.with_role(stay.start), tokenizer.with_role(stay.end)
        none, one, two = (1 << bits.STAY_BITS * number + depth for depth in range(bits.STAY_BITS))
        sets[START] |= none
        raises[starts] |= none | one
        lowers[ends & ~starts] |= one | two
        if starts.any() and ends.any():
            banned_by[starts] |= one * (not rules.starts_while_open) | two * (not rules.stays_open)
            banned_by[ends] |= none * (not rules.ends_while_closed)
            end_banned_by |= (one | two) * (not rules.stays_open)
            wait_banned_by |= two * (not rules.overlaps)
    for number, sex in enumerate((profile.female, profile.male)):
        sets[tokenizer.with_role(sex, "static")] |= 1 << bits.SEX_BIT + number
    for code, entry in enumerate(tokenizer.entries):
        banned_by[code] |= sum(1 << bits.SEX_BIT + sex for sex in entry.never_in_sexes)
        banned_by[code] |= sum(1 << bits.AGE_BIT + decade for decade in entry.never_at_ages)
    for number, name in enumerate(tokenizer.conditions):
        owed, lacks, meeting = (
            1 << bits.PENDING_BIT + number,
            1 << bits.LACKS_BIT + number,
            tokenizer.codes_meeting(name),
        )
        sets[tokenizer.index["has", name]], sets[tokenizer.index["lacks", name]] = owed, lacks
        clears[meeting] |= owed
        banned_by[meeting | [name in entry.implies for entry in tokenizer.entries]] |= lacks
        end_banned_by |= owed
    endings = np.flatnonzero(tokenizer.of_kind("ending"))  # the first stands for no discharge, or a rare one
    if tokenizer.one_discharge and len(endings) <= bits.MAX_ENDINGS:
        sets[endings] = flags = 1 << bits.ENDING_BIT + np.arange(len(endings))
        for ending, flag in zip(endings[1:], flags[1:], strict=True):
            discharge = tokenizer.index["event", tokenizer.names[ending]]
            banned_by[discharge] |= flags.sum() - flag
            sets[discharge] |= flags[0]
            clears[discharge] |= flag
            end_banned_by |= int(flag)
    deaths = tokenizer.with_role(profile.death)
    banned_by[deaths] |= end_banned_by & ~clears[deaths]  # nothing can be made up for after death
    changes = {"sets": sets, "clears": clears, "raises": raises, "lowers": lowers}
    return changes | {"banned_by": banned_by, "end_banned_by": end_banned_by, "wait_banned_by": wait_banned_by}


def _outcome(tokenizer: Tokenizer) -> np.ndarray:
    """An outcome is a record's last discharge, and whether it has a death."""
    endings = tokenizer.of_kind("ending")
    dies = [(entry.kind, entry.name) == ("has", DEATH) for entry in tokenizer.entries]
    return np.asarray(
        2 * endings * (endings.cumsum() - 1).clip(max=bits.MAX_ENDINGS) + dies + tokenizer.of_kind("length")
    )


def vocab_arrays_of(tokenizer: Tokenizer) -> VocabArrays[np.ndarray]:
    values, intervals = tokenizer.value_bins, tokenizer.gap_bins
    first_event = tokenizer.index["length", ""] + 1
    follow_from, follow_to = _order(tokenizer, first_event)
    gaps = np.arange(len(intervals.series)) + intervals.first
    uniform = (np.arange(_GAP_DRAWS) + 0.5) / _GAP_DRAWS
    ticks = intervals.draw(gaps.repeat(_GAP_DRAWS), np.tile(uniform, len(gaps))).reshape(-1, _GAP_DRAWS)

    def per_bin(unvalued: float, column: np.ndarray) -> np.ndarray:
        return np.concatenate([[unvalued], column]).astype(np.float32)

    return VocabArrays(
        first_control=tokenizer.index["clock", ""] + 1,
        first_event=first_event,
        allows_repeats=tokenizer.scheme == "fitted",
        ancestors=_parts(tokenizer),
        follow_from=follow_from,
        follow_to=follow_to,
        may_wait=tokenizer.of_kind("event") & ~tokenizer.with_role(tokenizer.profile.death),
        may_end=tokenizer.of_kind("event", "length", "hidden"),
        **_state_rules(tokenizer),
        outcome=_outcome(tokenizer),
        may_lack_value=np.array([entry.may_lack_value for entry in tokenizer.entries]),
        may_have_value=np.array([entry.bins is not None for entry in tokenizer.entries]),
        bin_code=np.concatenate([[START], values.series]),
        bin_low=per_bin(-1, values.low),
        bin_high=per_bin(1, np.maximum(values.high, values.low + 1e-4)),
        bin_middle=per_bin(0, values.middle),
        bin_tie_chance=per_bin(1, values.ties),
        gap_resolution=np.concatenate([np.zeros(END + 1, np.int64), intervals.series]),
        gap_units=np.concatenate([np.ones((END + 1, _GAP_DRAWS)), np.sort(ticks)]).round().clip(min=1).astype(np.int64),
    )

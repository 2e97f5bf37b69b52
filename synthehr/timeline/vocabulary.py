"""Put a vocabulary's codes in order, and add the header's own tokens among them."""

from collections.abc import Iterable, Sequence

import numpy as np

from synthehr.cohort.profile import Profile
from synthehr.errors import InputError
from synthehr.timeline.records import matches
from synthehr.timeline.tokenizer import DEATH, Entry
from synthehr.timeline.vocab_arrays import MAX_CONDITIONS, MAX_STAYS

MAX_CODES = 100_000


def arrange_vocabulary(
    profile: Profile, codes: Sequence[Entry], endings: Iterable[str], conditions: Iterable[str], min_people: int
) -> list[Entry]:
    """Return all of a tokenizer's entries, in the order that `vocab_arrays` describes.

    `codes` are the static and event entries, in any order. Each of `endings` that is an event's code gets an ending
    token. Each of `conditions` gets a pair of control tokens, and so does death if it has a code.
    `min_people` is only quoted in errors.
    """
    validate_code_count(len(codes))
    statics = [entry for entry in codes if entry.kind == "static"]
    statics.sort(key=lambda entry: (entry.group or "", entry.name))
    events = _sorted_events([entry for entry in codes if entry.kind == "event"], profile)
    if not events:
        raise InputError(f"No timed code is shared by {min_people} training people, so there is nothing to learn.")
    event_names = [entry.name for entry in events]
    conditions = _header_conditions(conditions, event_names, profile, min_people)
    endings = sorted(set(endings).intersection(event_names))
    return [
        Entry("start"),
        Entry("hidden"),
        *statics,
        Entry("age"),
        Entry("clock"),
        *(entry for name in conditions for entry in (Entry("has", name), Entry("lacks", name))),
        *(Entry("ending", name) for name in ["", *endings]),
        Entry("length"),
        *events,
    ]


def validate_code_count(count: int) -> None:
    if count > MAX_CODES:
        raise InputError(f"The data has {count:,} common codes; the limit is {MAX_CODES:,}. Use --exclude-code.")


def validate_stay_count(profile: Profile) -> None:
    if len(profile.stays) > MAX_STAYS:
        raise InputError(f"The profile names {len(profile.stays)} kinds of stay; the limit is {MAX_STAYS}.")


def _sorted_events(events: Sequence[Entry], profile: Profile) -> list[Entry]:
    """Sort event codes into their order within an instant.

    Stays open first, in the profile's order, and other codes follow. Then stays close, in the reverse order, and the
    DRG and death come last. Codes of one rank are sorted by name.
    """
    names = [entry.name for entry in events]
    stays = list(profile.stays.values())
    other_codes = None
    patterns = [
        *(stay.start for stay in stays),
        other_codes,
        *(stay.end for stay in reversed(stays)),
        profile.drg,
        profile.death,
    ]
    ranks = np.full(len(names), patterns.index(other_codes))
    for rank, pattern in enumerate(patterns):
        if pattern:
            ranks[matches(pattern, names)] = rank  # a code with two roles takes the later one
    order = sorted(range(len(events)), key=lambda row: (ranks[row], names[row]))
    return [events[row] for row in order]


def _header_conditions(
    prefixes: Iterable[str], event_names: Sequence[str], profile: Profile, min_people: int
) -> list[str]:
    """Return the conditions that the header states: the sorted prefixes, and then DEATH if some code is a death."""
    conditions = sorted(set(prefixes) - {DEATH})
    for prefix in conditions:
        if not any(name.startswith(prefix) for name in event_names):
            raise InputError(
                f"--condition-on {prefix}: no timed code that {min_people} training people have starts so."
            )
    if matches(profile.death, event_names).any():
        conditions.append(DEATH)
    if len(conditions) > MAX_CONDITIONS:
        raise InputError(f"--condition-on takes at most {MAX_CONDITIONS - 1} codes.")
    return conditions

"""A fitted tokenizer: the vocabulary, its bins and its grammar, as stored in tokenizer.json."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from synthehr.cohort.profile import Profile
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.storage import read_versioned, write_json
from synthehr.timeline.bin_table import BinTable
from synthehr.timeline.bins import Bins
from synthehr.timeline.records import matches
from synthehr.timeline.vocab_arrays import END, NO_BIN

FORMAT_VERSION = 1
DEATH = "MEDS_DEATH"  # the name of the condition that every tokenizer with deaths has

Scheme = Literal["fitted", "published"]
Kind = Literal[
    "start",  # the code START
    "hidden",  # the code NO_CONTROL
    "static",  # a MEDS code with no time, or one for sex or race
    "age",  # its value is the age in years at the first event
    "clock",  # its value is the first event's time of day, in minutes
    "has",  # a control token: the record has the condition of this name
    "lacks",  # a control token: it does not
    "ending",  # a control token: the record's last discharge has this code; the name "" means none, or a rare one
    "length",  # a control token: its value is the logarithm of the number of steps, to LENGTH_BASE
    "event",  # a MEDS code with a time
]
MEDS_KINDS: tuple[Kind, ...] = ("static", "event")  # the other kinds exist only in the header
MinPeople = Annotated[int, Field(ge=MIN_PEOPLE)]  # a stored file that says less is refused


@with_config(ConfigDict(serialize_by_alias=True))
@dataclass(frozen=True)
class Entry:
    """One code of the vocabulary, with its bins and its constraints. An alias is a field's key in tokenizer.json."""

    kind: Kind
    name: str = ""
    may_lack_value: Annotated[bool, Field(alias="bare")] = True
    bins: Bins | None = None  # None if the code never has a value
    group: str | None = None  # a patient has at most one static code of a group
    never_in_sexes: tuple[int, ...] = ()  # 0 female, 1 male
    never_at_ages: tuple[int, ...] = ()  # decades
    twice: bool = True  # may come more than once in an instant
    implies: tuple[str, ...] = ()  # conditions that everyone with this code has

    @property
    def key(self) -> tuple[str, str]:
        """The kind and the name, which together identify an entry in any tokenizer."""
        return self.kind, self.name


@dataclass(frozen=True)
class StayRules:
    """Which irregularities of one kind of stay the grammar allows, because the training data has them."""

    starts_while_open: bool = True  # a stay starts before the last one has ended
    ends_while_closed: bool = True  # a stay ends that never started
    stays_open: bool = True  # the record ends during a stay
    overlaps: bool = False  # time passes while two are open; otherwise the second start is a transfer


@dataclass(frozen=True)
class Tokenizer:
    """All that is needed to turn MEDS events into timelines and back. A code's number is its place in `entries`.

    While it is being fitted, a tokenizer is a draft: it has its entries, but no bins, and `gaps` is empty.
    """

    profile: Profile
    scheme: Scheme
    entries: list[Entry]  # in the order that timeline.vocab_arrays describes
    gaps: list[Bins | None]  # for each time resolution of timeline.clock, in its units
    stays: dict[str, StayRules]
    descriptions: dict[str, str] = field(default_factory=dict)
    one_discharge: bool = False  # a record is one hospital stay, so its header names its only discharge
    birth: str = "MEDS_BIRTH"  # the code for birth, as the source spells it
    min_people: MinPeople = MIN_PEOPLE  # the fewest training people behind anything learned, here or by the model

    @cached_property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @cached_property
    def codes(self) -> frozenset[str]:
        """The MEDS codes of the vocabulary. A control token may have the name of a MEDS code, but does not count."""
        return frozenset(entry.name for entry in self.entries if entry.kind in MEDS_KINDS)

    @cached_property
    def index(self) -> dict[tuple[str, str], int]:
        """Each entry's number, by its kind and name."""
        return {entry.key: code for code, entry in enumerate(self.entries)}

    @cached_property
    def value_bins(self) -> BinTable:
        """The bins of all codes' values, numbered as in a step's `bin`. Each code is one series."""
        return BinTable([entry.bins for entry in self.entries], first=NO_BIN + 1)

    @cached_property
    def gap_bins(self) -> BinTable:
        """The bins of all gaps, numbered as in a step's `gap`. Each time resolution is one series."""
        return BinTable(self.gaps, first=END + 1)

    @property
    def conditions(self) -> list[str]:
        """The conditions that the header states: prefixes of codes, and DEATH."""
        return [entry.name for entry in self.entries if entry.kind == "has"]

    @property
    def is_draft(self) -> bool:
        return not self.gaps

    @property
    def has_ages(self) -> bool:
        """Whether timelines have an age, and so decode with a birth."""
        return self.entries[self.index["age", ""]].bins is not None

    @property
    def size(self) -> int:
        """The number of distinct tokens, which a checkpoint's config.json reports as `vocab_size`.

        A value's token is its bin's rank within the code, so all codes share the value tokens.
        """
        value_tokens = max((len(entry.bins.smooth) for entry in self.entries if entry.bins), default=0)
        gap_tokens = 1 + len(self.gap_bins.series)  # END and the bins; SAME_INSTANT is the absence of a token
        return len(self.entries) + gap_tokens + value_tokens

    def of_kind(self, *kinds: Kind) -> np.ndarray:
        """Mark the entries of these kinds."""
        return np.array([entry.kind in kinds for entry in self.entries])

    def with_role(self, pattern: str, kind: Kind = "event") -> np.ndarray:
        """Mark the entries of one kind whose names match one of the profile's patterns, such as `profile.death`."""
        return self.of_kind(kind) & matches(pattern, self.names)

    def codes_meeting(self, condition: str) -> np.ndarray:
        """Mark the event codes that give a patient this condition: those that start with it, or any death."""
        if condition == DEATH:
            return self.with_role(self.profile.death)
        return self.of_kind("event") & np.array([name.startswith(condition) for name in self.names])

    def with_birth(self, code: str | None) -> "Tokenizer":
        """Return a copy that decodes births under `code`.

        None means that no code for birth belongs to enough people. No birth may then be written, so the copy has no
        bins for age.
        """
        if code is not None:
            return replace(self, birth=code)
        return replace(self, entries=[Entry("age") if entry.kind == "age" else entry for entry in self.entries])

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **_JSON.dump_python(self, mode="json")})


_JSON = TypeAdapter(Tokenizer)


def load_tokenizer(path: Path) -> Tokenizer:
    try:
        return _JSON.validate_python(read_versioned(path, FORMAT_VERSION))
    except ValidationError as error:
        raise InputError(f"{path} is damaged; restore it from a copy, or start a new run.") from error

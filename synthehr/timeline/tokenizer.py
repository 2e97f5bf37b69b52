"""A fitted tokenizer: the vocabulary, its bins and the rules that the training data keeps."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from synthehr.cohort.profile import Profile
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.storage import read_versioned, write_json
from synthehr.timeline.bins import Bins, BinTable
from synthehr.timeline.records import matches
from synthehr.timeline.vocab_arrays import END, NO_BIN

FORMAT_VERSION = 1
DEATH = "MEDS_DEATH"  # the name of the condition that every tokenizer with deaths has
LENGTH_BASE = 1.3  # a record's length is known to within this factor

Scheme = Literal["fitted", "published"]
Kind = Literal["start", "hidden", "static", "age", "clock", "has", "lacks", "ending", "length", "event"]
MinPeople = Annotated[int, Field(ge=MIN_PEOPLE)]  # a stored file that says less is refused


@dataclass(frozen=True)
class Entry:
    """One code of the vocabulary. Only `static` and `event` entries are MEDS codes; the others make the header."""

    kind: Kind
    name: str = ""
    bare: bool = True  # may come without a value
    bins: Bins | None = None
    group: str | None = None  # a patient has at most one static code of a group
    never_in_sexes: tuple[int, ...] = ()  # 0 female, 1 male
    never_at_ages: tuple[int, ...] = ()  # decades
    twice: bool = True  # may come more than once in an instant
    implies: tuple[str, ...] = ()  # conditions that everyone with this code has


@dataclass(frozen=True)
class StayRules:
    """Which irregularities of one kind of stay are ordinary in the training data, and so allowed."""

    starts_while_open: bool = True
    ends_while_closed: bool = True
    stays_open: bool = True
    overlaps: bool = False  # time passes while two are open; otherwise the second start is a transfer


@dataclass(frozen=True)
class Tokenizer:
    profile: Profile
    scheme: Scheme
    entries: list[Entry]  # in the order that model.lexicon describes
    gaps: list[Bins | None]  # one a grid of model.clock, in numbers of the grid's points
    stays: dict[str, StayRules]
    descriptions: dict[str, str] = field(default_factory=dict)
    one_discharge: bool = False  # a record is one hospital stay, so its header names its only discharge
    birth: str = "MEDS_BIRTH"  # as the source spells it
    min_people: MinPeople = MIN_PEOPLE  # the fewest training people behind anything learned, here or by the model

    @cached_property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @cached_property
    def codes(self) -> frozenset[str]:
        """The MEDS codes of the vocabulary. A condition or an ending may share a name with one, but is none."""
        return frozenset(entry.name for entry in self.entries if entry.kind in ("static", "event"))

    @cached_property
    def index(self) -> dict[tuple[str, str], int]:
        """Number each (kind, name)."""
        return {(entry.kind, entry.name): code for code, entry in enumerate(self.entries)}

    @cached_property
    def values(self) -> BinTable:
        return BinTable([entry.bins for entry in self.entries], first=NO_BIN + 1)

    @cached_property
    def intervals(self) -> BinTable:
        return BinTable(self.gaps, first=END + 1)

    @property
    def conditions(self) -> list[str]:
        return [entry.name for entry in self.entries if entry.kind == "has"]

    @property
    def has_ages(self) -> bool:
        """Whether timelines have an age, and so decode with a birth."""
        return self.entries[self.index["age", ""]].bins is not None

    @property
    def size(self) -> int:
        """Count distinct tokens. Bins are counted once, since a bin's token is its rank within the code."""
        ranks = max((len(entry.bins.smooth) for entry in self.entries if entry.bins), default=0)
        return len(self.entries) + END + len(self.intervals.series) + ranks

    def of_kind(self, *kinds: Kind) -> np.ndarray:
        return np.array([entry.kind in kinds for entry in self.entries])

    def with_role(self, pattern: str, kind: Kind = "event") -> np.ndarray:
        return self.of_kind(kind) & matches(pattern, self.names)

    def meeting(self, condition: str) -> np.ndarray:
        """Mark the codes that put a patient in a condition's stratum."""
        if condition == DEATH:
            return self.with_role(self.profile.death)
        return self.of_kind("event") & np.array([name.startswith(condition) for name in self.names])

    def with_birth(self, code: str | None) -> "Tokenizer":
        """Write births under this code. With none that enough people have, no birth may be written, so ages go."""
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

"""What the model knows of a vocabulary: arrays of numbers, and no names.

A timeline is a sequence of steps. A step holds up to three tokens: a gap, a code and a value's bin.
Codes are numbered in the order in which they may follow each other within one instant:

    START, HIDDEN | static codes, age, time of day | hindsight | clinical events, death last

A timeline's `state` is a set of bits that codes set and clear. The grammar bans a code while one of its
`banned_by` bits is set.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar

START, HIDDEN = 0, 1  # codes
SAME_INSTANT, END = 0, 1  # gaps; the others are bins of time
NO_BIN = 0
TILTS = 5  # of a code; see Generator

MAX_STAYS, MAX_CONDITIONS, MAX_ENDINGS, AGE_BANDS = 6, 8, 16, 10
STAY_BITS = 3  # each kind of stay has a bit for none open, one open, and two open, as in a transfer
SEX_BIT = STAY_BITS * MAX_STAYS  # the first bit of each later family
AGE_BIT = SEX_BIT + 2
OWED_BIT = AGE_BIT + AGE_BANDS
LACKS_BIT = OWED_BIT + MAX_CONDITIONS
ENDING_BIT = LACKS_BIT + MAX_CONDITIONS
HINDSIGHT_BITS = -1 << OWED_BIT

A = TypeVar("A", bound=Any)  # numpy arrays, or the same as tensors


@dataclass(frozen=True)
class VocabArrays(Generic[A]):
    first_hindsight: int
    first_event: int
    end_banned_by: int
    wait_banned_by: int
    repeats: bool  # whether a value may be "the same as last time"
    parts: A  # [codes, depth] ids of each code's ancestors in its hierarchy, padded with 0
    follow_from: A  # [codes] the range of codes that may come next in the same instant
    follow_to: A
    may_wait: A  # [codes] time may pass after this code
    may_end: A  # [codes] the timeline may end after this code
    sets: A  # [codes] state bits
    clears: A
    raises: A  # [codes] bits that move up one place, if they are set
    lowers: A
    banned_by: A
    outcome: A  # [codes] the sum of these over a header numbers how the record turns out; 0 without hindsight
    bare: A  # [codes] may come without a value
    valued: A  # [codes] may come with one
    bin_code: A  # [bins] bins are sorted by code, then by value; bin 0 is NO_BIN
    bin_low: A  # [bins] a bin's edges and middle, as logistic scores within its code
    bin_high: A
    bin_middle: A
    bin_tie: A  # [bins] the chance that two draws from the bin are equal
    gap_grid: A  # [gaps] index into clock.PERIODS
    gap_ticks: A  # [gaps, draws] equally likely numbers of grid points to advance, ascending

    @property
    def codes(self) -> int:
        return len(self.bare)

    @property
    def gaps(self) -> int:
        return len(self.gap_grid)

    @property
    def outcomes(self) -> int:
        return int(self.outcome.max()) + 3  # the largest ending, a death, and having hindsight

    def converted(self, convert: Callable[[A], Any]) -> "VocabArrays[Any]":
        """Return a copy with `convert` applied to every array, to make tensors of them for example."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: convert(value) for name, value in values.items() if not isinstance(value, int)}
        return replace(self, **arrays)

    def next_state(self, state: Any, code: Any) -> Any:
        rising, falling = state & self.raises[code], state & self.lowers[code]
        return state & ~(self.clears[code] | rising | falling) | self.sets[code] | rising << 1 | falling >> 1

    def is_hindsight(self, code: Any) -> Any:
        return (code >= self.first_hindsight) & (code < self.first_event)

"""Timelines as token arrays, and the index arithmetic for arrays that hold many timelines end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synthehr.timeline.vocab_arrays import NO_BIN, VocabArrays

# One step of a timeline. The field names are stored in the token files.
STEP = np.dtype(
    [
        ("gap", "i2"),  # the time since the step before; a START step has END, which closes the timeline before it
        ("code", "i4"),
        ("bin", "i4"),  # the value's bin, or NO_BIN
        ("repeat", "?"),  # the value is exactly the timeline's last one for this code
        ("clock", "i8"),  # seconds since the record's origin; header steps carry the clock of the first event
    ]
)
# One whole timeline.
RECORD = np.dtype(
    [
        ("id", "i8"),  # the subject
        ("steps", "i8"),  # how many steps it has
        ("origin", "i8"),  # the clock's zero, in seconds since 1970
        ("age", "f4"),  # in years at the first event, or NaN
        ("length", "f4"),  # the rough number of steps that its length token states, or NaN
    ]
)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """View each row of a structured array as plain bytes, which numpy copies several times faster than fields."""
    return np.asarray(array).view(f"V{array.itemsize}")


def take_rows(array: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return `array[index]` for a structured array, but faster."""
    return _as_bytes(array)[index].view(array.dtype)


def concatenate_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return `np.concatenate(arrays)` for structured arrays, but faster."""
    return np.concatenate([_as_bytes(array) for array in arrays]).view(arrays[0].dtype)


def run_starts(sizes: np.ndarray) -> np.ndarray:
    """Return where each run begins when runs of these sizes lie end to end: [2, 3, 1] gives [0, 2, 5]."""
    return np.cumsum(sizes) - sizes


def positions_within_runs(sizes: np.ndarray) -> np.ndarray:
    """Number the items of each run from zero, for runs of these sizes end to end: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(sizes.sum()) - np.repeat(run_starts(sizes), sizes)


def concatenated_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the ranges of these starts and sizes end to end: [10, 20] and [2, 3] give [10, 11, 20, 21, 22]."""
    return np.repeat(starts - run_starts(sizes), sizes) + np.arange(sizes.sum())


def sort_into_series(owner: np.ndarray, code: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group steps into series, where a series is one timeline's steps of one code, in order of time.

    `owner` is each step's timeline, ascending. Returns the order that makes every series contiguous, and a mask,
    in that order, of each series' first step.
    """
    narrowest = np.min_scalar_type(code.max(initial=0))  # numpy uses a radix sort for integers of up to 16 bits
    order = np.argsort(code.astype(narrowest), kind="stable")
    new_code = np.diff(code[order], prepend=-1) != 0
    new_owner = np.diff(owner[order], prepend=-1) != 0
    return order, new_code | new_owner


@dataclass(frozen=True)
class Timelines:
    """A batch of timelines of different lengths."""

    steps: np.ndarray  # [steps] of STEP, all timelines end to end
    records: np.ndarray  # [timelines] of RECORD

    def __len__(self) -> int:
        return len(self.records)

    @property
    def offsets(self) -> np.ndarray:
        """[timelines + 1] where each timeline begins in `steps`, and where the last one ends."""
        return np.concatenate([[0], np.cumsum(self.records["steps"])])

    @property
    def owners(self) -> np.ndarray:
        """[steps] the index of the timeline that each step belongs to."""
        return np.repeat(np.arange(len(self)), self.records["steps"])

    @property
    def tokens(self) -> int:
        """The number of tokens that a one-token-a-step model would have to sample: gaps, ends, codes and values."""
        gaps_and_ends = np.count_nonzero(self.steps["gap"])
        codes = len(self.steps) - len(self)  # START is given, not sampled
        values = np.count_nonzero(self.steps["bin"] != NO_BIN)
        return int(gaps_and_ends + codes + values)

    def outcomes(self, vocab: VocabArrays[np.ndarray]) -> np.ndarray:
        """Return each timeline's outcome class: one number for its ending and whether it has a death.

        The class is read from the control tokens, and is 0 for a timeline that has none.
        """
        code = np.asarray(self.steps)["code"]
        control = np.flatnonzero(vocab.is_control(code))
        owner = np.searchsorted(self.offsets, control, "right") - 1
        return np.bincount(owner, weights=vocab.outcome[code[control]], minlength=len(self)).astype(np.int64)

    def __getitem__(self, index: np.ndarray) -> "Timelines":
        """Select whole timelines, by a mask or by positions."""
        records = self.records[index]
        rows = concatenated_ranges(self.offsets[:-1][index], records["steps"])
        return Timelines(take_rows(self.steps, rows), records)

    def followed_by(self, rest: "Timelines") -> "Timelines":
        """Continue each timeline with the steps of its counterpart in `rest`."""
        all_steps = concatenate_rows([self.steps, rest.steps])
        starts = np.column_stack([self.offsets[:-1], rest.offsets[:-1] + len(self.steps)])  # [timelines, 2]
        sizes = np.column_stack([self.records["steps"], rest.records["steps"]])
        records = self.records.copy()
        records["steps"] = sizes.sum(1)
        return Timelines(take_rows(all_steps, concatenated_ranges(starts.ravel(), sizes.ravel())), records)


def concatenate(parts: Sequence[Timelines]) -> Timelines:
    """Put batches of timelines into one batch."""
    steps = concatenate_rows([part.steps for part in parts])
    records = concatenate_rows([part.records for part in parts])
    return Timelines(steps, records)

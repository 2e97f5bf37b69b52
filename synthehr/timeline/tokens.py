"""Timelines as token arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synthehr.timeline.vocab_arrays import NO_BIN, VocabArrays

# A START step has the gap END, which closes the timeline before it. Header steps carry the start's clock.
STEP = np.dtype([("gap", "i2"), ("code", "i4"), ("bin", "i4"), ("repeat", "?"), ("clock", "i8")])
# The origin is the clock's zero, in seconds since 1970. The age is in years at the start, and the length is
# hindsight, a rough count of steps; both may be NaN.
RECORD = np.dtype([("id", "i8"), ("steps", "i8"), ("origin", "i8"), ("age", "f4"), ("length", "f4")])


def take(array: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Index a structured array as plain bytes, which is several times faster than field by field."""
    return np.asarray(array).view(f"V{array.itemsize}")[index].view(array.dtype)


def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.view(f"V{array.itemsize}") for array in arrays]).view(arrays[0].dtype)


def spans(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the ranges of these starts and sizes, one after the other."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def series(owner: np.ndarray, code: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that lines up each timeline's steps of each code, and where each such series opens."""
    order = np.argsort(code.astype(np.min_scalar_type(code.max(initial=0))), kind="stable")  # a radix sort
    return order, (np.diff(code[order], prepend=-1) != 0) | (np.diff(owner[order], prepend=-1) != 0)


@dataclass(frozen=True)
class Timelines:
    steps: np.ndarray  # STEP, all timelines end to end
    records: np.ndarray  # RECORD, one a timeline

    def __len__(self) -> int:
        return len(self.records)

    @property
    def offsets(self) -> np.ndarray:
        """Where each timeline begins, and where the last one ends."""
        return np.concatenate([[0], np.cumsum(self.records["steps"])])

    @property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.records["steps"])

    @property
    def tokens(self) -> int:
        """Count the tokens that a one-token-a-step model would have to sample: gaps, ends, codes and values."""
        gaps, values = np.count_nonzero(self.steps["gap"]), np.count_nonzero(self.steps["bin"] != NO_BIN)
        return int(gaps + len(self.steps) - len(self) + values)

    def outcomes(self, lexicon: VocabArrays[np.ndarray]) -> np.ndarray:
        code = np.asarray(self.steps)["code"]
        told = np.flatnonzero(lexicon.is_hindsight(code))
        owner = np.searchsorted(self.offsets, told, "right") - 1
        return np.bincount(owner, lexicon.outcome[code[told]], len(self)).astype(np.int64)

    def __getitem__(self, index: np.ndarray) -> "Timelines":
        records = self.records[index]
        return Timelines(take(self.steps, spans(self.offsets[:-1][index], records["steps"])), records)

    def followed_by(self, rest: "Timelines") -> "Timelines":
        """Continue each timeline with the steps of its counterpart in `rest`."""
        starts = np.column_stack([self.offsets[:-1], rest.offsets[:-1] + len(self.steps)]).ravel()
        sizes = np.column_stack([self.records["steps"], rest.records["steps"]])
        records = self.records.copy()
        records["steps"] = sizes.sum(1)
        return Timelines(take(join([self.steps, rest.steps]), spans(starts, sizes.ravel())), records)


def concatenate(parts: Sequence[Timelines]) -> Timelines:
    return Timelines(join([part.steps for part in parts]), join([part.records for part in parts]))

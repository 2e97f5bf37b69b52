"""A corpus: timelines with features precomputed at every step, so that the model can start reading at any of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from synthehr.model.value_stats import SLOTS, update_stats
from synthehr.timeline.clock import hourly_phases
from synthehr.timeline.tokens import STEP, Timelines, concatenate_rows, sort_into_series
from synthehr.timeline.vocab_arrays import END, START, VocabArrays

# A step's tokens, followed by its precomputed features. The last three hold just after the step.
CORPUS_STEP = np.dtype(
    [
        *STEP.descr,
        ("steps_back", "i4"),  # the distance to the timeline's previous step of the same code, or 0 if there is none
        ("hourly_phase", "i2"),  # see timeline.clock
        ("state", "i8"),  # the grammar's bits; see timeline.vocab_arrays
        ("value_stats", "f4", SLOTS),  # of the step's code
    ]
)
# The END gap that closes a timeline is carried by the next one's START step, so the last timeline needs a step more.
_CLOSING_STEP = np.zeros(1, CORPUS_STEP)
_CLOSING_STEP["gap"] = END

_MAX_COUNTED_STEPS = 10_000_000

_STEPS_FILE = "steps.bin"
_RECORDS_FILE = "records.npy"


@dataclass(frozen=True)
class Corpus(Timelines):
    """Timelines whose `steps` are of CORPUS_STEP, may be memory-mapped, and end with one extra closing step."""

    @cached_property
    def offsets(self) -> np.ndarray:
        """As for `Timelines`, but computed only once, because every batch needs it."""
        return super().offsets

    def code_counts(self, codes: int) -> np.ndarray:
        """Count the steps of each code; in a very large corpus, among an evenly spaced sample of the steps."""
        stride = 1 + len(self.steps) // _MAX_COUNTED_STEPS
        return np.bincount(self.steps["code"][::stride], minlength=codes)


def build_corpus(timelines: Timelines, vocab: VocabArrays[np.ndarray]) -> Corpus:
    """Make a corpus in memory."""
    steps = concatenate_rows([_steps_with_features(timelines, vocab), _CLOSING_STEP])
    return Corpus(steps, timelines.records)


def write_corpus(folder: Path, batches: Iterable[Timelines], vocab: VocabArrays[np.ndarray]) -> None:
    """Make a corpus on disk, holding the steps of only one batch in memory at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    with (folder / _STEPS_FILE).open("wb") as file:
        for timelines in batches:
            file.write(_steps_with_features(timelines, vocab).tobytes())
            records.append(timelines.records)
        file.write(_CLOSING_STEP.tobytes())
    np.save(folder / _RECORDS_FILE, concatenate_rows(records))


def open_corpus(folder: Path) -> Corpus:
    """Open what `write_corpus` wrote, with the steps memory-mapped."""
    return Corpus(np.memmap(folder / _STEPS_FILE, CORPUS_STEP, "r"), np.load(folder / _RECORDS_FILE))


def _steps_with_features(timelines: Timelines, vocab: VocabArrays[np.ndarray]) -> np.ndarray:
    """Return the timelines' steps as an array of CORPUS_STEP."""
    steps = np.zeros(len(timelines.steps), CORPUS_STEP)
    steps[list(STEP.names or ())] = timelines.steps
    code = timelines.steps["code"].astype(np.int64)
    steps["hourly_phase"] = hourly_phases(timelines.steps["clock"], code == START)
    steps["state"] = _grammar_states(code, vocab)

    # A series is one timeline's steps of one code.
    order, opens_series = sort_into_series(timelines.owners, code)
    steps["steps_back"][order] = np.where(opens_series, 0, np.diff(order, prepend=0))
    steps["value_stats"][order] = _running_value_stats(timelines.steps["bin"][order], opens_series, vocab)
    return steps


def _grammar_states(code: np.ndarray, vocab: VocabArrays[np.ndarray]) -> np.ndarray:
    """Return the grammar's state after each step, given the codes of whole timelines laid end to end."""
    # Few codes change the state, so it is worked out at their steps alone and then carried forward.
    code_changes_state = (vocab.sets | vocab.clears | vocab.raises | vocab.lowers) != 0
    step_changes_state = code_changes_state[code] | (code == START)
    changing_code = code[step_changes_state]
    state = vocab.sets[changing_code]  # already right for each START
    for at in _later_positions(changing_code == START):
        state[at] = vocab.next_state(state[at - 1], changing_code[at])
    latest_change = np.cumsum(step_changes_state) - 1
    return state[latest_change]


def _running_value_stats(bins: np.ndarray, opens_series: np.ndarray, vocab: VocabArrays[np.ndarray]) -> np.ndarray:
    """Return [steps, SLOTS]: the value statistics after each step, for steps that are sorted into series."""
    vocab_tensors = vocab.map_arrays(torch.as_tensor)
    bin = torch.from_numpy(bins).long()
    stats = torch.zeros(len(bin), SLOTS)
    stats[opens_series] = update_stats(stats[opens_series], bin[opens_series], vocab_tensors)
    for at in map(torch.from_numpy, _later_positions(opens_series)):
        stats[at] = update_stats(stats[at - 1], bin[at], vocab_tensors)
    return stats.numpy()


def _later_positions(opens_run: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of every run's second item, then of every run's third item, and so on.

    The runs lie end to end, and `opens_run` marks the first item of each. This lets a recurrence along the runs be
    computed for all of them at once.
    """
    continues_run = np.append(~opens_run, False)
    positions = np.flatnonzero(opens_run)
    while True:
        positions = positions + 1
        positions = positions[continues_run[positions]]
        if len(positions) == 0:
            return
        yield positions

"""Cut windows of consecutive steps out of a corpus, as the tensors that the model reads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synthehr.model.corpus import Corpus
from synthehr.model.history import CodeHistory, read_code_history
from synthehr.timeline.tokens import positions_within_runs, take_rows
from synthehr.timeline.vocab_arrays import CONTROL_BITS, NO_BIN, NO_CONTROL, VocabArrays

# The columns of `Windows` that the transformer reads, and the columns that it predicts from them.
INPUTS = slice(1, -1)
TARGETS = slice(2, None)


class StepState(NamedTuple):
    """Where a timeline stands just after a step. All fields have one shape: [rows] or [windows, steps]."""

    code: Tensor  # the step's own
    clock: Tensor  # in seconds; see timeline.clock
    hourly_phase: Tensor
    state: Tensor  # the grammar's bits; see timeline.vocab_arrays
    position: Tensor  # in the timeline; 0 at START
    start: Tensor  # the clock at the timeline's start
    age: Tensor  # in years at the start, or NaN
    length: Tensor  # the rough number of steps that the length token states, or NaN

    def columns(self, columns: slice) -> "StepState":
        """Select the same steps of every window."""
        return StepState(*(field[:, columns] for field in self))


class Windows(NamedTuple):
    """A batch of windows, as [windows, steps + 2] tensors.

    Column 0 is the step before the window, which only says where the timeline stood. The window's own steps follow
    (INPUTS), and then the step after them, so that each has a next step to predict (TARGETS).
    """

    step_state: StepState
    gap: Tensor
    bin: Tensor
    repeat: Tensor  # the value is exactly the code's last one
    value_stats: Tensor  # [windows, steps + 2, SLOTS] of the step's code, before the step
    seconds_since: Tensor  # since the previous step of the same code, or inf
    scored: Tensor  # counts towards the loss; false for padding and for dropped control tokens
    history: CodeHistory  # just before the window's first step


def read_windows(
    corpus: Corpus,
    starts: np.ndarray,
    stops: np.ndarray,
    drop_controls: np.ndarray,
    vocab: VocabArrays,
    device: torch.device,
) -> Windows:
    """Read one window for each range of the corpus's steps from `starts` up to `stops`.

    A window may run across timelines, and a short one is padded with copies of its last column. `drop_controls` is
    condition dropout: in the windows that it marks, control tokens read as NO_CONTROL and leave no other trace.
    """

    def tensor(array: np.ndarray, dtype: type = np.int64) -> Tensor:
        return torch.as_tensor(array.astype(dtype), device=device)

    longest = (stops - starts).max()
    unclipped_index = starts[:, None] + np.arange(-1, longest + 1)
    index = unclipped_index.clip(0, stops[:, None])
    is_padding = index != unclipped_index
    steps = take_rows(corpus.steps, index)

    timeline = np.searchsorted(corpus.offsets, index, "right") - 1
    timeline_first = corpus.offsets[timeline]
    records = take_rows(corpus.records, timeline.clip(max=len(corpus) - 1))  # the closing step has no record

    drops = drop_controls[:, None]
    is_dropped = drops & vocab.is_control(steps["code"])
    step_state = StepState(
        code=tensor(np.where(is_dropped, NO_CONTROL, steps["code"])),
        clock=tensor(steps["clock"]),
        hourly_phase=tensor(steps["hourly_phase"]),
        state=tensor(np.where(drops, steps["state"] & ~CONTROL_BITS, steps["state"])),
        position=tensor(index - timeline_first),
        start=tensor(np.asarray(corpus.steps)["clock"][timeline_first]),
        age=tensor(records["age"], np.float32),
        length=tensor(np.where(drops, np.nan, records["length"]), np.float32),
    )

    previous = take_rows(corpus.steps, index - steps["steps_back"])  # of the same code
    has_previous = (steps["steps_back"] > 0) & ~is_dropped
    seconds_since = steps["clock"].astype(np.float32) - previous["clock"].astype(np.float32)
    return Windows(
        step_state=step_state,
        gap=tensor(steps["gap"]),
        bin=tensor(np.where(is_dropped, NO_BIN, steps["bin"])),
        repeat=tensor(steps["repeat"], bool),
        value_stats=tensor(previous["value_stats"] * has_previous[..., None], np.float32),
        seconds_since=tensor(np.where(has_previous, seconds_since, np.inf), np.float32),
        scored=tensor(~is_padding & ~is_dropped, bool),
        history=read_code_history(corpus, timeline_first[:, 1], starts, drop_controls, vocab, device),
    )


def tile_timelines(corpus: Corpus, timelines: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cover each of these timelines with consecutive windows of at most `size` steps.

    Returns each window's start and stop in the corpus, and the index into `timelines` of the one that it belongs to.
    """
    firsts = corpus.offsets[timelines]
    ends = corpus.offsets[timelines + 1]
    window_counts = (ends - firsts + size - 1) // size
    owner = np.repeat(np.arange(len(timelines)), window_counts)
    starts = firsts[owner] + positions_within_runs(window_counts) * size
    stops = np.minimum(starts + size, ends[owner])
    return starts, stops, owner

"""Cut windows out of a corpus, as the tensors that the model reads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synthehr.model.corpus import Corpus
from synthehr.model.value_stats import SLOTS
from synthehr.timeline.tokens import take_rows
from synthehr.timeline.vocab_arrays import CONTROL_BITS, NO_BIN, NO_CONTROL, VocabArrays


class StepState(NamedTuple):
    """Where a timeline stands just after a step."""

    code: Tensor
    clock: Tensor
    hourly_phase: Tensor
    state: Tensor
    position: Tensor  # 0 at START
    start: Tensor
    age: Tensor
    length: Tensor


class CodeHistory(NamedTuple):
    """What a timeline knows of every code."""

    seen_at: Tensor  # [rows, codes] the clock of its latest step, or -inf
    value_stats: Tensor  # [rows, codes, SLOTS]


class Windows(NamedTuple):
    """[windows, steps] arrays. Step 0 is the one before the window, so the model reads from step 1 on."""

    step_state: StepState
    gap: Tensor
    bin: Tensor
    repeat: Tensor
    memory: Tensor  # [windows, steps, SLOTS] of the step's code, before the step
    since: Tensor  # seconds since the code's previous step, or inf
    scored: Tensor  # false for padding and for hidden steps
    past: CodeHistory  # before step 1


def read_code_history(
    corpus: Corpus, firsts: np.ndarray, before: np.ndarray, hide: np.ndarray, lexicon: VocabArrays, device: torch.device
) -> CodeHistory:
    """Return what the timelines that begin at `firsts` know just before the steps at `before`."""
    seen_at = np.full((len(before), lexicon.codes), -np.inf, np.float32)
    memory = np.zeros((len(before), lexicon.codes, SLOTS), np.float32)
    latest = np.full(seen_at.shape, -1)
    codes = np.asarray(corpus.steps)["code"]
    for row, first, stop in zip(latest, firsts, before, strict=True):
        np.maximum.at(row, codes[first:stop], np.arange(first, stop))
    latest[hide, lexicon.first_control : lexicon.first_event] = -1
    seen = latest >= 0
    steps = take_rows(corpus.steps, latest[seen])
    seen_at[seen], memory[seen] = steps["clock"], steps["memory"]
    return CodeHistory(torch.as_tensor(seen_at, device=device), torch.as_tensor(memory, device=device))


def read_windows(
    corpus: Corpus, starts: np.ndarray, stops: np.ndarray, hide: np.ndarray, lexicon: VocabArrays, device: torch.device
) -> Windows:
    """Read the steps from `starts` up to `stops`, and the step after them as the last one to predict.

    A window may run across timelines. Where `hide` is set, its timelines' hindsight is blanked.
    """
    wanted = starts[:, None] + np.arange(-1, (stops - starts).max() + 1)
    index = wanted.clip(0, stops[:, None])
    steps = take_rows(corpus.steps, index)
    owner = np.searchsorted(corpus.offsets, index, "right") - 1
    first, records = corpus.offsets[owner], take_rows(corpus.records, owner.clip(max=len(corpus) - 1))
    earlier = take_rows(corpus.steps, index - steps["back"])
    hide_steps = hide[:, None]
    hidden = hide_steps & lexicon.is_control(steps["code"])
    seen = (steps["back"] > 0) & ~hidden

    def tensor(array: np.ndarray, dtype: type = np.int64) -> Tensor:
        return torch.as_tensor(array.astype(dtype), device=device)

    moment = StepState(
        code=tensor(np.where(hidden, NO_CONTROL, steps["code"])),
        clock=tensor(steps["clock"]),
        hourly_phase=tensor(steps["beat"]),
        state=tensor(np.where(hide_steps, steps["state"] & ~CONTROL_BITS, steps["state"])),
        position=tensor(index - first),
        start=tensor(np.asarray(corpus.steps)["clock"][first]),
        age=tensor(records["age"], np.float32),
        length=tensor(np.where(hide_steps, np.nan, records["length"]), np.float32),
    )
    since = steps["clock"].astype(np.float32) - earlier["clock"].astype(np.float32)
    return Windows(
        step_state=moment,
        gap=tensor(steps["gap"]),
        bin=tensor(np.where(hidden, NO_BIN, steps["bin"])),
        repeat=tensor(steps["repeat"], bool),
        memory=tensor(earlier["memory"] * seen[..., None], np.float32),
        since=tensor(np.where(seen, since, np.inf), np.float32),
        scored=tensor((wanted == index) & ~hidden, bool),
        past=read_code_history(corpus, first[:, 1], starts, hide, lexicon, device),
    )


def tile_timelines(corpus: Corpus, timelines: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cover whole timelines with windows of at most `size` steps. Return starts, stops and indices into `timelines`."""
    firsts, ends = corpus.offsets[timelines], corpus.offsets[timelines + 1]
    counts = -((firsts - ends) // size)
    owner = np.repeat(np.arange(len(timelines)), counts)
    starts = firsts[owner] + (np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]) * size
    return starts, np.minimum(starts + size, ends[owner]), owner

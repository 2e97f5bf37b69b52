"""The sampler's batch: one row for each timeline that is being written, and the prefill that makes rows of prompts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synthehr.model.corpus import Corpus
from synthehr.model.generator import Generator
from synthehr.model.history import MEMORY, CodeHistory, read_code_history
from synthehr.model.rare.vectors import RANK
from synthehr.model.transformer import KVCache
from synthehr.model.windows import StepState, read_windows
from synthehr.torch_internals import tree_leaves, tree_map

# A row's status.
RUNNING = 0
ENDED = 1  # the model drew END
STOPPED = 2  # it wrote a code of `SamplingParams.stop`
PAST_HORIZON = 3  # its next step would come after its horizon
CAPPED = 4  # it reached its limit of steps, or the largest clock

# Columns of `Generator.code_calibration`.
_BIAS_OF_UNSEEN_CODE = 0
_BIAS_OF_SEEN_CODE = 1


class Rows(NamedTuple):
    """The state of a batch of timelines. Every tensor has the rows as its first axis.

    The tensors are only ever changed in place, because a CUDA graph replays on the same memory.
    """

    step_state: StepState  # just after the latest step
    history: CodeHistory
    memory_keys: Tensor  # [rows, memory, key] the `repeat_keys` of the codes in the history's memory
    summary: Tensor  # [rows, width] the running sum of the steps' summary deltas
    hidden: Tensor  # [rows, width] the transformer's output for the latest step
    caches: list[KVCache]
    outcome: Tensor  # the outcome that the header names, which selects the calibration's biases
    logit_bias: Tensor  # [rows, clusters] from the calibration; a cluster's bias changes after its first event
    gap: Tensor  # the gap token of the next step, already drawn
    arrival: Tensor  # the clock of the next step
    status: Tensor
    horizon: Tensor  # the last clock that may be written
    last_position: Tensor  # the last position that may be written
    key: Tensor  # the counter of the row's own random numbers, for `SamplingParams.keyed`

    def select(self, index: Tensor) -> "Rows":
        """Return a copy of the rows at `index`."""
        selected: Rows = tree_map(lambda tensor: tensor.index_select(0, index), self)
        return selected

    def overwrite(self, index: Tensor, rows: "Rows") -> None:
        """Copy `rows` into the places at `index`."""
        for own, new in zip(tree_leaves(self), tree_leaves(rows), strict=True):
            own.index_copy_(0, index, new)


def concatenate_batches(batches: list[Rows]) -> Rows:
    joined: Rows = tree_map(lambda *parts: torch.cat(parts), *batches)
    return joined


def bytes_per_row(model: Generator) -> int:
    """Estimate the memory that one row takes: its state, and its share of a step's working memory."""
    config = model.config
    cache = 8 * config.layers * config.context * config.head_width  # keys and values, in float32
    clusters = model.vocab.clusters
    keys = 8 * RANK * (MEMORY + clusters.members.shape[1]) if clusters.has_rare_codes else 0
    return cache + keys + 100 * clusters.count + 100 * config.width


def receptive_field(model: Generator) -> int:
    """Return how many steps the last hidden state depends on, through every layer's sliding-window attention."""
    return model.config.layers * (model.config.context - 1) + 1


def prefill(model: Generator, corpus: Corpus, prompts: np.ndarray, drop_controls: bool) -> Rows:
    """Run the model over the timelines of `corpus` at the indices `prompts`, and return rows that stand at their ends.

    The caller must still set `horizon`, `last_position` and `key`, and draw the first `gap` and its `arrival`.
    """
    device = model.device
    firsts = corpus.offsets[prompts]
    stops = corpus.offsets[prompts + 1]
    starts = np.maximum(firsts, stops - receptive_field(model))
    dropped = np.full(len(prompts), drop_controls)

    windows = read_windows(corpus, starts, stops, dropped, model.vocab, device)
    hidden, keys_and_values = model.run_transformer(windows, model.embed(windows))
    row = torch.arange(len(prompts), device=device)
    last_step = torch.as_tensor(stops - starts - 1, device=device)
    # A window's states begin one step before the window, hence the + 1.
    step_state = StepState(*(field[row, last_step + 1] for field in windows.step_state))
    history = read_code_history(corpus, firsts, stops, dropped, model.vocab, device)
    caches = model.transformer.ring_caches(keys_and_values, last_step, step_state.position)

    vocab = model.vocab_tensors
    code_seen = history.seen_at[:, : vocab.clusters.count] > -torch.inf
    summary = model.embedding.summarise(history, vocab)
    outcome = (code_seen * vocab.outcome[vocab.clusters.last_code]).sum(1)  # only control tokens add to it
    if model.rare_head and model.embedding.short_vectors:
        memory_keys = model.rare_head.repeat_keys(history.memory, model.embedding.short_vectors, vocab)
    else:
        memory_keys = summary.new_empty(len(prompts), 0, 0)
    logit_bias = torch.where(
        code_seen,
        model.code_calibration[outcome, :, _BIAS_OF_SEEN_CODE],
        model.code_calibration[outcome, :, _BIAS_OF_UNSEEN_CODE],
    )
    return Rows(
        step_state=step_state,
        history=history,
        memory_keys=memory_keys,
        summary=summary,
        hidden=hidden[row, last_step],
        caches=caches,
        outcome=outcome,
        logit_bias=logit_bias,
        gap=torch.zeros_like(last_step),
        arrival=torch.zeros_like(last_step),
        status=torch.full_like(last_step, RUNNING),
        horizon=torch.zeros_like(last_step),
        last_position=torch.zeros_like(last_step),
        key=torch.zeros_like(last_step),
    )

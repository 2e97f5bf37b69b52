"""The sampler's batch: one row for each timeline that is being written."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from synthehr.model.corpus import Corpus
from synthehr.model.generator import Generator
from synthehr.model.transformer import KVCache
from synthehr.model.windows import CodeHistory, StepState, read_code_history, read_windows

RUNNING, ENDED, STOPPED, PAST_HORIZON, CAPPED = range(5)  # what became of a row


class Rows(NamedTuple):
    """Every tensor has the rows as its first axis, and is only ever changed in place."""

    moment: StepState
    past: CodeHistory
    summary: Tensor
    hidden: Tensor
    caches: list[KVCache]
    outcome: Tensor
    lean: Tensor  # [rows, codes] the tilt that now holds for each code's logit
    gap: Tensor  # of the next step, already drawn
    arrival: Tensor  # its clock
    status: Tensor
    horizon: Tensor  # the last clock that may be written
    last_position: Tensor
    key: Tensor  # the counter of its own random numbers, for Rules.keyed

    def take(self, index: Tensor) -> "Rows":
        taken: Rows = tree_map(lambda tensor: tensor.index_select(0, index), self)
        return taken

    def put(self, index: Tensor, rows: "Rows") -> None:
        for own, new in zip(tree_leaves(self), tree_leaves(rows), strict=True):
            own.index_copy_(0, index, new)


def bytes_per_row(model: Generator) -> int:
    """Estimate a row's state and its share of a step's working memory."""
    shape = model.config
    return 8 * shape.layers * shape.context * shape.head_width + 100 * model.vocab.codes + 100 * shape.width


def reach(model: Generator) -> int:
    """Return how many steps back the last hidden state depends on, through every layer's attention."""
    return model.config.layers * (model.config.context - 1) + 1


def prefill(model: Generator, corpus: Corpus, prompts: np.ndarray, hide: bool) -> Rows:
    """Read whole prompts, and return rows that stand at their ends. The next gap is still to be drawn."""
    device, stops = model.device, corpus.offsets[prompts + 1]
    starts, hidden_rows = np.maximum(corpus.offsets[prompts], stops - reach(model)), np.full(len(prompts), hide)
    windows = read_windows(corpus, starts, stops, hidden_rows, model.vocab, device)
    hidden, entries = model.run_transformer(windows, model.embed(windows))
    rows, last = torch.arange(len(prompts), device=device), torch.as_tensor(stops - starts - 1, device=device)
    moment = StepState(*(field[rows, last + 1] for field in windows.step_state))
    past = read_code_history(corpus, corpus.offsets[prompts], stops, hidden_rows, model.vocab, device)
    blank: Any = (torch.zeros_like(last) for _ in range(6))
    caches = model.transformer.ring_caches(entries, last, moment.position)
    seen, summary = past.seen_at > -torch.inf, model.embedding.summarise(past, model.vocab_tensors)
    outcome = (seen * model.vocab_tensors.outcome).sum(1)
    lean = torch.where(seen, model.code_calibration[outcome, :, 1], model.code_calibration[outcome, :, 0])
    return Rows(moment, past, summary, hidden[rows, last], caches, outcome, lean, *blank)

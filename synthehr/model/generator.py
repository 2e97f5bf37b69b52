"""The generator: a decoder-only transformer that takes one step an event."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.model.embedding import Embedding
from synthehr.model.finite import require_finite_weights
from synthehr.model.heads import (
    BANNED,
    CodeHead,
    GapHead,
    ValueDistribution,
    ValueHead,
    allowed_next_codes,
    is_banned,
    length_stage,
)
from synthehr.model.stored_names import store_as
from synthehr.model.transformer import KVCache, ModelConfig, Transformer
from synthehr.model.value_stats import LAST_BIN, value_features
from synthehr.model.windows import StepState, Windows
from synthehr.timeline.vocab_arrays import BIASES_PER_CODE, END, VocabArrays


class Embedded(NamedTuple):
    """[windows, steps, ...] for each step that a window reads, and for the one after them."""

    inputs: Tensor
    when: Tensor
    what: Tensor
    recalled: Tensor
    summary: Tensor


class Forecast(NamedTuple):
    """[windows, steps, ...] distributions of the next step's tokens, each given the true ones before it."""

    gap: Tensor
    code: Tensor
    value: ValueDistribution


def between(moment: StepState, start: int, stop: int) -> StepState:
    return StepState(*(field[:, start:stop] for field in moment))


def _own_steps(position: Tensor) -> tuple[Tensor, Tensor]:
    """For each step, mark its timeline's steps so far in the window, and whether the timeline began before it."""
    index = torch.arange(position.shape[1], device=position.device)
    starts = (index - position)[..., None]
    return (index >= starts) & (index <= index[:, None]), starts < 0


class Generator(nn.Module):
    # Set after training and read by the sampler alone, for each outcome. A code's are added to its logit before and
    # after its first event, to the level of its first and its later values, and to the logit that its instant goes on.
    code_calibration: Tensor
    gap_calibration: Tensor

    def __init__(self, lexicon: VocabArrays[np.ndarray], shape: ModelConfig) -> None:
        super().__init__()
        self.vocab, self.config = lexicon, shape
        self.vocab_tensors = lexicon.map_arrays(torch.as_tensor)
        self.embedding = Embedding(lexicon, shape.width)
        self.transformer = Transformer(shape)
        self.gap_head = GapHead(lexicon, shape.width)
        self.code_head = CodeHead(lexicon, shape.width)
        self.value_head = ValueHead(lexicon, shape.width)
        self.register_buffer("code_calibration", torch.zeros(lexicon.outcomes, lexicon.codes, BIASES_PER_CODE))
        self.register_buffer("gap_calibration", torch.zeros(lexicon.outcomes, lexicon.gaps))
        store_as(self, code_calibration="tilt", gap_calibration="gap_tilt")
        self.register_load_state_dict_post_hook(require_finite_weights)

    @property
    def device(self) -> torch.device:
        return self.vocab_tensors.may_lack_value.device

    def to_device(self, device: torch.device) -> "Generator":
        self.vocab_tensors = self.vocab.map_arrays(lambda array: torch.as_tensor(array, device=device))
        return self.to(device)

    def embed(self, windows: Windows) -> Embedded:
        embedding, tables = self.embedding, self.vocab_tensors
        code, clock, position = (
            t[:, 1:] for t in (windows.step_state.code, windows.step_state.clock, windows.step_state.position)
        )
        bin, since = windows.bin[:, 1:], windows.since[:, 1:]
        recalled = value_features(windows.memory[:, 1:], since, tables)
        when = embedding.embed_time(between(windows.step_state, 0, -1), windows.gap[:, 1:], clock, tables)
        what = embedding.embed_code(embedding.codes(tables), code, recalled)

        # A running sum that restarts with each timeline, as one product with a mask.
        known, continues = _own_steps(position)
        summary = known.float() @ embedding.summary_delta(code, bin, recalled, since, tables)
        summary = summary + continues * embedding.summarise(windows.past, tables)[:, None]
        return Embedded(
            when + what + embedding.embed_value(code, bin, recalled, tables) + summary, when, what, recalled, summary
        )

    def run_transformer(self, windows: Windows, embedded: Embedded) -> tuple[Tensor, list[KVCache]]:
        """Return the hidden state after each step of the windows, and their keys and values."""
        inputs = F.dropout(embedded.inputs[:, :-1], self.config.dropout, self.training)
        return self.transformer(inputs, self.transformer.causal_bias(windows.step_state.position[:, 1:-1]))

    def _since(self, windows: Windows) -> Tensor:
        """Return [windows, steps, codes]: the seconds from each code's latest step to the next step."""
        now, arrival = between(windows.step_state, 1, -1), windows.step_state.clock[:, 2:, None].float()
        known, continues = _own_steps(now.position)
        since = torch.where(continues, arrival, torch.inf) - windows.past.seen_at[:, None]
        within = torch.where(known, arrival - now.clock.float()[:, None], torch.inf)
        return since.scatter_reduce_(2, now.code[:, None].expand_as(within), within, "amin")

    def forecast(self, windows: Windows) -> Forecast:
        tables, now, embedded = self.vocab_tensors, between(windows.step_state, 1, -1), self.embed(windows)
        hidden, _ = self.run_transformer(windows, embedded)
        stage, weights = length_stage(now.code, now.position, now.length, tables), self.code_head.weights(tables)
        x, codes = self.code_head(hidden + embedded.when[:, 1:], weights, self._since(windows), stage)
        code, last_bin = windows.step_state.code[:, 2:], windows.memory[:, 2:, LAST_BIN]
        return Forecast(
            self.gap_head(hidden, now, stage, tables),
            torch.where(allowed_next_codes(now.code, windows.gap[:, 2:], tables), codes, BANNED),
            self.value_head(
                x + embedded.what[:, 1:], embedded.summary[:, :-1], code, embedded.recalled[:, 1:], last_bin, tables
            ),
        )

    def forward(self, windows: Windows) -> Tensor:
        """Return [windows, steps, 3]: the loss of each next gap, code and value; zero where it is not scored."""
        forecast = self.forecast(windows)
        gap, code, scored = windows.gap[:, 2:], windows.step_state.code[:, 2:], windows.scored[:, 2:]
        bin, repeat = windows.bin[:, 2:], windows.repeat[:, 2:]
        gap_loss, code_loss = (
            F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none").view_as(target)
            for logits, target in ((forecast.gap, gap), (forecast.code, code))
        )
        value_loss = -forecast.value.log_probability(bin, repeat, self.vocab_tensors)
        happens, losses = scored & (gap != END), torch.stack([gap_loss, code_loss, value_loss], -1)
        # A few real steps break the grammar. They are not ordinary, so there is nothing to learn from them.
        # Any other huge or NaN loss stays, since it shows that training has diverged.
        banned = [is_banned(forecast.gap, gap), is_banned(forecast.code, code), forecast.value.is_banned(bin, repeat)]
        ungrammatical = torch.stack(banned, -1) & (losses >= -BANNED / 2)
        return torch.where(torch.stack([scored, happens, happens], -1) & ~ungrammatical, losses, 0)

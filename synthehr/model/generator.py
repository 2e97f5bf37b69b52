"""The generator: a decoder-only transformer that reads a timeline's steps and predicts the next one.

This module scores whole windows at once, for training. The sampler calls the same parts one step at a time.
"""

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
from synthehr.model.windows import INPUTS, TARGETS, Windows
from synthehr.timeline.vocab_arrays import BIASES_PER_CODE, END, VocabArrays


class Embedded(NamedTuple):
    """[windows, steps + 1, ...] for the steps of each window, and for the step after them.

    So `[:, :-1]` are the steps that the transformer reads, and `[:, 1:]` are the steps that it predicts.
    """

    inputs: Tensor  # the whole embedding: time + code + value + summary
    time: Tensor
    code: Tensor
    value_features: Tensor  # of the step's code, before the step
    summary: Tensor  # of the timeline, up to and including the step


class Forecast(NamedTuple):
    """[windows, steps, ...] distributions of the next step's three tokens, each given the true ones before it."""

    gap: Tensor  # logits
    code: Tensor  # logits
    value: ValueDistribution


class Generator(nn.Module):
    """The embedding, the transformer and the three heads, for one vocabulary.

    It also holds the biases that calibration fits after training, for each outcome class. Only the sampler applies
    them; the loss does not. The five biases of a code are added to, in this order:

        the code's logit until its first event, its logit after that, the quantile score of its first value,
        the scores of its later values, and the logit of SAME_INSTANT as the gap that follows it
    """

    code_calibration: Tensor  # [outcomes, codes, BIASES_PER_CODE]
    gap_calibration: Tensor  # [outcomes, gaps] added to each gap's logit

    def __init__(self, vocab: VocabArrays[np.ndarray], config: ModelConfig) -> None:
        super().__init__()
        self.vocab = vocab
        self.vocab_tensors = vocab.map_arrays(torch.as_tensor)  # the same arrays, on the model's device
        self.config = config
        self.embedding = Embedding(vocab, config.width)
        self.transformer = Transformer(config)
        self.gap_head = GapHead(vocab, config.width)
        self.code_head = CodeHead(vocab, config.width)
        self.value_head = ValueHead(vocab, config.width)
        self.register_buffer("code_calibration", torch.zeros(vocab.outcomes, vocab.codes, BIASES_PER_CODE))
        self.register_buffer("gap_calibration", torch.zeros(vocab.outcomes, vocab.gaps))
        store_as(self, code_calibration="tilt", gap_calibration="gap_tilt")
        self.register_load_state_dict_post_hook(require_finite_weights)

    @property
    def device(self) -> torch.device:
        return self.vocab_tensors.may_lack_value.device

    def to_device(self, device: torch.device) -> "Generator":
        """Move the model in place, and return it. Unlike `to`, this also moves `vocab_tensors`."""
        self.vocab_tensors = self.vocab.map_arrays(lambda array: torch.as_tensor(array, device=device))
        return self.to(device)

    def forward(self, windows: Windows) -> Tensor:
        """Return [windows, steps, 3]: the negative log likelihood of each next gap, code and value.

        It is zero for a step that is not scored, for the code and value after a timeline's END, and for a token that
        breaks the grammar.
        """
        forecast = self.forecast(windows)
        gap = windows.gap[:, TARGETS]
        code = windows.step_state.code[:, TARGETS]
        bin = windows.bin[:, TARGETS]
        repeat = windows.repeat[:, TARGETS]
        gap_loss = _cross_entropy(forecast.gap, gap)
        code_loss = _cross_entropy(forecast.code, code)
        value_loss = -forecast.value.log_probability(bin, repeat, self.vocab_tensors)
        losses = torch.stack([gap_loss, code_loss, value_loss], -1)

        gap_is_scored = windows.scored[:, TARGETS]
        event_is_scored = gap_is_scored & (gap != END)
        scored = torch.stack([gap_is_scored, event_is_scored, event_is_scored], -1)
        # A few real steps break the grammar, and there is nothing to learn from the huge loss of a banned token.
        # Any other huge or NaN loss stays, since it shows that training has diverged.
        banned = [is_banned(forecast.gap, gap), is_banned(forecast.code, code), forecast.value.is_banned(bin, repeat)]
        ungrammatical = torch.stack(banned, -1) & (losses >= -BANNED / 2)
        return torch.where(scored & ~ungrammatical, losses, 0)

    def forecast(self, windows: Windows) -> Forecast:
        """Predict the step after each step of the windows, with teacher forcing.

        The code head is given the next step's true time, and the value head its true code as well.
        """
        vocab = self.vocab_tensors
        current = windows.step_state.columns(INPUTS)
        embedded = self.embed(windows)
        hidden, _ = self.run_transformer(windows, embedded)
        stage = length_stage(current.code, current.position, current.length, vocab)

        output_weights = self.code_head.output_weights(vocab)
        with_time = hidden + embedded.time[:, 1:]
        code_state, code_logits = self.code_head(with_time, output_weights, _seconds_since_each_code(windows), stage)
        gap_logits = self.gap_head(hidden, current, stage, vocab)
        allowed_codes = allowed_next_codes(current.code, windows.gap[:, TARGETS], vocab)
        code_logits = torch.where(allowed_codes, code_logits, BANNED)
        value = self.value_head(
            code_state + embedded.code[:, 1:],
            summary=embedded.summary[:, :-1],
            code=windows.step_state.code[:, TARGETS],
            value_features=embedded.value_features[:, 1:],
            last_bin=windows.value_stats[:, TARGETS, LAST_BIN],
            vocab=vocab,
        )
        return Forecast(gap_logits, code_logits, value)

    def embed(self, windows: Windows) -> Embedded:
        """Embed every column of the windows but the first, which only says where the timeline stood before them."""
        embedding = self.embedding
        vocab = self.vocab_tensors
        before = windows.step_state.columns(slice(None, -1))
        steps = windows.step_state.columns(slice(1, None))
        bin = windows.bin[:, 1:]
        seconds_since = windows.seconds_since[:, 1:]
        features = value_features(windows.value_stats[:, 1:], seconds_since, vocab)
        time = embedding.embed_time(before, windows.gap[:, 1:], steps.clock, vocab)
        code = embedding.embed_code(embedding.code_vectors(vocab), steps.code, features)

        # The summary is a running sum that restarts with each timeline, computed as one product with a mask.
        own_steps_so_far, began_before_window = _timeline_masks(steps.position)
        summary = own_steps_so_far.float() @ embedding.summary_delta(steps.code, bin, features, seconds_since, vocab)
        summary = summary + began_before_window * embedding.summarise(windows.history, vocab)[:, None]

        inputs = time + code + embedding.embed_value(steps.code, bin, features, vocab) + summary
        return Embedded(inputs, time, code, features, summary)

    def run_transformer(self, windows: Windows, embedded: Embedded) -> tuple[Tensor, list[KVCache]]:
        """Return the hidden state [windows, steps, width] after each step, and every block's keys and values."""
        inputs = F.dropout(embedded.inputs[:, :-1], self.config.dropout, self.training)
        bias = self.transformer.causal_bias(windows.step_state.position[:, INPUTS])
        return self.transformer(inputs, bias)


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return the loss of each `target` [windows, steps] under `logits` [windows, steps, tokens]."""
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none").view_as(target)


def _timeline_masks(position: Tensor) -> tuple[Tensor, Tensor]:
    """Tell apart the timelines that share a window, from each step's `position` [windows, steps] in its timeline.

    Returns two masks. The first, [windows, steps, steps], marks for each step itself and the window's earlier steps of
    the same timeline. The second, [windows, steps, 1], marks the steps whose timeline began before the window.
    """
    index = torch.arange(position.shape[1], device=position.device)
    timeline_start = (index - position)[..., None]
    own_steps_so_far = (index >= timeline_start) & (index <= index[:, None])
    return own_steps_so_far, timeline_start < 0


def _seconds_since_each_code(windows: Windows) -> Tensor:
    """Return [windows, steps, codes]: the time from each code's last event, up to this step, until the next step.

    It is infinite for a code that the timeline has not had.
    """
    current = windows.step_state.columns(INPUTS)
    next_clock = windows.step_state.clock[:, TARGETS, None].float()
    own_steps_so_far, began_before_window = _timeline_masks(current.position)
    # Start from the events before the window. Then each event within it lowers the time of its own code.
    since_code = torch.where(began_before_window, next_clock, torch.inf) - windows.history.seen_at[:, None]
    since_step = torch.where(own_steps_so_far, next_clock - current.clock.float()[:, None], torch.inf)
    code_of_step = current.code[:, None].expand_as(since_step)
    return since_code.scatter_reduce_(2, code_of_step, since_step, "amin")

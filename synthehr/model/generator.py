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
    CodeRange,
    GapHead,
    ValueDistribution,
    ValueHead,
    is_banned,
    length_stage,
    next_code_range,
)
from synthehr.model.rare.head import RareCodeHead, member_logits, repeat_logits
from synthehr.model.stored_names import store_as
from synthehr.model.transformer import KVCache, ModelConfig, Transformer
from synthehr.model.value_stats import LAST_BIN, value_features
from synthehr.model.window_history import memory_of_windows, seconds_since_each_cluster, timeline_masks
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


class CodeForecast(NamedTuple):
    """[windows, steps, ...] for the next step's code, which is drawn in two stages.

    The first picks a slot: a cluster, or a rare code in the timeline's memory. The second picks a member of that
    cluster, which is certain for a common code.
    """

    logits: Tensor  # of the slots
    slot: Tensor  # that of the true code
    member_loss: Tensor  # the negative log probability of the true code, less that of its slot

    @property
    def is_banned(self) -> Tensor:
        """Mark where the grammar rules out the true code."""
        return is_banned(self.logits, self.slot) | (self.member_loss.detach() >= -BANNED / 2)


class Forecast(NamedTuple):
    """[windows, steps, ...] distributions of the next step's three tokens, each given the true ones before it."""

    gap: Tensor  # logits
    code: CodeForecast
    value: ValueDistribution


class Generator(nn.Module):
    """The embedding, the transformer and the three heads, for one vocabulary.

    It also holds the biases that calibration fits after training, for each outcome class. Only the sampler applies
    them; the loss does not. The five biases of a cluster, and so of its codes, are added to, in this order:

        its logit until its first event, its logit after that, the quantile score of a code's first value,
        the scores of its later values, and the logit of SAME_INSTANT as the gap that follows it
    """

    code_calibration: Tensor  # [outcomes, clusters, BIASES_PER_CODE]
    gap_calibration: Tensor  # [outcomes, gaps] added to each gap's logit

    def __init__(self, vocab: VocabArrays[np.ndarray], config: ModelConfig) -> None:
        super().__init__()
        self.vocab = vocab
        self.vocab_tensors: VocabArrays[Tensor] = vocab.map_arrays(torch.as_tensor)  # on the model's device
        self.config = config
        self.embedding = Embedding(vocab, config.width)
        self.transformer = Transformer(config)
        self.gap_head = GapHead(vocab, config.width)
        self.code_head = CodeHead(vocab, config.width)
        self.value_head = ValueHead(vocab, config.width)
        self.rare_head = RareCodeHead(vocab, config.width) if vocab.clusters.has_rare_codes else None
        self.register_buffer("code_calibration", torch.zeros(vocab.outcomes, vocab.clusters.count, BIASES_PER_CODE))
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
        bin = windows.bin[:, TARGETS]
        repeat = windows.repeat[:, TARGETS]
        gap_loss = _cross_entropy(forecast.gap, gap)
        code_loss = _cross_entropy(forecast.code.logits, forecast.code.slot) + forecast.code.member_loss
        value_loss = -forecast.value.log_probability(bin, repeat, self.vocab_tensors)
        losses = torch.stack([gap_loss, code_loss, value_loss], -1)

        gap_is_scored = windows.scored[:, TARGETS]
        event_is_scored = gap_is_scored & (gap != END)
        scored = torch.stack([gap_is_scored, event_is_scored, event_is_scored], -1)
        # A few real steps break the grammar, and there is nothing to learn from the huge loss of a banned token.
        # Any other huge or NaN loss stays, since it shows that training has diverged.
        banned = [is_banned(forecast.gap, gap), forecast.code.is_banned, forecast.value.is_banned(bin, repeat)]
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

        gap_logits = self.gap_head(hidden, current, stage, vocab)
        next_code = windows.step_state.code[:, TARGETS]
        code_state, code = self.forecast_code(windows, hidden + embedded.time[:, 1:], stage, next_code)
        value = self.value_head(
            code_state + embedded.code[:, 1:],
            summary=embedded.summary[:, :-1],
            code=next_code,
            value_features=embedded.value_features[:, 1:],
            last_bin=windows.value_stats[:, TARGETS, LAST_BIN],
            vocab=vocab,
        )
        return Forecast(gap_logits, code, value)

    def forecast_code(self, windows: Windows, x: Tensor, stage: Tensor, code: Tensor) -> tuple[Tensor, CodeForecast]:
        """Return the code head's state and its forecast of `code`. `x` is the hidden state plus the next time."""
        vocab = self.vocab_tensors
        allowed = next_code_range(windows.step_state.code[:, INPUTS], windows.gap[:, TARGETS], vocab)
        output_weights = self.code_head.output_weights(vocab)
        state, logits = self.code_head(x, output_weights, seconds_since_each_cluster(windows, vocab), stage)
        logits = torch.where(allowed.holds(vocab.clusters.last_code), logits, BANNED)
        cluster = vocab.clusters.of_code[code]
        of_clusters = CodeForecast(logits, cluster, member_loss=torch.zeros_like(logits[..., 0]))
        if self.rare_head is None:
            return state, of_clusters
        return state, self._with_rare_codes(of_clusters, windows, state, allowed, code)

    def _with_rare_codes(
        self, of_clusters: CodeForecast, windows: Windows, state: Tensor, allowed: CodeRange, code: Tensor
    ) -> CodeForecast:
        """Add the memory's slots to a forecast of clusters, and the choice among the true cluster's members."""
        vocab = self.vocab_tensors
        head = self.rare_head
        vectors = self.embedding.short_vectors
        assert head and vectors
        queries = head(state)

        memory = memory_of_windows(windows, vocab)
        seconds_since = windows.step_state.clock[:, TARGETS, None].float() - memory.seen_at[:, None]
        of_memory = repeat_logits(queries, head.repeat_keys(memory.code, vectors, vocab), seconds_since)
        of_memory = torch.where(memory.is_held & allowed.holds(memory.code[:, None]), of_memory, BANNED)
        is_repeat, place_in_memory = (memory.is_held & (memory.code[:, None] == code[..., None])).max(-1)

        keys = head.member_keys(vectors, vocab)
        of_members = member_logits(
            queries.member, keys, of_clusters.slot, allowed.lowest, memory.code, memory.is_held, vocab
        )
        member_loss = _cross_entropy(of_members, vocab.clusters.place[code])

        logits = torch.cat([of_clusters.logits, of_memory], -1)
        slot = torch.where(is_repeat, vocab.clusters.count + place_in_memory, of_clusters.slot)
        # A cluster with no new member left gives a remembered one, so a repeat can come by that way too. That counts
        # in the likelihood, but is not worth learning.
        both_ways = torch.stack([of_clusters.slot, slot], -1)
        cluster_logit, slot_logit = logits.detach().gather(-1, both_ways).unbind(-1)
        gain_by_cluster = F.softplus(cluster_logit - member_loss.detach() - slot_logit)
        return CodeForecast(logits, slot, torch.where(is_repeat, -gain_by_cluster, member_loss))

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
        code = embedding.embed_code(embedding.code_vectors(steps.code, vocab), features)

        own_steps_so_far, began_before_window = timeline_masks(steps.position)
        cluster = vocab.clusters.of_code[steps.code]
        came_in_window = (own_steps_so_far & (cluster[:, None] == cluster[..., None])).tril(-1).any(-1)
        came_before_window = began_before_window[..., 0] & (windows.history.seen_at.gather(1, cluster) > -torch.inf)
        opens_cluster = ~(came_in_window | came_before_window)

        # The summary is a running sum that restarts with each timeline, computed as one product with a mask.
        summary = own_steps_so_far.float() @ embedding.summary_delta(steps.code, bin, features, opens_cluster, vocab)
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

"""Draw the next code of each row, and keep the row's history of codes. This is part of `Stepper.step`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synthehr.generate.sample.constraints import Constraints
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.rows import Rows
from synthehr.model.generator import Generator
from synthehr.model.heads import BANNED, next_code_range
from synthehr.model.rare.head import member_logits, repeat_logits
from synthehr.timeline.vocab_arrays import START

_AVOIDED = BANNED / 2  # still better than breaking the grammar

DrawToken = Callable[[Tensor], Tensor]  # draws one column from each row of logits


class CodeChoices(NamedTuple):
    """The distribution of each row's next code."""

    state: Tensor  # [rows, width] the code head's, for the value head
    logits: Tensor  # [rows, slots] final: calibration, the temperature and the constraints have been applied
    lowest: Tensor  # [rows] the lowest code that the order within an instant allows
    member_query: Tensor | None = None  # [rows, 1, key] for `member_logits`


class CodeSampler:
    """For a vocabulary with no rare codes, where a code is its own cluster and its own slot of the history."""

    def __init__(self, model: Generator, params: SamplingParams, constraints: Constraints) -> None:
        self.model = model
        self.vocab = model.vocab_tensors
        self.temperature = params.temperature
        self.constraints = constraints
        self.output_weights = model.code_head.output_weights(self.vocab)
        self.class_of_cluster = constraints.class_of_code[self.vocab.clusters.last_code]
        self.avoid = None if params.avoid is None else torch.as_tensor(params.avoid, device=model.device)
        self.watch = None if params.watch is None else torch.as_tensor(params.watch, device=model.device).float()

    def choices(self, rows: Rows, time_embedding: Tensor, stage: Tensor) -> CodeChoices:
        """Return the distribution of the code that comes after each row's drawn gap."""
        class_bias = self.constraints.code_bias(rows.step_state, rows.arrival)
        return self._choices(rows, rows.hidden + time_embedding, stage, class_bias)

    def _choices(self, rows: Rows, x: Tensor, stage: Tensor, class_bias: Tensor) -> CodeChoices:
        clusters = self.vocab.clusters
        seconds_since = rows.arrival.float()[:, None] - rows.history.seen_at[:, : clusters.count]
        state, logits = self.model.code_head(x, self.output_weights, seconds_since, stage)
        logits.add_(rows.logit_bias).div_(self.temperature).add_(class_bias.index_select(1, self.class_of_cluster))
        allowed = next_code_range(rows.step_state.code, rows.gap, self.vocab)
        return CodeChoices(state, torch.where(allowed.holds(clusters.last_code), logits, BANNED), allowed.lowest)

    def chances(self, rows: Rows, choices: CodeChoices) -> Tensor:
        """Return [rows, sets]: the probability of each watched set of codes, in full precision."""
        if self.watch is None:
            return choices.logits[:, :0]
        with torch.autocast(choices.logits.device.type, enabled=False):
            return choices.logits.softmax(-1) @ self.watch

    def draw(self, rows: Rows, choices: CodeChoices, draw_token: DrawToken) -> Tensor:
        """Return each row's next code."""
        return draw_token(choices.logits if self.avoid is None else choices.logits + self.avoid * _AVOIDED)

    def slot_for(self, rows: Rows, code: Tensor) -> Tensor:
        """Return the slot of the history that describes each row's `code`, making room for it if there is none."""
        return code


class _SetsByCluster(NamedTuple):
    """Some sets of codes, by cluster. Only for a cluster that a set splits must the members be scored."""

    whole: Tensor  # [clusters, sets] 1 where all of the cluster's codes are in the set
    split: Tensor  # the clusters that some set holds only in part
    members: Tensor  # [split clusters, members, sets] 1 for each of their codes that is in the set


def _sets_by_cluster(sets: np.ndarray, model: Generator) -> _SetsByCluster:
    """Arrange `sets`, which is a mask [codes, sets]."""
    members = model.vocab.clusters.members
    in_set = sets.astype(bool)[members]
    is_padding = (members == START)[..., None]
    whole = (in_set | is_padding).all(1)
    split = np.flatnonzero(((in_set & ~is_padding).any(1) & ~whole).any(1))
    arrays = whole.astype(np.float32), split, in_set[split].astype(np.float32)
    return _SetsByCluster(*(torch.as_tensor(array, device=model.device) for array in arrays))


class RareCodeSampler(CodeSampler):
    """For a vocabulary with rare codes. It draws a slot, and if that is a cluster of rare codes, one of its members."""

    def __init__(self, model: Generator, params: SamplingParams, constraints: Constraints) -> None:
        super().__init__(model, params, constraints)
        assert model.rare_head and model.embedding.short_vectors
        self.head = model.rare_head
        self.member_keys = self.head.member_keys(model.embedding.short_vectors, self.vocab)
        every_code = torch.arange(model.vocab.codes, device=model.device)
        self.repeat_keys = self.head.repeat_keys(every_code, model.embedding.short_vectors, self.vocab)
        self.watched_clusters = None if params.watch is None else _sets_by_cluster(params.watch, model)
        self.avoided_clusters = None if params.avoid is None else _sets_by_cluster(params.avoid[:, None], model)

    def _choices(self, rows: Rows, x: Tensor, stage: Tensor, class_bias: Tensor) -> CodeChoices:
        """Add the memory's slots to the clusters'. A remembered code has the calibration bias of its cluster."""
        clusters = self.vocab.clusters
        memory = rows.history.memory
        state, of_clusters, lowest, _ = super()._choices(rows, x, stage, class_bias)
        queries = self.head(state[:, None])

        seconds_since = rows.arrival.float()[:, None] - rows.history.seen_at[:, clusters.count :]
        logits = repeat_logits(queries, rows.memory_keys, seconds_since[:, None])[:, 0]
        logits.add_(rows.logit_bias.gather(1, clusters.of_code[memory])).div_(self.temperature)
        logits.add_(class_bias.gather(1, self.constraints.class_of_code[memory]))
        of_memory = torch.where(memory >= lowest[:, None], logits, BANNED)  # this bans the empty slots too
        return CodeChoices(state, torch.cat([of_clusters, of_memory], 1), lowest, queries.member / self.temperature)

    def member_logits(self, rows: Rows, choices: CodeChoices, cluster: Tensor) -> Tensor:
        """Return [rows, n, members] for `cluster`, which is [rows, n], or [1, n] if all rows ask about the same."""
        assert choices.member_query is not None
        memory = rows.history.memory
        lowest = choices.lowest[:, None]
        return member_logits(choices.member_query, self.member_keys, cluster, lowest, memory, None, self.vocab)

    def _shares_in_sets(self, rows: Rows, choices: CodeChoices, sets: _SetsByCluster) -> Tensor:
        """Return [rows, split clusters, sets]: the chance that a draw from each split cluster is in each set."""
        members = self.member_logits(rows, choices, sets.split[None]).softmax(-1)
        with torch.autocast(members.device.type, enabled=False):
            return torch.einsum("rcm,cms->rcs", members, sets.members)

    def chances(self, rows: Rows, choices: CodeChoices) -> Tensor:
        sets = self.watched_clusters
        if self.watch is None or sets is None:
            return choices.logits[:, :0]
        shares = self._shares_in_sets(rows, choices, sets)
        with torch.autocast(choices.logits.device.type, enabled=False):
            of_clusters, of_memory = choices.logits.softmax(-1).tensor_split([len(sets.whole)], 1)
            in_whole_clusters = of_clusters @ sets.whole.index_fill(0, sets.split, 0)
            in_split_clusters = of_clusters[:, None, sets.split] @ shares
            in_memory = of_memory[:, None] @ self.watch[rows.history.memory]
        return in_whole_clusters + (in_split_clusters + in_memory)[:, 0]

    def _without_avoided(self, rows: Rows, choices: CodeChoices) -> Tensor:
        """Return the slots' logits, given that the code is none of those to avoid."""
        sets = self.avoided_clusters
        if self.avoid is None or sets is None:
            return choices.logits
        cluster_bias = (sets.whole.T * _AVOIDED).repeat(len(choices.logits), 1)
        share_left = 1 - self._shares_in_sets(rows, choices, sets)[..., 0]
        cluster_bias[:, sets.split] = share_left.clamp(min=0).log().clamp(min=_AVOIDED)
        return choices.logits + torch.cat([cluster_bias, self.avoid[rows.history.memory] * _AVOIDED], 1)

    def draw(self, rows: Rows, choices: CodeChoices, draw_token: DrawToken) -> Tensor:
        clusters = self.vocab.clusters
        slot = draw_token(self._without_avoided(rows, choices))
        cluster = slot.clamp(max=clusters.count - 1)  # for a slot of the memory, this draw is not used
        members = clusters.members[cluster]
        logits = self.member_logits(rows, choices, cluster[:, None])[:, 0]
        place = draw_token(logits if self.avoid is None else logits + self.avoid[members] * _AVOIDED)

        member = members.gather(1, place[:, None])
        remembered = rows.history.memory.gather(1, (slot[:, None] - clusters.count).clamp(min=0))
        return torch.where(slot[:, None] < clusters.count, member, remembered)[:, 0]

    def slot_for(self, rows: Rows, code: Tensor) -> Tensor:
        """A rare code that is not in the memory takes an empty slot, or else the one that has gone unused longest."""
        clusters = self.vocab.clusters
        history = rows.history
        row = torch.arange(len(code), device=code.device)
        matches = history.memory == code[:, None]
        place = torch.where(matches, -torch.inf, history.seen_at[:, clusters.count :].clamp(min=-1)).argmin(1)
        is_rare = clusters.is_rare[code]
        slot = torch.where(is_rare, clusters.count + place, clusters.of_code[code])

        is_new = is_rare & ~matches[row, place]
        held = torch.where(is_new, code, history.memory[row, place])
        history.memory[row, place] = held
        rows.memory_keys[row, place] = self.repeat_keys[held]
        history.seen_at[row, slot] = torch.where(is_new, -torch.inf, history.seen_at[row, slot])
        history.value_stats[row, slot] *= ~is_new[:, None]
        return slot

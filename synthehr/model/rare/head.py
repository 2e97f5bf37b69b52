"""Score the rare codes: those in a timeline's memory, and the members of one cluster.

In the shapes, `n` is a row's steps in training, and 1 in sampling. An axis of 1 is broadcast.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.model.heads import BANNED, DURATION_BUCKETS, duration_bucket
from synthehr.model.rare.vectors import RANK, ShortVectors
from synthehr.model.transformer import norm, zero_init
from synthehr.timeline.vocab_arrays import VocabArrays


class RareQueries(NamedTuple):
    """What the head makes of a hidden state."""

    member: Tensor  # [rows, n, RANK + 1]
    repeat: Tensor  # [rows, n, RANK + 1]
    recency: Tensor  # [rows, n, duration buckets] the logit of a repeat, by the time since the code last came


class RareCodeHead(nn.Module):
    """A rare code's logit is the product of a query with its key: its short vector, followed by a bias of its own."""

    def __init__(self, vocab: VocabArrays, width: int) -> None:
        super().__init__()
        self.out = zero_init(nn.Linear(width, 2 * RANK + DURATION_BUCKETS))
        self.member_bias = nn.Parameter(torch.zeros(vocab.codes, 1))
        self.repeat_bias = nn.Parameter(torch.zeros(vocab.codes, 1))

    def forward(self, x: Tensor) -> RareQueries:
        """Return the queries for the code head's state `x` [rows, n, width]."""
        member, repeat, recency = self.out(norm(x)).float().split([RANK, RANK, DURATION_BUCKETS], -1)
        scale = RANK**-0.5
        return RareQueries(F.pad(member * scale, (0, 1), value=1), F.pad(repeat * scale, (0, 1), value=1), recency)

    def member_keys(self, vectors: ShortVectors, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return [clusters, RANK + 1, members]: the keys for drawing a code that is new to the timeline."""
        members = vocab.clusters.members
        return torch.cat([vectors(members, vocab), F.embedding(members, self.member_bias)], -1).mT.contiguous()

    def repeat_keys(self, code: Tensor, vectors: ShortVectors, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return [..., RANK + 1]: the keys for drawing each `code` [...] again."""
        return torch.cat([vectors(code, vocab), F.embedding(code, self.repeat_bias)], -1)


def repeat_logits(queries: RareQueries, keys: Tensor, seconds_since: Tensor) -> Tensor:
    """Return [rows, n, slots]: the logit of pointing at each slot of the memory. None is banned here.

    `keys` is [rows, slots, RANK + 1], and `seconds_since` [rows, n, slots] runs from each slot's last event.
    """
    with torch.autocast(keys.device.type, enabled=False):
        return queries.recency.gather(-1, duration_bucket(seconds_since)) + queries.repeat @ keys.mT


def member_logits(
    query: Tensor,
    keys: Tensor,
    cluster: Tensor,
    lowest: Tensor,
    memory: Tensor,
    is_held: Tensor | None,
    vocab: VocabArrays[Tensor],
) -> Tensor:
    """Return [rows, n, members]: the logits of the codes of each `cluster` [rows, n], given that one of them is next.

    `keys` are the `member_keys`. Codes below `lowest` [rows, n] are banned by the order within an instant. The codes in
    `memory` [rows, slots] are drawn by pointing, so here they are only the last resort. `is_held` [rows, n, slots] says
    which slots count at each step; with None, all do.
    """
    clusters = vocab.clusters
    size = clusters.members.shape[1]
    logits = _products_with_own_cluster(query, keys, cluster)

    is_member = clusters.of_code[memory][:, None] == cluster[..., None]
    if is_held is not None:
        is_member = is_member & is_held
    place = torch.where(is_member, clusters.place[memory][:, None], size)  # the others go to a spare column
    is_remembered = place.new_zeros(*place.shape[:-1], size + 1, dtype=torch.bool).scatter(-1, place, True)
    logits = torch.where(is_remembered[..., :size], BANNED / 4, logits)
    return torch.where(clusters.members[cluster] >= lowest[..., None], logits, BANNED)


def _products_with_own_cluster(query: Tensor, keys: Tensor, cluster: Tensor) -> Tensor:
    """Return `query @ keys[cluster]` for each step, without copying a cluster's keys for each step that uses them.

    The product is a sum of the cluster's rows of `keys`, weighted by the query, which `embedding_bag` does in one pass.
    """
    key_length = keys.shape[1]
    key_rows = cluster[..., None] * key_length + torch.arange(key_length, device=keys.device)
    key_rows, query = torch.broadcast_tensors(key_rows, query)
    sums = F.embedding_bag(
        key_rows.flatten(0, 1), keys.flatten(0, 1), per_sample_weights=query.flatten(0, 1), mode="sum"
    )
    return sums.unflatten(0, query.shape[:2])

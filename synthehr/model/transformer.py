"""A decoder-only transformer with multi-query attention (Shazeer, 2019) and ALiBi (Press et al., 2022).

All of a block's query heads share one key/value head. There are no position embeddings: ALiBi lowers each attention
logit in proportion to the distance between the steps, so the same weights can slide along a timeline of any length.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

linear = partial(nn.Linear, bias=False)


@dataclass(frozen=True)
class ModelConfig:
    """The size of a transformer. The field names are stored in config.json."""

    layers: int
    width: int
    heads: int  # query heads
    context: int  # steps that attention can see
    dropout: float = 0.0
    expansion: int = 4  # the width of a feed-forward network, over `width`. Format 1 stored none, and had this.

    @property
    def head_width(self) -> int:
        return self.width // self.heads


class KVCache(NamedTuple):
    """One block's keys and values, each [rows, steps, head width].

    For sampling it is a ring buffer of `context` steps, in which a timeline's step has the slot `position % context`.
    """

    keys: Tensor
    values: Tensor


def norm(x: Tensor) -> Tensor:
    """Apply layer normalisation to the last axis, with no learned scale or shift."""
    return F.layer_norm(x, x.shape[-1:])


def zero_init(layer: nn.Linear) -> nn.Linear:
    """Set the layer's weight to zero and return the layer, so that its input has no effect until it is trained."""
    nn.init.zeros_(layer.weight)
    return layer


class FeedForward(nn.Module):
    """Layer normalisation and then a two-layer perceptron. The caller adds the residual connection."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = linear(width, hidden)
        self.down = zero_init(linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(norm(x))))


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Return scaled dot-product attention, [rows, queries, head width], with `bias` added to its logits.

    `key` and `value` are [rows, keys, head width], and `bias` is [rows, queries, keys]. Each head of each step counts
    as a query of its own, so the one key/value head is read only once.
    """
    if query.is_cuda:
        return F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None], bias[:, None])[:, 0]
    # At these sizes plain products are about four times as fast as the CPU's fused kernel.
    logits = torch.baddbmm(bias, query, key.mT, alpha=query.shape[-1] ** -0.5)
    return logits.softmax(-1) @ value


class Block(nn.Module):
    """One pre-norm transformer layer: attention and then a feed-forward network, each with a residual connection."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.project = linear(config.width, config.width + 2 * config.head_width)  # to queries, a key and a value
        self.mix = zero_init(linear(config.width, config.width))  # attention's output projection
        self.feed_forward = FeedForward(config.width, config.expansion * config.width)

    def forward(self, x: Tensor, bias: Tensor) -> tuple[Tensor, KVCache]:
        """Read all the steps of `x` [rows, steps, width] at once. Return the outputs, and the keys and values."""
        query, key, value = self._query_key_value(x)
        attended = attend(query, key, value, bias)
        return self._add_residuals(x, attended), KVCache(key, value)

    def step(self, x: Tensor, bias: Tensor, cache: KVCache, slot: tuple[Tensor, Tensor]) -> Tensor:
        """Read one new step of each row, `x` [rows, width], and write its key and value at `slot` of the cache."""
        query, key, value = self._query_key_value(x)
        cache.keys[slot] = key
        cache.values[slot] = value
        attended = attend(query, cache.keys, cache.values, bias)
        return self._add_residuals(x, attended)

    def _query_key_value(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Project `x` to queries [rows, steps * heads, head width], and to one key and one value for each step."""
        head_width = self.config.head_width
        query, key, value = self.project(norm(x)).split([self.config.width, head_width, head_width], -1)
        return query.reshape(len(x), -1, head_width), key.contiguous(), value.contiguous()

    def _add_residuals(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add attention's projected output to the block's input `x`, and then the feed-forward network's output."""
        x = x + F.dropout(self.mix(attended.reshape(x.shape)), self.config.dropout, self.training)
        return x + F.dropout(self.feed_forward(x), self.config.dropout, self.training)


class Transformer(nn.Module):
    """A stack of blocks. `forward` reads whole windows; `step` reads one step at a time from a cache."""

    slopes: Tensor  # [heads, 1] what each head's attention logit loses for each step of distance
    ring_bias: Tensor  # [2 * context, heads, context] by position, `step`'s attention bias for each slot of the cache

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.register_buffer("slopes", 2 ** -torch.linspace(1, 7, config.heads)[:, None], persistent=False)

        # Two turns of the ring hold every bias that a step can need. In the first, some slots are still empty, and
        # every later turn is like the second.
        position = torch.arange(2 * config.context)[:, None, None]
        distance = (position - torch.arange(config.context)) % config.context
        is_filled = distance <= position
        self.register_buffer("ring_bias", self._alibi_bias(distance, is_filled), persistent=False)

    def forward(self, x: Tensor, bias: Tensor) -> tuple[Tensor, list[KVCache]]:
        """Return the hidden states for `x` [rows, steps, width], and each block's keys and values."""
        caches = []
        for block in self.blocks:
            x, cache = block(x, bias)
            caches.append(cache)
        return norm(x), caches

    def step(self, x: Tensor, position: Tensor, caches: list[KVCache]) -> Tensor:
        """Return the hidden state after one new step `x` [rows, width], and add the step to the ring caches.

        `position` is [rows], the step's position in its timeline.
        """
        slot = position % self.config.context
        rows = torch.arange(len(x), device=x.device)
        position_in_two_turns = torch.minimum(position, slot + self.config.context)
        bias = self.ring_bias.index_select(0, position_in_two_turns)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block.step(x, bias, cache, (rows, slot))  # type: ignore[operator]
        return norm(x)

    def causal_bias(self, position: Tensor) -> Tensor:
        """Return `forward`'s attention bias, which lets each step see the last `context` steps of its own timeline.

        `position` is [rows, steps], each step's position in its timeline. A row may hold several timelines.
        """
        index = torch.arange(position.shape[1], device=position.device)
        distance = index[:, None] - index
        furthest = position.clamp(max=self.config.context - 1)
        visible = (distance >= 0) & (distance <= furthest[..., None])
        return self._alibi_bias(distance, visible)

    def ring_caches(self, caches: list[KVCache], last: Tensor, position: Tensor) -> list[KVCache]:
        """Rearrange the keys and values that `forward` returned into the ring buffers that `step` continues from.

        `last` is [rows], the index in `caches` of each row's last step, and `position` is that step's position in its
        timeline. Slots that a short timeline has not reached get arbitrary content, which `ring_bias` masks.
        """
        slots = torch.arange(self.config.context, device=last.device)
        steps_back = (position[:, None] - slots) % self.config.context
        source = (last[:, None] - steps_back).clamp(min=0)
        rows = torch.arange(len(last), device=last.device)[:, None]
        return [KVCache(keys[rows, source], values[rows, source]) for keys, values in caches]

    def _alibi_bias(self, distance: Tensor, visible: Tensor) -> Tensor:
        """Return the attention bias [..., queries * heads, keys]: each head's distance penalty, or -inf if not visible.

        `distance`, in steps, and `visible` are [..., queries, keys].
        """
        penalty = -self.slopes * distance.unsqueeze(-2)
        device_type = distance.device.type
        if torch.is_autocast_enabled(device_type):
            penalty = penalty.to(torch.get_autocast_dtype(device_type))  # cast once here, not in every block
        mask = torch.where(visible, 0, -torch.inf).to(penalty.dtype)
        return (penalty + mask.unsqueeze(-2)).flatten(-3, -2)

"""The transformer: blocks with one shared key/value head, and attention that fades with distance (ALiBi)."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

linear = partial(nn.Linear, bias=False)


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    width: int
    heads: int
    context: int  # steps that attention can see
    dropout: float = 0.0

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def zero_init(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    return layer


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = linear(width, hidden), zero_init(linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(norm(x))))


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Attend from [rows, queries, head width]. Heads count as queries, so the one key/value head is read once."""
    if query.is_cuda:
        return F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None], bias[:, None])[:, 0]
    # At these sizes plain products are about four times as fast as the CPU's fused kernel.
    return torch.baddbmm(bias, query, key.mT, alpha=query.shape[-1] ** -0.5).softmax(-1) @ value


class KVCache(NamedTuple):
    keys: Tensor  # [rows, steps, head width]
    values: Tensor


class Block(nn.Module):
    def __init__(self, shape: ModelConfig) -> None:
        super().__init__()
        self.config = shape
        self.project = linear(shape.width, shape.width + 2 * shape.head_width)
        self.mix = zero_init(linear(shape.width, shape.width))
        self.feed_forward = FeedForward(shape.width, 4 * shape.width)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        width = self.config.head_width
        query, key, value = self.project(norm(x)).split([self.config.width, width, width], -1)
        return query.reshape(len(x), -1, width), key.contiguous(), value.contiguous()

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + F.dropout(self.mix(attended.reshape(x.shape)), self.config.dropout, self.training)
        return x + F.dropout(self.feed_forward(x), self.config.dropout, self.training)

    def forward(self, x: Tensor, bias: Tensor) -> tuple[Tensor, KVCache]:
        """Read x [rows, steps, width] at once."""
        query, key, value = self._split(x)
        return self._finish(x, attend(query, key, value, bias)), KVCache(key, value)

    def step(self, x: Tensor, bias: Tensor, cache: KVCache, slot: tuple[Tensor, Tensor]) -> Tensor:
        """Read one step, x [rows, width], writing it into the cache."""
        query, cache.keys[slot], cache.values[slot] = self._split(x)
        return self._finish(x, attend(query, *cache, bias))


class Transformer(nn.Module):
    slopes: Tensor
    ring_bias: Tensor

    def __init__(self, shape: ModelConfig) -> None:
        super().__init__()
        self.config = shape
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.register_buffer("slopes", 2 ** -torch.linspace(1, 7, shape.heads)[:, None], persistent=False)
        # The cache is a ring, so two turns hold every bias that a step can need: [position, heads, slot].
        position = torch.arange(2 * shape.context)[:, None, None]
        distance = (position - torch.arange(shape.context)) % shape.context
        self.register_buffer("ring_bias", self.bias(distance, distance <= position), persistent=False)

    def bias(self, distance: Tensor, visible: Tensor) -> Tensor:
        """Return [..., queries * heads, keys] for a `distance` and `visible` of [..., queries, keys]."""
        fading, device = -self.slopes * distance.unsqueeze(-2), distance.device.type
        if torch.is_autocast_enabled(device):
            fading = fading.to(torch.get_autocast_dtype(device))  # once, not in every block
        return (fading + torch.where(visible, 0, -torch.inf).to(fading.dtype).unsqueeze(-2)).flatten(-3, -2)

    def causal_bias(self, position: Tensor) -> Tensor:
        """Let each step see the last `context` steps of its own timeline. `position` is [rows, steps]."""
        index = torch.arange(position.shape[1], device=position.device)
        distance, furthest = index[:, None] - index, position.clamp(max=self.config.context - 1)
        return self.bias(distance, (distance >= 0) & (distance <= furthest[..., None]))

    def forward(self, x: Tensor, bias: Tensor) -> tuple[Tensor, list[KVCache]]:
        caches = []
        for block in self.blocks:
            x, cache = block(x, bias)
            caches.append(cache)
        return norm(x), caches

    def step(self, x: Tensor, position: Tensor, rings: list[KVCache]) -> Tensor:
        slot, rows = position % self.config.context, torch.arange(len(x), device=x.device)
        bias = self.ring_bias.index_select(0, torch.minimum(position, slot + self.config.context))
        for block, ring in zip(self.blocks, rings, strict=True):
            x = block.step(x, bias, ring, (rows, slot))  # type: ignore[operator]
        return norm(x)

    def ring_caches(self, caches: list[KVCache], last: Tensor, position: Tensor) -> list[KVCache]:
        """Lay `forward`'s caches out as rings, for rows whose step `last` is at `position` of its timeline."""
        slots = torch.arange(self.config.context, device=last.device)
        source = (last[:, None] - (position[:, None] - slots) % self.config.context).clamp(min=0)
        rows = torch.arange(len(last), device=last.device)[:, None]
        return [KVCache(keys[rows, source], values[rows, source]) for keys, values in caches]

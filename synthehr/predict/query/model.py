"""The query model: read a history once, then answer any number of queries from that one state.

A query's answer is 1 - exp(-hazard), where the hazard adds up non-negative rates over the spans of time that its
horizon covers. So a risk cannot fall as the horizon grows.
"""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.generate.checkpoint import Checkpoint
from synthehr.model import value_stats
from synthehr.model.corpus import Corpus
from synthehr.model.transformer import FeedForward, norm, zero_init
from synthehr.model.windows import CodeHistory, StepState, Windows, read_code_history, read_windows
from synthehr.timeline.vocab_arrays import SAME_INSTANT

_RANK = 32
_LEVELS = 3  # the features of memory.recall that are levels, whose size matters as well as their sign


@dataclass(frozen=True)
class Design:
    knots: list[float]  # seconds at which the spans of time end
    stays: list[str]  # kinds of stay whose end can stand in for a horizon
    detailed: list[int]  # codes whose whole memory the state reads
    window: int = 8  # latest steps that the transformer reads
    dropout: float = 0.2

    @property
    def columns(self) -> int:
        return len(self.knots) + len(self.stays)

    def covering(self, horizons: np.ndarray) -> np.ndarray:
        """Return [columns, horizons + stays]: how much of each rate counts towards each horizon or end of stay."""
        knots = np.array([0, *self.knots])
        shares = np.zeros((self.columns, len(horizons) + len(self.stays)), np.float32)
        shares[: len(self.knots), : len(horizons)] = ((horizons - knots[:-1, None]) / np.diff(knots)[:, None]).clip(
            0, 1
        )
        shares[len(self.knots) :, len(horizons) :] = np.eye(len(self.stays))
        return shares


class Glimpse(NamedTuple):
    """Histories as tensors."""

    windows: Windows
    last: Tensor  # each history's last step in its window
    past: CodeHistory  # after that step
    now: Tensor


class Hazards(NamedTuple):
    """[rows, queries, horizons], added up to each horizon."""

    occurs: Tensor
    ends: Tensor  # of the record, given that the code does not occur: the censoring head


def chance(hazard: Tensor) -> Tensor:
    return -(-hazard).expm1()


class QueryModel(nn.Module):
    def __init__(self, trained: Checkpoint, design: Design) -> None:
        """Start from the generator's embedding and transformer."""
        super().__init__()
        self.design, self.reader = design, copy.deepcopy(trained.model)
        for head in [name for name, _ in self.reader.named_children() if name.endswith("_head")]:
            delattr(self.reader, head)
        width, codes, outputs = self.reader.config.width, self.reader.vocab.codes, 2 * design.columns
        self.details = nn.Linear(len(design.detailed) * (value_stats.FEATURES + _LEVELS), width)
        self.think = nn.ModuleList(FeedForward(width, 2 * width) for _ in range(2))
        self.rates = zero_init(nn.Linear(width, outputs * _RANK))
        self.query = nn.Linear(width, _RANK)
        self.own_query = nn.Parameter(torch.zeros(codes, _RANK))
        self.own_history = zero_init(nn.Linear(value_stats.FEATURES, outputs))
        self.base = nn.Parameter(torch.zeros(codes, outputs))
        self.overlap = nn.Sequential(nn.Linear(width + _RANK + 3, 32), nn.GELU(), zero_init(nn.Linear(32, 3)))
        self.to(self.device)

    @property
    def device(self) -> torch.device:
        return self.reader.device

    def glimpse(self, corpus: Corpus, firsts: np.ndarray, stops: np.ndarray, now: np.ndarray) -> Glimpse:
        """Cut out the histories that run from step `firsts` up to `stops`, without their hindsight."""
        starts, hide = np.maximum(firsts, stops - self.design.window), np.ones(len(stops), bool)
        return Glimpse(
            read_windows(corpus, starts, stops, hide, self.reader.vocab, self.device),
            torch.as_tensor(stops - starts - 1, device=self.device),
            read_code_history(corpus, firsts, stops, hide, self.reader.vocab, self.device),
            torch.as_tensor(now, device=self.device),
        )

    def _recall(self, glimpse: Glimpse, codes: Tensor | list[int]) -> Tensor:
        since = glimpse.now.float()[:, None] - glimpse.past.seen_at[:, codes]
        return value_stats.value_features(glimpse.past.value_stats[:, codes], since, self.reader.vocab_tensors)

    def state(self, glimpse: Glimpse) -> Tensor:
        """Return [rows, width]: the latest steps, the time of asking, and what is remembered of every code."""
        reader, windows, last = self.reader, glimpse.windows, glimpse.last
        rows = torch.arange(len(last), device=self.device)
        hidden = reader.run_transformer(windows, reader.embed(windows))[0][rows, last]
        moment = StepState(*(field[rows, last + 1] for field in windows.step_state))
        when = reader.embedding.embed_time(
            moment, torch.full_like(last, SAME_INSTANT), glimpse.now, reader.vocab_tensors
        )
        recalled = self._recall(glimpse, self.design.detailed)
        details = torch.cat([recalled, recalled[..., :_LEVELS].abs()], -1)
        # Whole codes are dropped, since a few exact levels, such as age and height, would identify a training patient.
        details = F.dropout1d(details, self.design.dropout, self.training).flatten(1)
        x = F.dropout(hidden, self.design.dropout, self.training) + when + self.details(details)
        for layer in self.think:
            x = x + F.dropout(layer(x), self.design.dropout, self.training)
        return norm(x).float()

    def queries(self, codes: Tensor) -> Tensor:
        """Return [codes, rank]. A code that was never asked about still has the generator's vector."""
        return self.query(norm(self.reader.embedding.codes(self.reader.vocab_tensors)[codes])) + self.own_query[codes]

    def hazards(self, state: Tensor, glimpse: Glimpse, codes: Tensor, covering: Tensor) -> Hazards:
        factors = self.rates(state).unflatten(-1, (-1, _RANK))
        logits = F.linear(factors, self.queries(codes) * _RANK**-0.5).transpose(1, 2)
        logits = logits + self.own_history(self._recall(glimpse, codes)) + self.base[codes]
        return Hazards(*(F.softplus(logits).unflatten(-1, (2, -1)) @ covering).unbind(2))

    def unions(self, state: Tensor, codes: Tensor, single: Hazards, members: Tensor) -> Hazards:
        """Answer sets of codes. `members` is [sets, size], places in `codes`, padded with -1.

        A union's chance lies between its likeliest member's and the sum of all. The model learns where, from the state
        and the members, by mixing those two bounds with independence.
        """
        present = (members >= 0)[..., None]
        hazard = single.occurs[:, members] * present  # [rows, sets, size, horizons]
        each = chance(hazard)
        candidates = torch.stack([each.amax(2), chance(hazard.sum(2)), each.sum(2).clamp(max=1)], -1)
        # The mix must not depend on the horizon, or a risk could fall as it grows.
        weights = self.base[codes][members][..., : len(self.design.knots)].detach().logsumexp(-1, keepdim=True)
        weights = weights.masked_fill(~present, -torch.inf).softmax(1)  # [sets, size, 1]
        vectors = self.queries(codes)[members]
        centre = (weights * vectors).sum(1)
        spread = (weights * (vectors - centre[:, None]).square()).sum(1).mean(-1, keepdim=True)
        shape = torch.cat([centre, spread.log1p(), weights.amax(1), present.sum(1).log().clamp(max=3)], -1)
        inputs = torch.cat([state[:, None].expand(-1, len(members), -1), shape.expand(len(state), -1, -1)], -1)
        union = (candidates * self.overlap(inputs).softmax(-1)[:, :, None]).sum(-1)
        return Hazards(-(-union.clamp(max=1 - 1e-7)).log1p(), (single.ends[:, members] * weights).sum(2))

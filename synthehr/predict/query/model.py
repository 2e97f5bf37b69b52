"""The query model: read a history once into a state vector, then answer any number of queries from that state.

It is a piecewise-exponential survival model. Knots cut the time ahead into intervals, and the model gives each code a
non-negative hazard in each. A query's risk is 1 - exp(-H), where the cumulative hazard H adds up the intervals that
its horizon covers, so a risk cannot fall as the horizon grows. "Until the stay ends" has a hazard of its own.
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
from synthehr.model.history import latest_steps
from synthehr.model.stored_names import store_as
from synthehr.model.transformer import FeedForward, norm, zero_init
from synthehr.model.windows import StepState, Windows, read_windows
from synthehr.timeline.vocab_arrays import SAME_INSTANT

_RANK = 32  # of the bilinear product between a state and a code: the length of a code's vector
_SET_STATISTICS = 3  # beside its mean vector, a set of codes is described by its spread, top weight and size
_UNION_FORMULAS = 3  # the likeliest member, independence, and the sum
# The key in the weights file for each attribute of `QueryModel`.
_STORED_NAMES = {
    "encoder": "reader",
    "value_projection": "details",
    "mlp_blocks": "think",
    "hazard_factors": "rates",
    "code_projection": "query",
    "code_offsets": "own_query",
    "code_history_head": "own_history",
    "base_logits": "base",
    "union_mixer": "overlap",
}


@dataclass(frozen=True)
class QueryModelConfig:
    """What the query model adds to the generator's configuration. The fields are keys of its config.json."""

    knots: list[float]  # seconds after the prediction time at which the hazard's intervals end
    stays: list[str]  # kinds of stay whose end can stand in for a horizon
    detailed: list[int]  # the codes whose value features go into the state
    window: int = 8  # latest steps that the transformer reads
    dropout: float = 0.2

    @property
    def intervals(self) -> int:
        """The number of hazards for each code: one up to each knot, then one up to the end of each kind of stay."""
        return len(self.knots) + len(self.stays)

    def exposure(self, horizons: np.ndarray) -> np.ndarray:
        """Return [intervals, horizons + stays]: the share of each interval that each horizon or end of stay covers.

        Multiplying the intervals' hazards by this matrix gives cumulative hazards. `horizons` are in seconds.
        """
        edges = np.array([0, *self.knots])
        covered = (horizons - edges[:-1, None]) / np.diff(edges)[:, None]
        shares = np.zeros((self.intervals, len(horizons) + len(self.stays)), np.float32)
        shares[: len(self.knots), : len(horizons)] = covered.clip(0, 1)
        shares[len(self.knots) :, len(horizons) :] = np.eye(len(self.stays))
        return shares


class _LatestEvents(NamedTuple):
    """[pairs, ...] for each pair of a history and a code that it has had, sorted by `key`."""

    key: Tensor  # the history's row times the size of the vocabulary, plus the code
    clock: Tensor  # of the code's latest event
    value_stats: Tensor


class HistoryTensors(NamedTuple):
    """A batch of histories, as the query model's input."""

    windows: Windows  # each history's latest steps
    last_step: Tensor  # [histories] the position of the last step in its window
    latest: _LatestEvents  # after that step
    now: Tensor  # [histories] the prediction time, in seconds on the history's clock


class CumulativeHazards(NamedTuple):
    """Both are [histories, queries, horizons + stays]."""

    event: Tensor  # of the query's codes
    censoring: Tensor  # of the record's end, given that none of those codes comes


def hazard_to_risk(cumulative_hazard: Tensor) -> Tensor:
    """Return 1 - exp(-H), accurately even where H is small."""
    return -(-cumulative_hazard).expm1()


def _risk_to_hazard(risk: Tensor) -> Tensor:
    return -(-risk.clamp(max=1 - 1e-7)).log1p()


class QueryModel(nn.Module):
    """A copy of the generator's embedding and transformer, with heads that give hazards in place of the next step."""

    def __init__(self, checkpoint: Checkpoint, config: QueryModelConfig) -> None:
        super().__init__()
        self.config = config
        self.cut_short_at: float | None = None  # the share of its planned steps at which a cap ended its training
        self.encoder = copy.deepcopy(checkpoint.model)
        for head in [name for name, _ in self.encoder.named_children() if name.endswith("_head")]:
            delattr(self.encoder, head)
        width = self.encoder.config.width
        codes = self.encoder.vocab.codes
        outputs = 2 * config.intervals  # the event's hazards, then those of censoring

        self.value_projection = nn.Linear(
            len(config.detailed) * (value_stats.FEATURES + value_stats.SCORE_FEATURES), width
        )
        self.mlp_blocks = nn.ModuleList(FeedForward(width, 2 * width) for _ in range(2))
        self.hazard_factors = zero_init(nn.Linear(width, outputs * _RANK))
        self.code_projection = nn.Linear(width, _RANK)
        self.code_offsets = nn.Parameter(torch.zeros(codes, _RANK))
        self.code_history_head = zero_init(nn.Linear(value_stats.FEATURES, outputs))
        self.base_logits = nn.Parameter(torch.zeros(codes, outputs))
        self.union_mixer = nn.Sequential(
            nn.Linear(width + _RANK + _SET_STATISTICS, 32), nn.GELU(), zero_init(nn.Linear(32, _UNION_FORMULAS))
        )
        self.to(self.device)
        store_as(self, **_STORED_NAMES)

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    def history_tensors(self, corpus: Corpus, firsts: np.ndarray, stops: np.ndarray, now: np.ndarray) -> HistoryTensors:
        """Read the histories that run from the corpus's steps `firsts` up to, but not including, `stops`.

        Control tokens are dropped, since they tell how the record turns out.
        """
        window_starts = np.maximum(firsts, stops - self.config.window)
        drop_controls = np.ones(len(stops), bool)
        vocab = self.encoder.vocab
        row, steps = latest_steps(corpus, firsts, stops, drop_controls, vocab)
        key = row * vocab.codes + steps["code"]
        order = np.argsort(key)
        latest = key[order], steps["clock"][order].astype(np.float32), steps["value_stats"][order]
        return HistoryTensors(
            windows=read_windows(corpus, window_starts, stops, drop_controls, vocab, self.device),
            last_step=torch.as_tensor(stops - window_starts - 1, device=self.device),
            latest=_LatestEvents(*(torch.as_tensor(array, device=self.device) for array in latest)),
            now=torch.as_tensor(now, device=self.device),
        )

    def _value_features(self, histories: HistoryTensors, codes: Tensor | list[int]) -> Tensor:
        """Return [histories, codes, FEATURES]: each code's past values, and how long ago it last came."""
        vocab = self.encoder.vocab_tensors
        latest = histories.latest
        rows = torch.arange(len(histories.now), device=self.device)
        wanted = rows[:, None] * vocab.codes + torch.as_tensor(codes, dtype=torch.long, device=self.device)
        place = torch.searchsorted(latest.key, wanted).clamp(max=len(latest.key) - 1)
        has_come = latest.key[place] == wanted
        seconds_since = torch.where(has_come, histories.now.float()[:, None] - latest.clock[place], torch.inf)
        return value_stats.value_features(latest.value_stats[place] * has_come[..., None], seconds_since, vocab)

    def encode(self, histories: HistoryTensors) -> Tensor:
        """Return each history's state, [histories, width], from its latest steps, prediction time and past values."""
        encoder = self.encoder
        windows = histories.windows
        last_step = histories.last_step
        dropout = self.config.dropout
        rows = torch.arange(len(last_step), device=self.device)
        hidden = encoder.run_transformer(windows, encoder.embed(windows))[0][rows, last_step]

        step_state = StepState(*(field[rows, last_step + 1] for field in windows.step_state))
        no_gap = torch.full_like(last_step, SAME_INSTANT)
        time = encoder.embedding.embed_time(step_state, no_gap, histories.now, encoder.vocab_tensors)

        features = self._value_features(histories, self.config.detailed)
        score_sizes = features[..., : value_stats.SCORE_FEATURES].abs()  # a value can be abnormal in either direction
        features = torch.cat([features, score_sizes], -1)
        # Whole codes are dropped, since a few exact values, such as age and height, would identify a training patient.
        features = F.dropout1d(features, dropout, self.training).flatten(1)

        state = F.dropout(hidden, dropout, self.training) + time + self.value_projection(features)
        for block in self.mlp_blocks:
            state = state + F.dropout(block(state), dropout, self.training)
        return norm(state).float()

    def code_vectors(self, codes: Tensor) -> Tensor:
        """Return [codes, rank]: the generator's embedding of each code, projected, plus an offset of its own.

        So a code that training never asked about still has a meaningful vector.
        """
        embeddings = self.encoder.embedding.code_vectors(codes, self.encoder.vocab_tensors)
        return self.code_projection(norm(embeddings)) + self.code_offsets[codes]

    def code_hazards(
        self, state: Tensor, histories: HistoryTensors, codes: Tensor, exposure: Tensor
    ) -> CumulativeHazards:
        """Return the cumulative hazards of single codes, at the horizons of a `QueryModelConfig.exposure`.

        An interval's hazard is the softplus of three terms: the product of the state with the code's vector, the
        history of that code itself, and its base rate.
        """
        factors = self.hazard_factors(state).unflatten(-1, (-1, _RANK))  # [histories, outputs, rank]
        logits = F.linear(factors, self.code_vectors(codes) * _RANK**-0.5).transpose(1, 2)
        logits = logits + self.code_history_head(self._value_features(histories, codes)) + self.base_logits[codes]
        interval_hazards = F.softplus(logits).unflatten(-1, (2, -1))  # [histories, codes, 2, intervals]
        event, censoring = (interval_hazards @ exposure).unbind(2)
        return CumulativeHazards(event, censoring)

    def set_hazards(
        self, state: Tensor, codes: Tensor, code_hazards: CumulativeHazards, members: Tensor
    ) -> CumulativeHazards:
        """Return the cumulative hazards of "any code of a set", from those of the single `codes`.

        `members` is [sets, size]: indices into `codes`, padded with -1. A set's risk lies between its likeliest
        member's and the sum of all. The model learns where, from the state and the members, as a mixture of those two
        bounds and the risk under independence. The mixture ignores the horizon, or a risk could fall as that grows.
        """
        is_member = (members >= 0)[..., None]  # [sets, size, 1]
        member_hazards = code_hazards.event[:, members] * is_member  # [histories, sets, size, horizons]
        member_risks = hazard_to_risk(member_hazards)
        likeliest = member_risks.amax(2)
        independent = hazard_to_risk(member_hazards.sum(2))
        exclusive = member_risks.sum(2).clamp(max=1)
        formulas = torch.stack([likeliest, independent, exclusive], -1)

        weights = self._member_weights(codes, members, is_member)
        sets = self._describe_sets(codes, members, is_member, weights)
        inputs = torch.cat([state[:, None].expand(-1, len(members), -1), sets.expand(len(state), -1, -1)], -1)
        mixture = self.union_mixer(inputs).softmax(-1)  # [histories, sets, formulas]
        risk = (formulas * mixture[:, :, None]).sum(-1)
        return CumulativeHazards(_risk_to_hazard(risk), (code_hazards.censoring[:, members] * weights).sum(2))

    def _member_weights(self, codes: Tensor, members: Tensor, is_member: Tensor) -> Tensor:
        """Return [sets, size, 1]: weights that sum to 1 in each set, and are larger for its more common codes."""
        event_logits = self.base_logits[codes][members][..., : len(self.config.knots)].detach()
        return event_logits.logsumexp(-1, keepdim=True).masked_fill(~is_member, -torch.inf).softmax(1)

    def _describe_sets(self, codes: Tensor, members: Tensor, is_member: Tensor, weights: Tensor) -> Tensor:
        """Return [sets, rank + 3]: the members' weighted mean vector, their spread, the top weight and the log size."""
        vectors = self.code_vectors(codes)[members]
        centre = (weights * vectors).sum(1)
        spread = (weights * (vectors - centre[:, None]).square()).sum(1).mean(-1, keepdim=True)
        log_size = is_member.sum(1).log().clamp(max=3)
        return torch.cat([centre, spread.log1p(), weights.amax(1), log_size], -1)

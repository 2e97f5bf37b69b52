"""Task-conditioned pretraining: fit the query model to random queries at random times."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synthehr.generate.checkpoint import Checkpoint
from synthehr.model.corpus import Corpus
from synthehr.model.device import mixed_precision
from synthehr.model.optimise import TrainConfig, TrainResult, ValidationScore, fit
from synthehr.predict.encoded_task import code_mask
from synthehr.predict.query.examples import Catalogue, Queries, code_counts, draw_times, knots_of, label
from synthehr.predict.query.model import Design, Glimpse, QueryModel, chance
from synthehr.predict.task import roles
from synthehr.timeline.tokenizer import Tokenizer

_DETAILED = 256
_ROWS, _CELLS = 256, 2**21  # the most rows, and rows times codes, in one batch
_TUNING_BATCHES, _BASE_ROWS = 16, 2048
_CENSORING_WEIGHT = 0.25
_TIMES_A_PATIENT, _FEWEST_STEPS = 40, 800  # more times would only be memorised
_RATE, _DECAY = 0.004, 0.5


class _Batch(NamedTuple):
    glimpse: Glimpse
    codes: Tensor
    members: Tensor
    covering: Tensor
    occurs: Tensor
    ends: Tensor
    weights: Tensor  # of each code, then each set


def _families(tokenizer: Tokenizer, asked: np.ndarray) -> list[np.ndarray]:
    below = defaultdict(list)
    for code in np.flatnonzero(asked):
        for ancestor in tokenizer.profile.lineage(tokenizer.names[code]):
            below[ancestor].append(code)
    by_role = [np.flatnonzero(code_mask([role], tokenizer) & asked) for role in roles(tokenizer.profile)]
    families = {tuple(family) for kind in (below.values(), by_role) for family in kind}
    return [np.array(family) for family in sorted(families) if len(family) > 1]


def _surprise(hazard: Tensor, happened: Tensor) -> Tensor:
    return torch.where(happened, -(chance(hazard) + 1e-9).log(), hazard)


class _Lessons:
    def __init__(self, trained: Checkpoint, train: Corpus, withheld: np.ndarray | None) -> None:
        tokenizer = trained.tokenizer
        events, counts = tokenizer.of_kind("event"), code_counts(train, len(tokenizer.entries))
        self.rows = int(np.clip(_CELLS // len(events), 16, _ROWS))
        self.asked = events if withheld is None else events & ~withheld
        ends = {name: code_mask([f"@{name}.end"], tokenizer) for name in tokenizer.profile.stays}
        stays = [name for name, codes in ends.items() if codes.any()]
        self.stay_ends = np.array([ends[name] for name in stays])
        known = counts * tokenizer.of_kind("event", "static", "age")
        detailed = np.sort(np.argsort(-known, kind="stable")[: min(_DETAILED, np.count_nonzero(known))])
        self.design = Design(knots_of(train), stays, detailed.tolist())
        self.catalogue = Catalogue(np.flatnonzero(self.asked), _families(tokenizer, self.asked), self.design.knots)
        # Admissions and discharges are rare among the measurements, yet that is when people ask.
        self.appeal = (events & ~tokenizer.with_role(tokenizer.profile.death)) / np.sqrt(counts + 0.01 * counts.max())
        # And they ask about such events, which would otherwise get a sliver of the loss.
        self.weights = 1 / (counts + 0.001 * counts.max())

    def base_rates(self, corpus: Corpus, rng: np.random.Generator) -> np.ndarray:
        """Return the logits of everyone's average rates, [codes, 2 * columns], so that training starts calibrated."""
        knots, codes = np.array(self.design.knots), np.arange(len(self.asked))
        everything, spared, ended = Queries(codes, np.zeros((0, 1), int), knots), 0.5, 0.5
        for _ in range(batches := _BASE_ROWS // self.rows):
            occurs, ends = label(draw_times(corpus, self.appeal, knots[-1], self.rows, rng), everything, self.stay_ends)
            spared, ended = spared + (~occurs).sum(0), ended + (~occurs[..., : len(knots)] & ends).sum(0)
        occurring, rest = np.split(-np.log(spared / (batches * self.rows + 1)), [len(knots)], 1)
        ending = -np.log1p(-ended / (np.split(spared, [len(knots)], 1)[0] + 0.5))
        rates = np.hstack([np.diff(occurring, prepend=0), rest, np.diff(ending, prepend=0), rest])
        logits = np.log(np.expm1(rates.clip(1e-4)))
        return np.where(self.asked[:, None], logits, logits[self.asked].mean(0))

    def batch(self, model: QueryModel, corpus: Corpus, rng: np.random.Generator) -> _Batch:
        times, queries = (
            draw_times(corpus, self.appeal, self.design.knots[-1], self.rows, rng),
            self.catalogue.draw(rng),
        )
        arrays = [queries.codes, queries.members, self.design.covering(queries.horizons)]
        weights = np.append(self.weights[queries.codes], [self.weights[self.asked].mean()] * len(queries.members))
        arrays += (*label(times, queries, self.stay_ends), (weights / weights.mean()).astype(np.float32)[:, None])
        glimpse = model.glimpse(corpus, times.firsts, times.stops, times.now)
        return _Batch(glimpse, *(torch.as_tensor(array, device=model.device) for array in arrays))


def _loss(model: QueryModel, batch: _Batch) -> Tensor:
    with mixed_precision(model.device):
        state = model.state(batch.glimpse)
    single = model.hazards(state, batch.glimpse, batch.codes, batch.covering)
    unions = model.unions(state, batch.codes, single, batch.members)
    codes, horizons = len(batch.codes), batch.ends.shape[-1]
    censoring = _surprise(single.ends[..., :horizons], batch.ends) * ~batch.occurs[:, :codes, :horizons]
    occurrence = _surprise(torch.cat([single.occurs, unions.occurs], 1), batch.occurs)
    return (batch.weights * occurrence).mean() + _CENSORING_WEIGHT * censoring.mean()


def pretrain(
    trained: Checkpoint,
    train: Corpus,
    tuning: Corpus,
    minutes: float,
    seed: int = 0,
    checkpoint: Path | None = None,
    withheld: np.ndarray | None = None,
) -> tuple[QueryModel, TrainResult]:
    """Train for at most `minutes`. The `withheld` codes are read in histories but never asked about."""
    torch.manual_seed(seed)
    lessons, rng = _Lessons(trained, train, withheld), np.random.default_rng(seed)
    model = QueryModel(trained, lessons.design)
    model.base.data.copy_(torch.as_tensor(lessons.base_rates(train, rng)))

    @torch.no_grad()
    def validate() -> ValidationScore:
        same = np.random.default_rng(0)
        exam = (lessons.batch(model, tuning, same) for _ in range(_TUNING_BATCHES))
        return ValidationScore(float(np.mean([_loss(model, batch).item() for batch in exam])))

    def backward(rng: np.random.Generator) -> None:
        _loss(model, lessons.batch(model, train, rng)).backward()

    steps = max(_FEWEST_STEPS, _TIMES_A_PATIENT * len(train) // lessons.rows)
    checks = int(np.clip(12 * minutes, 2, 12))
    budget = TrainConfig(
        steps, 60 * minutes, checks, learning_rate=_RATE, weight_decay=_DECAY, embedding_weight_decay=0.0, seed=seed
    )
    return model, fit(model, backward, validate, budget, checkpoint)

"""Task-conditioned pretraining: fit the query model to random queries at random times."""

import math
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synthehr.generate.checkpoint import Checkpoint
from synthehr.model.corpus import Corpus
from synthehr.model.device import mixed_precision
from synthehr.model.training.optimise import ValidationScore, fit
from synthehr.model.training.schedule import TrainConfig, TrainResult
from synthehr.predict.encoded_task import code_mask
from synthehr.predict.query.examples import (
    Queries,
    QuerySampler,
    SampledTimes,
    choose_knots,
    draw_times,
    label_queries,
)
from synthehr.predict.query.model import HistoryTensors, QueryModel, QueryModelConfig, hazard_to_risk
from synthehr.predict.task import role_selectors
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.vocab_arrays import VocabArrays

_MAX_DETAILED_CODES = 256  # whose value features go into the state; more make its input layer larger
_BATCH_SIZE = 256
_MAX_BASE_RATE_CELLS = 2**21  # histories times codes that are labelled at once, which bounds the memory
_ROLE_ODDS = 10  # of asking about a death or a stay, against any other common code
_TUNING_BATCHES = 16
_BASE_RATE_TIMES = 2048  # prediction times from which the starting hazards are estimated
_CENSORING_WEIGHT = 0.25  # in the loss, against 1 for the queries themselves
_TIMES_PER_PATIENT = 40  # over the whole training; more would only be memorised
_MIN_STEPS = 800
_LEARNING_RATE = 0.004
_WEIGHT_DECAY = 0.5


class _QueryBatch(NamedTuple):
    """Histories, the `Queries` that are put to all of them, and their `QueryLabels`."""

    histories: HistoryTensors
    codes: Tensor
    members: Tensor
    exposure: Tensor
    occurs: Tensor
    record_ends: Tensor
    loss_weights: Tensor  # [codes + sets, 1]


def _code_families(tokenizer: Tokenizer, askable: np.ndarray) -> list[np.ndarray]:
    """Return each set of two or more of the `askable` codes that share a role or a prefix."""
    descendants = defaultdict(list)
    for code in np.flatnonzero(askable):
        for ancestor in tokenizer.profile.lineage(tokenizer.names[code]):
            descendants[ancestor].append(code)
    by_role = [np.flatnonzero(code_mask([role], tokenizer) & askable) for role in role_selectors(tokenizer.profile)]
    families = {tuple(family) for family in descendants.values()} | {tuple(family) for family in by_role}
    return [np.array(family) for family in sorted(families) if len(family) > 1]


def _commonest_codes(tokenizer: Tokenizer, counts: np.ndarray) -> list[int]:
    """Return, in ascending order, the most frequent of the codes that a history shows: no control tokens."""
    counts = counts * tokenizer.of_kind("event", "static", "age")
    how_many = min(_MAX_DETAILED_CODES, np.count_nonzero(counts))
    return np.sort(np.argsort(-counts, kind="stable")[:how_many]).tolist()


def _odds_of_asking(vocab: VocabArrays[np.ndarray]) -> np.ndarray:
    """Return [codes] odds of being asked about in training. The rare codes of a cluster share those of one common code.

    With equal odds, a large vocabulary would leave few questions for the codes that most tasks are about.
    """
    cluster = vocab.clusters.of_code
    return np.where(vocab.has_role, _ROLE_ODDS, 1 / np.bincount(cluster)[cluster])


class _BatchSampler:
    """Draws labelled batches from a corpus, with a configuration and weights that are fitted to the training corpus."""

    def __init__(self, checkpoint: Checkpoint, train: Corpus, withheld: np.ndarray | None) -> None:
        tokenizer = checkpoint.tokenizer
        is_event = tokenizer.of_kind("event")
        counts = train.code_counts(len(tokenizer.entries))
        self.askable = is_event if withheld is None else is_event & ~withheld

        ending_codes = {name: code_mask([f"@{name}.end"], tokenizer) for name in tokenizer.profile.stays}
        stays = [name for name, codes in ending_codes.items() if codes.any()]
        self.stay_ends = np.array([ending_codes[name] for name in stays])
        self.config = QueryModelConfig(choose_knots(train), stays, _commonest_codes(tokenizer, counts))
        families = _code_families(tokenizer, self.askable)
        odds = _odds_of_asking(checkpoint.model.vocab)[self.askable]
        self.query_sampler = QuerySampler(np.flatnonzero(self.askable), odds / odds.sum(), families, self.config.knots)

        # Admissions and discharges are rare among the measurements, yet predictions are mostly made at such events,
        # and about them. So rare codes weigh more, both in the choice of prediction times and in the loss.
        may_precede_prediction = is_event & ~tokenizer.with_role(tokenizer.profile.death)
        self.time_weights = may_precede_prediction / np.sqrt(counts + 0.01 * counts.max())
        self.loss_weights = 1 / (counts + 0.001 * counts.max())

    def _draw_times(self, corpus: Corpus, rng: np.random.Generator, count: int = _BATCH_SIZE) -> SampledTimes:
        return draw_times(corpus, self.time_weights, self.config.knots[-1], count, rng)

    def base_logits(self, corpus: Corpus, rng: np.random.Generator) -> np.ndarray:
        """Estimate each code's average hazards, so that training starts from a calibrated model.

        Return [codes, 2 * intervals], before the softplus. A code that is never asked about gets the others' mean.
        """
        knots = np.array(self.config.knots)
        every_code = Queries(np.arange(len(self.askable)), np.zeros((0, 1), int), knots)
        batch_size = int(np.clip(_MAX_BASE_RATE_CELLS // len(self.askable), 16, _BATCH_SIZE))
        batches = _BASE_RATE_TIMES // batch_size

        # Count the times with no event by each knot or end of stay, and those of them whose record ends before the
        # knot. Half a count to start from keeps the logarithms finite.
        event_free = np.full((len(self.askable), self.config.intervals), 0.5)
        censored = np.full((len(self.askable), len(knots)), 0.5)
        for _ in range(batches):
            labels = label_queries(self._draw_times(corpus, rng, batch_size), every_code, self.stay_ends)
            event_free += (~labels.occurs).sum(0)
            censored += (~labels.occurs[..., : len(knots)] & labels.record_ends).sum(0)

        survival = event_free / (batches * batch_size + 1)
        event_by_knot, event_in_stay = np.split(-np.log(survival), [len(knots)], 1)
        censoring_by_knot = -np.log1p(-censored / (event_free[:, : len(knots)] + 0.5))
        event_hazards = np.diff(event_by_knot, prepend=0)
        censoring_hazards = np.diff(censoring_by_knot, prepend=0)
        # Censoring before the end of a stay is never trained or reported, so the event's hazards just fill its place.
        hazards = np.hstack([event_hazards, event_in_stay, censoring_hazards, event_in_stay])
        logits = np.log(np.expm1(hazards.clip(1e-4)))  # the inverse of softplus
        return np.where(self.askable[:, None], logits, logits[self.askable].mean(0))

    def draw(self, model: QueryModel, corpus: Corpus, rng: np.random.Generator) -> _QueryBatch:
        """Draw prediction times and queries, and label them."""
        times = self._draw_times(corpus, rng)
        queries = self.query_sampler.draw(rng)
        labels = label_queries(times, queries, self.stay_ends)
        set_weights = np.full(len(queries.members), self.loss_weights[self.askable].mean())
        weights = np.append(self.loss_weights[queries.codes], set_weights)
        weights = (weights / weights.mean()).astype(np.float32)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=model.device)

        return _QueryBatch(
            histories=model.history_tensors(corpus, times.firsts, times.stops, times.now),
            codes=tensor(queries.codes),
            members=tensor(queries.members),
            exposure=tensor(self.config.exposure(queries.horizons)),
            occurs=tensor(labels.occurs),
            record_ends=tensor(labels.record_ends),
            loss_weights=tensor(weights[:, None]),
        )


def _log_loss(cumulative_hazard: Tensor, happened: Tensor) -> Tensor:
    """Return the binary cross-entropy of the risk 1 - exp(-H). Where nothing happened, that is H itself."""
    return torch.where(happened, -(hazard_to_risk(cumulative_hazard) + 1e-9).log(), cumulative_hazard)


def _batch_loss(model: QueryModel, batch: _QueryBatch) -> Tensor:
    """Return the weighted log loss of every query, plus that of censoring for the single codes that did not occur."""
    with mixed_precision(model.device):
        state = model.encode(batch.histories)
    code_hazards = model.code_hazards(state, batch.histories, batch.codes, batch.exposure)
    set_hazards = model.set_hazards(state, batch.codes, code_hazards, batch.members)

    horizons = batch.record_ends.shape[-1]
    event_free = ~batch.occurs[:, : len(batch.codes), :horizons]
    censoring_loss = _log_loss(code_hazards.censoring[..., :horizons], batch.record_ends) * event_free
    event_loss = _log_loss(torch.cat([code_hazards.event, set_hazards.event], 1), batch.occurs)
    return (batch.loss_weights * event_loss).mean() + _CENSORING_WEIGHT * censoring_loss.mean()


def train_query_model(
    checkpoint: Checkpoint,
    train: Corpus,
    tuning: Corpus,
    seconds: float = math.inf,
    seed: int = 0,
    resume_file: Path | None = None,
    withheld: np.ndarray | None = None,
) -> tuple[QueryModel, TrainResult]:
    """Train a query model from the generator's weights, until its tuning loss levels off, within `seconds`.

    Progress is saved in `resume_file`, and resumed from it. The codes in the mask `withheld` are read in histories but
    never asked about.
    """
    began = time.monotonic()
    torch.manual_seed(seed)
    sampler = _BatchSampler(checkpoint, train, withheld)
    model = QueryModel(checkpoint, sampler.config)
    model.base_logits.data.copy_(torch.as_tensor(sampler.base_logits(train, np.random.default_rng(seed))))

    @torch.no_grad()
    def tuning_score() -> ValidationScore:
        rng = np.random.default_rng(0)  # the same batches every time, so that the scores can be compared
        losses = [_batch_loss(model, sampler.draw(model, tuning, rng)).item() for _ in range(_TUNING_BATCHES)]
        return ValidationScore(float(np.mean(losses)))

    def backward(rng: np.random.Generator) -> None:
        _batch_loss(model, sampler.draw(model, train, rng)).backward()

    train_config = TrainConfig(
        steps=max(_MIN_STEPS, _TIMES_PER_PATIENT * len(train) // _BATCH_SIZE),
        seconds=max(seconds - (time.monotonic() - began), seconds / 2),
        until_plateau=True,
        learning_rate=_LEARNING_RATE,
        weight_decay=_WEIGHT_DECAY,
        embedding_weight_decay=0.0,
        seed=seed,
    )
    return model, fit(model, backward, tuning_score, train_config, resume_file)

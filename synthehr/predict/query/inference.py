"""Put queries, and the tasks that can be phrased as queries, to a trained query model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from synthehr.conventions import HOUR
from synthehr.errors import InputError
from synthehr.model.corpus import build_corpus
from synthehr.predict.encoded_task import EncodedTask, code_mask
from synthehr.predict.estimates import RISK
from synthehr.predict.history import Histories
from synthehr.predict.query.examples import index_sets
from synthehr.predict.query.model import CumulativeHazards, HistoryTensors, QueryModel, hazard_to_risk
from synthehr.timeline.tokenizer import Tokenizer

_BATCH_CELLS = 2**16  # histories times codes in one batch, which bounds its memory


@dataclass(frozen=True)
class QueryRisks:
    """The answers to queries: [histories, sets, horizons + stays], unless indexed since."""

    recorded: np.ndarray  # the probability that one of the set's codes is recorded by then
    censored: np.ndarray  # that none is, and the record ends before then

    def __getitem__(self, index: Any) -> "QueryRisks":
        return QueryRisks(self.recorded[index], self.censored[index])

    @property
    def given_follow_up(self) -> np.ndarray:
        """EveryQuery's figure: the risk among those who have the event or are followed to the horizon."""
        uncensored = (1 - self.censored).clip(1e-9)
        return (self.recorded / uncensored).clip(self.recorded, 1)

    def as_columns(self) -> dict[str, np.ndarray]:
        """Return the answers flattened, under the names that the output gives them."""
        return {
            RISK: self.recorded.ravel(),
            "given_follow_up": self.given_follow_up.ravel(),
            "censoring_probability": self.censored.ravel(),
        }


def _batches(model: QueryModel, histories: Histories, asked_codes: int = 0) -> Iterator[HistoryTensors]:
    """Yield the histories in order, as batches of the model's input: smaller ones for many `asked_codes`."""
    vocab = model.encoder.vocab
    corpus = build_corpus(histories.timelines, vocab)
    firsts = corpus.offsets[:-1]
    stops = corpus.offsets[1:]
    batch_size = int(np.clip(_BATCH_CELLS // (1 + asked_codes + len(model.config.detailed)), 32, 512))
    for start in range(0, len(histories), batch_size):
        rows = slice(start, start + batch_size)
        yield model.history_tensors(corpus, firsts[rows], stops[rows], histories.now[rows].clip(0))


@torch.no_grad()
def embed_histories(model: QueryModel, parts: Iterable[Histories]) -> pl.DataFrame:
    """Return subject_id, prediction_time and `embedding`: the state that every query about that history is put to."""
    tables = []
    for histories in parts:
        states = torch.cat([model.encode(batch) for batch in _batches(model, histories)]).cpu().numpy()
        tables.append(histories.at.select("subject_id", "prediction_time").with_columns(embedding=states))
    return pl.concat(tables)


def _query_hazards(
    model: QueryModel, batch: HistoryTensors, codes: Tensor, members: np.ndarray, exposure: Tensor
) -> CumulativeHazards:
    """Return one batch's cumulative hazards for each set of `index_sets`. A set of one has its code's own hazards."""
    state = model.encode(batch)
    code_hazards = model.code_hazards(state, batch, codes, exposure)
    event = code_hazards.event[:, members[:, 0]]
    censoring = code_hazards.censoring[:, members[:, 0]]
    sizes = (members >= 0).sum(1)
    for index in np.flatnonzero(sizes > 1):  # one at a time, so that a large set does not pad all the others
        one_set = torch.as_tensor(members[index, None, : sizes[index]], device=model.device)
        set_hazards = model.set_hazards(state, codes, code_hazards, one_set)
        event[:, index] = set_hazards.event[:, 0]
        censoring[:, index] = set_hazards.censoring[:, 0]
    return CumulativeHazards(event, censoring)


@torch.no_grad()
def answer_queries(
    model: QueryModel, histories: Histories, code_sets: Sequence[np.ndarray], horizons: np.ndarray
) -> QueryRisks:
    """Answer every set of codes at every horizon, in seconds, and at every end of stay, reading each history once."""
    codes, members = index_sets(code_sets)
    code_tensor = torch.as_tensor(codes, device=model.device)
    exposure = torch.as_tensor(model.config.exposure(horizons), device=model.device)
    parts = []
    for batch in _batches(model, histories, len(codes)):
        hazards = _query_hazards(model, batch, code_tensor, members, exposure)
        event_free = (-hazards.event).exp()
        parts.append(torch.stack([hazard_to_risk(hazards.event), event_free * hazard_to_risk(hazards.censoring)]))
    recorded, censored = torch.cat(parts, 1).cpu().numpy()

    has_died = ~model.encoder.vocab.may_wait[histories.last_code] & (histories.now >= 0)
    recorded[has_died] = 0
    censored[has_died] = 1
    return QueryRisks(recorded, censored)


def _stops_besides_death(stop: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Drop the deaths from a [codes] mask. Nothing is recorded after death, so as a stop it changes no risk."""
    return stop & ~code_mask(["@death"], tokenizer)


def _stopping_stay(encoded: EncodedTask, tokenizer: Tokenizer) -> str | None:
    """Return the kind of stay whose end is exactly the task's stop, leaving death aside, or None."""
    stop = _stops_besides_death(encoded.stop, tokenizer)
    for name in tokenizer.profile.stays:
        stay_end = _stops_besides_death(code_mask([f"@{name}.end"], tokenizer), tokenizer)
        if stop.any() and np.array_equal(stop, stay_end):
            return name
    return None


def not_a_query_reason(encoded: EncodedTask, tokenizer: Tokenizer) -> str | None:
    """Return a sentence that says why the query model cannot answer the task, or None if it can.

    It answers a probability that has either a horizon and no stop but death, or the end of a stay as its only limit.
    """
    task = encoded.task
    if task.answer != "probability" or task.longer_than:
        is_query = False
    elif task.within:
        is_query = not _stops_besides_death(encoded.stop, tokenizer).any()
    else:
        is_query = _stopping_stay(encoded, tokenizer) is not None
    if is_query:
        return None
    return (
        f"Task `{task.name}` is no query: a query asks whether codes are recorded within a time, or by the end of a "
        "stay. Use --method futures."
    )


def _expected_hours(cumulative_risks: np.ndarray, horizons: np.ndarray) -> np.ndarray:
    """Return the mean hours to the event, given that it comes by the last horizon; NaN where it cannot come.

    `cumulative_risks` is [histories, horizons]. The risk between two horizons is placed halfway between them.
    """
    midpoints = horizons - np.diff(horizons, prepend=0) / 2
    total_risk = cumulative_risks[:, -1]
    seconds = np.diff(cumulative_risks, prepend=0) @ midpoints / np.where(total_risk > 0, total_risk, np.nan)
    return (seconds / HOUR).astype(np.float32)


def predict_tasks(
    model: QueryModel, tasks: Sequence[EncodedTask], histories: Histories, tokenizer: Tokenizer
) -> list[pl.DataFrame]:
    """Return each task's risks. One with a horizon also gets its expected timing and its figures on censoring."""
    for encoded in tasks:
        if reason := not_a_query_reason(encoded, tokenizer):
            raise InputError(reason)
    task_horizons = [encoded.task.within.total_seconds() for encoded in tasks if encoded.task.within]
    horizons = np.unique([*model.config.knots, *task_horizons])  # the knots give the timing
    risks = answer_queries(model, histories, [np.flatnonzero(encoded.outcome) for encoded in tasks], horizons)

    tables = []
    for index, encoded in enumerate(tasks):
        if encoded.task.within:
            column = int(np.searchsorted(horizons, encoded.task.within.total_seconds()))
            hours = _expected_hours(risks.recorded[:, index, : column + 1], horizons[: column + 1])
            columns = risks[:, index, column].as_columns() | {"expected_hours": hours}
            tables.append(pl.DataFrame(columns).fill_nan(None))
        else:
            stay = _stopping_stay(encoded, tokenizer)
            assert stay is not None  # or the task would have been refused
            column = len(horizons) + model.config.stays.index(stay)
            tables.append(pl.DataFrame({RISK: risks.recorded[:, index, column]}))
    return tables

"""Put queries, and the tasks that can be phrased as queries, to a trained query model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
from synthehr.predict.query.examples import padded
from synthehr.predict.query.model import Glimpse, Hazards, QueryModel, chance
from synthehr.timeline.tokenizer import Tokenizer

_CELLS = 2**16  # rows times codes in one batch


class Answers(NamedTuple):
    """[rows, sets, horizons + stays]"""

    recorded: np.ndarray  # the chance that one of the set's codes is recorded by then
    censored: np.ndarray  # that none is, and the record ends before then

    @property
    def given_follow_up(self) -> np.ndarray:
        """The published figure: the chance among those who have the event or are followed to the horizon."""
        return (self.recorded / (1 - self.censored).clip(1e-9)).clip(self.recorded, 1)

    def columns(self, chosen: Any) -> dict[str, np.ndarray]:
        """Return the answers that an index chooses, flat, under the names that the output gives them."""
        named = {RISK: self.recorded, "given_follow_up": self.given_follow_up, "censoring_probability": self.censored}
        return {name: array[chosen].ravel() for name, array in named.items()}


def glimpses(model: QueryModel, histories: Histories) -> Iterator[Glimpse]:
    corpus = build_corpus(histories.timelines, model.reader.vocab)
    size = int(np.clip(_CELLS // model.reader.vocab.codes, 32, 512))
    for first in range(0, len(histories), size):
        part = slice(first, first + size)
        yield model.glimpse(corpus, corpus.offsets[:-1][part], corpus.offsets[1:][part], histories.now[part].clip(0))


@torch.no_grad()
def embed(model: QueryModel, parts: Iterable[Histories]) -> pl.DataFrame:
    """Return subject_id, prediction_time and `embedding`: the state that every query about that history is put to."""
    tables = []
    for histories in parts:
        states = torch.cat([model.state(glimpse) for glimpse in glimpses(model, histories)]).cpu().numpy()
        tables.append(histories.at.select("subject_id", "prediction_time").with_columns(embedding=states))
    return pl.concat(tables)


@torch.no_grad()
def ask(model: QueryModel, histories: Histories, sets: Sequence[np.ndarray], horizons: np.ndarray) -> Answers:
    """Answer every set of codes at every horizon, in seconds, and at every end of stay, from one reading."""

    def tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=model.device)

    codes, members = padded(sets)
    several, covering = np.flatnonzero((members >= 0).sum(1) > 1), tensor(model.design.covering(horizons))
    parts = []
    for glimpse in glimpses(model, histories):
        state = model.state(glimpse)
        single = model.hazards(state, glimpse, tensor(codes), covering)
        found = Hazards(*(hazard[:, members[:, 0]] for hazard in single))
        for place in several:
            unions = model.unions(state, tensor(codes), single, tensor(members[place, None, : len(sets[place])]))
            found.occurs[:, place], found.ends[:, place] = (hazard[:, 0] for hazard in unions)
        parts.append(torch.stack([chance(found.occurs), (-found.occurs).exp() * chance(found.ends)]))
    recorded, censored = torch.cat(parts, 1).cpu().numpy()
    dead = ~model.reader.vocab.may_wait[histories.last_code] & (histories.now >= 0)
    recorded[dead], censored[dead] = 0, 1
    return Answers(recorded, censored)


def until(question: EncodedTask, tokenizer: Tokenizer) -> str | None:
    """Return the kind of stay whose end is the task's horizon, or None for a fixed one. Refuse any other task."""
    task, death = question.task, code_mask(["@death"], tokenizer)
    stop = question.stop & ~death  # nothing is recorded after death in any case
    if task.answer == "probability" and not task.longer_than:
        if task.within and not stop.any():
            return None
        for name in () if task.within else tokenizer.profile.stays:
            if stop.any() and np.array_equal(stop, code_mask([f"@{name}.end"], tokenizer) & ~death):
                return name
    raise InputError(
        f"Task `{task.name}` is no query: a query asks whether codes are recorded within a time, or by the end of a "
        "stay. Use --method futures."
    )


def answer(
    model: QueryModel, questions: Sequence[EncodedTask], histories: Histories, tokenizer: Tokenizer
) -> list[pl.DataFrame]:
    """Return each task's risks; one with a horizon also gets its expected timing and the censoring head's figures."""
    knots = np.array(model.design.knots)
    horizons = np.unique([*knots, *(q.task.within.total_seconds() for q in questions if q.task.within)])
    found = ask(model, histories, [np.flatnonzero(question.outcome) for question in questions], horizons)
    tables = []
    for number, question in enumerate(questions):
        own = Answers(*(array[:, number] for array in found))
        if (stay := until(question, tokenizer)) or not question.task.within:
            tables.append(pl.DataFrame({RISK: own.recorded[:, len(horizons) + model.design.stays.index(stay or "")]}))
            continue
        place = int(np.searchsorted(horizons, question.task.within.total_seconds()))
        risk, middles = own.recorded[:, place], (horizons - np.diff(horizons, prepend=0) / 2)[: place + 1]
        hours = np.diff(own.recorded[:, : place + 1], prepend=0) @ middles / np.where(risk > 0, risk, np.nan) / HOUR
        columns = own.columns(np.s_[:, place]) | {"expected_hours": hours.astype(np.float32)}
        tables.append(pl.DataFrame(columns).fill_nan(None))
    return tables

"""Many queries at once, and the query model's embeddings."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import torch

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.read import ID
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.predict.cases import choose_patients, find_cases, read_labels
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.history import Histories, read_histories
from synthehr.predict.query import inference
from synthehr.predict.query.store import ensure_query_model
from synthehr.predict.task import code_task
from synthehr.predict.task_selection import Setting, Span, open_setting


def _histories(setting: Setting, after: Span, at: str | Path | None, split: str | None) -> Iterator[Histories]:
    if (at is None) == (after is None):
        raise InputError('Say when to predict, with either after="24h" or at=LABELS.')
    labels = read_labels(at, setting.cohort) if at else None
    patients = choose_patients(setting.cohort, split, labels)
    (cases,) = find_cases(
        patients, [code_task("@death", after or timedelta(0))], setting.tokenizer.profile, labels
    ).values()
    if cases.is_empty():
        raise InputError("No chosen patient is alive at the prediction time.")
    return read_histories(patients, cases, setting.tokenizer)


def query(
    run: str | Path = DEFAULT_RUN,
    *,
    codes: Sequence[str | Sequence[str]],
    within: Sequence[str | timedelta],
    after: Span = None,
    at: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    train_minutes: float | None = None,
    device: str = "auto",
) -> pl.DataFrame:
    """Ask about every code, or set of codes, at every horizon, reading each history once. Return a row an answer."""
    codes = [codes] if isinstance(codes, str) else codes
    within = [within] if isinstance(within, str | timedelta) else within
    if not (codes and within):
        raise InputError("A query needs at least one code and one horizon.")
    spans = pl.Series("within", [code_task("@death", within=span).within for span in within])
    with open_setting(run, data, device) as setting:
        questions = [EncodedTask.of(code_task(own), setting.tokenizer) for own in codes]
        sets = [np.flatnonzero(question.outcome) for question in questions]
        parts = _histories(setting, after, at, split)
        model = ensure_query_model(setting.run, setting.trained, train_minutes)
        names = pl.DataFrame({"query": [question.task.name for question in questions]})
        grid, tables = names.join(spans.to_frame(), how="cross", maintain_order="left_right"), []
        for histories in parts:
            found = inference.ask(model, histories, sets, spans.dt.total_seconds().to_numpy())
            table = histories.at.select(ID, PREDICTION_TIME).join(grid, how="cross", maintain_order="left_right")
            tables.append(table.with_columns(**found.columns(np.s_[..., : len(spans)])))
    return pl.concat(tables)


def embed_patients(
    run: str | Path = DEFAULT_RUN,
    *,
    after: Span = None,
    at: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    train_minutes: float | None = None,
    device: str = "auto",
) -> pl.DataFrame:
    """Return subject_id, prediction_time and the query model's `embedding` of each history."""
    with open_setting(run, data, device) as setting:
        parts = _histories(setting, after, at, split)
        model = ensure_query_model(setting.run, setting.trained, train_minutes)
        return inference.embed(model, parts)


def embed_codes(run: str | Path = DEFAULT_RUN, *, train_minutes: float | None = None) -> pl.DataFrame:
    """Return `code` and `embedding`: the vector by which each timed code is asked about."""
    with open_setting(run, None, "cpu") as setting:
        codes = np.flatnonzero(setting.tokenizer.of_kind("event"))
        model = ensure_query_model(setting.run, setting.trained, train_minutes)
        vectors = model.queries(torch.as_tensor(codes)).detach().numpy()
        return pl.DataFrame({"code": pl.Series(setting.tokenizer.names).gather(codes), "embedding": vectors})

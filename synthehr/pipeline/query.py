"""Python entry points to the query model: many queries at once, and embeddings of patients and codes."""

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
from synthehr.predict.context import PredictionContext, open_context
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.history import Histories, read_histories
from synthehr.predict.query.inference import answer_queries, embed_histories
from synthehr.predict.query.store import ensure_query_model
from synthehr.predict.task import code_task
from synthehr.predict.task_selection import DurationOption


def _chosen_histories(
    context: PredictionContext, after: DurationOption, at: str | Path | None, split: str | None
) -> Iterator[Histories]:
    """Read the histories at the times of the label file `at`, or of living patients `after` their record's start."""
    if (at is None) == (after is None):
        raise InputError('Say when to predict, with either after="24h" or at=LABELS.')
    labels = read_labels(at, context.cohort) if at else None
    patients = choose_patients(context.cohort, split, labels)
    mortality = code_task("@death", after or timedelta(0))  # its cases are whoever is alive
    cases = find_cases(patients, [mortality], context.tokenizer.profile, labels)[mortality.name]
    if cases.is_empty():
        raise InputError("No chosen patient is alive at the prediction time.")
    return read_histories(patients, cases, context.tokenizer)


def _parse_horizon(within: str | timedelta) -> timedelta | None:
    """Read a horizon by the rules for a task's `within`."""
    return code_task("@death", within=within).within


def query(
    run: str | Path = DEFAULT_RUN,
    *,
    codes: Sequence[str | Sequence[str]],
    within: Sequence[str | timedelta],
    after: DurationOption = None,
    at: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    train_minutes: float | None = None,
    device: str = "auto",
) -> pl.DataFrame:
    """Ask about every code, or set of codes, at every horizon, reading each history once.

    Return a row for each history, query and horizon, in that order.
    """
    codes = [codes] if isinstance(codes, str) else codes
    within = [within] if isinstance(within, str | timedelta) else within
    if not (codes and within):
        raise InputError("A query needs at least one code and one horizon.")
    horizons = pl.Series("within", [_parse_horizon(horizon) for horizon in within])

    with open_context(run, data, device) as context:
        tasks = [EncodedTask.of(code_task(code_set), context.tokenizer) for code_set in codes]
        code_sets = [np.flatnonzero(encoded.outcome) for encoded in tasks]
        parts = _chosen_histories(context, after, at, split)
        model = ensure_query_model(context.run, context.checkpoint, train_minutes)

        names = pl.DataFrame({"query": [encoded.name for encoded in tasks]})
        queries = names.join(horizons.to_frame(), how="cross", maintain_order="left_right")
        tables = []
        for histories in parts:
            risks = answer_queries(model, histories, code_sets, horizons.dt.total_seconds().to_numpy())
            at_horizons = risks[..., : len(horizons)]  # without the ends of stays
            table = histories.at.select(ID, PREDICTION_TIME).join(queries, how="cross", maintain_order="left_right")
            tables.append(table.with_columns(**at_horizons.as_columns()))
    return pl.concat(tables)


def embed_patients(
    run: str | Path = DEFAULT_RUN,
    *,
    after: DurationOption = None,
    at: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    train_minutes: float | None = None,
    device: str = "auto",
) -> pl.DataFrame:
    """Return subject_id, prediction_time and the query model's `embedding` of each history."""
    with open_context(run, data, device) as context:
        parts = _chosen_histories(context, after, at, split)
        model = ensure_query_model(context.run, context.checkpoint, train_minutes)
        return embed_histories(model, parts)


def embed_codes(run: str | Path = DEFAULT_RUN, *, train_minutes: float | None = None) -> pl.DataFrame:
    """Return `code` and `embedding`: the vector that stands for each timed code in a query."""
    with open_context(run, None, "cpu") as context:
        codes = np.flatnonzero(context.tokenizer.of_kind("event"))
        model = ensure_query_model(context.run, context.checkpoint, train_minutes)
        vectors = model.code_vectors(torch.as_tensor(codes)).detach().numpy()
        return pl.DataFrame({"code": pl.Series(context.tokenizer.names).gather(codes), "embedding": vectors})

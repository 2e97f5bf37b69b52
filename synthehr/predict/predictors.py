"""Answer every task's cases, reading a history once however many tasks ask about it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.read import ID, Cohort
from synthehr.generate.checkpoint import Checkpoint
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import answers
from synthehr.predict.futures import Estimator, SimulationConfig, keys_of, simulate, start_column
from synthehr.predict.history import Histories, read_histories
from synthehr.predict.labels import START
from synthehr.predict.query import inference
from synthehr.predict.query.model import QueryModel
from synthehr.progress import track
from synthehr.timeline.tokenizer import Tokenizer

Method = Callable[[Sequence[EncodedTask], Histories, Callable[[float], object]], list[pl.DataFrame]]
_MOMENT = ["subject_id", "prediction_time"]


def futures_predictor(
    trained: Checkpoint, simulation: SimulationConfig, estimator: Estimator, shared: bool = False
) -> Method:
    """With `shared`, all of a patient's prediction times get the same random numbers, so that they differ less."""

    def method(
        questions: Sequence[EncodedTask], histories: Histories, tick: Callable[[float], object]
    ) -> list[pl.DataFrame]:
        moments = histories.at.select(ID, PREDICTION_TIME.dt.epoch("us")).to_numpy().T
        keys = keys_of(simulation.seed, *moments[: 1 if shared else 2])
        names = np.array(trained.tokenizer.names)
        results = zip(
            questions, simulate(trained, questions, histories, keys, simulation, estimator, tick), strict=True
        )
        return [answers(drawn, q.task.answer, names[q.outcome].tolist()) for q, drawn in results]

    return method


def query_predictor(model: QueryModel, tokenizer: Tokenizer) -> Method:
    return lambda questions, histories, tick: inference.answer(model, questions, histories, tokenizer)


def _tick(update: Callable[[float], object], done: int, rows: float) -> None:
    update(done + rows)


def predict_cases(
    cohort: Cohort,
    questions: Sequence[EncodedTask],
    cases: dict[str, pl.DataFrame],
    tokenizer: Tokenizer,
    method: Method,
) -> dict[str, pl.DataFrame]:
    """Add the method's columns to each task's cases."""
    moments = pl.concat(cases[q.task.name].select(*_MOMENT, "known") for q in questions).unique()
    for question in questions:
        starts = cases[question.task.name].select(*_MOMENT, START.alias(start_column(question)))
        moments = moments.join(starts.unique(_MOMENT), on=_MOMENT, how="left")
    shelved = cohort.subjects.select(ID).with_row_index("shelf")  # so that a part touches few files
    moments = moments.join(shelved, on="subject_id").sort("shelf", PREDICTION_TIME)

    found: dict[str, list[pl.DataFrame]] = {question.task.name: [] for question in questions}
    with track("Predicting", moments.height) as update:
        done = 0
        for histories in read_histories(cohort, moments, tokenizer):
            asked = np.column_stack([histories.at[start_column(q)].is_not_null().to_numpy() for q in questions])
            patterns, pattern = np.unique(asked, axis=0, return_inverse=True)
            for number, chosen in enumerate(patterns):
                some = histories[np.flatnonzero(pattern.ravel() == number)]
                together = [question for question, wanted in zip(questions, chosen, strict=True) if wanted]
                for question, table in zip(together, method(together, some, partial(_tick, update, done)), strict=True):
                    found[question.task.name].append(some.at.select(_MOMENT).hstack(table))
                update(done := done + len(some))
    return {
        name: cases[name].join(pl.concat(parts), on=_MOMENT, how="left", maintain_order="left")
        for name, parts in found.items()
    }

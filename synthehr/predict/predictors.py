"""Predict for every task's cases, by futures or by queries, reading a history once however many tasks share it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.read import ID, Cohort
from synthehr.generate.checkpoint import Checkpoint
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import prediction_table
from synthehr.predict.estimators import Estimator
from synthehr.predict.futures import SimulationConfig, random_keys, simulate
from synthehr.predict.history import Histories, read_histories
from synthehr.predict.labels import START
from synthehr.predict.query.inference import predict_tasks
from synthehr.predict.query.model import QueryModel
from synthehr.progress import track
from synthehr.timeline.tokenizer import Tokenizer

OnProgress = Callable[[float], object]  # takes the number of histories done so far
# Returns a table for each task, with a row for each history.
Predictor = Callable[[Sequence[EncodedTask], Histories, OnProgress], list[pl.DataFrame]]
_CASE_KEY = ["subject_id", "prediction_time"]


def futures_predictor(
    checkpoint: Checkpoint, simulation: SimulationConfig, estimator: Estimator, common_random_numbers: bool = False
) -> Predictor:
    """Return the predictor that samples futures from the generator.

    With `common_random_numbers`, all of a patient's prediction times use the same random numbers, so that the changes
    in risk from one time to the next are less noisy.
    """

    def predict(tasks: Sequence[EncodedTask], histories: Histories, on_progress: OnProgress) -> list[pl.DataFrame]:
        subjects, times = histories.at.select(ID, PREDICTION_TIME.dt.epoch("us")).to_numpy().T
        key_columns = [subjects] if common_random_numbers else [subjects, times]
        keys = random_keys(simulation.seed, *key_columns)
        results = simulate(checkpoint, tasks, histories, keys, simulation, estimator, on_progress)
        code_names = np.array(checkpoint.tokenizer.names)
        return [
            prediction_table(estimates, encoded.task.answer, code_names[encoded.outcome].tolist())
            for encoded, estimates in zip(tasks, results, strict=True)
        ]

    return predict


def query_predictor(model: QueryModel, tokenizer: Tokenizer) -> Predictor:
    """Return the predictor that asks the query model."""
    return lambda tasks, histories, on_progress: predict_tasks(model, tasks, histories, tokenizer)


def _distinct_cases(cohort: Cohort, tasks: Sequence[EncodedTask], cases: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Return each subject and prediction time once, with each task's `start_column`: null if it has no such case.

    The rows follow the order in which the cohort stores its subjects, so that a part of them touches few files.
    """
    at = pl.concat(cases[encoded.name].select(*_CASE_KEY, "history_size") for encoded in tasks).unique()
    for encoded in tasks:
        starts = cases[encoded.name].select(*_CASE_KEY, START.alias(encoded.start_column))
        at = at.join(starts.unique(_CASE_KEY), on=_CASE_KEY, how="left")
    storage_order = cohort.subjects.select(ID).with_row_index("storage_order")
    return at.join(storage_order, on="subject_id").sort("storage_order", PREDICTION_TIME)


def _group_by_tasks(
    histories: Histories, tasks: Sequence[EncodedTask]
) -> Iterator[tuple[list[EncodedTask], Histories]]:
    """Split histories into groups that are cases of exactly the same tasks. Yield those tasks with each group."""
    is_case = np.column_stack([histories.at[encoded.start_column].is_not_null().to_numpy() for encoded in tasks])
    combinations, group_of_history = np.unique(is_case, axis=0, return_inverse=True)
    for group, combination in enumerate(combinations):
        group_tasks = [tasks[index] for index in np.flatnonzero(combination)]
        yield group_tasks, histories[np.flatnonzero(group_of_history.ravel() == group)]


def predict_cases(
    cohort: Cohort,
    tasks: Sequence[EncodedTask],
    cases: dict[str, pl.DataFrame],
    tokenizer: Tokenizer,
    predictor: Predictor,
) -> dict[str, pl.DataFrame]:
    """Return each task's cases, by its name, with the predictor's columns added."""
    at = _distinct_cases(cohort, tasks, cases)
    predictions: dict[str, list[pl.DataFrame]] = {encoded.name: [] for encoded in tasks}
    with track("Predicting", at.height) as update:
        done = 0

        def on_progress(done_in_group: float) -> None:
            update(done + done_in_group)

        for part in read_histories(cohort, at, tokenizer):
            for group_tasks, histories in _group_by_tasks(part, tasks):
                tables = predictor(group_tasks, histories, on_progress)
                for encoded, table in zip(group_tasks, tables, strict=True):
                    predictions[encoded.name].append(histories.at.select(_CASE_KEY).hstack(table))
                done += len(histories)
                update(done)
    return {
        name: cases[name].join(pl.concat(parts), on=_CASE_KEY, how="left", maintain_order="left")
        for name, parts in predictions.items()
    }

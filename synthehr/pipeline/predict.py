"""`synthehr predict`: answer tasks for a run's patients or any others, and score the answers."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.read import ID, Cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.predict.cases import INTERNAL_COLUMNS, choose_patients, find_cases, read_labels, with_run_person_map
from synthehr.predict.context import open_context
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimators import Estimator
from synthehr.predict.evaluation.evaluate import PredictionReport
from synthehr.predict.evaluation.scoring import score_predictions, unscored_report
from synthehr.predict.futures import SimulationConfig
from synthehr.predict.history import read_histories
from synthehr.predict.output import validate_destination, write_owner_only, write_predictions
from synthehr.predict.predictors import futures_predictor, predict_cases, query_predictor
from synthehr.predict.query.inference import embed_histories, not_a_query_reason
from synthehr.predict.query.model import QueryModel
from synthehr.predict.query.store import ensure_query_model
from synthehr.predict.task import Task
from synthehr.predict.task_selection import (
    CodeOption,
    DurationOption,
    TaskOption,
    asks_for_all_tasks,
    choose_tasks,
    encode_tasks,
)
from synthehr.report.predict import write_prediction_page
from synthehr.run.folder import Run
from synthehr.run.shortfall import shortfall_notes
from synthehr.storage import write_json
from synthehr.timeline.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions:
    """What `predict_outcomes` returns."""

    tables: dict[str, pl.DataFrame]  # by task's name: patient-level, and as private as the records
    report: PredictionReport
    files: list[Path]  # the patient-level files that were written

    @property
    def table(self) -> pl.DataFrame:
        """The predictions of the only task."""
        (only,) = self.tables.values()
        return only


def _validate_no_query_options(embeddings: str | Path | None, train_minutes: float | None, retrain: bool) -> None:
    """Refuse, or warn of, the options that only the query model has."""
    if embeddings:
        raise InputError("--embeddings are the query model's; add --method query.")
    if train_minutes is not None or retrain:
        log.warning("--train-minutes and --retrain concern the query model; futures use the run's generator.")


def _answerable_tasks(
    tasks: Sequence[Task], tokenizer: Tokenizer, method: str, notes: list[str], *, skip_unanswerable: bool
) -> list[EncodedTask]:
    """Encode the tasks. One that the data or the method cannot answer is refused, or else skipped with a note."""
    encoded_tasks = encode_tasks(tasks, tokenizer, notes, skip_unanswerable=skip_unanswerable)
    if method != "query":
        return encoded_tasks
    queries = []
    for encoded in encoded_tasks:
        reason = not_a_query_reason(encoded, tokenizer)
        if reason is None:
            queries.append(encoded)
        elif skip_unanswerable:
            notes.append(reason)
        else:
            raise InputError(reason)
    if not queries:
        raise InputError(notes[-1])
    return queries


def _tasks_with_cases(tasks: list[EncodedTask], cases: dict[str, pl.DataFrame], notes: list[str]) -> list[EncodedTask]:
    """Skip the tasks that have no case, with a note. Raise an InputError if none is left."""
    empty = [encoded.name for encoded in tasks if cases[encoded.name].is_empty()]
    reasons = [
        f"Task `{name}` has no prediction time: no chosen patient has its start and is open to it." for name in empty
    ]
    if len(empty) == len(tasks):
        raise InputError(reasons[0])
    notes.extend(reasons)
    return [encoded for encoded in tasks if encoded.name not in empty]


def _write_tables(
    tables: dict[str, pl.DataFrame], tasks: Sequence[EncodedTask], out: Path, as_folder: bool, threshold: float | None
) -> list[Path]:
    """Write each task's predictions into the folder `out`, or the only task's to the file `out`."""
    files = []
    for encoded in tasks:
        path = out / f"{encoded.name}.parquet" if as_folder else out
        files += write_predictions(tables[encoded.name], encoded.task, path, threshold)
    return files


def _write_embeddings(
    model: QueryModel, patients: Cohort, tables: dict[str, pl.DataFrame], tokenizer: Tokenizer, path: Path
) -> Path:
    """Write the query model's embedding of each distinct history among the tasks' cases."""
    at = (
        pl.concat(table.select(ID, PREDICTION_TIME, "history_size") for table in tables.values())
        .unique()
        .sort(ID, PREDICTION_TIME)
    )
    return write_owner_only(embed_histories(model, read_histories(patients, at, tokenizer)), path)


def _write_report(run: Run, report: PredictionReport) -> None:
    write_json(run.report / "prediction.json", report.to_json())
    write_prediction_page(run.report / "prediction.html", report)


def predict_outcomes(
    run: str | Path = DEFAULT_RUN,
    *,
    task: TaskOption = None,
    code: CodeOption = None,
    after: DurationOption = None,
    within: DurationOption = None,
    at: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    out: str | Path | None = None,
    method: str = "futures",
    futures: int = SimulationConfig.futures,
    estimator: Estimator = "auto",
    threshold: float | None = None,
    max_futures: int = SimulationConfig.max_futures,
    max_events: int = SimulationConfig.max_events,
    train_minutes: float | None = None,
    retrain: bool = False,
    embeddings: str | Path | None = None,
    score: bool = True,
    seed: int = 0,
    device: str = "auto",
) -> Predictions:
    """Answer tasks (names, files or "all"), or whether a `code` is recorded `within` a time.

    Prediction times are a task's own, `after` the start of each record, or those of the MEDS label file `at`. The
    patients are a `split` of the run's data, or of the MEDS folder `data`.

    `method="futures"` samples from the generator; `SimulationConfig` describes its options, from `futures` to
    `max_events`. `method="query"` asks the query model, and takes `train_minutes`, `retrain` and `embeddings`.

    `out` is a parquet file, or a folder for several tasks. It holds the cases that can be scored, and a
    .details.parquet file beside it holds all. With `score`, report/prediction.json and .html are written.
    """
    if method not in ("futures", "query"):
        raise InputError(f"--method must be futures or query, not `{method}`.")
    if code and (at is None) == (after is None):
        raise InputError("Say when to predict, with either --after 24h or --at LABELS.")
    chosen = choose_tasks(task, code, after, within)
    simulation = SimulationConfig(futures, estimator, threshold, max_futures, max_events, seed)
    if method == "futures":
        _validate_no_query_options(embeddings, train_minutes, retrain)
    several_tasks = len(chosen) > 1
    if at and several_tasks:
        raise InputError("A label file is for one task; pass one --task with --at.")
    notes: list[str] = []

    with open_context(run, data, device) as context:
        if out:
            validate_destination(Path(out), context.run, data, [at], "folder" if several_tasks else "parquet")
        if embeddings:
            validate_destination(Path(embeddings), context.run, data, [at, None if several_tasks else out], "parquet")
        tokenizer = context.tokenizer
        tasks = _answerable_tasks(chosen, tokenizer, method, notes, skip_unanswerable=asks_for_all_tasks(task))

        # Find the cases.
        context = replace(context, cohort=with_run_person_map(context.cohort, context.real))
        labels = read_labels(at, context.cohort) if at else None
        patients = choose_patients(context.cohort, split, labels)
        cases = find_cases(patients, [encoded.task for encoded in tasks], tokenizer.profile, labels)
        tasks = _tasks_with_cases(tasks, cases, notes)

        # Predict.
        if method == "query":
            used_estimator = None
            query_model = ensure_query_model(context.run, context.checkpoint, train_minutes, seed, retrain)
            notes += shortfall_notes(query_model.cut_short_at, "query model")
            predictor = query_predictor(query_model, tokenizer)
        else:
            used_estimator = simulation.estimator_for(tasks)
            predictor = futures_predictor(context.checkpoint, simulation, used_estimator)
        began = time.monotonic()
        tables = predict_cases(patients, tasks, cases, tokenizer, predictor)
        report = unscored_report(context, tables, method, used_estimator, time.monotonic() - began, notes)

        # Write the predictions, then score them.
        predictions = {name: table.drop(INTERNAL_COLUMNS, strict=False) for name, table in tables.items()}
        files = _write_tables(predictions, tasks, Path(out), several_tasks, threshold) if out else []
        if embeddings:
            files.append(_write_embeddings(query_model, patients, tables, tokenizer, Path(embeddings)))
        if score:
            report.tasks.extend(score_predictions(context, tasks, tables, labels, split, report.notes))
            _write_report(context.run, report)
    return Predictions(predictions, report, files)

"""`synthehr predict`: answer tasks for a run's patients or any others, and score the answers."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.read import ID
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.predict.cases import choose_patients, find_cases, read_labels, with_known_people
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.evaluation.evaluate import PredictionReport
from synthehr.predict.evaluation.scoring import score_answers, unscored_report
from synthehr.predict.futures import Estimator, SimulationConfig
from synthehr.predict.history import read_histories
from synthehr.predict.output import check_destination, write_owner_only, write_predictions
from synthehr.predict.predictors import futures_predictor, predict_cases, query_predictor
from synthehr.predict.query import inference
from synthehr.predict.query.store import ensure_query_model
from synthehr.predict.task import Task
from synthehr.predict.task_selection import (
    ALL_TASKS,
    Codes,
    Setting,
    Span,
    TaskNames,
    choose_tasks,
    listed,
    open_setting,
    possible_questions,
)
from synthehr.report.predict import write_prediction_page
from synthehr.storage import write_json

log = logging.getLogger(__name__)

_INTERNAL = ("known", "line", "person", "sex", "race")


@dataclass(frozen=True)
class Predictions:
    tables: dict[str, pl.DataFrame]  # of each task: patient-level, and as private as the records
    report: PredictionReport
    files: list[Path]

    @property
    def table(self) -> pl.DataFrame:
        """The predictions of the only task."""
        (only,) = self.tables.values()
        return only


def _questions(
    setting: Setting, tasks: Sequence[Task], method: str, lenient: bool, notes: list[str]
) -> list[EncodedTask]:
    """With `lenient`, tasks that the data or the method cannot answer are skipped with a note."""
    tokenizer = setting.tokenizer
    questions = (
        possible_questions(tasks, tokenizer, notes) if lenient else [EncodedTask.of(t, tokenizer) for t in tasks]
    )
    for question in list(questions) if method == "query" else ():
        try:
            inference.until(question, tokenizer)
        except InputError as refusal:
            if not lenient or len(questions) == 1:
                raise
            notes.append(str(refusal))
            questions.remove(question)
    return questions


def _with_cases(questions: list[EncodedTask], cases: dict[str, pl.DataFrame], notes: list[str]) -> list[EncodedTask]:
    empty = [question.task.name for question in questions if cases[question.task.name].is_empty()]
    reasons = [
        f"Task `{name}` has no prediction time: no chosen patient has its start and is open to it." for name in empty
    ]
    if len(empty) == len(questions):
        raise InputError(reasons[0])
    notes.extend(reasons)
    return [question for question in questions if question.task.name not in empty]


def predict_outcomes(
    run: str | Path = DEFAULT_RUN,
    *,
    task: TaskNames = None,
    code: Codes = None,
    after: Span = None,
    within: Span = None,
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

    Prediction times are a task's own, `after` the start of each record, or those of the MEDS label file `at`.
    `out` is a parquet file, or a folder for several tasks. It holds the cases that can be scored, and a
    .details.parquet file beside it holds all. With `score`, report/prediction.json and .html are written.
    """
    if method not in ("futures", "query"):
        raise InputError(f"--method must be futures or query, not `{method}`.")
    if code and (at is None) == (after is None):
        raise InputError("Say when to predict, with either --after 24h or --at LABELS.")
    tasks = choose_tasks(task, code, after, within)
    simulation = SimulationConfig(futures, estimator, threshold, max_futures, max_events, seed)
    several, notes = len(tasks) > 1, list[str]()
    if embeddings and method != "query":
        raise InputError("--embeddings are the query model's; add --method query.")
    if at and several:
        raise InputError("A label file is for one task; pass one --task with --at.")
    if method != "query" and (train_minutes is not None or retrain):
        log.warning("--train-minutes and --retrain concern the query model; futures use the run's generator.")
    with open_setting(run, data, device) as setting:
        trained, tokenizer = setting.trained, setting.tokenizer
        if out:
            check_destination(Path(out), setting.run, data, [at], "folder" if several else "parquet")
        if embeddings:
            check_destination(Path(embeddings), setting.run, data, [at, None if several else out], "parquet")
        questions = _questions(setting, tasks, method, ALL_TASKS in listed(task), notes)
        setting = replace(setting, cohort=with_known_people(setting.cohort, setting.real))
        labels = read_labels(at, setting.cohort) if at else None
        patients = choose_patients(setting.cohort, split, labels)
        cases = find_cases(patients, [question.task for question in questions], tokenizer.profile, labels)
        questions = _with_cases(questions, cases, notes)

        if method == "query":
            model, used = ensure_query_model(setting.run, trained, train_minutes, seed, retrain), None
            answer = query_predictor(model, tokenizer)
        else:
            used = simulation.estimator_for(questions)
            answer = futures_predictor(trained, simulation, used)
        began = time.monotonic()
        tables = predict_cases(patients, questions, cases, tokenizer, answer)
        report = unscored_report(setting, tables, method, used, time.monotonic() - began, notes)

        public, files = {name: table.drop(_INTERNAL, strict=False) for name, table in tables.items()}, []
        if out:
            for own in (question.task for question in questions):
                path = Path(out) / f"{own.name}.parquet" if several else Path(out)
                files += write_predictions(public[own.name], own, path, threshold)
        if embeddings:
            moments = (
                pl.concat(table.select(ID, PREDICTION_TIME, "known") for table in tables.values())
                .unique()
                .sort(ID, PREDICTION_TIME)
            )
            vectors = inference.embed(model, read_histories(patients, moments, tokenizer))
            files.append(write_owner_only(vectors, Path(embeddings)))
        if score:
            report.tasks.extend(score_answers(setting, questions, tables, labels, split, report.notes))
            write_json(setting.run.report / "prediction.json", report.to_json())
            write_prediction_page(setting.run.report / "prediction.html", report)
    return Predictions(public, report, files)

"""One patient's risks over a stay, and the past events that they hang on (ARES; Renc et al., 2025)."""

from pathlib import Path

import numpy as np
import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME, history_sizes
from synthehr.cohort.read import TIME
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import RISK
from synthehr.predict.explanation import Explanation, RiskTrajectory
from synthehr.predict.futures import SimulationConfig
from synthehr.predict.labels import START, is_open, prediction_times, true_labels, with_starts
from synthehr.predict.occlusion import influences_on, only_risks, record_of
from synthehr.predict.output import check_destination
from synthehr.predict.predictors import futures_predictor, predict_cases
from synthehr.predict.task import Task, selector
from synthehr.predict.task_selection import (
    Codes,
    Setting,
    Span,
    TaskNames,
    choose_tasks,
    open_setting,
    possible_questions,
)
from synthehr.progress import track
from synthehr.report.risk import write_risk_page

STAY_TASKS = ("hospital-mortality", "icu-admission", "prolonged-stay", "composite")
_POINTS = 24


def _stay_times(events: pl.DataFrame, task: Task, setting: Setting, stay: int | None) -> pl.DataFrame:
    """Return instants spread over one stay: from a start of the task to its stop or horizon, or the record's end."""
    profile = setting.tokenizer.profile
    starts = prediction_times(events, task, profile)
    if starts.is_empty():
        raise InputError(f"Task `{task.name}` never starts for this patient; choose another --subject or --task.")
    if (stay or 1) > starts.height:
        raise InputError(f"Task `{task.name}` starts {starts.height} time(s) for this patient; lower --stay.")
    began = starts["prediction_time"][(stay or 0) - 1]
    later = events.filter(TIME >= began)
    stops = later.filter(selector([*task.stop, "@death"], profile), TIME > began)["time"].head(1)
    ends = [*stops, *([began + task.within] if task.within and task.start else [])]
    during = later.filter(TIME <= min(ends)) if ends else later
    times = pl.concat([pl.Series("prediction_time", [began]), during["time"]]).unique().sort()
    chosen = np.unique(np.linspace(0, len(times) - 1, _POINTS).round().astype(int))
    return times.gather(chosen).to_frame().with_columns(subject_id=pl.lit(events["subject_id"][0], pl.Int64))


def _open_cases(events: pl.DataFrame, times: pl.DataFrame, task: Task, setting: Setting) -> pl.DataFrame:
    """Keep the times from the task's first opening until it closes: a risk is retired once it is settled."""
    profile = setting.tokenizer.profile
    at = with_starts(events, times, task, profile)
    at = at.with_columns(
        open=is_open(events, at, task, profile)
        & (at["start_time"] + task.after <= at["prediction_time"]).fill_null(False)
    )
    at = at.filter(pl.col("open").cum_max()).filter(pl.col("open").cum_min() & (START == START.first())).drop("open")
    return true_labels(events, at, task, profile).with_columns(known=history_sizes(events, at))


def explain(
    run: str | Path = DEFAULT_RUN,
    *,
    subject: int,
    task: TaskNames = None,
    code: Codes = None,
    within: Span = None,
    stay: int | None = None,
    data: str | Path | None = None,
    out: str | Path | None = None,
    futures: int = 100,
    seed: int = 0,
    device: str = "auto",
) -> Explanation:
    """Follow one patient's risks over a stay (from 1; by default the last), and write them as a page to `out`."""
    simulation, notes = SimulationConfig(futures, seed=seed), list[str]()
    tasks = only_risks(choose_tasks(task or (None if code else STAY_TASKS), code, None, within))
    if futures < 2 or (stay is not None and stay < 1):
        raise InputError("--futures must be at least 2, to give a band, and --stay counts from 1.")
    with open_setting(run, data, device) as setting:
        if out:
            check_destination(Path(out), setting.run, data, [], "page")
        tokenizer, events = setting.tokenizer, record_of(setting, subject)
        chosen = bool(task or code)
        questions = (
            [EncodedTask.of(t, tokenizer) for t in tasks] if chosen else possible_questions(tasks, tokenizer, notes)
        )
        times = _stay_times(events, questions[0].task, setting, stay)
        began, ended = times["prediction_time"][[0, -1]]
        cases = {question.task.name: _open_cases(events, times, question.task, setting) for question in questions}
        notes += [f"Task `{name}` is never open during this stay." for name, own in cases.items() if own.is_empty()]
        questions = [question for question in questions if cases[question.task.name].height]
        if not questions:
            raise InputError(notes[-1])
        method = futures_predictor(setting.trained, simulation, simulation.estimator_for(questions), shared=True)
        tables, courses = predict_cases(setting.cohort, questions, cases, tokenizer, method), []
        with track("Removing events", len(questions)) as update:
            for question in questions:
                risks = tables[question.task.name]
                peak = risks.sort(RISK, descending=True, maintain_order=True).head(1)
                last = risks.row(-1, named=True)
                happened = (
                    last["outcome_time"] if last["outcome_time"] == ended or not question.task.recurring else None
                )
                influences = influences_on(setting, question, events, peak, simulation)
                shown = risks.select(PREDICTION_TIME, RISK, "low", "high", "expected_hours", "futures", "unfinished")
                courses.append(RiskTrajectory(question.task, shown, happened, peak["prediction_time"][0], influences))
                update(len(courses))
        explanation = Explanation(subject, began, ended, courses, notes, setting.demo)
    if out:
        write_risk_page(Path(out), explanation)
    return explanation

"""One patient's risks over a stay, and the past events that they hang on (ARES; Renc et al., 2025).

An event's effect is the change in risk when it is taken out of the history and the futures are sampled again with the
same random numbers. That is an association which the model has learnt, not what acting on the event would do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.cohort.histories import WHEN, histories, history_sizes
from synthehr.cohort.profile import has_role
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, VALUE
from synthehr.errors import InputError
from synthehr.predict.answering import answer_cases, by_futures
from synthehr.predict.estimates import RISK, mean_and_error
from synthehr.predict.futures import MOST_FUTURES, Simulation, keys_of, simulate, start_column
from synthehr.predict.history import encode_histories
from synthehr.predict.labels import START, is_open, prediction_times, true_labels, with_starts
from synthehr.predict.output import check_destination
from synthehr.predict.question import Question
from synthehr.predict.setting import Codes, Setting, Span, TaskNames, choose_tasks, open_setting, possible_questions
from synthehr.predict.stay import Course, Explanation
from synthehr.predict.task import Task, selector
from synthehr.progress import track
from synthehr.report.risk import write_risk_page
from synthehr.run import DEFAULT_RUN

STAY_TASKS = ("hospital-mortality", "icu-admission", "prolonged-stay", "composite")
_POINTS, _REMOVED, _LISTED = 24, 48, 8
_CLOSER_LOOK = 4  # times the futures
_LEAST_EFFECT = 0.0005


def _record(setting: Setting, subject: int) -> pl.DataFrame:
    if not -(2**63) <= subject < 2**63 or not len(cohort := setting.cohort.only([subject])):
        raise InputError("The data has no such subject_id.")
    return cohort.frame()


def _probabilities(tasks: Sequence[Task]) -> Sequence[Task]:
    for task in tasks:
        if task.answer != "probability":
            raise InputError(f"Task `{task.name}` asks for a {task.answer}; only a risk can be explained.")
    return tasks


def _effects(
    setting: Setting,
    question: Question,
    events: pl.DataFrame,
    case: pl.DataFrame,
    removals: Sequence[pl.Expr],
    simulation: Simulation,
) -> pl.DataFrame:
    """Return the risk at one case's time with the whole history, and without what each expression selects."""
    whole = histories(events, case, setting.tokenizer.profile)
    variants = [whole, *(whole.filter(~removal.fill_null(False)) for removal in removals)]
    known = pl.concat(variant.with_columns(subject_id=pl.lit(n, pl.Int64)) for n, variant in enumerate(variants))
    at = pl.concat([case.select(ID, WHEN, START.alias(start_column(question)))] * len(variants))
    keys = keys_of(simulation.seed, at["subject_id"].to_numpy())
    prompts = encode_histories(known, at, setting.tokenizer)
    (drawn,) = simulate(setting.trained, [question], prompts, keys, simulation, "reach")
    risks, (effect, error, z) = drawn.values.mean(1).clip(0, 1), mean_and_error(drawn.values[0] - drawn.values[1:])
    columns = {"risk_without": risks[1:], "effect": effect}
    removed = [whole.height - variant.height for variant in variants[1:]]
    return pl.DataFrame(
        {"events": removed, **columns, "low": effect - z * error, "high": effect + z * error}
    ).with_columns(pl.lit(risks[0]).alias("risk"))


def _influences(
    setting: Setting, question: Question, events: pl.DataFrame, case: pl.DataFrame, simulation: Simulation
) -> pl.DataFrame:
    """Take out each code in turn. One of many repeats seldom matters, so a code's events go together."""
    tokenizer, profile = setting.tokenizer, setting.tokenizer.profile
    ends = [f"@{name}.end" for name in profile.stays]
    frame = has_role(profile.birth) | selector([*question.task.start, *ends], profile)
    past = events.filter(TIME <= case["prediction_time"][0], ~frame, CODE.is_in(tokenizer.names))
    codes = past.group_by(CODE).agg(latest=TIME.last(), value=VALUE.last(), repeats=pl.len())
    # With too many to try, keep the most recent and those that came once, such as diagnoses.
    turn = pl.col("latest").rank("ordinal", descending=True).over(pl.col("repeats") == 1)
    codes = codes.sort(CODE).sort(turn, CODE).head(_REMOVED).drop("repeats")

    def ranked(codes: pl.DataFrame, simulation: Simulation) -> pl.DataFrame:
        effects = _effects(setting, question, events, case, [CODE == code for code in codes["code"]], simulation)
        table = codes.hstack(effects).filter(pl.col("effect").abs() >= _LEAST_EFFECT)
        return table.sort(pl.col("effect").abs(), descending=True, maintain_order=True)

    # The largest of many noisy effects are too large, so the shortlist is measured again with new random numbers.
    shortlist = ranked(codes, simulation).head(_LISTED).select(codes.columns)
    again = Simulation(min(_CLOSER_LOOK * simulation.futures, MOST_FUTURES), seed=simulation.seed + 1)
    described = CODE.replace_strict(setting.cohort.descriptions(), default=None, return_dtype=pl.String)
    return ranked(shortlist, again).with_columns(description=described)


def _stay_times(events: pl.DataFrame, task: Task, setting: Setting, stay: int | None) -> pl.DataFrame:
    """Return instants spread over one stay: from a start of the task to its stop or horizon, or the record's end."""
    profile = setting.tokenizer.profile
    starts = prediction_times(events, task, profile)
    if starts.is_empty() or not 1 <= (stay or 1) <= starts.height:
        raise InputError(f"This patient has {starts.height} start(s) of task `{task.name}`; check --stay and --task.")
    began = starts["prediction_time"][(stay or 0) - 1]
    later = events.filter(TIME >= began)
    stops = later.filter(selector([*task.stop, "@death"], profile), TIME > began)["time"].head(1)
    ends = [*stops, *([began + task.within] if task.within and task.start else [])]
    times = (
        pl.concat([pl.Series([began]), (later.filter(TIME <= min(ends)) if ends else later)["time"]]).unique().sort()
    )
    chosen = np.unique(np.linspace(0, len(times) - 1, _POINTS).round().astype(int))
    return (
        times.gather(chosen)
        .to_frame("prediction_time")
        .with_columns(subject_id=pl.lit(events["subject_id"][0], pl.Int64))
    )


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
    simulation, notes = Simulation(futures, seed=seed), list[str]()
    tasks = _probabilities(choose_tasks(task or (None if code else STAY_TASKS), code, None, within))
    if futures < 2 or (stay is not None and stay < 1):
        raise InputError("--futures must be at least 2, to give a band, and --stay counts from 1.")
    with open_setting(run, data, device) as setting:
        if out:
            check_destination(Path(out), setting.run, data, [], "page")
        tokenizer, events = setting.tokenizer, _record(setting, subject)
        chosen = bool(task or code)
        questions = (
            [Question.of(t, tokenizer) for t in tasks] if chosen else possible_questions(tasks, tokenizer, notes)
        )
        times = _stay_times(events, questions[0].task, setting, stay)
        began, ended = times["prediction_time"][[0, -1]]
        cases = {question.task.name: _open_cases(events, times, question.task, setting) for question in questions}
        notes += [f"Task `{name}` is never open during this stay." for name, own in cases.items() if own.is_empty()]
        questions = [question for question in questions if cases[question.task.name].height]
        if not questions:
            raise InputError(notes[-1])
        method = by_futures(setting.trained, simulation, simulation.estimator_for(questions), shared=True)
        tables, courses = answer_cases(setting.cohort, questions, cases, tokenizer, method), []
        with track("Removing events", len(questions)) as update:
            for question in questions:
                risks = tables[question.task.name]
                peak = risks.sort(RISK, descending=True, maintain_order=True).head(1)
                last = risks.row(-1, named=True)
                happened = (
                    last["outcome_time"] if last["outcome_time"] == ended or not question.task.recurring else None
                )
                influences = _influences(setting, question, events, peak, simulation)
                shown = risks.select(WHEN, RISK, "low", "high", "expected_hours", "futures", "unfinished")
                courses.append(Course(question.task, shown, happened, peak["prediction_time"][0], influences))
                update(len(courses))
        explanation = Explanation(subject, began, ended, courses, notes, setting.run.manifest()["demo"] and not data)
    if out:
        write_risk_page(Path(out), explanation)
    return explanation


@dataclass(frozen=True)
class WhatIf:
    """How the model's risk differs without some events. This is an association, not the effect of an action."""

    events: int  # taken out
    risk: float
    risk_without: float
    effect: float  # risk minus risk_without, with its 95% interval
    low: float
    high: float


def what_if(
    run: str | Path = DEFAULT_RUN,
    *,
    subject: int,
    at: datetime,
    without: str | Sequence[str] | pl.Expr,
    task: str | Path | Task | None = None,
    code: Codes = None,
    within: Span = None,
    data: str | Path | None = None,
    futures: int = 400,
    seed: int = 0,
    device: str = "auto",
) -> WhatIf:
    """Compare the risk at one time with what it is if some past events were absent.

    `without` gives codes, or a polars expression over time, code and numeric_value that selects single events.
    """
    tasks, simulation = _probabilities(choose_tasks(task, code, None, within)), Simulation(futures, seed=seed)
    with open_setting(run, data, device) as setting:
        profile, events = setting.tokenizer.profile, _record(setting, subject)
        question, time = (
            Question.of(tasks[0], setting.tokenizer),
            at.astimezone(UTC).replace(tzinfo=None) if at.tzinfo else at,
        )
        case = pl.DataFrame({"subject_id": [subject], "prediction_time": pl.Series([time], dtype=SCHEMA["time"])})
        case = with_starts(events, case, question.task, profile).with_columns(START.fill_null(WHEN))
        if not is_open(events, case, question.task, profile)[0]:
            raise InputError(f"Task `{question.task.name}` is already settled at that time; choose an earlier one.")
        removal = (
            without
            if isinstance(without, pl.Expr)
            else selector([without] if isinstance(without, str) else without, profile)
        )
        found = WhatIf(**_effects(setting, question, events, case, [removal], simulation).row(0, named=True))
    if not found.events:
        raise InputError("`without` selects no event up to that time.")
    return found

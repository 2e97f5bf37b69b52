"""Compare one patient's risk with what it would be without some past events."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import SCHEMA
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.predict.context import open_context
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.futures import SimulationConfig
from synthehr.predict.labels import START, is_at_risk, with_start_times
from synthehr.predict.occlusion import removal_effects, require_risk_tasks
from synthehr.predict.task import Task, event_selector
from synthehr.predict.task_selection import CodeOption, DurationOption, choose_tasks


@dataclass(frozen=True)
class WhatIf:
    """How the model's risk differs without some events. This is an association, not the effect of an action."""

    events: int  # taken out
    risk: float
    risk_without: float
    effect: float  # risk minus risk_without, with its 95% interval
    low: float
    high: float


def _case_at(events: pl.DataFrame, subject: int, time: datetime, task: Task, profile: Profile) -> pl.DataFrame:
    """Return the one-row case for a subject at a time, or raise an InputError if they are no longer at risk."""
    if time.tzinfo:
        time = time.astimezone(UTC).replace(tzinfo=None)
    case = pl.DataFrame({"subject_id": [subject], "prediction_time": pl.Series([time], dtype=SCHEMA["time"])})
    case = with_start_times(events, case, task, profile).with_columns(START.fill_null(PREDICTION_TIME))
    if not is_at_risk(events, case, task, profile)[0]:
        raise InputError(f"Task `{task.name}` is already decided at that time; choose an earlier one.")
    return case


def _removal_selector(without: str | Sequence[str] | pl.Expr, profile: Profile) -> pl.Expr:
    if isinstance(without, pl.Expr):
        return without
    return event_selector([without] if isinstance(without, str) else without, profile)


def what_if(
    run: str | Path = DEFAULT_RUN,
    *,
    subject: int,
    at: datetime,
    without: str | Sequence[str] | pl.Expr,
    task: str | Path | Task | None = None,
    code: CodeOption = None,
    within: DurationOption = None,
    data: str | Path | None = None,
    futures: int = 400,
    seed: int = 0,
    device: str = "auto",
) -> WhatIf:
    """Compare the risk at one time with what it is if some past events were absent.

    `without` gives codes, or a polars expression over time, code and numeric_value that selects single events.
    """
    tasks = choose_tasks(task, code, None, within)
    require_risk_tasks(tasks)
    simulation = SimulationConfig(futures, seed=seed)
    with open_context(run, data, device) as context:
        profile = context.tokenizer.profile
        events = context.events_of(subject)
        encoded = EncodedTask.of(tasks[0], context.tokenizer)
        case = _case_at(events, subject, at, encoded.task, profile)
        removal = _removal_selector(without, profile)
        effects = removal_effects(context.checkpoint, encoded, events, case, [removal], simulation)
    result = WhatIf(**effects.row(0, named=True))
    if not result.events:
        raise InputError("`without` selects no event up to that time.")
    return result

"""`what_if`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.read import SCHEMA
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.futures import SimulationConfig
from synthehr.predict.labels import START, is_open, with_starts
from synthehr.predict.occlusion import _effects, only_risks, record_of
from synthehr.predict.task import Task, selector
from synthehr.predict.task_selection import Codes, Span, choose_tasks, open_setting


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
    tasks, simulation = only_risks(choose_tasks(task, code, None, within)), SimulationConfig(futures, seed=seed)
    with open_setting(run, data, device) as setting:
        profile, events = setting.tokenizer.profile, record_of(setting, subject)
        question = EncodedTask.of(tasks[0], setting.tokenizer)
        time = at.astimezone(UTC).replace(tzinfo=None) if at.tzinfo else at
        case = pl.DataFrame({"subject_id": [subject], "prediction_time": pl.Series([time], dtype=SCHEMA["time"])})
        case = with_starts(events, case, question.task, profile).with_columns(START.fill_null(PREDICTION_TIME))
        if not is_open(events, case, question.task, profile)[0]:
            raise InputError(f"Task `{question.task.name}` is already settled at that time; choose an earlier one.")
        without = [without] if isinstance(without, str) else without
        removal = without if isinstance(without, pl.Expr) else selector(without, profile)
        found = WhatIf(**_effects(setting, question, events, case, [removal], simulation).row(0, named=True))
    if not found.events:
        raise InputError("`without` selects no event up to that time.")
    return found

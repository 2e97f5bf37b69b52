"""Find a task's prediction times in patients' records, and the true answer at each.

`events` is always one of `Cohort.batches`: whole, sorted patients. `at` has a row for each prediction, with subject_id
and prediction_time.
"""

from typing import Literal

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import CODE, ID, TIME, VALUE
from synthehr.cohort.strata import record_starts
from synthehr.conventions import DAY
from synthehr.predict.task import Task, matching_codes

START = pl.col("start_time")  # of the event that a prediction is counted from, such as the admission


def _timed_events(events: pl.DataFrame, names: tuple[str, ...], profile: Profile) -> pl.DataFrame:
    """Keep the events that have a time and match any of these codes or roles."""
    codes = events["code"].unique()
    wanted = codes.filter(matching_codes(names, codes, profile))
    return events.filter(CODE.is_in(wanted.implode()) & TIME.is_not_null())


def _with_nearest_event(
    at: pl.DataFrame,
    events: pl.DataFrame,
    name: str,
    direction: Literal["forward", "backward"],
    columns: tuple[str, ...] = (),
) -> pl.DataFrame:
    """Add the time of the subject's nearest event as the column `name`, with that event's other `columns`.

    Forward finds the first event after the prediction time, and backward the last one up to and including it.
    """
    first_of_instant = events.unique(["subject_id", "time"], keep="first", maintain_order=True)
    joined = (
        at.with_row_index("position")
        .sort(ID, PREDICTION_TIME)
        .join_asof(
            first_of_instant.select(ID, TIME.alias(name), *columns),
            left_on="prediction_time",
            right_on=name,
            by="subject_id",
            strategy=direction,
            allow_exact_matches=direction == "backward",
            coalesce=False,
            check_sortedness=False,
        )
    )
    return joined.sort("position").drop("position")


def _start_events(events: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Return subject_id and time for each start of the task, or for each record's start if the task names none."""
    if task.start:
        return _timed_events(events, task.start, profile).select(ID, TIME).unique(maintain_order=True)
    return record_starts(events, profile).select(ID, time="start").drop_nulls()


def with_start_times(events: pl.DataFrame, at: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Add start_time to given prediction times: the task's latest start by then, or null."""
    return _with_nearest_event(at, _start_events(events, task, profile), "start_time", "backward")


def is_at_risk(events: pl.DataFrame, at: pl.DataFrame, task: Task, profile: Profile) -> pl.Series:
    """Mark the rows of `at` whose outcome is still to be decided at the prediction time.

    The patient must be alive, with no stop since start_time and, unless the task is recurring, no outcome.
    """
    deciding_events = {"death": ("@death",), "stop": task.stop, "outcome": () if task.recurring else task.outcome}
    for name, names in deciding_events.items():
        at = _with_nearest_event(at, _timed_events(events, names, profile), name, "backward")
    decided = pl.col("death").is_not_null() | (pl.col("stop") > START) | (pl.col("outcome") >= START)
    if task.longer_than:
        decided |= START + task.longer_than < PREDICTION_TIME
    return at.select(~decided.fill_null(False)).to_series()


def prediction_times(events: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Return subject_id, prediction_time and start_time for each start of the task where the patient is at risk.

    No event after a prediction time has a say in whether it is chosen.
    """
    at = _start_events(events, task, profile).select(ID, prediction_time=TIME + task.after, start_time=TIME)
    return at.filter(is_at_risk(events, at, task, profile))


def _follow_up(events: pl.DataFrame, at: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Return, for each row of `at`, the times of the next `outcome`, `stop` and `unless` event, and of `record_end`.

    `code` and `numeric_value` are those of the outcome.
    """
    outcomes = _timed_events(events, task.outcome, profile)
    if task.predicts_value:
        outcomes = outcomes.filter(VALUE.is_not_null())
    table = _with_nearest_event(
        at.select(ID, PREDICTION_TIME, START), outcomes, "outcome", "forward", ("code", "numeric_value")
    )
    table = _with_nearest_event(table, _timed_events(events, task.stop, profile), "stop", "forward")
    table = _with_nearest_event(table, _timed_events(events, task.unless, profile), "unless", "forward")
    record_ends = events.group_by(ID).agg(record_end=TIME.max())
    return table.join(record_ends, on="subject_id", how="left", maintain_order="left")


def true_labels(events: pl.DataFrame, at: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Add the true answer (`task.column`), `outcome_time` and `censored` to rows of `prediction_times`.

    A row is censored if its record ends while the patient is still at risk. With a horizon the answer is then "not
    recorded", which is False; a task that waits for a stop has no answer, which is null.
    """
    outcome, stop, unless, record_end = map(pl.col, ("outcome", "stop", "unless", "record_end"))

    # A null time is an event that never comes, so whatever is compared with it comes first.
    window_end = pl.min_horizontal(stop, PREDICTION_TIME + task.within) if task.within else stop
    in_window = (outcome <= window_end).fill_null(True) & (outcome < unless).fill_null(True)
    outcome_time: pl.Expr = pl.when(in_window).then(outcome)
    if task.longer_than:
        prolonged_at = START + task.longer_than
        is_prolonged = prolonged_at < pl.min_horizontal(window_end, record_end)
        outcome_time = pl.min_horizontal(outcome_time, pl.when(is_prolonged).then(prolonged_at))
    happened = outcome_time.is_not_null()
    censored = ~happened & (record_end < window_end).fill_null(True) & unless.is_null()

    if task.answer == "probability":
        label = happened if task.within else pl.when(~censored).then(happened)
    elif task.answer == "class":
        label = pl.when(happened).then(CODE)
    else:
        days = (outcome - START).dt.total_microseconds() / (DAY * 1e6)
        label = pl.when(happened).then(VALUE if task.predicts_value else days).cast(pl.Float32)

    follow_up = _follow_up(events, at, task, profile)
    return at.with_columns(follow_up.select(label.alias(task.column), outcome_time=outcome_time, censored=censored))


def task_labels(events: pl.DataFrame, task: Task, profile: Profile) -> pl.DataFrame:
    """Return every prediction time of the task with its true answer."""
    return true_labels(events, prediction_times(events, task, profile), task, profile)

"""A prediction task, as data: where prediction starts, what the outcome is, and what ends the wait for it."""

import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

import polars as pl
from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, ValidationError, model_validator

from synthehr.cohort.histories import records_death
from synthehr.cohort.profile import Profile, has_role, is_code
from synthehr.configuration import as_input_error, read_toml
from synthehr.durations import parse_duration
from synthehr.errors import InputError

SHIPPED = Path(__file__).parent / "tasks"


def _signed_duration(text: object) -> timedelta:
    if isinstance(text, timedelta):
        return text
    text = str(text)
    try:
        return -parse_duration(text[1:]) if text.startswith("-") else parse_duration(text)
    except InputError as error:
        raise ValueError(str(error).removesuffix(".")) from error  # so that pydantic adds the key


Duration = Annotated[timedelta, BeforeValidator(_signed_duration)]
Events = Annotated[  # codes, and roles of the profile such as @death or @icu.start
    tuple[Annotated[str, StringConstraints(min_length=1)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class Task(BaseModel):
    """The outcome counts if it comes after the prediction time, and no later than a stop or the horizon."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    name: str
    description: str = ""
    answer: Literal["probability", "class", "number"] = "probability"
    start: Events = ()  # one prediction for each such event; without any, one for the record's start
    after: Duration = timedelta(0)  # from the start to the prediction time
    outcome: Events = ()
    stop: Events = ()
    within: Duration | None = None  # the horizon, from the prediction time
    longer_than: Duration | None = None  # having met no stop this long after the start is an outcome too
    unless: Events = ()  # a class or number is undefined if one of these comes first, or at the same instant
    measure: Literal["value", "days"] = "value"  # a number is the outcome's value, or the days from the start to it
    recurring: bool = False  # predict even where the outcome has already happened since the start

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        yes_or_no = self.answer == "probability"
        rules = {
            "a task needs an `outcome` or `longer_than`": self.outcome or self.longer_than,
            "a probability needs a `stop` or `within`": not yes_or_no or self.stop or self.within is not None,
            "`within` and `longer_than` must be above zero": all(
                span is None or span > timedelta(0) for span in (self.within, self.longer_than)
            ),
            "`longer_than` needs a probability with a `stop`": not self.longer_than or (yes_or_no and self.stop),
            "`unless` is for a class or number; use `stop`": not (yes_or_no and self.unless),
            "`measure` is for a number": self.measure == "value" or self.answer == "number",
        }
        if broken := [rule for rule, kept in rules.items() if not kept]:
            raise ValueError(broken[0])
        return self

    @property
    def column(self) -> str:
        """The MEDS label column that holds this task's true answer."""
        return {"probability": "boolean_value", "class": "categorical_value", "number": "float_value"}[self.answer]


def roles(profile: Profile) -> dict[str, pl.Expr]:
    stays = {f"@{name}.{side}": has_role(pattern) for name, stay in profile.stays.items() for side, pattern in stay}
    return {"@death": records_death(profile), "@drg": has_role(profile.drg), "@sofa": has_role(profile.sofa), **stays}


def selector(events: Sequence[str], profile: Profile) -> pl.Expr:
    """Select the rows whose `code` is one of a task's codes or roles."""
    known = roles(profile)
    wanted = [name for name in events if re.fullmatch(r"@[\w.]+", name)]
    if unknown := [name for name in wanted if name not in known]:
        raise InputError(f"`{unknown[0]}` is no role of the profile; the roles are {', '.join(known)}.")
    return pl.any_horizontal(is_code(*(name for name in events if name not in wanted)), *map(known.__getitem__, wanted))


def select_codes(events: Sequence[str], codes: Sequence[str] | pl.Series, profile: Profile) -> pl.Series:
    """Mark which of `codes` a task's codes and roles stand for."""
    return pl.DataFrame({"code": codes}, {"code": pl.String}).with_columns(is_it=selector(events, profile))["is_it"]


def lacking(task: Task, codes: Sequence[str], profile: Profile) -> str | None:
    """Name the first part of the task that none of `codes` can play."""
    for part in ("start", "outcome", "stop"):
        events = getattr(task, part)
        needed = events and not (part == "stop" and task.within and not task.longer_than)
        if needed and not select_codes(events, codes, profile).any():
            return f"{part} ({', '.join(events)})"
    return None


def shipped_tasks() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def load_task(task: str | Path | Task) -> Task:
    """Return a shipped task by name, or read a task's file."""
    if isinstance(task, Task):
        return task
    path = SHIPPED / f"{task}.toml" if task in shipped_tasks() else Path(task)
    if not path.is_file():
        raise InputError(f"`{task}` is neither a file nor a shipped task: {', '.join(shipped_tasks())}.")
    try:
        return Task.model_validate({"name": path.stem} | read_toml(path))
    except ValidationError as error:
        raise as_input_error(error, path) from error


def code_task(
    codes: str | Sequence[str], after: str | timedelta = timedelta(0), within: str | timedelta | None = None
) -> Task:
    """Ask whether any of these codes is recorded within a horizon. Without one, the rest of the record counts."""
    codes = [codes] if isinstance(codes, str) else list(codes)
    settings = {"outcome": codes, "after": parse_duration(after), "within": "200y" if within is None else within}
    try:
        return Task.model_validate({"name": " or ".join(codes), "recurring": True, **settings})
    except ValidationError as error:
        raise as_input_error(error, "--code and --within") from error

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

_SHIPPED_FOLDER = Path(__file__).parent / "tasks"
_LABEL_COLUMNS = {"probability": "boolean_value", "class": "categorical_value", "number": "float_value"}
_REST_OF_RECORD = "200y"  # the longest horizon that can be written


def _parse_signed_duration(text: object) -> timedelta:
    """Read a length of time that may be negative, such as -1m, as a pydantic validator."""
    if isinstance(text, timedelta):
        return text
    text = str(text)
    try:
        return -parse_duration(text[1:]) if text.startswith("-") else parse_duration(text)
    except InputError as error:
        raise ValueError(str(error).removesuffix(".")) from error  # so that pydantic adds the key


Duration = Annotated[timedelta, BeforeValidator(_parse_signed_duration)]
EventNames = Annotated[  # codes, and roles of the profile such as @death or @icu.start
    tuple[Annotated[str, StringConstraints(min_length=1)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class Task(BaseModel):
    """The definition of a prediction task, as its TOML file gives it.

    The outcome counts if it comes after the prediction time, and no later than a stop or the horizon.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")
    name: str
    description: str = ""
    answer: Literal["probability", "class", "number"] = "probability"
    start: EventNames = ()  # one prediction for each such event; without any, one for the record's start
    after: Duration = timedelta(0)  # from the start to the prediction time
    outcome: EventNames = ()
    stop: EventNames = ()  # the first of these ends the wait for the outcome
    within: Duration | None = None  # the horizon, from the prediction time
    longer_than: Duration | None = None  # having met no stop this long after the start is an outcome too
    unless: EventNames = ()  # a class or number is undefined if one of these comes first, or at the same instant
    measure: Literal["value", "days"] = "value"  # a number is the outcome's value, or the days from the start to it
    recurring: bool = False  # predict even where the outcome has already happened since the start

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        """Refuse fields that do not make sense together."""
        is_probability = self.answer == "probability"
        if not (self.outcome or self.longer_than):
            raise ValueError("a task needs an `outcome` or `longer_than`")
        if is_probability and not self.stop and self.within is None:
            raise ValueError("a probability needs a `stop` or `within`")
        if any(span is not None and span <= timedelta(0) for span in (self.within, self.longer_than)):
            raise ValueError("`within` and `longer_than` must be above zero")
        if self.longer_than and not (is_probability and self.stop):
            raise ValueError("`longer_than` needs a probability with a `stop`")
        if is_probability and self.unless:
            raise ValueError("`unless` is for a class or number; use `stop`")
        if self.measure != "value" and self.answer != "number":
            raise ValueError("`measure` is for a number")
        return self

    @property
    def column(self) -> str:
        """The MEDS label column that holds this task's true answer."""
        return _LABEL_COLUMNS[self.answer]

    @property
    def predicts_value(self) -> bool:
        """Whether the answer is the outcome's numeric value, so that an outcome event with no value does not count."""
        return self.answer == "number" and self.measure == "value"


def role_selectors(profile: Profile) -> dict[str, pl.Expr]:
    """Map each role that a task may name, such as @death or @icu.start, to the expression that selects its events."""
    selectors = {"@death": records_death(profile), "@drg": has_role(profile.drg), "@sofa": has_role(profile.sofa)}
    for name, stay in profile.stays.items():
        for side, pattern in stay:
            selectors[f"@{name}.{side}"] = has_role(pattern)
    return selectors


def event_selector(names: Sequence[str], profile: Profile) -> pl.Expr:
    """Return the expression that selects the rows whose `code` matches any of these codes or roles."""
    selectors = role_selectors(profile)
    roles = [name for name in names if re.fullmatch(r"@[\w.]+", name)]
    codes = [name for name in names if name not in roles]
    for role in roles:
        if role not in selectors:
            raise InputError(f"`{role}` is no role of the profile; the roles are {', '.join(selectors)}.")
    return pl.any_horizontal(is_code(*codes), *(selectors[role] for role in roles))


def matching_codes(names: Sequence[str], codes: Sequence[str] | pl.Series, profile: Profile) -> pl.Series:
    """Return a mask over `codes`, true for those that match any of the codes or roles in `names`."""
    table = pl.DataFrame({"code": codes}, {"code": pl.String})
    return table.with_columns(matches=event_selector(names, profile))["matches"]


def missing_part(task: Task, codes: Sequence[str], profile: Profile) -> str | None:
    """Describe the first of the task's start, outcome and stop that matches none of `codes`, or return None.

    A task with a horizon can do without its stop, unless it measures the time until that stop (`longer_than`).
    """
    required = {"start": task.start, "outcome": task.outcome}
    if task.longer_than or not task.within:
        required["stop"] = task.stop
    for part, names in required.items():
        if names and not matching_codes(names, codes, profile).any():
            return f"{part} ({', '.join(names)})"
    return None


def shipped_tasks() -> list[str]:
    """Return the names of the tasks that come with synthehr."""
    return sorted(path.stem for path in _SHIPPED_FOLDER.glob("*.toml"))


def load_task(task: str | Path | Task) -> Task:
    """Return a shipped task by name, or read a task's file."""
    if isinstance(task, Task):
        return task
    path = _SHIPPED_FOLDER / f"{task}.toml" if task in shipped_tasks() else Path(task)
    if not path.is_file():
        raise InputError(f"`{task}` is neither a file nor a shipped task: {', '.join(shipped_tasks())}.")
    try:
        return Task.model_validate({"name": path.stem} | read_toml(path))
    except ValidationError as error:
        raise as_input_error(error, path) from error


def code_task(
    codes: str | Sequence[str], after: str | timedelta = timedelta(0), within: str | timedelta | None = None
) -> Task:
    """Make the task "is any of these codes recorded within a horizon?", predicted `after` the record's start.

    Without `within`, the rest of the record counts.
    """
    codes = [codes] if isinstance(codes, str) else list(codes)
    fields = {
        "name": " or ".join(codes),
        "outcome": codes,
        "after": parse_duration(after),
        "within": _REST_OF_RECORD if within is None else within,
        "recurring": True,
    }
    try:
        return Task.model_validate(fields)
    except ValidationError as error:
        raise as_input_error(error, "--code and --within") from error

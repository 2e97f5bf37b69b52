"""Make a command of a function that returns a Result."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from typer import Exit, Typer

from .options import Json
from .result import Result


def changed_options(*groups: Any) -> dict[str, Any]:
    """Return the options of these groups that the user changed; the API has the same defaults for the rest."""
    values = ((field, getattr(group, field.name)) for group in groups for field in fields(group))
    return {field.name: value for field, value in values if value != field.default}


def _flat_parameters(parameters: Mapping[str, inspect.Parameter], groups: dict[str, Any]) -> list[inspect.Parameter]:
    """Return a command's parameters, with each dataclass replaced by its fields, and --json last."""
    flat = []
    for name, parameter in parameters.items():
        members = inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        flat += [member.replace(kind=inspect.Parameter.KEYWORD_ONLY) for member in members]
    return [*flat, inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Json)]


def add_command(app: Typer, function: Callable[..., Result | None]) -> None:
    """Add a function as a command that shows progress and its result. Each dataclass is a group of options."""
    parameters = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }
    flat = _flat_parameters(parameters, groups)

    def command(json: bool, **options: Any) -> None:
        from .console import show, show_progress

        for name, group in groups.items():
            options[name] = group(**{field.name: options.pop(field.name) for field in fields(group)})
        with show_progress():
            result = function(**options)
        if result:
            show(result, json)
            raise Exit(result.status.value)

    vars(command)["__signature__"] = inspect.Signature(flat)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    app.command(function.__name__.rstrip("_"), help=function.__doc__)(command)

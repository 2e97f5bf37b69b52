"""Turn a command's options into the tasks to answer."""

import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from synthehr.errors import InputError
from synthehr.predict.encoded_task import EncodedTask, unanswerable_reason
from synthehr.predict.task import Task, code_task, load_task, shipped_tasks
from synthehr.timeline.tokenizer import Tokenizer

ALL_TASKS = "all"  # as a task's name, stands for every shipped task
TaskOption = str | Path | Task | Sequence[str | Path | Task] | None
CodeOption = str | Sequence[str] | None
DurationOption = str | timedelta | None


def _as_list(task: TaskOption) -> list[str | Path | Task]:
    return [task] if isinstance(task, str | Path | Task) else list(task or ())


def asks_for_all_tasks(task: TaskOption) -> bool:
    return ALL_TASKS in _as_list(task)


def _validate_file_names(tasks: Sequence[Task]) -> None:
    """Refuse several tasks unless their names can serve as distinct file names, whatever the case."""
    file_names = {task.name.casefold() for task in tasks if re.fullmatch(r"\w[\w -]*", task.name)}
    if len(tasks) > 1 and len(file_names) < len(tasks):
        raise InputError("Each task names a file, so each needs its own `name`, of letters, digits and hyphens.")


def choose_tasks(task: TaskOption, code: CodeOption, after: DurationOption, within: DurationOption) -> list[Task]:
    """Return the named tasks, or the one that --code, --after and --within spell out."""
    if bool(task) == bool(code):
        raise InputError("Say what to predict, with either --task, or --code and --within.")
    if code:
        if within is None:
            raise InputError("--code needs a horizon, such as --within 30d.")
        return [code_task(code, after or timedelta(0), within)]
    if after is not None or within is not None:
        raise InputError("A task has its own start and horizon; --after and --within go with --code.")

    names: list[str | Path | Task] = []
    for name in _as_list(task):
        names += shipped_tasks() if name == ALL_TASKS else [name]
    tasks = list(dict.fromkeys(map(load_task, names)))  # without repeats, in order
    _validate_file_names(tasks)
    return tasks


def encode_tasks(
    tasks: Sequence[Task], tokenizer: Tokenizer, notes: list[str], *, skip_unanswerable: bool
) -> list[EncodedTask]:
    """Encode the tasks. One whose codes the vocabulary lacks is refused, or else skipped with a line in `notes`."""
    if skip_unanswerable:
        reasons = [unanswerable_reason(task, tokenizer) for task in tasks]
        if all(reasons):
            raise InputError("The data lacks the codes for every task; use --code, or train with a --profile.")
        notes.extend(reason for reason in reasons if reason)
        tasks = [task for task, reason in zip(tasks, reasons, strict=True) if not reason]
    return [EncodedTask.of(task, tokenizer) for task in tasks]

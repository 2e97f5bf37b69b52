"""What every kind of prediction starts from: a trained run, the records to read, and the tasks."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.read import Cohort, open_cohort
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint, load_checkpoint
from synthehr.model.device import pick_device
from synthehr.predict.encoded_task import EncodedTask, unanswerable_reason
from synthehr.predict.task import Task, code_task, load_task, shipped_tasks
from synthehr.run.folder import Run, open_run
from synthehr.timeline.tokenizer import Tokenizer

ALL_TASKS = "all"
TaskNames = str | Path | Task | Sequence[str | Path | Task] | None
Codes = str | Sequence[str] | None
Span = str | timedelta | None


@dataclass(frozen=True)
class Setting:
    run: Run
    trained: Checkpoint
    real: Cohort
    cohort: Cohort  # whose histories are read

    @property
    def tokenizer(self) -> Tokenizer:
        return self.trained.tokenizer

    @property
    def demo(self) -> bool:
        """Whether no real patient is involved: other data may be real, whatever the model learnt from."""
        return self.run.manifest().demo and self.cohort.root == self.real.root


@contextmanager
def open_setting(run: str | Path, data: str | Path | None, device: str) -> Iterator[Setting]:
    chosen = pick_device(device)
    with open_run(run) as opened:
        if not opened.manifest().model:
            raise InputError(f"{opened.path} has no model; train one with `synthehr train --data MEDS`.")
        real = opened.cohort()
        cohort = screened(open_cohort(data), opened.manifest().screening) if data else real
        yield Setting(opened, load_checkpoint(opened.model, chosen), real, cohort)


def listed(task: TaskNames) -> list[str | Path | Task]:
    return [task] if isinstance(task, str | Path | Task) else list(task or ())


def choose_tasks(task: TaskNames, code: Codes, after: Span, within: Span) -> list[Task]:
    """Return the named tasks, or the one that --code, --after and --within spell out."""
    if bool(task) == bool(code):
        raise InputError("Say what to predict, with either --task, or --code and --within.")
    if code:
        if within is None:
            raise InputError("--code needs a horizon, such as --within 30d.")
        return [code_task(code, after or timedelta(0), within)]
    if after is not None or within is not None:
        raise InputError("A task has its own start and horizon; --after and --within go with --code.")
    names = [name for given in listed(task) for name in (shipped_tasks() if given == ALL_TASKS else [given])]
    tasks = list(dict.fromkeys(map(load_task, names)))
    usable = {own.name.casefold() for own in tasks if re.fullmatch(r"\w[\w -]*", own.name)}
    if len(tasks) > max(1, len(usable)):
        raise InputError("Each task names a file, so each needs its own `name`, of letters, digits and hyphens.")
    return tasks


def possible_questions(tasks: Sequence[Task], tokenizer: Tokenizer, notes: list[str]) -> list[EncodedTask]:
    """Skip the tasks whose codes the data lacks, saying so in `notes`."""
    reasons = [unanswerable_reason(task, tokenizer) for task in tasks]
    if all(reasons):
        raise InputError("The data lacks the codes for every task; use --code, or train with a --profile.")
    notes.extend(filter(None, reasons))
    return [EncodedTask.of(task, tokenizer) for task, reason in zip(tasks, reasons, strict=True) if not reason]

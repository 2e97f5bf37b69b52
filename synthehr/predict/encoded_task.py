"""A task in a model's own terms: which codes of the vocabulary play which part."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.predict.task import Task, lacking, select_codes
from synthehr.timeline.tokenizer import Tokenizer


def code_mask(events: Sequence[str], tokenizer: Tokenizer) -> np.ndarray:
    """Mark the timed codes that a task's codes and roles stand for."""
    return select_codes(events, tokenizer.names, tokenizer.profile).to_numpy() & tokenizer.of_kind("event")


def unanswerable_reason(task: Task, tokenizer: Tokenizer) -> str | None:
    """Say why a model with this vocabulary cannot answer the task, if it cannot."""
    timed = [entry.name for entry in tokenizer.entries if entry.kind == "event"]
    part = lacking(task, timed, tokenizer.profile)
    if not part and task.answer == "number" and task.measure == "value":
        valued = [entry.name for entry in tokenizer.entries if entry.kind == "event" and entry.bins]
        part = None if select_codes(task.outcome, valued, tokenizer.profile).any() else "outcome, with a value,"
    return part and (
        f"The data lacks the codes for task `{task.name}`: no timed code that {MIN_PEOPLE} training people have is "
        f"its {part}."
    )


@dataclass(frozen=True)
class EncodedTask:
    task: Task
    outcome: np.ndarray  # [codes]
    stop: np.ndarray
    unless: np.ndarray

    @classmethod
    def of(cls, task: Task, tokenizer: Tokenizer) -> "EncodedTask":
        if reason := unanswerable_reason(task, tokenizer):
            raise InputError(f"{reason} Check the spelling, or the run's --profile.")
        for code in task.outcome:
            if task.recurring and not code_mask([code], tokenizer).any():  # one misspelt code among several
                raise InputError(
                    f"`{code}` is no timed code that {MIN_PEOPLE} training people have; check its spelling."
                )
        return cls(task, *(code_mask(events, tokenizer) for events in (task.outcome, task.stop, task.unless)))

    @property
    def answers(self) -> np.ndarray:
        """Return [codes, sets]: the outcome as one set of codes, or as one for each class."""
        if self.task.answer == "class":
            return np.arange(len(self.outcome))[:, None] == np.flatnonzero(self.outcome)
        return self.outcome[:, None]

"""Translate a task's codes and roles into masks over a model's vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.predict.task import Task, matching_codes, missing_part
from synthehr.timeline.tokenizer import Tokenizer


def code_mask(names: Sequence[str], tokenizer: Tokenizer) -> np.ndarray:
    """Return a mask over the vocabulary, true for the timed codes that match any of these codes or roles."""
    return matching_codes(names, tokenizer.names, tokenizer.profile).to_numpy() & tokenizer.of_kind("event")


def unanswerable_reason(task: Task, tokenizer: Tokenizer) -> str | None:
    """Return a sentence that says why a model with this vocabulary cannot answer the task, or None if it can."""
    timed = [entry for entry in tokenizer.entries if entry.kind == "event"]
    missing = missing_part(task, [entry.name for entry in timed], tokenizer.profile)
    if not missing and task.predicts_value:
        with_values = [entry.name for entry in timed if entry.bins]
        if not matching_codes(task.outcome, with_values, tokenizer.profile).any():
            missing = "outcome, with a value,"
    if not missing:
        return None
    return (
        f"The data lacks the codes for task `{task.name}`: no timed code that {MIN_PEOPLE} training people have is "
        f"its {missing}."
    )


@dataclass(frozen=True)
class EncodedTask:
    """A task, with a [codes] mask over the vocabulary for each of its lists of events."""

    task: Task
    outcome: np.ndarray
    stop: np.ndarray
    unless: np.ndarray

    @classmethod
    def of(cls, task: Task, tokenizer: Tokenizer) -> "EncodedTask":
        """Encode the task, or raise an InputError if the vocabulary lacks its codes."""
        if reason := unanswerable_reason(task, tokenizer):
            raise InputError(f"{reason} Check the spelling, or the run's --profile.")
        if task.recurring:  # as with --code, where one of several codes may be misspelt
            for code in task.outcome:
                if not code_mask([code], tokenizer).any():
                    raise InputError(
                        f"`{code}` is no timed code that {MIN_PEOPLE} training people have; check its spelling."
                    )
        return cls(
            task,
            outcome=code_mask(task.outcome, tokenizer),
            stop=code_mask(task.stop, tokenizer),
            unless=code_mask(task.unless, tokenizer),
        )

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def start_column(self) -> str:
        """The column of `Histories.at` that holds this task's start times."""
        return f"start of {self.name}"

    @property
    def class_masks(self) -> np.ndarray:
        """[codes, classes]: a column for each outcome code of a class task, or else one column for all of them."""
        if self.task.answer == "class":
            return np.arange(len(self.outcome))[:, None] == np.flatnonzero(self.outcome)
        return self.outcome[:, None]

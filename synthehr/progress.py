"""Progress reporting. Library code calls `track`; the command line decides whether and how that is shown."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol


class ProgressUpdate(Protocol):
    def __call__(self, done: float, note: str = "") -> None:
        """Say how much of the total is done so far."""


ProgressDisplay = Callable[[str, float], AbstractContextManager[ProgressUpdate]]  # takes a description and a total


@contextmanager
def _no_display(description: str, total: float) -> Iterator[ProgressUpdate]:
    yield lambda done, note="": None


DISPLAY: ContextVar[ProgressDisplay] = ContextVar("display", default=_no_display)


def track(description: str, total: float) -> AbstractContextManager[ProgressUpdate]:
    """Open a progress bar, and yield the function that advances it. Outside `show_progress`, nothing is shown."""
    return DISPLAY.get()(description, total)

"""Let long work report its progress without knowing who is watching."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol


class ProgressUpdate(Protocol):
    def __call__(self, done: float, note: str = "") -> None:
        """Say how much of the total is done so far."""


Watcher = Callable[[str, float], AbstractContextManager[ProgressUpdate]]


@contextmanager
def _unwatched(description: str, total: float) -> Iterator[ProgressUpdate]:
    yield lambda done, note="": None


WATCHER: ContextVar[Watcher] = ContextVar("watcher", default=_unwatched)


def track(description: str, total: float) -> AbstractContextManager[ProgressUpdate]:
    """Open a progress bar, if anyone watches."""
    return WATCHER.get()(description, total)

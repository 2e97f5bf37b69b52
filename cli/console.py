"""The terminal: messages and progress on stderr, one JSON object on stdout."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from synthehr.progress import DISPLAY, ProgressUpdate

from .result import Result, Styled

console = Console(stderr=True, markup=False, highlight=False, emoji=False)  # codes may hold brackets and colons
_SECONDS_BETWEEN_LINES = 15
_DEMO = "Demo output: made from the built-in simulated hospital, with no real patients."


def say(message: str, style: str | None = None) -> None:
    console.print(message, style=style, soft_wrap=True)


def show(result: Result, as_json: bool) -> None:
    """Print a command's result. With `as_json`, its content on stdout takes the place of its tables."""
    for table in () if as_json else result.tables:
        drawn = Table(*table.columns, title=table.title, title_justify="left")
        for row in table.rows:
            drawn.add_row(*map(str, row))
        console.print(drawn)
    if result.demo:
        say(_DEMO, "yellow")
    for warning in result.warnings:
        say(warning, "yellow")
    for line in result.lines:
        if isinstance(line, Styled):
            say(line.text, line.style)
        else:
            say(line)
    for step in result.next_steps:
        say(f"Next: {step}")
    if as_json:
        print(json.dumps(result.content, default=str, allow_nan=False))


@contextmanager
def _bar(bars: Progress, description: str, total: float) -> Iterator[ProgressUpdate]:
    task = bars.add_task(description, total=total, note="")
    try:
        yield lambda done, note="": bars.update(task, completed=done, note=note)
    finally:
        bars.remove_task(task)


@contextmanager
def _lines(description: str, total: float) -> Iterator[ProgressUpdate]:
    """Report to a log file or a pipe, where a bar cannot be redrawn."""
    started = last = time.monotonic()

    def update(done: float, note: str = "") -> None:
        nonlocal last
        now = time.monotonic()
        if 0 < done < total and now - last > _SECONDS_BETWEEN_LINES:
            last = now
            left = (now - started) * (total - done) / done
            say(f"{description}: {done / total:.0%}, {left:.0f} s left. {note}".rstrip())

    yield update


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show synthehr's messages and progress on stderr within this block, as the commands do."""
    logger = logging.getLogger("synthehr")
    with ExitStack() as stack:
        stack.callback(vars(logger).update, handlers=logger.handlers, propagate=logger.propagate)
        stack.callback(logger.setLevel, logger.level)
        logger.handlers = [_Messages()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        label = TextColumn("{task.description}", markup=False)
        remark = TextColumn("{task.fields[note]}", markup=False)
        columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), remark
        bars = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False)
        if console.is_terminal:
            stack.enter_context(bars).add_task("Working", total=None, note="")  # pulses through unmeasured steps
        display = partial(_bar, bars) if console.is_terminal else _lines
        stack.callback(DISPLAY.reset, DISPLAY.set(display))
        yield

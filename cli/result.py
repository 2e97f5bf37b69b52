"""What a command hands back: its text, its JSON, what to do next and its exit status."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from synthehr.conventions import DEFAULT_RUN

if TYPE_CHECKING:
    from synthehr import Check, Verdict
    from synthehr.report.tables import Table

STYLES = {"PASS": "bold green", "FAIL": "bold red", "INCONCLUSIVE": "bold yellow"}


class Status(IntEnum):
    """The program's exit status."""

    PASS = 0  # or done
    FAIL = 1
    BAD_INPUT = 2
    INCONCLUSIVE = 3
    OUR_BUG = 70


class Styled(NamedTuple):
    text: str
    style: str


@dataclass(frozen=True)
class Result:
    """Shown in this order: tables, warnings, lines, next steps. With --json, `content` takes the tables' place."""

    content: Mapping[str, Any]
    lines: Sequence[str | Styled]  # ending with where the output is
    next_steps: Sequence[str] = ()
    tables: Sequence["Table"] = ()
    warnings: Sequence[str] = ()
    demo: bool = False
    status: Status = Status.PASS


def suggest(command: str, *arguments: object, **options: object) -> str:
    """Spell a command that can be pasted into a shell. Unset options and the default run folder are left out."""
    words = ["synthehr", *command.split(), *arguments]
    for name, value in options.items():
        if value is None or (name == "run" and value == DEFAULT_RUN):
            continue
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{name.replace('_', '-')}", each]
    return shlex.join(map(str, words))


def for_run(remedies: Iterable[str], run: Path) -> list[str]:
    """Name the run in the commands that remedies quote. A report leaves it out, since it names no path."""
    quoted = re.compile(r"(?<=`)synthehr (train|generate)")
    return [quoted.sub(lambda found: suggest(found[1], run=run), remedy) for remedy in remedies if remedy]


def deciding_checks(verdict: "Verdict", checks: Iterable["Check"]) -> list["Check"]:
    """Return the checks that brought a FAIL or an INCONCLUSIVE about. A PASS has none."""
    if verdict == "PASS":
        return []
    return [check for check in checks if check.verdict is verdict]


def verdict_lines(headline: str, verdict: "Verdict", checks: Iterable["Check"]) -> list[str | Styled]:
    """Give a verdict and, unless it is a PASS, the findings that decided it."""
    findings: dict[str, list[str]] = {}
    for check in deciding_checks(verdict, checks):
        findings.setdefault(check.finding, []).append(check.name)
    reasons = (f"- {'; '.join(names)}: {finding}" for finding, names in findings.items())
    return [Styled(headline, STYLES[verdict]), *reasons]

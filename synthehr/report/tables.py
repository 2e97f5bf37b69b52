"""Tables of text, for the terminal and the page alike, and how their figures are written."""

from dataclasses import dataclass

from synthehr.stats.bootstrap import Estimate

BLANK = "–"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]


def number(value: float | None, name: str = "") -> str:
    """Write a figure; an R² gets a fourth decimal, as it lies so near 1."""
    return BLANK if value is None else f"{value:.{4 if name.endswith('r2') else 3}f}"


def interval(estimate: Estimate | None, name: str = "") -> str:
    if not estimate:
        return BLANK
    return f"{number(estimate.value, name)} ({number(estimate.low, name)} to {number(estimate.high, name)})"


def count(value: int | None) -> str:
    return BLANK if value is None else f"{value:,}"


def percent(share: float | None) -> str:
    return BLANK if share is None else f"{share:.2%}"

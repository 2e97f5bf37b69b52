"""Tables of text, for the terminal and the page alike, and how their figures are written."""

from dataclasses import dataclass

from synthehr.stats.bootstrap import Estimate

BLANK = "–"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]


def format_number(value: float | None, name: str = "") -> str:
    """Write a figure; an R² gets a fourth decimal, as it lies so near 1."""
    decimals = 4 if name.endswith("r2") else 3
    return BLANK if value is None else f"{value:.{decimals}f}"


def format_interval(estimate: Estimate | None, name: str = "") -> str:
    if not estimate:
        return BLANK
    value, low, high = (format_number(part, name) for part in (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low} to {high})"


def format_count(value: int | None) -> str:
    return BLANK if value is None else f"{value:,}"


def format_percent(share: float | None) -> str:
    return BLANK if share is None else f"{share:.2%}"

"""The look and the layout that every page's plots share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH = 10  # inches


@contextmanager
def plain_style() -> Iterator[None]:
    """Codes are the user's text: a dollar sign starts no formula, and a letter that the font lacks is no error."""
    style: dict[Any, Any] = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 9.5, "legend.frameon": False}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    rows = -(-count // columns)
    figure = Figure((WIDTH, height * rows), layout="tight")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]

"""The look and the layout that every page's plots share."""

import math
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
    """Set the plots' style within this block.

    Codes are the user's text, so a dollar sign starts no formula, and a letter that the font lacks is no error.
    """
    style: dict[Any, Any] = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 9.5, "legend.frameon": False}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """Return a page-wide figure and its grid of `count` panels, each `height` inches high."""
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH, height * rows), layout="tight")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]

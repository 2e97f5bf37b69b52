"""A confidence interval. It has a module of its own so that `verify` can read verdicts without loading scipy."""

from typing import NamedTuple


class Interval(NamedTuple):
    """A measured value and its confidence bounds."""

    value: float
    low: float
    high: float

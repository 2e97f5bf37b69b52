"""Describe series of numbers by counts in cells that owe nothing to the data.

A value is given exactly if enough people have it. Otherwise it counts towards the finest cell of a logarithmic grid
that enough people reach, or not at all. The cells' counts are disjoint, so subtracting them tells nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from synthehr.privacy.counts import CountMechanism

CELLS_AN_OCTAVE = {1: 32, 2: 4, 3: 0.5}  # by level
EXACT, BARE, STEP = 0, -1, -2  # the other levels: a value itself, no value, and a value's precision
CELL_QUERIES = [f"cells {level}" for level in (EXACT, *CELLS_AN_OCTAVE)]
_STEPS = (1000, 100, 10, 5, *(10.0**-power for power in range(9)), 0)  # 0 stands for any finer one
_KEY = ["family", "level", "cell"]
_VALUE, _LEVEL, _CELL = pl.col("value"), pl.col("level"), pl.col("cell")
_OCTAVES = 200  # keeps a cell's number above zero, so that it can carry the value's sign

# Tables of person, family (the series' number), value (float32, or NaN for none) and amount (events).
Values = Callable[[], Iterator[pl.DataFrame]]


@dataclass(frozen=True)
class Distribution:
    bare: bool  # whether some events have no value
    cells: list[tuple[int, float, float, float]]  # level, lowest value, highest value, count
    steps: list[tuple[float, float]]  # a precision, and the count of the values that have no coarser one


def _cell(level: int) -> pl.Expr:
    value = _VALUE.cast(pl.Float64)
    if level == EXACT:
        return value + 0.0  # turns -0.0 into 0.0
    cell = ((value.abs().log(2) + _OCTAVES) * CELLS_AN_OCTAVE[level]).floor() * value.sign()
    return pl.when(value != 0).then(cell).otherwise(0.0)


def _bounds(level: int, cell: float) -> tuple[float, float]:
    if level == EXACT or not cell:
        return cell, cell
    low, high = sorted(np.sign(cell) * 2 ** ((abs(cell) + np.arange(2)) / CELLS_AN_OCTAVE[level] - _OCTAVES))
    return float(low), float(high)


def _placed(table: pl.DataFrame, chosen: list[pl.DataFrame]) -> pl.DataFrame:
    """Give each value the first of the chosen cells that holds it, or else its cell of the next level."""
    left, parts = table.filter(_VALUE.is_not_nan()), []
    for level in (EXACT, *CELLS_AN_OCTAVE)[: len(chosen) + 1]:
        left = left.with_columns(level=pl.lit(level, pl.Int8), cell=_cell(level))
        if level < len(chosen):
            parts.append(left.join(chosen[level], on=_KEY, how="semi"))
            left = left.join(chosen[level], on=_KEY, how="anti")
    return pl.concat([*parts, left]).group_by("person", *_KEY).agg(pl.col("amount").sum())


def _measured(table: pl.DataFrame, chosen: list[pl.DataFrame]) -> pl.DataFrame:
    """Return all that is counted. Precisions are families of their own, under the series' negated number."""
    value = _VALUE.cast(pl.Float64)
    keeps = (pl.when(((value / s).round() * s).cast(pl.Float32) == _VALUE).then(float(s)) for s in _STEPS[:-1])
    steps = table.filter(_VALUE.is_not_nan()).with_columns(
        -pl.col("family"), level=pl.lit(STEP, pl.Int8), cell=pl.coalesce(*keeps, 0.0), amount=pl.lit(1, pl.Int64)
    )
    bare = table.filter(_VALUE.is_nan()).with_columns(level=pl.lit(BARE, pl.Int8), cell=0.0)
    others = pl.concat([steps, bare]).group_by("person", *_KEY).agg(pl.col("amount").sum())
    return pl.concat([_placed(table, chosen), others])


def distributions(values: Values, gate: CountMechanism) -> dict[int, Distribution]:
    """Return each series that has a cell. Series are numbered from 1."""
    chosen: list[pl.DataFrame] = []
    for level, query in enumerate(CELL_QUERIES):
        left = (_placed(table, chosen).filter(_LEVEL == level).with_columns(amount=1) for table in values())
        chosen.append(gate.select(query, left).select(_KEY))
    cells = pl.concat(chosen)
    series = cells.select(pl.col("family").unique().sort())
    steps = pl.DataFrame({"level": STEP, "cell": map(float, _STEPS)}, schema_overrides={"level": pl.Int8})
    bare = series.with_columns(level=pl.lit(BARE, pl.Int8), cell=0.0)
    keys = pl.concat([cells, bare, series.select(-pl.col("family")).join(steps, how="cross")])
    counts = gate.count("values", (_measured(table, chosen) for table in values()), keys)
    # A chosen cell is known to be occupied, even if noise hides by how much.
    counts = counts.with_columns(
        pl.col("family").abs(),
        count=pl.when((_LEVEL >= EXACT) & (pl.col("count") == 0)).then(gate.floor("values") / 3).otherwise("count"),
    )
    found = {}
    for (number,), part in counts.filter(pl.col("count") > 0).group_by("family"):
        rows = part.select(_LEVEL, _CELL, pl.col("count").round(2)).sort("level", "cell").rows()
        found[number] = Distribution(
            bare=any(level == BARE for level, _, _ in rows),
            cells=[(level, *_bounds(level, cell), count) for level, cell, count in rows if level >= EXACT],
            steps=[(cell, count) for level, cell, count in rows if level == STEP],
        )
    return found

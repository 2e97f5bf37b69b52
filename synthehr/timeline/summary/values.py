"""Summarise series of numbers as histograms whose edges owe nothing to the data.

A cell here is one interval of such a histogram. A value is given exactly if enough people have it. Otherwise it counts
towards the finest cell of a logarithmic grid that enough people reach, or not at all. Each value counts towards one
cell only, so subtracting the counts of overlapping cells reveals nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from synthehr.privacy.counts import CountMechanism
from synthehr.timeline.bins import PRECISIONS

# A key's `level` says what its `cell` is. Levels 1 to 3 are ever coarser grids, with this many cells to a doubling.
CELLS_PER_OCTAVE = {1: 32, 2: 4, 3: 0.5}
_EXACT = 0  # the cell is a value itself
_NO_VALUE = -1  # the key counts events without a value
_PRECISION = -2  # the cell is a precision, and the key counts values that have no coarser one
_CELL_LEVELS = (_EXACT, *CELLS_PER_OCTAVE)
CELL_QUERIES = [f"cells {level}" for level in _CELL_LEVELS]  # the names of the queries that select each level's cells

_COUNTED_PRECISIONS = PRECISIONS[: PRECISIONS.index(1e-8) + 1]
_ANY_FINER = 0.0  # stands for every precision finer than those
_OCTAVE_OFFSET = 200  # keeps a cell's number above zero, so that it can carry the value's sign
_HIDDEN_COUNT_DIVISOR = 3  # a cell whose count is hidden is taken to hold the mechanism's floor divided by this

_KEY = ["family", "level", "cell"]
_VALUE = pl.col("value")
_LEVEL = pl.col("level")

# Each call reads the data anew, as tables of `person`, `family` (the series' number, from 1), `value` (float32, or NaN
# for none) and `amount` (how many events).
ValueTables = Callable[[], Iterator[pl.DataFrame]]


@dataclass(frozen=True)
class Distribution:
    """The histogram of one series. The fields are keys of a site's summary file."""

    bare: bool  # whether some events have no value
    cells: list[tuple[int, float, float, float]]  # level, lowest value, highest value, count
    steps: list[tuple[float, float]]  # a precision, and the count of the values that have no coarser one


def summarise_values(tables: ValueTables, mechanism: CountMechanism) -> dict[int, Distribution]:
    """Return the distribution of each series that has a cell, by the series' number.

    One query for each level selects its cells, from the values that no finer cell took. A last query counts.
    """
    selected: list[pl.DataFrame] = []  # the keys of each level's cells
    for level, query in zip(_CELL_LEVELS, CELL_QUERIES, strict=True):
        left_over = (_assign_cells(table, selected).filter(_LEVEL == level) for table in tables())
        candidates = (table.with_columns(amount=1) for table in left_over)
        selected.append(mechanism.select(query, candidates).select(_KEY))

    rows = (_rows_to_count(table, selected) for table in tables())
    counts = mechanism.count("values", rows, _keys_to_count(pl.concat(selected)))
    # A selected cell is known to be occupied, even if noise hides by how much.
    is_hidden = (_LEVEL >= _EXACT) & (pl.col("count") == 0)
    counts = counts.with_columns(
        family=pl.col("family").abs(),
        count=pl.when(is_hidden).then(mechanism.floor("values") / _HIDDEN_COUNT_DIVISOR).otherwise("count"),
    )
    by_series = counts.filter(pl.col("count") > 0).group_by("family")
    return {number: _as_distribution(series_counts) for (number,), series_counts in by_series}


def _cell_of_value(level: int) -> pl.Expr:
    """Return the cell that holds each value at this level. On a grid it has the value's sign, and zero has its own."""
    value = _VALUE.cast(pl.Float64)
    if level == _EXACT:
        return pl.when(value == 0).then(0.0).otherwise(value)  # or the cell could show one person's -0.0
    octaves = value.abs().log(2) + _OCTAVE_OFFSET
    cell = (octaves * CELLS_PER_OCTAVE[level]).floor() * value.sign()
    return pl.when(value != 0).then(cell).otherwise(0.0)


def _cell_bounds(level: int, cell: float) -> tuple[float, float]:
    """Return the lowest and the highest value of a cell; the inverse of `_cell_of_value`."""
    if level == _EXACT or cell == 0:
        return cell, cell
    octaves = (abs(cell) + np.arange(2)) / CELLS_PER_OCTAVE[level] - _OCTAVE_OFFSET
    low, high = sorted(np.sign(cell) * 2**octaves)
    return float(low), float(high)


def _assign_cells(table: pl.DataFrame, selected: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Return each person's amount in each cell, given the cells of the levels that are selected so far.

    A value goes to the finest selected cell that holds it. If none does, it goes to its cell of the next level, or of
    the last level if there is no next.
    """
    unassigned = table.filter(_VALUE.is_not_nan())
    assigned = []
    for level in _CELL_LEVELS[: len(selected) + 1]:
        unassigned = unassigned.with_columns(level=pl.lit(level, pl.Int8), cell=_cell_of_value(level))
        if level < len(selected):
            assigned.append(unassigned.join(selected[level], on=_KEY, how="semi"))
            unassigned = unassigned.join(selected[level], on=_KEY, how="anti")
    return _sum_by_person(pl.concat([*assigned, unassigned]))


def _sum_by_person(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.group_by("person", *_KEY).agg(pl.col("amount").sum())


def _precision_of_value() -> pl.Expr:
    """Return the coarsest precision that each value is a multiple of."""
    value = _VALUE.cast(pl.Float64)
    if_multiple = []
    for precision in _COUNTED_PRECISIONS:
        is_multiple = ((value / precision).round() * precision).cast(pl.Float32) == _VALUE
        if_multiple.append(pl.when(is_multiple).then(precision))
    return pl.coalesce(*if_multiple, _ANY_FINER)


def _rows_to_count(table: pl.DataFrame, selected: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Return the rows of the last query: each person's amounts in cells, at precisions, and without a value.

    A series' precisions are a family of their own, under its negated number, so that a mechanism that bounds each
    family weighs them apart from the cells. They count each of a person's distinct values once.
    """
    precisions = table.filter(_VALUE.is_not_nan()).with_columns(
        family=-pl.col("family"),
        level=pl.lit(_PRECISION, pl.Int8),
        cell=_precision_of_value(),
        amount=pl.lit(1, pl.Int64),
    )
    no_value = table.filter(_VALUE.is_nan()).with_columns(level=pl.lit(_NO_VALUE, pl.Int8), cell=0.0)
    return pl.concat([_assign_cells(table, selected), _sum_by_person(pl.concat([precisions, no_value]))])


def _keys_to_count(cells: pl.DataFrame) -> pl.DataFrame:
    """Return the keys of the last query: the selected cells, and the other keys of each series that has one."""
    series = cells.select(pl.col("family").unique().sort())
    no_value = series.with_columns(level=pl.lit(_NO_VALUE, pl.Int8), cell=0.0)
    precisions = pl.DataFrame(
        {"level": _PRECISION, "cell": [*_COUNTED_PRECISIONS, _ANY_FINER]}, schema_overrides={"level": pl.Int8}
    )
    return pl.concat([cells, no_value, series.select(-pl.col("family")).join(precisions, how="cross")])


def _as_distribution(counts: pl.DataFrame) -> Distribution:
    """Sort one series' positive counts into the fields of a Distribution."""
    rows = counts.select("level", "cell", pl.col("count").round(2)).sort("level", "cell").rows()
    return Distribution(
        bare=any(level == _NO_VALUE for level, _, _ in rows),
        cells=[(level, *_cell_bounds(level, cell), count) for level, cell, count in rows if level >= _EXACT],
        steps=[(cell, count) for level, cell, count in rows if level == _PRECISION],
    )

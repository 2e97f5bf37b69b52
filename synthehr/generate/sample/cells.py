"""Cells: the combinations of sex, decade of age, conditions and outcome by which a cohort's mix is kept.

A checkpoint stores the training set's share of each cell, and sampled headers are weighted to match those shares.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from synthehr.conventions import MIN_PEOPLE
from synthehr.model.corpus import Corpus, build_corpus
from synthehr.timeline.tokens import Timelines
from synthehr.timeline.vocab_arrays import AGE_BANDS, MAX_CONDITIONS, PENDING_BIT, SEX_BIT, VocabArrays

POOLED_CELL = -1  # stands for all the cells that are too small to be named
UNKNOWN_DECADE = AGE_BANDS
FEMALE = 1
MALE = 2

# A cell's number is written in mixed radix: outcome, conditions, decade, sex. These count the values of each digit.
_SEXES = 4  # two bits of the grammar's state
_DECADES = AGE_BANDS + 1
_CONDITION_SETS = 2**MAX_CONDITIONS
CELLS_PER_OUTCOME = _CONDITION_SETS * _DECADES * _SEXES

_UNSEEN_CELL_SHARE = 1e-9  # not 0, so that a request whose headers all lie in unseen cells can still be met


class CellParts(NamedTuple):
    """What the numbers of some cells stand for, with one entry a cell."""

    outcome: np.ndarray  # 0 also stands for any outcome, in a cell that was too small to keep its own
    conditions: np.ndarray  # bit n is set for the tokenizer's condition n
    decade: np.ndarray  # of age at the start of the record, or UNKNOWN_DECADE
    sex: np.ndarray  # FEMALE, MALE, or 0 if unknown


def pack_cells(parts: CellParts) -> np.ndarray:
    """Return the cells' numbers. Checkpoints store these, so the layout must not change."""
    within_outcome = (parts.conditions * _DECADES + parts.decade) * _SEXES + parts.sex
    return np.asarray(parts.outcome * CELLS_PER_OUTCOME + within_outcome)


def unpack_cells(cells: np.ndarray) -> CellParts:
    """Invert `pack_cells`. POOLED_CELL has no parts, and must be left out."""
    rest, sex = np.divmod(cells, _SEXES)
    rest, decade = np.divmod(rest, _DECADES)
    outcome, conditions = np.divmod(rest, _CONDITION_SETS)
    return CellParts(outcome, conditions, decade, sex)


def cells_of(corpus: Corpus, vocab: VocabArrays[np.ndarray]) -> np.ndarray:
    """Return the number of each timeline's cell, read from its header."""
    steps = np.asarray(corpus.steps)
    ends_header = steps["code"] == vocab.first_event - 1
    state = steps["state"][ends_header]
    parts = CellParts(
        outcome=corpus.outcomes(vocab),
        conditions=(state >> PENDING_BIT) & (_CONDITION_SETS - 1),
        decade=np.nan_to_num(corpus.records["age"] // 10, nan=UNKNOWN_DECADE).astype(np.int64),
        sex=(state >> SEX_BIT) & (_SEXES - 1),
    )
    return pack_cells(parts)


def cell_shares(cells: np.ndarray, person: np.ndarray, min_people: int = MIN_PEOPLE) -> dict[int, float]:
    """Return each cell's share of the timelines, with small cells suppressed. Both arrays have one entry a timeline.

    A cell of fewer than `min_people` people loses its outcome. If it is still too small, it joins POOLED_CELL.
    If that is too small, it joins the largest cell: were it left out, subtracting the others would give its count.
    """
    cell = pl.col("cell")
    has_enough_people = pl.col("person").n_unique().over("cell") >= min_people
    without_outcome = cell % CELLS_PER_OUTCOME
    largest_cell = cell.filter("enough").mode().min().fill_null(POOLED_CELL)

    table = pl.DataFrame({"cell": cells, "person": person})
    for fallback in (without_outcome, POOLED_CELL, largest_cell):
        table = table.with_columns(enough=has_enough_people)
        table = table.with_columns(cell=pl.when("enough").then(cell).otherwise(fallback))
    return dict(table["cell"].value_counts(normalize=True).sort("cell").iter_rows())


def header_weights(headers: Timelines, vocab: VocabArrays[np.ndarray], shares: dict[int, float]) -> np.ndarray:
    """Return a weight for each sampled header, so that the weights in each cell add up to its entry in `shares`.

    A header whose cell is not in `shares` falls back as in `cell_shares`: first without its outcome, then to the pool.
    """
    own_cells = cells_of(build_corpus(headers, vocab), vocab)
    candidates = [own_cells, own_cells % CELLS_PER_OUTCOME]
    has_share = [np.isin(candidate, list(shares)) for candidate in candidates]
    cells = np.select(has_share, candidates, POOLED_CELL)

    distinct, cell_of_header, headers_in_cell = np.unique(cells, return_inverse=True, return_counts=True)
    cell_share = np.array([shares.get(cell, _UNSEEN_CELL_SHARE) for cell in distinct])
    return (cell_share / headers_in_cell)[cell_of_header]

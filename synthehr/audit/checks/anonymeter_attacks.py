"""anonymeter's three attacks and its estimate of risk (Giomi et al., PoPETs 2023), on tables that we have prepared.

No other module imports anonymeter. This one relies on four of its internals, which a new version may change:

- `evaluators.singling_out_evaluator.multivariate_singling_out_queries`
- `evaluators.linkability_evaluator.LinkabilityIndexes`
- `evaluators.inference_evaluator.evaluate_inference_guesses`
- `stats.confidence.EvaluationResults`

The queries of singling out describe patients, so they are never kept.
"""

import logging
import warnings
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import polars as pl
from anonymeter.evaluators.inference_evaluator import evaluate_inference_guesses
from anonymeter.evaluators.linkability_evaluator import LinkabilityIndexes
from anonymeter.evaluators.singling_out_evaluator import multivariate_singling_out_queries
from anonymeter.stats.confidence import EvaluationResults
from sklearn.neighbors import NearestNeighbors

from synthehr.stats.rates import Rate, stratified_rate

SECRET = "secret"  # the column that attribute inference guesses
_QUERY_COLUMNS = 10  # in each query of singling out; on fewer, even a full copy scores low
_LINK_NEIGHBOURS = 3  # released patients nearest to each half of a person

logging.getLogger("anonymeter").addHandler(logging.NullHandler())  # its warnings quote exact counts


class AttackTables(NamedTuple):
    """The people whom an attack targets and the release that it holds, all with the same columns."""

    members: pd.DataFrame
    non_members: pd.DataFrame
    released: pd.DataFrame
    weights: dict[str, int]  # by value of the secret: how many of each side a draw of equal numbers holds


class AttackSuccess(NamedTuple):
    """How often an attack worked on `size` members and as many non-members."""

    size: int
    members: Rate
    non_members: Rate
    queries: int | None = None  # for singling out: its queries, or the distinct released patients if those are fewer

    @classmethod
    def from_counts(cls, size: int, member_hits: int, non_member_hits: int) -> Self:
        return cls(size, Rate(member_hits / size, size), Rate(non_member_hits / size, size))

    @property
    def hits(self) -> tuple[int, int]:
        """The number of members, and of non-members, on whom the attack worked."""
        return round(self.members.share * self.size), round(self.non_members.share * self.size)

    def risk(self) -> float:
        """Return the library's estimate of the risk, with the non-members as its control."""
        member_hits, non_member_hits = self.hits
        with warnings.catch_warnings(action="ignore"):  # it warns whenever an attack fails, which is what we hope for
            return float(EvaluationResults(self.size, member_hits, 0, non_member_hits).risk().value)


def _nearest_released(targets: pd.DataFrame, released: pd.DataFrame, neighbours: int = 1) -> np.ndarray:
    """Return [targets, neighbours]: the positions of each target's nearest released rows, by Gower's distance.

    The library's own search uses the same distance, but takes seconds to compile.
    """
    queries = targets.to_numpy()
    rows = released.to_numpy()
    column_ranges = np.ptp(np.concatenate([queries, rows]), axis=0)
    column_ranges[column_ranges == 0] = 1
    search = NearestNeighbors(algorithm="brute", metric="manhattan").fit(rows / column_ranges)
    return np.asarray(search.kneighbors(queries / column_ranges, min(neighbours, len(rows)), return_distance=False))


def _count_singled_out(people: pd.DataFrame, queries: list[pl.Expr]) -> int:
    """Count the people who are the only match of at least one query."""
    if not queries:
        return 0
    columns = (query.alias(str(number)) for number, query in enumerate(queries))
    matches = pl.from_pandas(people).select(columns).to_numpy()  # [people, queries]
    has_one_match = matches.sum(axis=0) == 1
    return int(matches[:, has_one_match].any(axis=1).sum())


def singling_out(tables: AttackTables) -> AttackSuccess:
    """Count the people whom a query that singles out one released patient singles out too."""
    size = len(tables.members)
    # Queries are spent on the released rows that are nearest to some target, or a large release would dilute them.
    nearest = np.unique(_nearest_released(pd.concat([tables.members, tables.non_members]), tables.released))
    queries = multivariate_singling_out_queries(
        df=pl.from_pandas(tables.released.iloc[nearest]).unique(maintain_order=True),
        n_queries=2 * size,
        n_cols=min(_QUERY_COLUMNS, len(tables.released.columns)),
        max_attempts=4 * size,
        rng=np.random.default_rng(0),
        batch_size=size,
    )
    success = AttackSuccess.from_counts(
        size, _count_singled_out(tables.members, queries), _count_singled_out(tables.non_members, queries)
    )
    distinct_released = len(tables.released.drop_duplicates())
    return success._replace(queries=min(distinct_released, len(queries)))


def linkability(tables: AttackTables) -> AttackSuccess:
    """Split the columns into two halves, and count the people whose halves are both near one released patient."""
    released = tables.released
    halves = (released.columns[::2], released.columns[1::2])

    def count_linked(people: pd.DataFrame) -> int:
        nearest = (_nearest_released(people[half], released[half], _LINK_NEIGHBOURS) for half in halves)
        return int(LinkabilityIndexes(*nearest).count_links(_LINK_NEIGHBOURS))

    size = len(tables.members)
    return AttackSuccess.from_counts(size, count_linked(tables.members), count_linked(tables.non_members))


def attribute_inference(tables: AttackTables) -> AttackSuccess:
    """Count the people whose `SECRET` is that of the released patient who is nearest in the other columns.

    Each value of the secret weighs as it does in a draw of equal numbers, however many people the tables hold.
    """
    known_columns = tables.released.drop(columns=SECRET)
    weights = np.array([tables.weights[value] for value in sorted(tables.weights)])

    def rate_guessed(people: pd.DataFrame) -> Rate:
        nearest = _nearest_released(people.drop(columns=SECRET), known_columns)[:, 0]
        guesses = tables.released[SECRET].iloc[nearest].set_axis(people.index)
        is_right = pd.Series(evaluate_inference_guesses(guesses, people[SECRET], regression=False), people.index)
        by_value = is_right.groupby(people[SECRET]).agg(["sum", "size"])
        return stratified_rate(by_value["sum"].to_numpy(), by_value["size"].to_numpy(), weights)

    return AttackSuccess(int(weights.sum()), rate_guessed(tables.members), rate_guessed(tables.non_members))

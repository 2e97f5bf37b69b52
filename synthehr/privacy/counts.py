"""Two ways to let counts out of the real data: with small ones suppressed, or with differential privacy.

A query is a stream of tables with the columns person, amount, family, and others that make a key with the family.
A person's rows are all in one table, and no key is in them twice. They follow from that person's own records and from
earlier answers alone; `person` only says which rows belong together.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np
import polars as pl
from scipy.special import ndtri

from synthehr.conventions import MIN_PEOPLE
from synthehr.privacy.accounting import SampledGaussian, secret_rng

_MAX_KEYS_PER_PERSON = 2_000  # of one person, in one query
_SIGNIFICANT = 3  # standard deviations
_KEY = pl.exclude("person", "amount")

Rows = Iterable[pl.DataFrame]


class CountMechanism(Protocol):
    min_people: int

    def people(self, exact: int) -> int:
        """Return how many people there are, roughly."""

    def select(self, query: str, rows: Rows) -> pl.DataFrame:
        """Return keys that may be named, with a `count`. At least `min_people` people have each."""

    def count(self, query: str, rows: Rows, keys: pl.DataFrame) -> pl.DataFrame:
        """Return `keys` with their `count`, which is 0 where it is too small to give. `keys` must be public."""

    def floor(self, query: str) -> float:
        """Return the count below which `count` may give 0."""


def _totals(rows: Rows) -> pl.DataFrame:
    """Return each key with its people and its `count`, the sum of their amounts."""
    totals: list[pl.DataFrame] = []
    for table in rows:
        keys = table.select(_KEY).columns
        part = table.group_by(keys).agg(people=pl.len().cast(pl.Int64), count=pl.col("amount").cast(pl.Float64).sum())
        totals = [pl.concat([*totals, part]).group_by(keys).sum()]
    return totals[0].sort(pl.exclude("people", "count"))


def _common(totals: pl.DataFrame, min_people: int) -> pl.DataFrame:
    return totals.filter(pl.col("people") >= min_people).drop("people")


def _for_keys(keys: pl.DataFrame, totals: pl.DataFrame) -> pl.DataFrame:
    counts = keys.join(totals, on=keys.columns, how="left", maintain_order="left")
    return counts.select(*keys.columns, pl.col("count").fill_null(0))


class SmallCellSuppression:
    """Gives what `min_people` people share. Counts are multiples of that, so no difference of two is small either."""

    def __init__(self, min_people: int = MIN_PEOPLE) -> None:
        self.min_people = max(min_people, MIN_PEOPLE)

    def people(self, exact: int) -> int:
        return exact // self.min_people * self.min_people

    def select(self, query: str, rows: Rows) -> pl.DataFrame:
        counts = _common(_totals(rows), self.min_people)
        return counts.with_columns((pl.col("count") / self.min_people).round() * self.min_people)

    def count(self, query: str, rows: Rows, keys: pl.DataFrame) -> pl.DataFrame:
        return _for_keys(keys, self.select(query, rows))

    def floor(self, query: str) -> float:
        return self.min_people


def _thinned(table: pl.DataFrame) -> pl.DataFrame:
    """Keep at most _MOST_KEYS of each person's keys, evenly spaced in their sorted order.

    A draw by the person's number would not do: that may be a rank, which changes with who else is there.
    """
    if table.is_empty() or table["person"].unique_counts().to_numpy().max() <= _MAX_KEYS_PER_PERSON:
        return table
    place = pl.int_range(pl.len()).over("person")
    keys = pl.len().over("person")
    return table.sort(_KEY).filter(place * _MAX_KEYS_PER_PERSON % keys < _MAX_KEYS_PER_PERSON)


def bound_contributions(table: pl.DataFrame) -> pl.DataFrame:
    """Scale each person's amounts to an L2 norm of 1, shared equally among the person's families."""
    amount = pl.col("amount").cast(pl.Float64)
    squares = amount.pow(2).sum().over("person", "family") * pl.col("family").n_unique().over("person")
    return _thinned(table).with_columns(amount / squares.sqrt())


class GaussianMechanism:
    """The Gaussian mechanism, for queries that are named beforehand and answered once each.

    `select` is the weighted Gaussian set union of Gopi et al. (2020), with a threshold raised by `min_people`. A key
    that one person lifts to `min_people` then has a count of at most that, and passes only by a noise so large that all
    of a person's keys in all queries together have a chance under `delta`. So leaving out rarer keys costs nothing.
    """

    def __init__(self, noise: float, shares: Mapping[str, float], delta: float, min_people: int = MIN_PEOPLE) -> None:
        """`noise` is that of one query that spends the whole budget, and `shares` are the queries' parts of it."""
        self.min_people = max(min_people, MIN_PEOPLE)
        self.noise = {query: noise / math.sqrt(share) for query, share in shares.items()}
        self._unasked, self._rng = set(shares), secret_rng()
        self._margin = -ndtri(delta / len(shares) / _MAX_KEYS_PER_PERSON)
        self.mechanism = SampledGaussian(noise / math.sqrt(sum(shares.values())))  # all the queries as one

    def noised(self, query: str, sums: np.ndarray) -> np.ndarray:
        """One person must move `sums` by a norm of at most 1."""
        self._unasked.remove(query)  # a second answer would be outside the budget
        return sums + self._rng.normal(0, self.noise[query], sums.shape)

    def _noised(self, query: str, counts: pl.DataFrame) -> pl.DataFrame:
        return counts.with_columns(count=self.noised(query, counts["count"].to_numpy()))

    def people(self, exact: int) -> int:
        return max(self.min_people, round(self._noised("people", pl.DataFrame({"count": [exact]})).item()))

    def select(self, query: str, rows: Rows) -> pl.DataFrame:
        counts = self._noised(query, _common(_totals(map(bound_contributions, rows)), self.min_people))
        return counts.filter(pl.col("count") > self.min_people + self._margin * self.noise[query])

    def count(self, query: str, rows: Rows, keys: pl.DataFrame) -> pl.DataFrame:
        asked = (bound_contributions(table.join(keys, on=keys.columns, how="semi")) for table in rows)
        counts = self._noised(query, _for_keys(keys, _totals(asked)))
        return counts.with_columns(pl.col("count") * (pl.col("count") > self.floor(query)))

    def floor(self, query: str) -> float:
        return _SIGNIFICANT * self.noise[query]

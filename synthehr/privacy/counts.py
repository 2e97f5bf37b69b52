"""Two mechanisms that release counts from the real data: small-cell suppression, and differential privacy.

A query has a name, and a stream of tables with these columns:

    person    says only which rows belong together
    amount    what the person adds to the key's count
    family    a group of keys; under differential privacy, a person's influence is split equally among the families
    others    which, together with the family, make up the key

A person's rows are all in one table, and no key is in them twice. The rows must follow from that person's own records
and from earlier answers alone.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np
import polars as pl
from scipy.special import ndtri

from synthehr.conventions import MIN_PEOPLE
from synthehr.privacy.accounting import SampledGaussian, secret_rng

_MAX_KEYS_PER_PERSON = 2_000  # in one query; more would drop fewer keys, but raise the threshold of `select`
_FLOOR_IN_STDS = 3  # a noisy count of at most so many standard deviations is given as 0
_KEY = pl.exclude("person", "amount")

QueryRows = Iterable[pl.DataFrame]


class CountMechanism(Protocol):
    """A way to release counts that reveals little about any one person."""

    min_people: int

    def people(self, exact: int) -> int:
        """Return a version of the exact number of people that may be released."""

    def select(self, query: str, rows: QueryRows) -> pl.DataFrame:
        """Return the keys that may be named, with a `count`. At least `min_people` people have each."""

    def count(self, query: str, rows: QueryRows, keys: pl.DataFrame) -> pl.DataFrame:
        """Return `keys` with their `count`, which is 0 where it is too small to give. `keys` must be public."""

    def floor(self, query: str) -> float:
        """Return the count below which `count` may give 0."""


class SmallCellSuppression:
    """A `CountMechanism` that releases only keys which at least `min_people` people have. It is not DP.

    Counts are rounded to multiples of `min_people`, so that no difference between two of them is small either.
    """

    def __init__(self, min_people: int = MIN_PEOPLE) -> None:
        self.min_people = max(min_people, MIN_PEOPLE)

    def people(self, exact: int) -> int:
        return exact // self.min_people * self.min_people

    def select(self, query: str, rows: QueryRows) -> pl.DataFrame:
        counts = _without_rare_keys(_totals_by_key(rows), self.min_people)
        return counts.with_columns((pl.col("count") / self.min_people).round() * self.min_people)

    def count(self, query: str, rows: QueryRows, keys: pl.DataFrame) -> pl.DataFrame:
        return _counts_for_keys(keys, self.select(query, rows))

    def floor(self, query: str) -> float:
        return self.min_people


class GaussianMechanism:
    """A differentially private `CountMechanism`, for queries that are named beforehand and answered once each.

    Each person's amounts are scaled to an L2 norm of 1 before they are summed, so a count is a weight, not a number of
    people.

    `select` is the weighted Gaussian set union of Gopi et al. (2020), with a threshold raised by `min_people`. A key
    that one person lifts to `min_people` then has a count of at most that, and passes only by a noise so large that all
    of a person's keys in all queries together have a chance under `delta`. So leaving out rarer keys costs nothing.
    """

    def __init__(self, noise: float, shares: Mapping[str, float], delta: float, min_people: int = MIN_PEOPLE) -> None:
        """`noise` is that of one query that spends the whole budget, and `shares` are the queries' parts of it."""
        self.min_people = max(min_people, MIN_PEOPLE)
        self.noise = {query: noise / math.sqrt(share) for query, share in shares.items()}  # standard deviations
        # The one Gaussian mechanism that costs as much as all the queries together.
        self.mechanism = SampledGaussian(noise / math.sqrt(sum(shares.values())))
        self._unasked = set(shares)
        self._rng = secret_rng()
        delta_per_key = delta / len(shares) / _MAX_KEYS_PER_PERSON
        self._margin_in_stds = -ndtri(delta_per_key)  # the noise exceeds this with a chance of `delta_per_key`

    def noised(self, query: str, sums: np.ndarray) -> np.ndarray:
        """Return `sums` plus the query's Gaussian noise. One person must move `sums` by an L2 norm of at most 1."""
        self._unasked.remove(query)  # raises for a second answer, which would be outside the budget
        return sums + self._rng.normal(0, self.noise[query], sums.shape)

    def people(self, exact: int) -> int:
        """Answer the query named "people" with a noisy number of people, never below `min_people`."""
        noisy = self.noised("people", np.array([exact])).item()
        return max(self.min_people, round(noisy))

    def select(self, query: str, rows: QueryRows) -> pl.DataFrame:
        """Return the keys that `min_people` people have and whose noisy `count` passes the threshold."""
        totals = _totals_by_key(map(bound_contributions, rows))
        counts = self._with_noisy_counts(query, _without_rare_keys(totals, self.min_people))
        threshold = self.min_people + self._margin_in_stds * self.noise[query]
        return counts.filter(pl.col("count") > threshold)

    def count(self, query: str, rows: QueryRows, keys: pl.DataFrame) -> pl.DataFrame:
        """Return the public `keys` with their noisy `count`, or 0 where that does not exceed the floor."""
        # Other keys are dropped first, so that they use up none of a person's influence.
        asked_rows = (table.join(keys, on=keys.columns, how="semi") for table in rows)
        totals = _totals_by_key(map(bound_contributions, asked_rows))
        counts = self._with_noisy_counts(query, _counts_for_keys(keys, totals))
        is_above_floor = pl.col("count") > self.floor(query)
        return counts.with_columns(pl.col("count") * is_above_floor)

    def floor(self, query: str) -> float:
        return _FLOOR_IN_STDS * self.noise[query]

    def _with_noisy_counts(self, query: str, counts: pl.DataFrame) -> pl.DataFrame:
        return counts.with_columns(count=self.noised(query, counts["count"].to_numpy()))


def bound_contributions(table: pl.DataFrame) -> pl.DataFrame:
    """Cap the number of each person's keys, and scale the person's amounts to an L2 norm of 1.

    Each of a person's families gets an equal share of the squared norm. This gives a query's sums a sensitivity of 1.
    """
    amount = pl.col("amount").cast(pl.Float64)
    family_squared_norm = amount.pow(2).sum().over("person", "family")
    families = pl.col("family").n_unique().over("person")
    return _cap_keys_per_person(table).with_columns(amount / (family_squared_norm * families).sqrt())


def _cap_keys_per_person(table: pl.DataFrame) -> pl.DataFrame:
    """Keep at most _MAX_KEYS_PER_PERSON of each person's keys, evenly spaced in their sorted order.

    The choice must depend on the person's own keys alone. A random draw seeded by `person` would not do: that number
    may be a rank, which changes with who else is in the data.
    """
    if table.is_empty() or table["person"].unique_counts().to_numpy().max() <= _MAX_KEYS_PER_PERSON:
        return table
    place = pl.int_range(pl.len()).over("person")
    keys = pl.len().over("person")
    # A key is kept if place * cap / keys has reached a new whole number. With no more keys than the cap, all are kept.
    is_kept = (place * _MAX_KEYS_PER_PERSON) % keys < _MAX_KEYS_PER_PERSON
    return table.sort(_KEY).filter(is_kept)


def _totals_by_key(rows: QueryRows) -> pl.DataFrame:
    """Return each key, in sorted order, with its number of `people` and its `count`, the sum of their amounts."""
    totals: pl.DataFrame | None = None
    for table in rows:
        key_columns = table.select(_KEY).columns
        table_totals = table.group_by(key_columns).agg(
            people=pl.len().cast(pl.Int64), count=pl.col("amount").cast(pl.Float64).sum()
        )
        parts = [table_totals] if totals is None else [totals, table_totals]
        totals = pl.concat(parts).group_by(key_columns).sum()
    assert totals is not None, "a query has at least one table"
    return totals.sort(pl.exclude("people", "count"))


def _without_rare_keys(totals: pl.DataFrame, min_people: int) -> pl.DataFrame:
    """Keep the keys that at least `min_people` people have, and drop the exact number of `people`."""
    return totals.filter(pl.col("people") >= min_people).drop("people")


def _counts_for_keys(keys: pl.DataFrame, totals: pl.DataFrame) -> pl.DataFrame:
    """Return `keys` in their own order, each with its `count` in `totals`, or 0 if it is not there."""
    counts = keys.join(totals, on=keys.columns, how="left", maintain_order="left")
    return counts.select(*keys.columns, pl.col("count").fill_null(0))

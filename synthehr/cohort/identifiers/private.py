"""Judge each series under differential privacy, by a vote of the people who hold it.

A person cannot see how a series is spread over others, so they vote against any number that could identify. This
withholds some long numbers that `exact` would keep, since a private run whose audit fails cannot be trained again.
"""

from collections.abc import Iterable
from typing import Protocol

import polars as pl

from synthehr.cohort.identifiers import signs
from synthehr.cohort.identifiers.holdings import SERIES

QUERY = "identifiers"
SHARE = 0.04  # of the budget. With less, the values of a code could be released before its votes are heard.
# The weight of a vote for "ordinary". Most votes are such, so a low weight leaves more of a person's bounded influence
# for the others. But the lower it is, the smaller the minority that decides when these votes go unheard.
_ORDINARY_WEIGHT = 0.3
_COUNT, _KIND, _UNIT = pl.col("count"), pl.col("kind"), pl.col("unit")
_ORDINARY, _IN_UNIT, _SUSPECT = "ordinary", "in unit", "suspect"


class Gate(Protocol):
    def select(self, query: str, rows: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """Return the keys that many people have, with a noisy `count`. Rows have person, amount, family and a key."""


def _votes(holdings: pl.DataFrame) -> pl.DataFrame:
    """Return one vote for each holding: suspect, an age in some unit, or ordinary."""
    holdings = holdings.filter(signs.NUMBER.is_not_null() | pl.col("label").is_not_null())
    holdings = holdings.with_columns(unit=pl.coalesce(signs.unit_by_record(), signs.unit_by_name()))
    # Dates and record numbers share one vote: split between two, neither might be heard.
    is_suspect = pl.col("label").is_not_null() | (_UNIT.is_null() & (signs.reads_as_date() | signs.may_be_serial()))
    kind = pl.when(is_suspect).then(pl.lit(_SUSPECT)).when(_UNIT.is_not_null()).then(pl.lit(_IN_UNIT))
    kind = kind.otherwise(pl.lit(_ORDINARY))
    votes = holdings.select("person", *SERIES, kind=kind, unit=_UNIT, family=0)
    return votes.with_columns(
        unit=pl.when(_KIND == _IN_UNIT).then(_UNIT).otherwise(0.0),
        amount=pl.when(_KIND == _ORDINARY).then(_ORDINARY_WEIGHT).otherwise(1.0),
    )


def judge(holdings: Iterable[pl.DataFrame], gate: Gate) -> pl.DataFrame:
    """Return what `exact.judge` does. The commonest suspicion stands if all suspicions outnumber the other votes."""
    heard = gate.select(QUERY, map(_votes, holdings))
    is_ordinary = _KIND == _ORDINARY
    tally = heard.with_columns(
        against=_COUNT.filter(~is_ordinary).sum().over(SERIES),
        in_favour=_COUNT.filter(is_ordinary).sum().over(SERIES) / _ORDINARY_WEIGHT,
    )
    suspected = tally.filter(~is_ordinary, pl.col("against") >= pl.col("in_favour"))
    verdicts = suspected.sort(_COUNT).unique(SERIES, keep="last")
    is_age = _KIND == _IN_UNIT
    return verdicts.select(*SERIES, kind=pl.when(~is_age).then(_KIND), unit=pl.when(is_age).then(_UNIT))

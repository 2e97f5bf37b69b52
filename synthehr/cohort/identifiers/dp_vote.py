"""Judge each series under differential privacy, by a vote of the people who hold it.

A person cannot see how a series is spread over others, so they vote against any number that could identify. This
withholds some long numbers that `exact` would keep, since a private run whose audit fails cannot be trained again.

The votes are counted for the codes that occur, although that list is not public. The result is the same as if noise
had been drawn for every possible code, since a verdict on a code that nobody has changes nobody's record. So no
threshold has to hide rare codes, and a code is judged well before it is common enough for the private vocabulary.
"""

from collections.abc import Iterable
from typing import Protocol

import polars as pl

from synthehr.cohort.identifiers import person_features
from synthehr.cohort.identifiers.spelling import UNITS
from synthehr.cohort.identifiers.summaries import SERIES

QUERY = "identifiers"
BUDGET_SHARE = 0.05  # of the budget. With less, the vocabulary could name a code whose votes are lost in the noise.
# The weight of a vote for "ordinary". Most votes are such, so a low weight leaves more of a person's bounded influence
# for the others. But the lower it is, the sooner these votes are lost in the noise and a minority decides.
_ORDINARY_WEIGHT = 0.3
# Votes count from this multiple of the gate's floor: 4.5 standard deviations, which noise alone
# reaches once in 300,000 counts. A higher one would leave more codes unjudged.
_HEARD = 1.5
_ORDINARY, _SUSPECT = "ordinary", "suspect"  # the other votes are for an age, by the name of its unit
_COUNT, _VOTE = pl.col("count"), pl.col("vote")


class Gate(Protocol):
    """The part of `timeline.summary.gates.Noisy` that the vote needs."""

    def count(self, query: str, rows: Iterable[pl.DataFrame], keys: pl.DataFrame) -> pl.DataFrame:
        """Return `keys` with the noisy sum of their rows' bounded amounts, as `count`; 0 if it is under the floor."""

    def floor(self, query: str) -> float:
        """Return three standard deviations of the noise."""


def _votes(holdings: pl.DataFrame) -> pl.DataFrame:
    """Return one vote for each holding. Dates and record numbers share one: split in two, neither might be heard."""
    is_labelled = pl.col("label").is_not_null()
    seconds = pl.coalesce(person_features.unit_by_record(), person_features.unit_by_name())
    unit = seconds.replace_strict({size: name for name, size in UNITS.items()}, return_dtype=pl.String)
    vote = pl.coalesce(
        pl.when(is_labelled).then(pl.lit(_SUSPECT)),
        unit,
        pl.when(person_features.reads_as_date() | person_features.may_be_serial()).then(pl.lit(_SUSPECT)),
        pl.lit(_ORDINARY),
    )
    votes = holdings.filter(person_features.NUMBER.is_not_null() | is_labelled).select(
        "person", *SERIES, vote=vote, family=0
    )
    return votes.with_columns(amount=pl.when(_VOTE == _ORDINARY).then(_ORDINARY_WEIGHT).otherwise(1.0))


def _ballot(spelling: pl.DataFrame) -> pl.DataFrame:
    """Return every vote that could be cast on the series of these codes."""
    of_values = spelling.select(name="code", inside=False)
    inside_codes = spelling.select(name=pl.col("head").drop_nulls().unique().sort()).with_columns(inside=True)
    choices = pl.DataFrame({"vote": [_ORDINARY, _SUSPECT, *UNITS]}).with_columns(family=0)
    return pl.concat([of_values, inside_codes]).join(choices, how="cross", maintain_order="left_right")


def classify_series_dp(holdings: Iterable[pl.DataFrame], spelling: pl.DataFrame, gate: Gate) -> pl.DataFrame:
    """Return what `exact.judge` does. The commonest objection stands if all objections outnumber the other votes."""
    counts = gate.count(QUERY, map(_votes, holdings), _ballot(spelling))
    heard = counts.filter(_COUNT > _HEARD * gate.floor(QUERY))
    in_favour = heard.filter(_VOTE == _ORDINARY).select(*SERIES, in_favour=_COUNT / _ORDINARY_WEIGHT)
    against = heard.filter(_VOTE != _ORDINARY).group_by(SERIES).agg(_COUNT.sum(), _VOTE.sort_by(_COUNT).last())
    carried = against.join(in_favour, on=SERIES, how="left").filter(_COUNT >= pl.col("in_favour").fill_null(0))
    return carried.select(
        *SERIES,
        kind=pl.when(_VOTE == _SUSPECT).then(_VOTE),
        unit=_VOTE.replace_strict(UNITS, default=None, return_dtype=pl.Float64),
    )

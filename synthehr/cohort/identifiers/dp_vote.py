"""Classify each series under differential privacy, by a noisy vote of the people who have it.

A person cannot see how a series is spread over others, so they vote against any number that could identify. This
withholds some long numbers that `classify` would keep, since a DP run whose audit fails cannot be trained again.

The votes are counted for the codes that occur, although that list is not public. The result is the same as if noise
had been drawn for every possible code, since a finding on a code that nobody has changes nobody's record. So no
threshold has to hide rare codes, and a code is classified well before it is common enough for the DP vocabulary.
"""

from collections.abc import Iterable

import polars as pl

from synthehr.cohort.identifiers import person_features as features
from synthehr.cohort.identifiers.spelling import UNITS
from synthehr.cohort.identifiers.summaries import SERIES_KEY
from synthehr.privacy.counts import GaussianMechanism

QUERY = "identifiers"
BUDGET_SHARE = 0.05  # with less, the vocabulary could name a code whose votes are lost in the noise
# The weight of a vote for "ordinary". Most votes are such, so a low weight leaves more of a person's bounded influence
# for the others. But the lower it is, the sooner these votes are lost in the noise and a minority decides.
_ORDINARY_WEIGHT = 0.3
# A count is used only above this multiple of the mechanism's floor: 4.5 standard deviations, which noise alone reaches
# once in 300,000 counts. A higher one would leave more codes unclassified.
_FLOOR_MULTIPLE = 1.5

# A vote is one of these two, or the name of the unit in which the number is the voter's age.
_ORDINARY = "ordinary"
_SUSPECT = "suspect"  # for dates and record numbers alike: split in two, both counts might be lost in the noise
_COUNT = pl.col("count")
_VOTE = pl.col("vote")


def _cast_votes(summaries: pl.DataFrame) -> pl.DataFrame:
    """Turn each person's summary of a series into a vote, as rows for the mechanism: person, key, family and amount."""
    is_labelled = pl.col("label").is_not_null()
    age_unit = pl.coalesce(features.age_unit_by_record(), features.age_unit_by_name())
    unit_names = {seconds: name for name, seconds in UNITS.items()}
    vote = pl.coalesce(
        pl.when(is_labelled).then(pl.lit(_SUSPECT)),
        age_unit.replace_strict(unit_names, return_dtype=pl.String),
        pl.when(features.reads_as_date() | features.may_be_serial()).then(pl.lit(_SUSPECT)),
        pl.lit(_ORDINARY),
    )
    voters = summaries.filter(features.NUMBER.is_not_null() | is_labelled)
    votes = voters.select("person", *SERIES_KEY, vote=vote, family=0)
    return votes.with_columns(amount=pl.when(_VOTE == _ORDINARY).then(_ORDINARY_WEIGHT).otherwise(1.0))


def _possible_votes(spelling: pl.DataFrame) -> pl.DataFrame:
    """Return the keys to count: every vote that could be cast on every series of these codes."""
    of_values = spelling.select(name="code", inside=False)
    inside_codes = spelling.select(name=pl.col("head").drop_nulls().unique().sort()).with_columns(inside=True)
    choices = pl.DataFrame({"vote": [_ORDINARY, _SUSPECT, *UNITS]}).with_columns(family=0)
    return pl.concat([of_values, inside_codes]).join(choices, how="cross", maintain_order="left_right")


def classify_series_dp(
    summaries: Iterable[pl.DataFrame], spelling: pl.DataFrame, mechanism: GaussianMechanism
) -> pl.DataFrame:
    """Return findings as `classify_series` does, but with `suspect` as the only kind of identifier.

    A series is found if its other votes are together at least as many as its votes for "ordinary". The commonest of
    those other votes then says what it is.
    """
    counts = mechanism.count(QUERY, map(_cast_votes, summaries), _possible_votes(spelling))
    counts = counts.filter(_COUNT > _FLOOR_MULTIPLE * mechanism.floor(QUERY))
    ordinary = counts.filter(_VOTE == _ORDINARY).select(*SERIES_KEY, ordinary=_COUNT / _ORDINARY_WEIGHT)
    others = counts.filter(_VOTE != _ORDINARY).group_by(SERIES_KEY).agg(_COUNT.sum(), _VOTE.sort_by(_COUNT).last())
    found = others.join(ordinary, on=SERIES_KEY, how="left").filter(_COUNT >= pl.col("ordinary").fill_null(0))
    return found.select(
        *SERIES_KEY,
        kind=pl.when(_VOTE == _SUSPECT).then(_VOTE),
        unit=_VOTE.replace_strict(UNITS, default=None, return_dtype=pl.Float64),
    )

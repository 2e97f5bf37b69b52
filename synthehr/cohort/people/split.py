"""Assign people to train, tuning and held_out, each by a hash of their own id.

Given the shares, no one's split depends on who else is in the data. Differential privacy needs that.
"""

import math
from dataclasses import replace
from typing import Annotated, Self

import polars as pl
from pydantic import BaseModel, ConfigDict, Field, model_validator

from synthehr.cohort.hashing import hash_texts
from synthehr.cohort.people.ids import SOURCE_ID, source_ids
from synthehr.cohort.read import HELD_OUT, ID, TRAIN, TUNING, Cohort
from synthehr.errors import InputError

WANTED_HELD_OUT = 500  # more makes the audit's bounds tighter, and leaves fewer people to learn from
_MIN_SHARE = 0.1
_MAX_SHARE = 1 / 3
_FLOAT_BITS = 53  # the bits that a float64 holds exactly
_SPLIT = pl.col("split")
_UNIFORM = pl.col("uniform")


class SplitShares(BaseModel):
    """The chance that a person is assigned to each split that the source lacks."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    held_out: Annotated[float, Field(gt=0)]
    tuning: Annotated[float, Field(gt=0)]

    @model_validator(mode="after")
    def _leave_some_for_training(self) -> Self:
        if self.held_out + self.tuning >= 1:
            raise ValueError("the shares leave no one for training")
        return self


DP_SHARES = SplitShares(held_out=0.2, tuning=0.1)  # constants, since a share that followed a count would reveal it


def hash_uniforms(cohort: Cohort, purpose: str, keys: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return person and uniform: a number in [0, 1), hashed from the id that the source knows the person by.

    That id is their key in a person map (`keys`, with subject_id and key), or else their source id. Of several, the
    first in alphabetical order is used. subject_id would not do, because an import numbers text ids by their rank,
    which depends on who else is there. Different values of `purpose` give independent numbers.
    """
    subjects = cohort.subjects.select(ID, "person").join(source_ids(cohort), on="subject_id")
    if keys is not None:
        subjects = subjects.join(keys, on="subject_id", how="left")
        subjects = subjects.with_columns(source_id=pl.coalesce("key", SOURCE_ID))
    people = subjects.group_by("person").agg(SOURCE_ID.min()).sort("person")
    top_bits = hash_texts(people["source_id"], purpose) >> (64 - _FLOAT_BITS)
    return people.select("person", uniform=pl.Series(top_bits / 2**_FLOAT_BITS))


def _source_splits(cohort: Cohort, keys: pl.DataFrame | None) -> pl.DataFrame:
    """Return person, uniform and split: the source's split, or train for a person to whom it gives none."""
    people = cohort.subjects.group_by("person").agg(_SPLIT.drop_nulls().unique())
    in_two = people.filter(_SPLIT.list.len() > 1).height
    if in_two:
        raise InputError(f"{in_two} person(s) have subjects in two splits; train with --resplit.")
    people = people.with_columns(_SPLIT.list.first().fill_null(TRAIN))
    return people.join(hash_uniforms(cohort, "split", keys), on="person")


def _round_share(share: float) -> float:
    """Round a share up to a whole percentage, and clip it to the allowed range.

    Thanks to the rounding, a few people more or fewer seldom change a share.
    """
    rounded = math.ceil(100 * share) / 100
    return min(max(rounded, _MIN_SHARE), _MAX_SHARE)


def default_shares(cohort: Cohort, keys: pl.DataFrame | None = None) -> SplitShares:
    """Hold out WANTED_HELD_OUT people if a third of the cohort allows it, and at least a tenth. Tune on a tenth."""
    uniforms = _source_splits(cohort, keys).filter(split=TRAIN)["uniform"].to_numpy()
    # The number held out scatters about its mean, so aim three standard deviations higher.
    target = WANTED_HELD_OUT + 3 * math.sqrt(WANTED_HELD_OUT)
    held_out = target / max(len(uniforms), 1)
    # In a tiny cohort a tenth may catch no one, so the tuning share reaches at least the highest person.
    tuning = 1 - uniforms.max(initial=0)
    return SplitShares(held_out=_round_share(held_out), tuning=_round_share(tuning))


def split_people(cohort: Cohort, shares: SplitShares, keys: pl.DataFrame | None = None) -> Cohort:
    """Keep the source's splits, and fill those that it lacks from its training people.

    People with the lowest `hash_uniforms` are held out and those with the highest go to tuning, so a change in one
    share moves only the people that it must.
    """
    people = _source_splits(cohort, keys)
    is_drawn = {HELD_OUT: _UNIFORM < shares.held_out, TUNING: _UNIFORM >= 1 - shares.tuning}
    for name in (HELD_OUT, TUNING):
        if name not in people["split"]:
            moves = (_SPLIT == TRAIN) & is_drawn[name]
            people = people.with_columns(split=pl.when(moves).then(pl.lit(name)).otherwise(_SPLIT))
    subjects = cohort.subjects.drop("split").join(people, on="person", maintain_order="left")
    return replace(cohort, subjects=subjects.select(cohort.subjects.columns))

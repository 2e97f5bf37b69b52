"""Deal people into train, tuning and held_out, each by a hash of their own id.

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
_LEAST_SHARE = 0.1
_MOST_SHARE = 1 / 3
_SPLIT = pl.col("split")
_LOT = pl.col("lot")


class SplitShares(BaseModel):
    """The chance that a person is dealt into each split that the source lacks."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    held_out: Annotated[float, Field(gt=0)]
    tuning: Annotated[float, Field(gt=0)]

    @model_validator(mode="after")
    def _leave_some_for_training(self) -> Self:
        if self.held_out + self.tuning >= 1:
            raise ValueError("the shares leave no one for training")
        return self


DP_SHARES = SplitShares(held_out=0.2, tuning=0.1)  # constants, since a share that followed a count would reveal it


def draw_lots(cohort: Cohort, purpose: str, keys: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return person and lot: a number from 0 up to 1, hashed from the id that the source knows the person by.

    That is their key in a person map (`keys`, with subject_id and key), or else their own id. Of several, the first in
    alphabetical order is used. subject_id would not do, because an import numbers text ids by their rank.
    """
    named = cohort.subjects.select(ID, "person").join(source_ids(cohort), on="subject_id")
    if keys is not None:
        named = named.join(keys, on="subject_id", how="left").with_columns(source_id=pl.coalesce("key", SOURCE_ID))
    people = named.group_by("person").agg(SOURCE_ID.min()).sort("person")
    top_bits = hash_texts(people["source_id"], purpose) >> 11  # as many as a float holds
    return people.select("person", lot=pl.Series(top_bits / 2**53))


def hash_uniforms(cohort: Cohort, purpose: str, keys: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return person and uniform: a number in [0, 1) that is hashed from the person's id."""
    return draw_lots(cohort, purpose, keys).rename({"lot": "uniform"})


def _undealt(cohort: Cohort, keys: pl.DataFrame | None) -> pl.DataFrame:
    """Return person, lot and the source's split, which is train for someone whom it does not place."""
    people = cohort.subjects.group_by("person").agg(_SPLIT.drop_nulls().unique())
    if torn := people.filter(_SPLIT.list.len() > 1).height:
        raise InputError(f"{torn} person(s) have subjects in two splits; train with --resplit.")
    return people.with_columns(_SPLIT.list.first().fill_null(TRAIN)).join(draw_lots(cohort, "split", keys), on="person")


def default_shares(cohort: Cohort, keys: pl.DataFrame | None = None) -> SplitShares:
    """Hold out WANTED_HELD_OUT people if a third of the cohort allows it, and at least a tenth. Tune on a tenth."""
    lots = _undealt(cohort, keys).filter(split=TRAIN)["lot"].to_numpy()
    aim = WANTED_HELD_OUT + 3 * math.sqrt(WANTED_HELD_OUT)  # the count that is dealt scatters about its mean
    highest = lots.max(initial=0)

    def rounded(share: float) -> float:
        """Round up to a whole percentage, so that a few people more or fewer seldom change a share."""
        return min(max(math.ceil(100 * share) / 100, _LEAST_SHARE), _MOST_SHARE)

    # In a tiny cohort a tenth may catch no one, so the tuning share reaches at least the highest lot.
    return SplitShares(held_out=rounded(aim / max(len(lots), 1)), tuning=rounded(1 - highest))


def split_people(cohort: Cohort, shares: SplitShares, keys: pl.DataFrame | None = None) -> Cohort:
    """Keep the source's splits, and deal those that it lacks from its training people.

    The lowest lots are held out and the highest tune, so a change in one share moves only the people that it must.
    """
    people = _undealt(cohort, keys)
    for name, drawn in ((HELD_OUT, shares.held_out > _LOT), (TUNING, 1 - shares.tuning <= _LOT)):
        if name not in people["split"]:
            people = people.with_columns(split=pl.when((_SPLIT == TRAIN) & drawn).then(pl.lit(name)).otherwise(_SPLIT))
    subjects = cohort.subjects.drop("split").join(people, on="person", maintain_order="left")
    return replace(cohort, subjects=subjects.select(cohort.subjects.columns))

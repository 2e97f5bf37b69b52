"""Find one person under several ids: a record that the source holds twice, or many records with one birth and sex.

A wrong merge costs little: two people count as one. A missed one lets a person count as many.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from synthehr.cohort.people.births import births_are_coarse, same_birth_groups
from synthehr.cohort.people.signatures import MOST_PIECES, Sketch, sketch_cohort
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import HELD_OUT, ID, TRAIN, TUNING, Cohort


class _Likeness(NamedTuple):
    """The least that two records of one person have in common."""

    pieces: int
    share: float  # of the longer record's pieces


# Lower limits find shorter and more heavily edited copies, and merge more strangers who had the same routine care.
_LEAST_DETAIL = 12  # distinct values and gaps, for two equal records to be one
_MEASURED = _Likeness(6, 0.2)  # where those pieces hold measurements
_PLAIN = _Likeness(12, 0.6)  # without measurements, where a schedule of visits makes records alike
_BORN_ALIKE = _Likeness(5, 0.3)  # for subjects with one sex and one exact birth date
_LEAST_OWN = 3  # pieces that no one else has, for equal short records, or that are not routine, for like ones
_MOST_HOLDERS = 50  # a piece that more subjects have is routine
_MOST_IDENTITIES = 2  # so is one that goes with more births and ages; a second may be a mistyped birth date
_SAME_AGE_SHARE = 1e-3  # an age in days that more of the cohort starts at is no evidence
_PAIRS_AT_ONCE = 2_000_000
_GROUP = pl.col("group")
_SPLIT = pl.col("split")

log = logging.getLogger(__name__)


def _links(members: pl.DataFrame) -> pl.DataFrame:
    """Turn rows of subject and group into pairs that join each group."""
    return members.select(pl.col("subject").cast(pl.Int64), other=pl.col("subject").min().over(_GROUP).cast(pl.Int64))


def _with_identities(subjects: pl.DataFrame) -> pl.DataFrame:
    """Add age, in days at the start, and two hashes that a copy is likely to keep one of: by_birth and by_age.

    A shift in time keeps the age. Infants all start at about the same one, so for them the birth takes its place.
    """
    age = pl.col("age")
    by_birth = pl.struct("sex", "birth").hash()
    by_age = pl.when(age > 365).then(pl.struct("sex", age // 30).hash()).otherwise(by_birth)
    subjects = subjects.with_columns(age=(pl.col("start") - pl.col("birth")).dt.total_days())
    return subjects.with_columns(by_birth=by_birth, by_age=by_age)


def _identities(key: str) -> pl.Expr:
    """Count the people whom the holders of each key seem to be, by their sex and their birth or age."""
    return pl.min_horizontal(pl.col("by_birth", "by_age").n_unique().over(key))


def _equal_records(subjects: pl.DataFrame, dp: bool) -> list[pl.DataFrame]:
    """Link equal records that are too detailed to be equal by chance.

    An order set or a bundle of fees gives strangers the same values, so unless the gaps are detail enough, the birth
    or the age must agree too.
    """
    by_gaps = subjects.filter(pl.col("gaps") >= _LEAST_DETAIL).select("subject", group="record")
    detailed = subjects.filter(pl.col("values") + pl.col("gaps") >= _LEAST_DETAIL)
    is_rare = pl.lit(dp) | (_identities("record") <= _MOST_IDENTITIES)  # privacy allows no count of others
    by_birth = detailed.filter(is_rare | pl.col("exact_birth")).select("subject", group=pl.struct("record", "by_birth"))
    by_age = detailed.filter(is_rare).select("subject", group=pl.struct("record", "by_age"))
    return [_links(members) for members in (by_gaps, by_birth, by_age)]


def _equal_short_records(sketch: Sketch, subjects: pl.DataFrame) -> pl.DataFrame:
    """Link equal records that all start at one age, if hardly anyone else has that age or no one else their pieces."""
    age = pl.col("age")
    strangers = pl.len().over("age") - pl.len().over("record")
    rare_age = pl.col("exact_birth") & (age > 365) & (strangers <= _SAME_AGE_SHARE * pl.len())
    equal = subjects.with_columns(rare_age=rare_age, copies=pl.len().over("record"))
    equal = equal.filter(pl.col("copies") > 1, age.n_unique().over("record") == 1)
    pieces = sketch.pieces.join(equal.select("subject", "copies"), on="subject")
    holders = sketch.pieces.join(pieces, on="piece", how="semi").group_by("piece").len("holders")
    own = pieces.join(holders, on="piece").group_by("subject").agg(own=(pl.col("holders") == pl.col("copies")).sum())
    equal = equal.join(own, on="subject", how="left").filter(pl.col("rare_age") | (pl.col("own") >= _LEAST_OWN))
    return _links(equal.select("subject", group="record"))


def _telling_pieces(sketch: Sketch, subjects: pl.DataFrame, dp: bool) -> pl.DataFrame:
    """Return the pieces that count as evidence, numbered from 0. Those that no one shares are left out.

    A piece is `own` if it is unlikely to be routine care: its holders seem to be one person, or it has a gap in it and
    they seem to be no more than two.
    """
    if dp:  # rarity is a count of other people, so the same sex and birth stand in for it
        pieces = sketch.pieces.filter("measured").join(subjects.select("subject", "sex", "birth"), on="subject")
        pieces = pieces.with_columns(piece=pl.struct("piece", "sex", "birth").rank("dense"))
    else:
        pieces = sketch.pieces
    pieces = pieces.select(sketch.pieces.columns).with_columns(holders=pl.len().over("piece"))
    pieces = pieces.filter(pl.col("holders") > 1)
    pieces = pieces if dp else pieces.filter(pl.col("holders") <= _MOST_HOLDERS)
    pieces = pieces.hstack(subjects.select("birth", "by_birth", "by_age")[pieces["subject"]])
    pieces = pieces.with_columns(identities=_identities("piece"))
    of_one = (pl.col("identities") == 1) & pl.col("birth").is_not_null()
    own = of_one | (pl.col("timed") & (pl.col("identities") <= _MOST_IDENTITIES))
    return pieces.select("subject", pl.col("piece").rank("dense") - 1, "measured", "holders", own=own)


def _like_records(sketch: Sketch, subjects: pl.DataFrame, dp: bool) -> list[pl.DataFrame]:
    """Link the records that have a large share of their pieces in common."""
    pieces = _telling_pieces(sketch, subjects, dp)
    owner, piece, measured, holders, own = (column.to_numpy() for column in pieces)
    shape = (subjects.height, pieces["piece"].n_unique())
    sizes = np.bincount(sketch.pieces["subject"], minlength=subjects.height)
    base = MOST_PIECES + 1  # one product gives three counts, as the digits of a number in this base
    digits = 1 + base * measured.astype(np.int32) + base**2 * own.astype(np.int32)
    weighted = sparse.csr_array((digits, (owner, piece)), shape)
    held_by = sparse.csr_array((np.ones(len(piece), np.int32), (piece, owner)), shape[::-1])
    born = pl.when("exact_birth", pl.col("birth").is_not_null()).then(pl.struct("sex", "birth").rank("dense"))
    cell = subjects.select(born.cast(pl.Float64)).to_series().to_numpy()  # NaN, which equals nothing, if inexact
    chunk = np.cumsum(np.bincount(owner, holders, subjects.height)) // _PAIRS_AT_ONCE
    links = []
    for number in np.unique(chunk):
        rows = np.flatnonzero(chunk == number)
        pairs = (weighted[rows] @ held_by).tocoo()
        subject = rows[pairs.row]
        other = pairs.col.astype(np.int64)
        not_routine, with_values, shared = np.unravel_index(pairs.data, (base, base, base))
        share = shared / np.maximum(sizes[subject], sizes[other])
        alike = (with_values >= _MEASURED.pieces) & (share >= _MEASURED.share)
        alike |= (shared >= _PLAIN.pieces) & (share >= _PLAIN.share)
        alike &= not_routine >= _LEAST_OWN
        alike |= (cell[subject] == cell[other]) & (shared >= _BORN_ALIKE.pieces) & (share >= _BORN_ALIKE.share)
        links.append(pl.DataFrame({"subject": subject[alike], "other": other[alike]}))
    return links


def _components(links: list[pl.DataFrame], subjects: int) -> np.ndarray:
    """Number the groups of subjects that links join, directly or through others."""
    ends = tuple(column.to_numpy() for column in pl.concat(links))
    graph = sparse.coo_array((np.ones(len(ends[0]), bool), ends), shape=(subjects, subjects))
    return connected_components(graph, directed=False)[1]


def _find_groups(cohort: Cohort, profile: Profile, dp: bool) -> pl.DataFrame:
    """Return subject_id and group, which is equal for the subjects of one person."""
    sketch = sketch_cohort(cohort, profile)
    subjects = _with_identities(sketch.subjects).with_columns(
        subject=pl.int_range(pl.len(), dtype=pl.Int32),
        exact_birth=not dp and not births_are_coarse(sketch.subjects["birth"]),
    )
    known = subjects.join(cohort.subjects, on="subject_id").select("subject", group="person")
    links = [_links(known), *_equal_records(subjects, dp), *_like_records(sketch, subjects, dp)]
    if not dp:
        links.append(_equal_short_records(sketch, subjects))
        links.append(_links(same_birth_groups(sketch, _components(links, len(cohort)))))
    return subjects.select(ID, group=_components(links, len(cohort)))


def merge_duplicates(cohort: Cohort, profile: Profile, *, dp: bool = False, move_splits: bool = True) -> Cohort:
    """Make one person of the people whose records show them to be one.

    If the source's splits part such a person, all of them goes to held_out or else to tuning, so that nothing is
    learned from what the source kept back. Without `move` no split changes, and people merge only within a split.
    With `dp`, whether two subjects merge follows from their own records alone.
    """
    if len(cohort) < 2:
        return cohort
    subjects = cohort.subjects.join(_find_groups(cohort, profile, dp), on="subject_id", maintain_order="left")
    if move_splits:
        merged = pl.col("person").n_unique().over(_GROUP) > 1
        strictest = pl.coalesce(
            pl.when(name == _SPLIT).then(_SPLIT).max().over(_GROUP) for name in (HELD_OUT, TUNING, TRAIN)
        )
        subjects = subjects.with_columns(split=pl.when(merged).then(strictest).otherwise(_SPLIT))
    subjects = subjects.with_columns(whole=pl.col("person").min().over(_GROUP, _SPLIT))
    if (changed := subjects.filter(pl.col("person").n_unique().over("whole") > 1)).height:
        log.info(
            f"{changed.height:,} subjects count as {changed['whole'].n_unique():,} person(s): they repeat a record, or "
            "share a sex, a birth date and a code far beyond chance."
        )
    return replace(cohort, subjects=subjects.with_columns(person="whole").select(cohort.subjects.columns))

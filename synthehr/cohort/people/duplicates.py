"""Find one person under several ids (deduplication): a record held twice, or many records with one birth and sex.

Each rule links pairs of subjects, and the connected components of the links are the people. A wrong merge costs
little: two people count as one. A missed one lets a person count as many, which weakens every threshold on people.

Under differential privacy (`dp`), whether two subjects are linked must follow from their own records. So no rule may
then ask how rare something is in the cohort.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from synthehr.cohort.people.births import births_are_coarse, same_birth_groups
from synthehr.cohort.people.signatures import MAX_SHINGLES, compute_signatures
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import HELD_OUT, ID, TRAIN, TUNING, Cohort


class _MinOverlap(NamedTuple):
    """The least that the signatures of two records must have in common for them to be linked."""

    shingles: int
    share: float  # of the larger signature

    def is_met(self, shingles: np.ndarray, share: np.ndarray) -> np.ndarray:
        return (shingles >= self.shingles) & (share >= self.share)


# Lower limits find shorter and more heavily edited copies, and merge more strangers who had the same routine care.
_MIN_DETAIL = 12  # distinct values and gaps, for two equal records to be one person
_MEASURED_OVERLAP = _MinOverlap(6, 0.2)  # counting the shingles that hold measurements
_PLAIN_OVERLAP = _MinOverlap(12, 0.6)  # without measurements, where a schedule of visits makes records alike
_SAME_BIRTH_OVERLAP = _MinOverlap(5, 0.3)  # for subjects with one sex and one exact birth date
_MIN_DISTINCTIVE = 3  # shingles that no one else has, for equal short records; not routine ones, for similar records
_MAX_HOLDERS = 50  # a shingle that more subjects have is routine
_MAX_IDENTITIES = 2  # so is one that goes with more births and ages; a second may be a mistyped birth date
_RARE_AGE_SHARE = 1e-3  # an age in days that more of the cohort starts at is no evidence

_INFANT_DAYS = 365
_AGE_BIN_DAYS = 30
_PAIRS_AT_ONCE = 2_000_000  # bounds the memory of comparing signatures
_AGE = pl.col("age")
_GROUP = pl.col("group")
_SPLIT = pl.col("split")

log = logging.getLogger(__name__)


def _link_groups(members: pl.DataFrame) -> pl.DataFrame:
    """Turn rows of subject and group into links (subject, other) from each subject to the first of its group."""
    subject = pl.col("subject")
    return members.select(subject.cast(pl.Int64), other=subject.min().over(_GROUP).cast(pl.Int64))


def _with_identities(subjects: pl.DataFrame) -> pl.DataFrame:
    """Add `age`, in days at the record's start, and two hashes of who the subject seems to be.

    `birth_identity` hashes the sex and birth date. `age_identity` hashes the sex and age in months, which a copy keeps
    even if it was shifted in time. Infants all start at about the same age, so for them it is the birth identity too.
    """
    subjects = subjects.with_columns(age=(pl.col("start") - pl.col("birth")).dt.total_days())
    by_birth = pl.struct("sex", "birth").hash()
    by_age = pl.struct("sex", _AGE // _AGE_BIN_DAYS).hash()
    return subjects.with_columns(
        birth_identity=by_birth,
        age_identity=pl.when(_AGE > _INFANT_DAYS).then(by_age).otherwise(by_birth),
    )


def _count_identities(key: str) -> pl.Expr:
    """Estimate how many people the rows with each value of `key` are: the fewer of their birth and age identities."""
    return pl.min_horizontal(pl.col("birth_identity", "age_identity").n_unique().over(key))


def _link_equal_records(subjects: pl.DataFrame, dp: bool) -> list[pl.DataFrame]:
    """Link equal records that are too detailed to be equal by chance.

    An order set or a bundle of fees gives strangers the same values, so unless the gaps are detail enough, the birth
    or the age must agree too.
    """
    gaps = pl.col("distinct_gaps")
    same_gaps = subjects.filter(gaps >= _MIN_DETAIL).select("subject", group="record_hash")

    detailed = subjects.filter(pl.col("distinct_values") + gaps >= _MIN_DETAIL)
    is_rare = pl.lit(dp) | (_count_identities("record_hash") <= _MAX_IDENTITIES)  # DP allows no count of others
    same_birth = detailed.filter(is_rare | pl.col("exact_birth"))
    same_birth = same_birth.select("subject", group=pl.struct("record_hash", "birth_identity"))
    same_age = detailed.filter(is_rare).select("subject", group=pl.struct("record_hash", "age_identity"))
    return [_link_groups(members) for members in (same_gaps, same_birth, same_age)]


def _count_exclusive_shingles(shingles: pl.DataFrame, copies: pl.DataFrame) -> pl.DataFrame:
    """Return subject and exclusive: how many of a subject's shingles only the copies of its record have.

    `copies` has subject, and `copies`: the number of subjects with an equal record, itself included.
    """
    theirs = shingles.join(copies, on="subject")
    holders = shingles.join(theirs, on="shingle", how="semi").group_by("shingle").len("holders")
    is_exclusive = pl.col("holders") == pl.col("copies")
    return theirs.join(holders, on="shingle").group_by("subject").agg(exclusive=is_exclusive.sum())


def _link_equal_short_records(shingles: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    """Link equal records, however short, that all start at one age and are unlikely to be equal by chance.

    Either hardly anyone else starts at that age in days, or no one else has some of the records' shingles.
    """
    copies = pl.len().over("record_hash")
    others_of_that_age = pl.len().over("age") - copies
    is_rare_age = pl.col("exact_birth") & (_AGE > _INFANT_DAYS) & (others_of_that_age <= _RARE_AGE_SHARE * pl.len())
    equal = subjects.with_columns(is_rare_age=is_rare_age, copies=copies)
    equal = equal.filter(pl.col("copies") > 1, _AGE.n_unique().over("record_hash") == 1)
    exclusive = _count_exclusive_shingles(shingles, equal.select("subject", "copies"))
    equal = equal.join(exclusive, on="subject", how="left")
    linked = equal.filter(pl.col("is_rare_age") | (pl.col("exclusive") >= _MIN_DISTINCTIVE))
    return _link_groups(linked.select("subject", group="record_hash"))


def _informative_shingles(shingles: pl.DataFrame, subjects: pl.DataFrame, dp: bool) -> pl.DataFrame:
    """Return the shingles that are evidence of a duplicate: those that several subjects have, but not very many.

    The columns are subject, shingle (renumbered from 0), measured, holders and distinctive. A distinctive shingle is
    unlikely to be routine care: its holders seem to be one person, or it is timed and they seem to be at most two.
    """
    if dp:
        # Rarity is a count of other people. In its place, only measured shingles count, and they match only between
        # subjects of one sex and birth date.
        measured = shingles.filter("measured").join(subjects.select("subject", "sex", "birth"), on="subject")
        shingles = measured.with_columns(shingle=pl.struct("shingle", "sex", "birth").rank("dense"))
        shingles = shingles.drop("sex", "birth")
    shingles = shingles.with_columns(holders=pl.len().over("shingle")).filter(pl.col("holders") > 1)
    if not dp:
        shingles = shingles.filter(pl.col("holders") <= _MAX_HOLDERS)

    shingles = shingles.hstack(subjects.select("birth", "birth_identity", "age_identity")[shingles["subject"]])
    shingles = shingles.with_columns(identities=_count_identities("shingle"))
    of_one_person = (pl.col("identities") == 1) & pl.col("birth").is_not_null()
    timed_and_rare = pl.col("timed") & (pl.col("identities") <= _MAX_IDENTITIES)
    number = pl.col("shingle").rank("dense") - 1
    return shingles.select("subject", number, "measured", "holders", distinctive=of_one_person | timed_and_rare)


class _SharedShingles(NamedTuple):
    """Pairs of subjects, and how many informative shingles each pair has in common. Every array is [pairs]."""

    subject: np.ndarray
    other: np.ndarray
    total: np.ndarray
    measured: np.ndarray
    distinctive: np.ndarray


def _count_shared_shingles(informative: pl.DataFrame, subjects: int) -> Iterator[_SharedShingles]:
    """Yield, in chunks, every ordered pair of subjects that share a row of `_informative_shingles`.

    The counts come from multiplying the sparse [subjects, shingles] matrix by its transpose. One product gives all
    three, as the digits of a number: no count exceeds MAX_SHINGLES, so no digit carries into the next.
    """
    subject = informative["subject"].to_numpy()
    shingle = informative["shingle"].to_numpy()
    measured = informative["measured"].to_numpy().astype(np.int32)
    distinctive = informative["distinctive"].to_numpy().astype(np.int32)
    shingles = informative["shingle"].n_unique()

    base = MAX_SHINGLES + 1
    digits = 1 + base * measured + base**2 * distinctive
    by_subject = sparse.csr_array((digits, (subject, shingle)), (subjects, shingles))
    by_shingle = sparse.csr_array((np.ones(len(shingle), np.int32), (shingle, subject)), (shingles, subjects))

    most_pairs = np.bincount(subject, informative["holders"].to_numpy(), subjects)  # that each subject can be in
    chunk = np.cumsum(most_pairs) // _PAIRS_AT_ONCE
    for number in np.unique(chunk):
        rows = np.flatnonzero(chunk == number)
        pairs = (by_subject[rows] @ by_shingle).tocoo()
        shared_distinctive, shared_measured, shared = np.unravel_index(pairs.data, (base, base, base))
        yield _SharedShingles(rows[pairs.row], pairs.col.astype(np.int64), shared, shared_measured, shared_distinctive)


def _birth_cells(subjects: pl.DataFrame) -> np.ndarray:
    """Number the pairs of sex and exact birth date, [subjects]. An inexact birth gets NaN, which equals nothing."""
    is_exact = pl.col("exact_birth") & pl.col("birth").is_not_null()
    cell = pl.when(is_exact).then(pl.struct("sex", "birth").rank("dense"))
    return subjects.select(cell.cast(pl.Float64)).to_series().to_numpy()


def _link_similar_records(shingles: pl.DataFrame, subjects: pl.DataFrame, dp: bool) -> list[pl.DataFrame]:
    """Link the records whose signatures have a large share of their shingles in common."""
    signature_size = np.bincount(shingles["subject"], minlength=subjects.height)
    birth_cell = _birth_cells(subjects)
    links = []
    for shared in _count_shared_shingles(_informative_shingles(shingles, subjects, dp), subjects.height):
        share = shared.total / np.maximum(signature_size[shared.subject], signature_size[shared.other])
        overlaps = _MEASURED_OVERLAP.is_met(shared.measured, share) | _PLAIN_OVERLAP.is_met(shared.total, share)
        by_content = overlaps & (shared.distinctive >= _MIN_DISTINCTIVE)
        same_birth = birth_cell[shared.subject] == birth_cell[shared.other]
        by_birth = same_birth & _SAME_BIRTH_OVERLAP.is_met(shared.total, share)
        linked = by_content | by_birth
        links.append(pl.DataFrame({"subject": shared.subject[linked], "other": shared.other[linked]}))
    return links


def _connected_groups(links: list[pl.DataFrame], subjects: int) -> np.ndarray:
    """Return a group number for each subject, equal for those that links join, directly or through others."""
    edges = pl.concat(links)
    ends = (edges["subject"].to_numpy(), edges["other"].to_numpy())
    graph = sparse.coo_array((np.ones(edges.height, bool), ends), shape=(subjects, subjects))
    _, groups = connected_components(graph, directed=False)
    return groups


def _find_groups(cohort: Cohort, profile: Profile, dp: bool) -> pl.DataFrame:
    """Apply every rule, and return subject_id and group, which is equal for the subjects of one person."""
    signatures = compute_signatures(cohort, profile)
    subjects = _with_identities(signatures.subjects).with_columns(
        subject=pl.int_range(pl.len(), dtype=pl.Int32),
        exact_birth=not dp and not births_are_coarse(signatures.subjects["birth"]),
    )
    known_people = subjects.join(cohort.subjects, on="subject_id").select("subject", group="person")
    links = [
        _link_groups(known_people),
        *_link_equal_records(subjects, dp),
        *_link_similar_records(signatures.shingles, subjects, dp),
    ]
    if not dp:
        links.append(_link_equal_short_records(signatures.shingles, subjects))
        people_so_far = _connected_groups(links, len(cohort))
        links.append(_link_groups(same_birth_groups(signatures, people_so_far)))
    return subjects.select(ID, group=_connected_groups(links, len(cohort)))


def _move_to_strictest_split(subjects: pl.DataFrame) -> pl.DataFrame:
    """Put all of each newly merged group in the first of held_out, tuning and train that any of its subjects is in."""
    is_merged = pl.col("person").n_unique().over(_GROUP) > 1
    if_present = [pl.when(_SPLIT == name).then(_SPLIT).max().over(_GROUP) for name in (HELD_OUT, TUNING, TRAIN)]
    return subjects.with_columns(split=pl.when(is_merged).then(pl.coalesce(if_present)).otherwise(_SPLIT))


def merge_duplicates(cohort: Cohort, profile: Profile, *, dp: bool = False, move_splits: bool = True) -> Cohort:
    """Give one `person` to the subjects whose records show them to be one person.

    If such a person is in several of the source's splits, all of their subjects go to held_out or else to tuning, so
    that nothing is learned from what the source kept back. With `move_splits` off, no split changes, and subjects merge
    only within a split. With `dp`, whether two subjects merge follows from their own records alone.
    """
    if len(cohort) < 2:
        return cohort
    subjects = cohort.subjects.join(_find_groups(cohort, profile, dp), on="subject_id", maintain_order="left")
    if move_splits:
        subjects = _move_to_strictest_split(subjects)
    subjects = subjects.with_columns(new_person=pl.col("person").min().over(_GROUP, _SPLIT))
    merged = subjects.filter(pl.col("person").n_unique().over("new_person") > 1)
    if merged.height:
        log.info(
            f"{merged.height:,} subjects count as {merged['new_person'].n_unique():,} person(s): they repeat a record, "
            "or share a sex, a birth date and a code far beyond chance."
        )
    return replace(cohort, subjects=subjects.with_columns(person="new_person").select(cohort.subjects.columns))

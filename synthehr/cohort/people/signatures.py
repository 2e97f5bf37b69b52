"""Read a cohort once, and keep a small signature of each record, from which duplicates can be found.

A shingle is a hash of a few consecutive events, with their codes, values and the gaps before them. A record's
signature is its shingles with the lowest hashes, so similar records keep the same ones (bottom-k MinHash). No hash
depends on the date, so a copy that was shifted in time has the same signature.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from synthehr.cohort.hashing import hash_texts, mix64
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.cohort.roles import roles_of

SHINGLE_EVENTS = 3  # longer shingles match less often by chance, and fewer of them survive an edit
MAX_SHINGLES = 64  # kept of a record; more would measure similarity more finely, and take more memory

# A sort key is a group's number in the top 24 bits, and a hash in the other 40.
_HASH_BITS = np.uint64(40)
_HASH_MASK = np.uint64(2**40 - 1)
_SIGNATURE_BATCH_EVENTS = 500_000  # under 2**24, so that the number of a subject or an instant fits in a sort key
# The two lowest bits of a shingle are flags, which thus pass through the sort with it.
_MEASURED_BIT = 0b01
_TIMED_BIT = 0b10
_FLAG_BITS = np.uint64(2)


@dataclass(frozen=True)
class Signatures:
    """What is kept of a cohort's records. `subject` is a subject's row number in `subjects`.

    `subjects` has these columns:

    subject_id
    sex                             1 female, -1 male, 0 unknown
    birth, death, start             dates; `start` is that of the first event that is not demographic
    record_hash                     a hash of all events but the birth
    distinct_values, distinct_gaps  counts that say how detailed the record is

    `shingles` has up to MAX_SHINGLES rows a subject:

    subject, shingle
    measured                        its events all have values, and no two are equal
    timed                           time passes before at least one of its events
    """

    subjects: pl.DataFrame
    shingles: pl.DataFrame
    has_code: sparse.csr_array  # [subjects, codes]


def _sort_keys(groups: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Pack group numbers and hashes into 64-bit keys that sort by group and then by hash."""
    return (groups.astype(np.uint64) << _HASH_BITS) | (hashes & _HASH_MASK)


def _count_distinct(subject: np.ndarray, numbers: np.ndarray, subjects: int) -> np.ndarray:
    """Count each subject's distinct numbers. `subject` and `numbers` are [rows], and the result is [subjects]."""
    distinct_keys = pl.Series(_sort_keys(subject, mix64(numbers))).unique().to_numpy()
    return np.bincount((distinct_keys >> _HASH_BITS).astype(np.int64), minlength=subjects)


def _since_group_start(groups: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Subtract from `counter` its value at the first row of each group. `groups` must be sorted."""
    return counter - counter[np.searchsorted(groups, groups)]


def _lowest_shingles(subject: np.ndarray, hashes: np.ndarray, values: np.ndarray, gaps: np.ndarray) -> pl.DataFrame:
    """Hash every run of SHINGLE_EVENTS events, and return each subject's lowest as `Signatures.shingles`.

    The arguments are [events], sorted by subject and time.
    """
    reach = SHINGLE_EVENTS - 1
    starts = np.flatnonzero(subject[:-reach] == subject[reach:])  # of the runs that stay within one subject
    shingle = np.zeros(len(starts), np.uint64)
    measured = ~np.isnan(values[starts])
    timed = np.zeros(len(starts), bool)
    for offset in range(SHINGLE_EVENTS):
        rows = starts + offset
        shingle = mix64(shingle + hashes[rows])
        timed |= gaps[rows] > 0
        for earlier in range(offset):
            measured &= np.abs(values[rows] - values[starts + earlier]) > 0  # false if either is NaN
    shingle <<= _FLAG_BITS
    shingle[measured] |= np.uint64(_MEASURED_BIT)
    shingle[timed] |= np.uint64(_TIMED_BIT)

    keys = pl.Series(_sort_keys(subject[starts], shingle)).sort().unique(maintain_order=True).to_numpy()
    key_subject = (keys >> _HASH_BITS).astype(np.int32)
    kept = _since_group_start(key_subject, np.arange(len(keys))) < MAX_SHINGLES
    shingles = pl.DataFrame({"subject": key_subject[kept], "shingle": keys[kept] & _HASH_MASK})
    return shingles.with_columns(
        measured=(pl.col("shingle") & _MEASURED_BIT) != 0,
        timed=(pl.col("shingle") & _TIMED_BIT) != 0,
    )


def _hash_records(events: pl.DataFrame, subjects: int) -> tuple[dict[str, np.ndarray], pl.DataFrame]:
    """Return the columns record_hash, distinct_values and distinct_gaps, each [subjects], and the shingles.

    `events` has subject, time, code_hash and numeric_value, and is sorted by subject and time.
    """
    subject = events["subject"].to_numpy()
    values = events["numeric_value"].to_numpy()
    has_value = ~np.isnan(values)
    value_bits = events["numeric_value"].fill_null(np.inf).to_numpy().view(np.uint32).astype(np.uint64)

    seconds = events["time"].dt.epoch("s")
    starts_subject = np.diff(subject, prepend=-1) != 0
    gaps = np.where(starts_subject, 0, seconds.diff().fill_null(0).to_numpy()).astype(np.uint64)  # before each event
    has_gap = gaps > 0
    starts_instant = starts_subject | seconds.ne_missing(seconds.shift()).to_numpy()
    instant = np.cumsum(starts_instant)

    # The order within an instant is an accident of the export, so sort each instant by its events' hashes. The gap
    # stays with the instant's first row.
    content_hashes = mix64(events["code_hash"].to_numpy() + value_bits)
    order = np.argsort(_sort_keys(instant, content_hashes), kind="stable")
    event_hashes = mix64(content_hashes[order] + gaps)

    instant_in_record = _since_group_start(subject, instant).astype(np.uint64)
    record_hash = np.zeros(subjects, np.uint64)
    np.add.at(record_hash, subject, mix64(event_hashes + instant_in_record))
    columns = {
        "record_hash": record_hash,
        "distinct_values": _count_distinct(subject[has_value], value_bits[has_value], subjects),
        "distinct_gaps": _count_distinct(subject[has_gap], gaps[has_gap], subjects),
    }
    return columns, _lowest_shingles(subject, event_hashes, values[order], gaps)


def _with_code_columns(events: pl.DataFrame, profile: Profile, code_numbers: dict[str, int]) -> pl.DataFrame:
    """Replace each event's code by its code_hash, its code_number and its `roles_of`, and add `subject`.

    Codes that `code_numbers` lacks are added to it.
    """
    codes = events.select(CODE.unique())
    numbers = [code_numbers.setdefault(code, len(code_numbers)) for code in codes["code"]]
    per_code = pl.DataFrame({"code_hash": hash_texts(codes["code"]), "code_number": pl.Series(numbers, dtype=pl.Int32)})
    per_code = per_code.hstack(roles_of(codes, profile))
    code_row = events["code"].cast(pl.Enum(codes["code"])).to_physical()
    return events.select(ID, TIME, VALUE, subject=ID.rle_id().cast(pl.Int32)).hstack(per_code[code_row])


def _batch_signatures(events: pl.DataFrame, profile: Profile, code_numbers: dict[str, int]) -> Signatures:
    """Compute the signatures of one batch. `code_numbers` gives each code its column, and grows by the new ones."""
    events = _with_code_columns(events, profile, code_numbers)
    subjects = events.group_by(ID, maintain_order=True).agg(
        sex=pl.col("sex").sum().sign(),
        birth=TIME.filter("is_birth").min().dt.date(),
        death=TIME.filter("is_death").max().dt.date(),
        start=TIME.filter(~pl.col("is_demographic")).min().dt.date(),
    )
    columns, shingles = _hash_records(events.filter(~pl.col("is_birth")), subjects.height)
    entries = (events["subject"].to_numpy(), events["code_number"].to_numpy())
    has_code = sparse.csr_array((np.ones(events.height, bool), entries), shape=(subjects.height, len(code_numbers)))
    has_code = has_code.copy()  # frees the room that repeated codes took
    return Signatures(subjects.with_columns(**columns), shingles, has_code)


def compute_signatures(cohort: Cohort, profile: Profile) -> Signatures:
    """Compute the signature of every subject. The cohort must not be empty."""
    code_numbers: dict[str, int] = {}
    parts = [_batch_signatures(events, profile, code_numbers) for events in cohort.batches(_SIGNATURE_BATCH_EVENTS)]
    shingles = []
    subjects_before = 0
    for part in parts:
        part.has_code.resize(part.subjects.height, len(code_numbers))  # later batches brought more codes
        shingles.append(part.shingles.with_columns(pl.col("subject") + subjects_before))
        subjects_before += part.subjects.height
    has_code = sparse.vstack([part.has_code for part in parts], format="csr")
    return Signatures(pl.concat(part.subjects for part in parts), pl.concat(shingles), sparse.csr_array(has_code))

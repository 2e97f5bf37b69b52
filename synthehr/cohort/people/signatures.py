"""Read a cohort once, and keep the little that tells whether two subjects are one person."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from synthehr.cohort.hashing import hash_texts, scramble
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.cohort.roles import roles_of

PIECE_EVENTS = 3  # longer pieces match less often by chance, and fewer of them survive an edit
MOST_PIECES = 64  # kept of a record; more would measure a likeness more finely, and take more memory
_BATCH_EVENTS = 500_000  # under 2**24, since a row's or a subject's place fills the top 24 bits of a sort key
_HASH_BITS = np.uint64(40)
_HASH_MASK = np.uint64(2**40 - 1)


@dataclass(frozen=True)
class Sketch:
    """Subjects are numbered by their row in `subjects`.

    `record` is a hash of all events but the birth, which a shift in time does not change. `values` counts the distinct
    values, and `gaps` the distinct gaps between events. A piece is a hash of a few consecutive events; those with the
    lowest hashes are kept, so like records keep the same ones. It is `measured` if its events have distinct values, and
    `timed` if a gap comes before any of them.
    """

    subjects: pl.DataFrame  # subject_id, sex (1, -1 or 0 for unknown), birth, death, start, record, values, gaps
    pieces: pl.DataFrame  # subject, piece, measured, timed
    codes: sparse.csr_array  # [subjects, codes]: who holds which


def _keys(groups: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return numbers that sort by group and then by hash."""
    return (groups.astype(np.uint64) << _HASH_BITS) | (hashes & _HASH_MASK)


def _count_distinct(owner: np.ndarray, numbers: np.ndarray, subjects: int) -> np.ndarray:
    distinct = pl.Series(_keys(owner, scramble(numbers))).unique().to_numpy()
    return np.bincount((distinct >> _HASH_BITS).astype(np.int64), minlength=subjects)


def _lowest_pieces(owner: np.ndarray, hashes: np.ndarray, values: np.ndarray, gaps: np.ndarray) -> pl.DataFrame:
    starts = np.flatnonzero(owner[: 1 - PIECE_EVENTS] == owner[PIECE_EVENTS - 1 :])
    piece = np.zeros(len(starts), np.uint64)
    measured = ~np.isnan(values[starts])
    timed = np.zeros(len(starts), bool)
    for step in range(PIECE_EVENTS):
        timed |= gaps[starts + step] > 0
        piece = scramble(piece + hashes[starts + step])
        for earlier in range(step):
            measured &= np.abs(values[starts + step] - values[starts + earlier]) > 0
    for flag in (timed, measured):  # the lowest bits carry them through the sort
        piece = (piece << np.uint64(1)) | flag
    keys = pl.Series(_keys(owner[starts], piece)).sort().unique(maintain_order=True).to_numpy()
    subject = (keys >> _HASH_BITS).astype(np.int32)
    kept = np.arange(len(keys)) - np.searchsorted(subject, subject) < MOST_PIECES
    pieces = pl.DataFrame({"subject": subject[kept], "piece": keys[kept] & _HASH_MASK})
    return pieces.with_columns(measured=pl.col("piece") % 2 == 1, timed=pl.col("piece") % 4 >= 2)


def _records(events: pl.DataFrame, subjects: int) -> tuple[dict[str, np.ndarray], pl.DataFrame]:
    """Return each subject's record and counts, and the pieces. `events` has subject, time, code (a hash) and value."""
    owner = events["subject"].to_numpy()
    values = events["numeric_value"].to_numpy()
    seconds = events["time"].dt.epoch("s")
    same_subject = np.diff(owner, prepend=-1) == 0
    gaps = (seconds.diff().fill_null(0).to_numpy() * same_subject).astype(np.uint64)
    instant = np.cumsum(~same_subject | seconds.ne_missing(seconds.shift()).to_numpy())
    value_bits = events["numeric_value"].fill_null(np.inf).to_numpy().view(np.uint32).astype(np.uint64)
    valued = ~np.isnan(values)
    counts = {
        "values": _count_distinct(owner[valued], value_bits[valued], subjects),
        "gaps": _count_distinct(owner[gaps > 0], gaps[gaps > 0], subjects),
    }

    # The order within an instant is an accident of the export, so the hashes decide it.
    contents = scramble(events["code"].to_numpy() + value_bits)
    order = np.argsort(_keys(instant, contents), kind="stable")
    hashes = scramble(contents[order] + gaps)
    record = np.zeros(subjects, np.uint64)
    np.add.at(record, owner, scramble(hashes + (instant - instant[np.searchsorted(owner, owner)]).astype(np.uint64)))
    return {"record": record, **counts}, _lowest_pieces(owner, hashes, values[order], gaps)


def _sketch_batch(events: pl.DataFrame, profile: Profile, numbers: dict[str, int]) -> Sketch:
    """`numbers` gives each code its column, and grows by the codes that are new in this batch."""
    names = events.select(CODE.unique())
    book = names.select(
        code=pl.Series(hash_texts(names["code"])),
        number=pl.Series([numbers.setdefault(name, len(numbers)) for name in names["code"]], dtype=pl.Int32),
    ).hstack(roles_of(names, profile))
    rows = book[events["code"].cast(pl.Enum(names["code"])).to_physical()]
    events = events.select(ID, TIME, VALUE, subject=ID.rle_id().cast(pl.Int32)).hstack(rows)
    subjects = events.group_by(ID, maintain_order=True).agg(
        sex=pl.col("sex").sum().sign(),
        birth=TIME.filter("is_birth").min().dt.date(),
        death=TIME.filter("is_death").max().dt.date(),
        start=TIME.filter(~pl.col("is_demographic")).min().dt.date(),
    )
    columns, pieces = _records(events.filter(~pl.col("is_birth")), subjects.height)
    cells = events["subject"].to_numpy(), events["number"].to_numpy()
    codes = sparse.csr_array((np.ones(events.height, bool), cells), shape=(subjects.height, len(numbers)))
    return Sketch(subjects.with_columns(**columns), pieces, codes.copy())  # the copy frees the room of repeated codes


def sketch_cohort(cohort: Cohort, profile: Profile) -> Sketch:
    """Sketch every subject of a cohort that has at least one."""
    numbers: dict[str, int] = {}
    parts = [_sketch_batch(events, profile, numbers) for events in cohort.batches(_BATCH_EVENTS)]
    pieces = []
    done = 0
    for part in parts:
        part.codes.resize(part.subjects.height, len(numbers))
        pieces.append(part.pieces.with_columns(pl.col("subject") + done))
        done += part.subjects.height
    codes = sparse.vstack([part.codes for part in parts], format="csr")
    return Sketch(pl.concat(part.subjects for part in parts), pl.concat(pieces), sparse.csr_array(codes))

"""Read any MEDS 0.3 or 0.4 data set as batches of whole, sorted patients.

Every batch has exactly the columns of `SCHEMA`. Its rows are sorted by subject and time with static rows first,
times are naive UTC, values are finite or null, and no subject spans two batches.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from synthehr.cohort.layout import CODES_FILE, DATASET_FILE, PEOPLE_FILE, parquet_files
from synthehr.errors import InputError

TRAIN = "train"
TUNING = "tuning"
HELD_OUT = "held_out"
SPLITS = (TRAIN, TUNING, HELD_OUT)

MAX_EVENTS_PER_SUBJECT = 1_000_000  # a subject must fit in memory, and more suggests a wrong id column
BATCH_EVENTS = 2_000_000  # larger batches take more memory, and smaller ones scan an unsorted shard more often

SCHEMA = pl.Schema(
    {"subject_id": pl.Int64(), "time": pl.Datetime("us"), "code": pl.String(), "numeric_value": pl.Float32()}
)
ID = pl.col("subject_id")
TIME = pl.col("time")
CODE = pl.col("code")
VALUE = pl.col("numeric_value")
STATIC_TIME = np.iinfo(np.int64).min  # a null time as an integer: it sorts before every real time

_SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("tuning", "val", "valid", "validation"), TUNING),
    **dict.fromkeys(("held_out", "heldout", "holdout", "test"), HELD_OUT),
}
# The column `split` as one of SPLITS, or null for any other name.
_STANDARD_SPLIT = (
    pl.col("split")
    .str.strip_chars()
    .str.to_lowercase()
    .str.replace_all("[- ]", "_")
    .replace_strict(_SPLIT_SPELLINGS, default=None, return_dtype=pl.String)
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cohort:
    """A MEDS data set on disk, or a selection of its subjects. Only the table of subjects is held in memory.

    `subjects` has one row for each selected subject:

    subject_id
    person      equal for the subjects of one person, such as their stays. Privacy is counted by person.
    split       one of SPLITS, or null if the source gives none
    events      how many rows the subject has
    files       the indices in `files` of the shards that hold those rows
    """

    root: Path
    files: tuple[Path, ...]
    subjects: pl.DataFrame

    def __len__(self) -> int:
        return self.subjects.height

    @property
    def people(self) -> int:
        """The number of distinct people."""
        return self.subjects["person"].n_unique()

    @property
    def events(self) -> int:
        """The number of events."""
        return int(self.subjects["events"].sum())

    @property
    def unit(self) -> str:
        """What counts as one person, in words for a report."""
        return "subject" if self.people == len(self) else "person (subjects grouped by a person map or their records)"

    def person_of(self, subject_ids: np.ndarray | pl.Series) -> np.ndarray:
        """Return the person of each subject id, in the order given. Every id must be in this cohort."""
        asked = pl.DataFrame({"subject_id": subject_ids})
        return asked.join(self.subjects, on="subject_id", maintain_order="left")["person"].to_numpy()

    def split(self, *names: str) -> "Cohort":
        """Select the subjects that are in any of the named splits."""
        return replace(self, subjects=self.subjects.filter(pl.col("split").is_in(names)))

    def only(self, subject_ids: Iterable[int]) -> "Cohort":
        """Select the subjects with these ids, in the cohort's order. Unknown ids are ignored."""
        wanted = pl.Series(subject_ids, dtype=pl.Int64)
        return replace(self, subjects=self.subjects.filter(ID.is_in(wanted.implode())))

    def sample(self, subjects: int, seed: int = 0) -> "Cohort":
        """Select at most this many subjects, drawn at random."""
        ids = self.subjects["subject_id"].sort()
        return self.only(ids.sample(min(subjects, len(self)), seed=seed))

    def batches(self, events: int = BATCH_EVENTS) -> Iterator[pl.DataFrame]:
        """Yield about `events` rows at a time. A person's subjects share a batch."""
        people = self.subjects.group_by("person", maintain_order=True).agg(ID, pl.col("events").sum())
        events_before = pl.col("events").cum_sum() - pl.col("events")
        for batch in people.with_columns(batch=events_before // events).partition_by("batch"):
            yield self.only(batch["subject_id"].explode()).frame()

    def frame(self) -> pl.DataFrame:
        """Read every event at once. Use `batches` for a cohort that may not fit in memory."""
        ids = self.subjects["subject_id"]
        parts = [SCHEMA.to_frame()]
        for index in self.subjects["files"].explode().drop_nulls().unique().sort():
            with reading(self.files[index]):
                # The range lets the reader skip row groups.
                scan = _scan_shard(self.files[index]).filter(ID.is_between(ids.min(), ids.max()))
                parts.append(scan.filter(ID.is_in(ids.implode())).collect())
        return sort_events(pl.concat(parts))

    def codes(self) -> pl.Series:
        """Return the distinct codes in the files, sorted. They cover every split, whichever subjects are selected."""
        parts = [SCHEMA.to_frame().select(CODE)]
        for file in self.files:
            with reading(file):
                if not _is_empty(file):
                    parts.append(_scan_shard(file).select(CODE.unique()).collect())
        return pl.concat(parts)["code"].unique().sort()

    def metadata(self) -> dict[str, Any]:
        """Return the content of `metadata/dataset.json`, which is empty if there is no such file."""
        path = self.root / DATASET_FILE
        with reading(path):
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def descriptions(self) -> dict[str, str]:
        """Return the description of each code that has one in `metadata/codes.parquet`."""
        path = self.root / CODES_FILE
        with reading(path):
            if not path.exists() or "description" not in pl.read_parquet_schema(path):
                return {}
            return dict(pl.read_parquet(path, columns=["code", "description"], glob=False).drop_nulls().iter_rows())


def is_sorted(events: pl.DataFrame) -> bool:
    """Tell whether events are sorted by subject and time, with static rows first."""
    ids = events["subject_id"].to_numpy()
    times = events["time"].to_physical().fill_null(STATIC_TIME).to_numpy()
    next_subject = ids[1:] > ids[:-1]
    later_in_subject = (ids[1:] == ids[:-1]) & (times[1:] >= times[:-1])
    return bool((next_subject | later_in_subject).all())


def sort_events(events: pl.DataFrame) -> pl.DataFrame:
    """Sort by subject and time, static rows first, keeping the order within an instant."""
    return events if is_sorted(events) else events.sort(ID, TIME, maintain_order=True)


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn a reader's failure into an InputError that names the file.

    The library's own message may quote a patient's record, so it is left out.
    """
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read {path}: it is missing, truncated or not in the expected format ({type(error).__name__})."
        ) from error


def _scan_shard(file: Path) -> pl.LazyFrame:
    """Validate a shard's columns, and return a lazy scan that converts them to SCHEMA."""
    scan = pl.scan_parquet(file, glob=False, hive_partitioning=False)
    types = scan.collect_schema()
    id_column = "patient_id" if "subject_id" not in types and "patient_id" in types else "subject_id"
    for name in (id_column, "time", "code"):
        if name not in types:
            raise InputError(f"{file} has no `{name}` column; MEDS needs subject_id, time and code.")
    if not types[id_column].is_integer() or not isinstance(types["time"], pl.Datetime | pl.Date | pl.Null):
        raise InputError(
            f"{file} needs whole numbers in `{id_column}` and timestamps in `time`; try `synthehr import`."
        )
    value = VALUE.cast(pl.Float32) if "numeric_value" in types else pl.lit(None, pl.Float32)
    return scan.select(
        subject_id=pl.col(id_column).cast(pl.Int64),
        time=TIME.cast(SCHEMA["time"]),
        code=CODE.cast(pl.String),
        numeric_value=pl.when(value.is_finite()).then(value),
    )


def _is_empty(file: Path) -> bool:
    return pl.scan_parquet(file, glob=False).select(pl.len()).collect().item() == 0


def _count_events(file: Path) -> pl.DataFrame:
    """Return subject_id and events for one shard. Refuse rows that lack an id or a code."""
    with reading(file):
        if _is_empty(file):
            return pl.DataFrame(schema={"subject_id": pl.Int64, "events": pl.Int64})
        by_subject = _scan_shard(file).group_by(ID)
        counts = by_subject.agg(events=pl.len().cast(pl.Int64), null_codes=CODE.null_count()).collect()
    has_nulls = {"subject_id": counts["subject_id"].has_nulls(), "code": counts["null_codes"].sum() > 0}
    for column, found in has_nulls.items():
        if found:
            raise InputError(f"{file} has rows with no `{column}`; fill them in or remove them.")
    return counts.drop("null_codes")


def _index_shards(data: Path, files: tuple[Path, ...]) -> pl.DataFrame:
    """Return a row for each subject in each shard: subject_id, events, files (the shard's index) and split.

    `split` is the first part of the shard's path under `data`, which may or may not name a split.
    """
    return pl.concat(
        _count_events(file).with_columns(files=pl.lit(index, pl.Int32), split=pl.lit(file.relative_to(data).parts[0]))
        for index, file in enumerate(files)
    )


def _splits_in_metadata(root: Path) -> pl.DataFrame | None:
    """Return subject_id and split as the metadata lists them, or None if it does not."""
    for name in ("subject", "patient"):
        path = root / f"metadata/{name}_splits.parquet"
        if path.exists():
            with reading(path):
                table = pl.read_parquet(path, glob=False).rename({"patient_id": "subject_id"}, strict=False)
                return table.select(ID.cast(pl.Int64), pl.col("split").cast(pl.String))
    return None


def resolve_splits(assignments: pl.DataFrame, source: Path) -> pl.DataFrame:
    """Reduce rows of subject_id and split to one row a subject, with the split spelled as in SPLITS.

    A subject in two splits is an error. One whose split has an unknown name is left out, with a warning.
    """
    splits = assignments.select(ID, _STANDARD_SPLIT).drop_nulls().unique()
    in_two = splits.filter(ID.is_duplicated())["subject_id"].n_unique()
    if in_two:
        raise InputError(f"{in_two} subject(s) of {source} are in two splits; fix the splits, or train with --resplit.")
    in_unknown = assignments.drop_nulls().join(splits, on="subject_id", how="anti")["subject_id"].n_unique()
    if in_unknown:
        log.warning(
            f"{in_unknown} subject(s) of {source} are in a split other than {', '.join(SPLITS)}. `train` may learn "
            "from them; to prevent that, name their split held_out."
        )
    return splits


def _read_splits(root: Path, shard_index: pl.DataFrame) -> pl.DataFrame:
    """Return subject_id and split, from the metadata and from the folder that holds each subject's shard."""
    by_folder = shard_index.select(ID, _STANDARD_SPLIT).drop_nulls()
    by_metadata = _splits_in_metadata(root)
    return resolve_splits(by_folder if by_metadata is None else pl.concat([by_folder, by_metadata]), root)


def _with_person(subjects: pl.DataFrame, root: Path) -> pl.DataFrame:
    """Add `person`, as a run stored it with its copy of the data. Any other subject is its own person."""
    path = root / PEOPLE_FILE
    if path.exists():
        with reading(path):
            subjects = subjects.join(pl.read_parquet(path, glob=False), on="subject_id", how="left")
    stored_person = pl.col("^person$")  # as a pattern, it selects nothing where the column is absent
    return subjects.with_columns(person=pl.coalesce(stored_person, ID))


def _find_shards(root: Path) -> tuple[Path, ...]:
    """List the shards of a MEDS folder. Refuse a path that has none."""
    if not root.exists():
        raise InputError(f"{root} does not exist.")
    if not root.is_dir():
        raise InputError(f"{root} is a file, not a MEDS folder; convert it with `synthehr import`.")
    files = tuple(parquet_files(root / "data"))
    if not files:
        raise InputError(f"{root} has no parquet files under data/; convert other formats with `synthehr import`.")
    return files


def open_cohort(path: str | Path, use_splits: bool = True) -> Cohort:
    """Index and validate a MEDS folder. With `use_splits` off, the source's splits are ignored."""
    root = Path(path)
    files = _find_shards(root)
    shard_index = _index_shards(root / "data", files)
    subjects = shard_index.group_by(ID).agg(pl.col("events").sum(), "files")
    if subjects.is_empty():
        raise InputError(f"{root} holds no events.")
    if (subjects["events"] > MAX_EVENTS_PER_SUBJECT).any():
        raise InputError(f"A subject of {root} has over {MAX_EVENTS_PER_SUBJECT:,} events, the limit; check the ids.")

    if use_splits:
        subjects = subjects.join(_read_splits(root, shard_index), on="subject_id", how="left")
    else:
        subjects = subjects.with_columns(split=pl.lit(None, pl.String))
    subjects = _with_person(subjects, root)
    subjects = subjects.sort(pl.col("files").list.min(), ID)  # so that a batch touches few files
    return Cohort(root, files, subjects.select(ID, "person", "split", "events", "files"))

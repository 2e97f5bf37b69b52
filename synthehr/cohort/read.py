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

TRAIN, TUNING, HELD_OUT = SPLITS = ("train", "tuning", "held_out")
MAX_EVENTS_PER_SUBJECT = 1_000_000
BATCH_EVENTS = 2_000_000
SCHEMA = pl.Schema(
    {"subject_id": pl.Int64(), "time": pl.Datetime("us"), "code": pl.String(), "numeric_value": pl.Float32()}
)
ID, TIME, CODE, VALUE = (pl.col(name) for name in SCHEMA)
_SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("tuning", "val", "valid", "validation"), TUNING),
    **dict.fromkeys(("held_out", "heldout", "holdout", "test"), HELD_OUT),
}
_KNOWN_SPLIT = (
    pl.col("split")
    .str.strip_chars()
    .str.to_lowercase()
    .str.replace_all("[- ]", "_")
    .replace_strict(_SPLIT_SPELLINGS, default=None, return_dtype=pl.String)
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cohort:
    """A MEDS data set on disk. Only the table of subjects is held in memory."""

    root: Path
    files: tuple[Path, ...]
    subjects: pl.DataFrame  # subject_id, person, split (null if the source has none), events, files (indices)

    def __len__(self) -> int:
        return self.subjects.height

    @property
    def people(self) -> int:
        return self.subjects["person"].n_unique()

    @property
    def events(self) -> int:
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
        return replace(self, subjects=self.subjects.filter(pl.col("split").is_in(names)))

    def only(self, subject_ids: Iterable[int]) -> "Cohort":
        wanted = pl.Series(subject_ids, dtype=pl.Int64)
        return replace(self, subjects=self.subjects.filter(ID.is_in(wanted.implode())))

    def sample(self, subjects: int, seed: int = 0) -> "Cohort":
        """Return at most this many subjects, drawn at random."""
        return self.only(self.subjects["subject_id"].sort().sample(min(subjects, len(self)), seed=seed))

    def batches(self, events: int = BATCH_EVENTS) -> Iterator[pl.DataFrame]:
        """Yield about `events` rows at a time. A person's subjects share a batch."""
        people = self.subjects.group_by("person", maintain_order=True).agg(ID, pl.col("events").sum())
        batch = (pl.col("events").cum_sum() - pl.col("events")) // events
        for part in people.with_columns(batch=batch).partition_by("batch"):
            yield self.only(part["subject_id"].explode()).frame()

    def frame(self) -> pl.DataFrame:
        """Read every event at once. Use `batches` for a cohort that may not fit in memory."""
        ids, parts = self.subjects["subject_id"], [SCHEMA.to_frame()]
        for index in self.subjects["files"].explode().drop_nulls().unique().sort():
            with reading(self.files[index]):
                # The range lets the reader skip row groups.
                scan = _scan(self.files[index]).filter(ID.is_between(ids.min(), ids.max()))
                parts.append(scan.filter(ID.is_in(ids.implode())).collect())
        return sort_events(pl.concat(parts))

    def codes(self) -> pl.Series:
        """Return the distinct codes in the files, sorted. They cover every split, whichever subjects are chosen."""
        parts = [SCHEMA.to_frame().select(CODE)]
        for file in self.files:
            with reading(file):
                if not _is_empty(file):
                    parts.append(_scan(file).select(CODE.unique()).collect())
        return pl.concat(parts)["code"].unique().sort()

    def metadata(self) -> dict[str, Any]:
        path = self.root / DATASET_FILE
        with reading(path):
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def descriptions(self) -> dict[str, str]:
        path = self.root / CODES_FILE
        with reading(path):
            if not path.exists() or "description" not in pl.read_parquet_schema(path):
                return {}
            return dict(pl.read_parquet(path, columns=["code", "description"], glob=False).drop_nulls().iter_rows())


def is_sorted(events: pl.DataFrame) -> bool:
    ids, times = events["subject_id"].to_numpy(), events["time"].to_physical().fill_null(-(2**63)).to_numpy()
    return bool(((ids[1:] > ids[:-1]) | (ids[1:] == ids[:-1]) & (times[1:] >= times[:-1])).all())


def sort_events(events: pl.DataFrame) -> pl.DataFrame:
    """Sort by subject and time, static rows first, keeping the order within an instant."""
    return events if is_sorted(events) else events.sort(ID, TIME, maintain_order=True)


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Name the file when a reader fails. The library's own message may quote a record, so it is left out."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read {path}: it is missing, truncated or not in the expected format ({type(error).__name__})."
        ) from error


def _scan(file: Path) -> pl.LazyFrame:
    scan = pl.scan_parquet(file, glob=False, hive_partitioning=False)
    types = scan.collect_schema()
    subject = "patient_id" if "subject_id" not in types and "patient_id" in types else "subject_id"
    for name in (subject, "time", "code"):
        if name not in types:
            raise InputError(f"{file} has no `{name}` column; MEDS needs subject_id, time and code.")
    if not types[subject].is_integer() or not isinstance(types["time"], pl.Datetime | pl.Date | pl.Null):
        raise InputError(f"{file} needs whole numbers in `{subject}` and timestamps in `time`; try `synthehr import`.")
    value = VALUE.cast(pl.Float32) if "numeric_value" in types else pl.lit(None, pl.Float32)
    return scan.select(
        subject_id=pl.col(subject).cast(pl.Int64),
        time=TIME.cast(SCHEMA["time"]),
        code=CODE.cast(pl.String),
        numeric_value=pl.when(value.is_finite()).then(value),
    )


def _is_empty(file: Path) -> bool:
    return not pl.scan_parquet(file, glob=False).select(pl.len()).collect().item()


def _census(file: Path) -> pl.DataFrame:
    """Count each subject's events in one shard."""
    with reading(file):
        if _is_empty(file):
            return pl.DataFrame(schema={"subject_id": pl.Int64, "events": pl.Int64})
        counts = _scan(file).group_by(ID).agg(events=pl.len().cast(pl.Int64), blank=CODE.null_count()).collect()
    for column, blank in (("subject_id", counts["subject_id"].has_nulls()), ("code", counts["blank"].sum())):
        if blank:
            raise InputError(f"{file} has rows with no `{column}`; fill them in or remove them.")
    return counts.drop("blank")


def _listed_splits(root: Path) -> pl.DataFrame | None:
    for name in ("subject", "patient"):
        if (path := root / f"metadata/{name}_splits.parquet").exists():
            with reading(path):
                table = pl.read_parquet(path, glob=False).rename({"patient_id": "subject_id"}, strict=False)
                return table.select(ID.cast(pl.Int64), pl.col("split").cast(pl.String))
    return None


def one_split_each(claims: pl.DataFrame, source: Path) -> pl.DataFrame:
    """Reduce rows of subject_id and split, however spelled, to one a subject. An unknown name counts as no split."""
    splits = claims.select(ID, _KNOWN_SPLIT).drop_nulls().unique()
    if torn := splits.filter(ID.is_duplicated())["subject_id"].n_unique():
        raise InputError(f"{torn} subject(s) of {source} are in two splits; fix the splits, or train with --resplit.")
    if unknown := claims.drop_nulls().join(splits, on="subject_id", how="anti")["subject_id"].n_unique():
        log.warning(
            f"{unknown} subject(s) of {source} are in a split other than {', '.join(SPLITS)}. `train` may learn from "
            "them; to prevent that, name their split held_out."
        )
    return splits


def _splits(root: Path, placed: pl.DataFrame) -> pl.DataFrame:
    """Take each subject's split from the metadata, and from the folder that holds its shard."""
    folders = placed.select(ID, _KNOWN_SPLIT).drop_nulls()
    listed = _listed_splits(root)
    return one_split_each(folders if listed is None else pl.concat([folders, listed]), root)


def open_cohort(path: str | Path, use_splits: bool = True) -> Cohort:
    """Index and validate a MEDS folder. With `use_splits` off, the source's splits are ignored."""
    root = Path(path)
    if not root.is_dir():
        problem = (
            "is a file, not a MEDS folder; convert it with `synthehr import`" if root.exists() else "does not exist"
        )
        raise InputError(f"{root} {problem}.")
    data = root / "data"
    files = tuple(parquet_files(data))
    if not files:
        raise InputError(f"{root} has no parquet files under data/; convert other formats with `synthehr import`.")
    placed = pl.concat(
        _census(file).with_columns(files=pl.lit(index, pl.Int32), split=pl.lit(file.relative_to(data).parts[0]))
        for index, file in enumerate(files)
    )
    subjects = placed.group_by(ID).agg(pl.col("events").sum(), "files")
    if subjects.is_empty():
        raise InputError(f"{root} holds no events.")
    if (subjects["events"] > MAX_EVENTS_PER_SUBJECT).any():
        raise InputError(f"A subject of {root} has over {MAX_EVENTS_PER_SUBJECT:,} events, the limit; check the ids.")
    if use_splits:
        subjects = subjects.join(_splits(root, placed), on="subject_id", how="left")
    else:
        subjects = subjects.with_columns(split=pl.lit(None, pl.String))
    if (root / PEOPLE_FILE).exists():
        with reading(root / PEOPLE_FILE):
            subjects = subjects.join(pl.read_parquet(root / PEOPLE_FILE, glob=False), on="subject_id", how="left")
    subjects = subjects.with_columns(person=pl.coalesce("^person$", ID))
    subjects = subjects.sort(pl.col("files").list.min(), ID)  # so that a batch touches few files
    return Cohort(root, files, subjects.select(ID, "person", "split", "events", "files"))

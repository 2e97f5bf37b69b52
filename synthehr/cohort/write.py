"""Write valid MEDS 0.4."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import meds
import polars as pl
import pyarrow.parquet as pq

from synthehr.cohort.layout import CODES_FILE, DATASET_FILE, PEOPLE_FILE, SPLITS_FILE, parquet_files
from synthehr.cohort.read import CODE, ID, SCHEMA
from synthehr.storage import write_json

ROW_GROUP_ROWS = 250_000  # smaller groups let a reader skip more rows, and compress less well


def write_shard(root: Path, name: str, events: pl.DataFrame) -> None:
    """Write whole, sorted subjects to `data/NAME.parquet`."""
    path = root / "data" / f"{name}.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    table = meds.DataSchema.align(events.select(SCHEMA.names()).to_arrow())
    pq.write_table(table, path, compression="zstd", row_group_size=ROW_GROUP_ROWS)


def write_by_split(root: Path, number: int, events: pl.DataFrame, splits: pl.DataFrame | None) -> None:
    """Write a batch as one shard for each split. Subjects whose split is null stay outside the splits' folders."""
    if splits is None:
        write_shard(root, str(number), events)
        return
    for (name,), members in splits.group_by("split"):
        part = events.filter(ID.is_in(members["subject_id"].implode()))
        if part.height:
            write_shard(root, f"{name}/{number}" if name else str(number), part)


def _write_codes(root: Path, descriptions: Mapping[str, str]) -> None:
    """List the codes that occur in the shards under `root`, with their descriptions."""
    parts = [pl.DataFrame(schema={"code": pl.String})]
    for shard in parquet_files(root / "data"):
        parts.append(pl.scan_parquet(shard, glob=False).select(CODE.unique()).collect())
    codes = pl.concat(parts).unique().sort(CODE)
    codes = codes.with_columns(
        description=pl.Series([descriptions.get(code) for code in codes["code"]], dtype=pl.String),
        parent_codes=pl.lit(None, pl.List(pl.String)),
    )
    pq.write_table(meds.CodeMetadataSchema.align(codes.to_arrow()), root / CODES_FILE)


def _write_splits(root: Path, splits: pl.DataFrame) -> None:
    """Write each subject's split, and each subject's person if `splits` has that column."""
    assigned = splits.select(ID, "split").drop_nulls().sort(ID)
    pq.write_table(meds.SubjectSplitSchema.align(assigned.to_arrow()), root / SPLITS_FILE)
    if "person" in splits.columns:
        pq.write_table(splits.select(ID, "person").to_arrow(), root / PEOPLE_FILE)


def write_metadata(
    root: Path, metadata: Mapping[str, Any], descriptions: Mapping[str, str], splits: pl.DataFrame | None
) -> None:
    """Write the metadata folder for the shards that are already under `root`."""
    (root / "metadata").mkdir(exist_ok=True)
    _write_codes(root, descriptions)
    if splits is not None:
        _write_splits(root, splits)
    write_json(root / DATASET_FILE, {"etl_name": "synthehr", "meds_version": meds.__version__, **metadata})


def write_cohort(
    root: Path,
    batches: Iterable[pl.DataFrame],
    metadata: Mapping[str, Any],
    descriptions: Mapping[str, str] | None = None,
    splits: pl.DataFrame | None = None,
) -> None:
    """Write batches of whole, sorted subjects into the folder `root`.

    `splits` has subject_id, split and perhaps person, and covers every subject. Without it the cohort has no splits.
    """
    (root / "data").mkdir(parents=True, exist_ok=True)
    for number, events in enumerate(batches):
        write_by_split(root, number, events, splits)
    write_metadata(root, metadata, descriptions or {}, splits)

"""Time `import` on the simulated hospital as one CSV, and reading on one shuffled MEDS shard, with peak memory.

python -m benchmarks.importing [--rows 20e6]
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks.measure import measure
from synthehr.cohort.hospital import simulate
from synthehr.cohort.read import open_cohort
from synthehr.tables.importer import import_tables

PART_PATIENTS = 10_000
EVENTS_PER_PATIENT = 71
CASES = {
    "sorted": "importing a CSV sorted by patient",
    "shuffled": "importing a CSV in no order, with text ids",
    "spreadsheet": "importing semicolons, day-first dates, decimal commas and text ids",
    "read": "reading one MEDS shard in no order",
}


def simulate_parts(rows: float, shuffled: bool) -> Iterator[pl.DataFrame]:
    """Yield the cohort in parts. When shuffled, every part has rows of any patient."""
    patients = int(rows / EVENTS_PER_PATIENT)
    rng = np.random.default_rng(0)
    for done in range(0, patients, PART_PATIENTS):
        part = simulate(min(PART_PATIENTS, patients - done), seed=done, first_id=done)
        yield part.with_columns(subject_id=rng.integers(0, patients, len(part))) if shuffled else part


def write_shuffled_shard(path: Path, rows: float) -> int:
    """Write a MEDS folder with one unsorted shard, and return its number of rows."""
    (path / "data").mkdir(parents=True)
    written = 0
    with pq.ParquetWriter(path / "data/0.parquet", simulate(1).to_arrow().schema) as writer:
        for part in simulate_parts(rows, shuffled=True):
            writer.write_table(part.to_arrow())
            written += len(part)
    return written


def write_csv(path: Path, case: str, rows: float) -> int:
    """Write the CSV of one of the CASES, and return its number of rows."""
    style = {"datetime_format": "%Y-%m-%d %H:%M:%S"}
    if case == "spreadsheet":
        style = {"datetime_format": "%d/%m/%Y %H:%M", "separator": ";", "decimal_comma": True}
    written = 0
    with path.open("wb") as file:
        for part in simulate_parts(rows, shuffled=case == "shuffled"):
            if case != "sorted":
                part = part.with_columns(pl.format("MRN-{}", "subject_id").alias("subject_id"))
            part.write_csv(file, include_header=written == 0, **style)
            written += len(part)
    return written


def write_source(path: Path, case: str, rows: float) -> dict[str, int]:
    return {"rows": write_shuffled_shard(path, rows) if case == "read" else write_csv(path, case, rows)}


def import_source(source: Path) -> None:
    import_tables(source, source.with_name("meds"))


def read_source(source: Path) -> dict[str, int]:
    return {"events": sum(map(len, open_cohort(source).batches()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=20e6)
    wanted = parser.parse_args().rows
    print("| Input | Rows a second | Peak memory |\n|---|---|---|")
    for case, title in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder) / "source"
            # Written by another process, since a child's peak is at least the size of its parent.
            rows = measure(write_source, source, case, wanted)["rows"]
            took = measure(read_source if case == "read" else import_source, source)
        print(f"| {title} | {rows / took['seconds'] / 1e6:.1f}M | {took['peak_gib']:.1f} GiB |", flush=True)


if __name__ == "__main__":
    main()

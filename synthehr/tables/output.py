"""Write the extracted events, and their metadata, as MEDS.

`subjects` and `codes` are the tables that `decode` returns. An event refers to a row of each.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from synthehr.cohort.layout import CODES_FILE, KEY_FILE, SPLITS_FILE
from synthehr.cohort.people.ids import SOURCE_ID
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import CODE, ID, TIME
from synthehr.cohort.roles import roles_of
from synthehr.cohort.write import write_by_split, write_metadata
from synthehr.progress import track
from synthehr.tables.decode import UNREPORTED
from synthehr.tables.extract import EventExtractor
from synthehr.tables.flaws import repair_flaws
from synthehr.tables.output_folder import import_record
from synthehr.tables.skip_log import SkipLog


def _without_skipped(events: pl.DataFrame, column: str, decoded: pl.DataFrame, skip_log: SkipLog) -> pl.DataFrame:
    """Leave out, and log, the events whose `column` refers to a row of `decoded` that has a skip_reason."""
    reasons = decoded["skip_reason"]
    is_skipped = reasons.is_not_null().gather(events[column])
    if not is_skipped.any():
        return events
    skipped = events.filter(is_skipped)
    for (reason,), rows in skipped.with_columns(reasons.gather(skipped[column])).group_by("skip_reason"):
        if reason != UNREPORTED:
            skip_log.record(rows["row"], str(reason))
    return events.filter(~is_skipped)


def _clean_batches(
    extractor: EventExtractor, subjects: pl.DataFrame, codes: pl.DataFrame, skip_log: SkipLog
) -> Iterator[pl.DataFrame]:
    """Yield the extracted events in batches of whole patients, without the skipped ones and with flaws repaired.

    They gain a subject_id, and `code` becomes a row number in `codes`.
    """
    first_code_of_kind = pl.Series(np.searchsorted(codes["kind"], np.arange(len(extractor.kinds))), dtype=pl.UInt32)
    roles = roles_of(codes, load_profile())
    for events in extractor.sorter.batches(subjects["canonical"].to_numpy()):
        events = events.with_columns(code=first_code_of_kind.gather(events["kind"]) + events["code"])
        events = _without_skipped(events, "subject", subjects, skip_log)
        events = _without_skipped(events, "code", codes, skip_log)
        events = events.with_columns(subjects["subject_id"].gather(events["subject"]))
        events = repair_flaws(events, roles, skip_log)
        yield events


def _splits(subjects: pl.DataFrame) -> pl.DataFrame | None:
    """Return subject_id and split, or None if the source gave no one a split."""
    return subjects.select(ID, "split") if subjects["split"].count() else None


def _count_patients(events: pl.DataFrame, is_counted: pl.Series) -> np.ndarray:
    """Count the patients who have each row of `codes`. Rows for which `is_counted` is false get 0."""
    pairs = events.select(ID, CODE).filter(is_counted.gather(events["code"]))
    return np.bincount(pairs.unique()["code"], minlength=len(is_counted))


def write_events(
    root: Path, extractor: EventExtractor, subjects: pl.DataFrame, codes: pl.DataFrame, skip_log: SkipLog
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Sort the events and write them as shards. Return the `subjects`, one row each, and the `codes` that occur.

    `codes` gains a count of `events`. Where one code has rows with different descriptions, each of those rows also
    gets its number of `patients`.
    """
    subject_events = np.zeros(len(subjects), np.int64)
    code_events = np.zeros(len(codes), np.int64)
    code_patients = np.zeros(len(codes), np.int64)
    has_rival_descriptions = codes.select(pl.col("description").n_unique().over(CODE) > 1).to_series()
    splits = _splits(subjects)

    # One shard is compressed on another thread while the next is sorted.
    with track("Writing MEDS", max(extractor.sorter.events, 1)) as update, ThreadPoolExecutor(1) as writer:
        writing: Future[None] = writer.submit(lambda: None)
        for number, events in enumerate(_clean_batches(extractor, subjects, codes, skip_log)):
            subject_events += np.bincount(events["subject"], minlength=len(subjects))
            code_events += np.bincount(events["code"], minlength=len(codes))
            code_patients += _count_patients(events, has_rival_descriptions)
            events = events.select(ID, TIME, CODE, codes["position"].gather(events["code"]), numeric_value="value")
            events = events.sort(ID, TIME, "position", maintain_order=True)
            writing.result()
            if events.height:
                events = events.with_columns(codes["code"].gather(events["code"]))
                writing = writer.submit(write_by_split, root, number, events, splits)
            update(int(code_events.sum()))
        writing.result()

    codes = codes.with_columns(events=code_events, patients=code_patients)
    return subjects.filter(subject_events > 0).unique("subject_id").sort(ID), codes.filter(code_events > 0)


def _common_descriptions(codes: pl.DataFrame) -> dict[str, str]:
    """Keep a description that at least half of its code's patients have. A rarer one may be a note about one of them.

    A code with a single description keeps it: its patients were not counted, and 0 is half of 0.
    """
    patients = pl.col("patients")
    descriptions = codes.group_by(CODE, "description").agg(patients.sum()).sort("description")
    common = descriptions.filter(2 * patients >= patients.sum().over(CODE))
    return dict(common.select(CODE, "description").drop_nulls().iter_rows())


def write_import_metadata(root: Path, subjects: pl.DataFrame, codes: pl.DataFrame, exclusions: dict[str, bool]) -> None:
    """Write the MEDS metadata for what `write_events` returned, and the key to the source's ids if they changed."""
    (root / "metadata").mkdir(exist_ok=True)
    is_renumbered = subjects.select((SOURCE_ID != ID.cast(pl.String)).any()).item()
    if is_renumbered:
        pq.write_table(subjects.select(ID, SOURCE_ID).to_arrow(), root / KEY_FILE)

    splits = _splits(subjects)
    written = [file for folder in ("data", "metadata") for file in (root / folder).rglob("*.*")]
    files = [file.relative_to(root).as_posix() for file in written]
    files += [CODES_FILE] if splits is None else [CODES_FILE, SPLITS_FILE]  # which are written next
    write_metadata(root, {"synthehr": exclusions | import_record(files)}, _common_descriptions(codes), splits)

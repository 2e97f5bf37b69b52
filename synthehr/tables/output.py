"""Write an import's MEDS folder: whole or not at all, and never over anything that an import did not write."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from synthehr.cohort.layout import CODES_FILE, DATASET_FILE, KEY_FILE, SPLITS_FILE
from synthehr.cohort.people.ids import SOURCE_ID
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import CODE, ID, TIME
from synthehr.cohort.roles import roles_of
from synthehr.cohort.write import write_by_split, write_metadata
from synthehr.errors import InputError
from synthehr.progress import track
from synthehr.storage import atomic_folder, locked
from synthehr.tables.extract import Extraction
from synthehr.tables.flaws import without_flaws
from synthehr.tables.skip_log import SkipLog

FORMAT_VERSION = 1
_EVENTS = pl.col("events")


def _check_ours(out: Path) -> None:
    """Allow only a new or empty folder, or an earlier import to which nothing was added."""
    if out.is_file() or out == Path.cwd() or out.is_mount():
        raise InputError(f"--out {out} cannot be replaced; name a new folder.")
    try:
        stamp = json.loads((out / DATASET_FILE).read_bytes())["synthehr"]["import"]
        ours = {out / name for name in (*stamp["files"], DATASET_FILE)}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    ours |= {folder for file in ours for folder in file.parents}
    if any(entry not in ours for entry in out.rglob("*")):
        raise InputError(f"{out} holds files that `synthehr import` did not write; pass a new or empty --out folder.")


@contextmanager
def claimed(out: Path) -> Iterator[Path]:
    """Yield an owner-only folder that becomes `out` when whole. The system frees the lock if the process dies."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with locked(out.parent / f".{out.name}.synthehr-lock", f"Another import is writing {out}; wait for it to end."):
        _check_ours(out)
        with atomic_folder(out) as root:
            root.chmod(0o700)
            yield root
            _check_ours(out)  # someone may have put files there meanwhile


def _without_dropped(events: pl.DataFrame, named: pl.DataFrame, number: str, ledger: SkipLog) -> pl.DataFrame:
    """Leave out the events whose subject or code has a `reason`. An empty reason is not worth reporting."""
    dropped = named["reason"].is_not_null().gather(events[number])
    if not dropped.any():
        return events
    lost = events.filter(dropped)
    for (reason,), rows in lost.with_columns(named["reason"].gather(lost[number])).group_by("reason"):
        if reason:
            ledger.note(rows["row"], str(reason))
    return events.filter(~dropped)


def _splits(subjects: pl.DataFrame) -> pl.DataFrame | None:
    return subjects.select(ID, "split") if subjects["split"].count() else None


def _count_carriers(events: pl.DataFrame, contested: pl.Series) -> np.ndarray:
    """Count the subjects that have each contested code number."""
    rows = events.select(ID, CODE).filter(contested.gather(events["code"]))
    return np.bincount(rows.unique()["code"], minlength=len(contested))


def write_events(
    root: Path, extraction: Extraction, subjects: pl.DataFrame, codes: pl.DataFrame, ledger: SkipLog
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Sort and write the events. Return the rows of `subjects` and `codes` in use, each with its count of `events`.

    A code whose rows differ in their description also gets the number of `carriers`: the subjects with each.
    """
    firsts = pl.Series(np.searchsorted(codes["kind"], np.arange(len(extraction.kinds))), dtype=pl.UInt32)
    by_subject, by_code = np.zeros(len(subjects), np.int64), np.zeros(len(codes), np.int64)
    contested = codes.select(pl.col("description").n_unique().over(CODE) > 1).to_series()
    carriers, splits = np.zeros(len(codes), np.int64), _splits(subjects)
    roles = roles_of(codes, load_profile())
    with track("Writing MEDS", max(extraction.spill.events, 1)) as update, ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)  # one shard is compressed while the next is sorted
        for number, events in enumerate(extraction.spill.drain(subjects["home"].to_numpy())):
            events = events.with_columns(code=firsts.gather(events["kind"]) + events["code"])
            events = _without_dropped(events, subjects, "subject", ledger)
            events = _without_dropped(events, codes, "code", ledger)
            events = events.with_columns(subjects["subject_id"].gather(events["subject"]))
            events = without_flaws(events, roles, ledger)
            by_subject += np.bincount(events["subject"], minlength=len(subjects))
            by_code += np.bincount(events["code"], minlength=len(codes))
            events = events.select(ID, TIME, CODE, codes["place"].gather(events["code"]), numeric_value="value")
            carriers += _count_carriers(events, contested)
            events = events.sort(ID, TIME, "place", maintain_order=True)
            writing.result()
            if events.height:
                events = events.with_columns(codes["code"].gather(events["code"]))
                writing = writer.submit(write_by_split, root, number, events, splits)
            update(int(by_code.sum()))
        writing.result()
    subjects, codes = subjects.with_columns(events=by_subject), codes.with_columns(events=by_code, carriers=carriers)
    return subjects.filter(_EVENTS > 0).unique("subject_id").sort(ID), codes.filter(_EVENTS > 0)


def _descriptions(codes: pl.DataFrame) -> dict[str, str]:
    """Keep a description that half of its code's patients carry. A rarer one may be a note about one of them."""
    carriers = pl.col("carriers")
    texts = codes.group_by(CODE, "description").agg(carriers.sum()).sort("description")
    return dict(texts.filter(2 * carriers >= carriers.sum().over(CODE)).drop("carriers").drop_nulls().iter_rows())


def describe(root: Path, subjects: pl.DataFrame, codes: pl.DataFrame, exclusions: dict[str, bool]) -> None:
    """Write the key and the metadata, which lists our files so that a later import can tell them from a user's."""
    (root / "metadata").mkdir(exist_ok=True)
    if subjects.select((SOURCE_ID != ID.cast(pl.String)).any()).item():
        pq.write_table(subjects.select(ID, SOURCE_ID).to_arrow(), root / KEY_FILE)
    splits = _splits(subjects)
    written = [f.relative_to(root).as_posix() for part in ("data", "metadata") for f in (root / part).rglob("*.*")]
    written += [CODES_FILE, *([SPLITS_FILE] if splits is not None else [])]
    stamp = {"format_version": FORMAT_VERSION, "files": sorted(written)}
    write_metadata(root, {"synthehr": {**exclusions, "import": stamp}}, _descriptions(codes), splits)

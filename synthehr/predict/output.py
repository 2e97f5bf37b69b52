"""Write patient-level results: owner-only, and never into a folder of the run that is meant to be passed on."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.cohort.read import ID
from synthehr.errors import InputError
from synthehr.predict.estimates import CLASS, NUMBER, RISK
from synthehr.predict.task import Task
from synthehr.run.folder import Run
from synthehr.storage import atomic_file

log = logging.getLogger(__name__)

OutputKind = Literal["parquet", "page", "folder"]
_DEFAULT_THRESHOLD = 0.5  # the risk from which predicted_boolean_value is true


def validate_destination(
    out: Path, run: Run, data: str | Path | None, inputs: Iterable[str | Path | None], kind: OutputKind
) -> None:
    """Refuse a path that would be passed on with a release, that would spoil an input, or that misnames its content.

    The inputs are the run's own files, the MEDS folder `data`, and the further paths in `inputs`.
    """
    target = out.resolve()
    passed_on = (run.report, run.release, run.path / "earlier")
    if any(target.is_relative_to(folder.resolve()) for folder in passed_on):
        raise InputError(f"{out} lies in a folder that is meant to be passed on, but it would hold patient-level data.")

    sources = [run.real, run.model, run.candidate, run.private / "query", *run.private.glob("*.json")]
    if data:
        sources += [Path(data) / "data", Path(data) / "metadata"]
    sources += [Path(path) for path in inputs if path]
    for source in sources:
        if target.is_relative_to(source.resolve()):
            raise InputError(f"Writing {out} would change the input {source}; choose another path.")

    if out.exists() and out.is_dir() != (kind == "folder"):
        raise InputError(f"{out} must be a {'folder, as each task gets a file' if kind == 'folder' else 'file'}.")
    if kind == "parquet" and out.suffix.lower() in (".csv", ".tsv", ".json", ".xlsx"):
        raise InputError(f"{out} would hold parquet; end its name in .parquet.")


def write_owner_only(table: pl.DataFrame, path: Path) -> Path:
    """Write a parquet file that only its owner can read, from its first byte. Return the path."""
    with atomic_file(path) as temporary:
        temporary.touch(0o600)
        with temporary.open("wb") as file:
            table.write_parquet(file)
    return path


def evaluation_table(table: pl.DataFrame, task: Task, threshold: float | None = None) -> pl.DataFrame:
    """Return the cases whose true answer is known, in meds-evaluation's schema, which admits no other columns.

    The schema has no null label, but the label's column is optional. So if no answer is known, every case is returned
    without that column.
    """
    if task.answer == "probability":
        is_positive = pl.col(RISK) >= (threshold or _DEFAULT_THRESHOLD)
        predictions = [is_positive.alias("predicted_boolean_value"), pl.col(RISK)]
    else:
        predictions = [pl.col(CLASS if task.answer == "class" else NUMBER)]
    labelled = table.drop_nulls(task.column)
    if labelled.is_empty():
        return table.select(ID, PREDICTION_TIME, *predictions)
    return labelled.select(ID, PREDICTION_TIME, task.column, *predictions)


def write_predictions(table: pl.DataFrame, task: Task, out: Path, threshold: float | None) -> list[Path]:
    """Write `out` for meds-evaluation, and beside it a .details.parquet file with every case and every column."""
    details = out.with_name(f"{out.name.removesuffix('.parquet')}.details.parquet")
    scorable = evaluation_table(table, task, threshold)
    unlabelled = table.height - scorable.height
    if unlabelled:
        log.warning(
            f"{unlabelled:,} of {table.height:,} cases of `{task.name}` have no known answer and cannot be scored, so "
            f"{out} leaves them out. {details} has every prediction."
        )
    return [write_owner_only(scorable, out), write_owner_only(table, details)]

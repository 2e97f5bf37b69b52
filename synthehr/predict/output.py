"""Write patient-level results: owner-only, and never where the run keeps what is passed on."""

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

Kind = Literal["parquet", "page", "folder"]


def check_destination(
    out: Path, run: Run, data: str | Path | None, inputs: Iterable[str | Path | None], kind: Kind
) -> None:
    """Refuse a path that would be passed on with a release, that would spoil an input, or that misnames its content."""
    place = out.resolve()
    if any(place.is_relative_to(shared.resolve()) for shared in (run.report, run.release, run.path / "earlier")):
        raise InputError(f"{out} lies in a folder that is meant to be passed on, but it would hold patient-level data.")
    own = [run.real, run.model, run.candidate, run.private / "query", *run.private.glob("*.json")]
    given = [Path(data) / part for part in ("data", "metadata") if data] + [Path(path) for path in inputs if path]
    for source in own + given:
        if place.is_relative_to(source.resolve()):
            raise InputError(f"Writing {out} would change the input {source}; choose another path.")
    if out.exists() and out.is_dir() != (kind == "folder"):
        raise InputError(f"{out} must be a {'folder, as each task gets a file' if kind == 'folder' else 'file'}.")
    if kind == "parquet" and out.suffix.lower() in (".csv", ".tsv", ".json", ".xlsx"):
        raise InputError(f"{out} would hold parquet; end its name in .parquet.")


def write_owner_only(table: pl.DataFrame, path: Path) -> Path:
    with atomic_file(path) as partial:
        partial.touch(0o600)
        with partial.open("wb") as file:
            table.write_parquet(file)
    return path


def evaluation_table(table: pl.DataFrame, task: Task, threshold: float | None = None) -> pl.DataFrame:
    """Return the cases whose true answer is known, in meds-evaluation's schema, which admits no other columns.

    The schema has no null label, but the label's column is optional. So if no answer is known, every case is returned
    without that column.
    """
    predicted = {
        "probability": [(pl.col(RISK) >= (threshold or 0.5)).alias("predicted_boolean_value"), pl.col(RISK)],
        "class": [pl.col(CLASS)],
        "number": [pl.col(NUMBER)],
    }[task.answer]
    known = table.drop_nulls(task.column)
    if known.is_empty():
        return table.select(ID, PREDICTION_TIME, *predicted)
    return known.select(ID, PREDICTION_TIME, task.column, *predicted)


def write_predictions(table: pl.DataFrame, task: Task, out: Path, threshold: float | None) -> list[Path]:
    """Write `out` for meds-evaluation, and every case with every column beside it."""
    details = out.with_name(f"{out.name.removesuffix('.parquet')}.details.parquet")
    scorable = evaluation_table(table, task, threshold)
    if unknown := table.height - scorable.height:
        log.warning(
            f"{unknown:,} of {table.height:,} cases of `{task.name}` have no known answer and cannot be scored, so "
            f"{out} leaves them out. {details} has every prediction."
        )
    return [write_owner_only(scorable, out), write_owner_only(table, details)]

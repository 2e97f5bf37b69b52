"""`synthehr import`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import synthehr

from ..command import changed_options
from ..options import ExcludeCode, ExcludePatients
from ..result import Result, suggest


@dataclass(frozen=True)
class ImportOptions:
    format: Annotated[
        str | None, Option(metavar="events|omop|synthea", help="The source's layout.  [default: by table names]")
    ] = None
    mapping: Annotated[Path | None, Option(metavar="FILE", help="TOML file that describes your own tables.")] = None
    exclude_code: ExcludeCode = None
    exclude_patients: ExcludePatients = None
    date_order: Annotated[str | None, Option(metavar="day-first|month-first", help="How to read 01/02/2024.")] = None
    date_format: Annotated[str | None, Option(metavar="FORMAT", help="For unusual dates: %d/%m/%y %H:%M.")] = None
    decimal: Annotated[str | None, Option(metavar="point|comma", help="The decimal mark of values.")] = None
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of text tables.  [default: utf-8]")] = None


def import_(
    source: Annotated[Path, Argument(metavar="SOURCE")],
    out: Annotated[Path, Option(metavar="MEDS", help="The MEDS folder to write.")],
    reading: ImportOptions,
) -> Result:
    """Convert an event table, OMOP or Synthea into MEDS.

    SOURCE is a CSV, TSV or Parquet table, or a folder or zip of them. An event table has the columns subject_id, time,
    code and perhaps numeric_value. A row with no time is static, such as GENDER//F. Birth is MEDS_BIRTH and death is
    MEDS_DEATH. Tables of any other shape need a --mapping.
    """
    from synthehr.tables.skip_log import SKIPPED_FILE

    summary = synthehr.import_tables(source, out, **changed_options(reading))
    lines = [
        f"{out / SKIPPED_FILE} lists each row reported above." if summary.skipped else "No row was skipped.",
        f"Imported {summary.patients:,} patients, {summary.events:,} events and {summary.codes:,} codes into {out}.",
    ]
    if summary.unused_tables:
        lines.insert(0, f"Tables not imported: {', '.join(summary.unused_tables)}.")
    return Result(asdict(summary), lines, [suggest("generate", data=out)])

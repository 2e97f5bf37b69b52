"""Import tables as MEDS: find them, extract events, name their codes and subjects, sort and write."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.people.exclude import listed_subjects, read_id_list
from synthehr.cohort.people.ids import SOURCE_ID
from synthehr.cohort.profile import has_prefix, load_profile
from synthehr.cohort.read import ID, open_cohort
from synthehr.errors import InputError
from synthehr.progress import track
from synthehr.tables.cells import Cells
from synthehr.tables.extract import Extraction
from synthehr.tables.mapping import FORMATS, load_mapping
from synthehr.tables.naming import name_codes, name_subjects
from synthehr.tables.output import claimed, describe, write_events
from synthehr.tables.skip_log import SkipLog, Skipped
from synthehr.tables.source import SourceFile, find_tables, parts_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportSummary:
    out: Path
    format: str  # events, omop, synthea or mapping
    patients: int
    events: int
    codes: int
    rows: int  # read from the tables
    skipped: tuple[Skipped, ...]
    unused_tables: tuple[str, ...]
    excluded_codes: bool
    excluded_patients: bool


def _choose_format(format: str | None, mapping: str | Path | None, files: Sequence[SourceFile]) -> str | Path:
    if format and mapping:
        raise InputError("Pass either --format or --mapping, not both.")
    if format and format not in FORMATS:
        raise InputError(f"--format must be one of {', '.join(FORMATS)}.")
    if mapping:
        return Path(mapping)
    fits = (name for name in FORMATS if (roster := load_mapping(name).roster) and parts_of(roster, files))
    return format or (next(fits, "events") if len(files) > 1 else "events")


def _extract(files: Sequence[SourceFile], extraction: Extraction, source: Path, scratch: Path) -> set[SourceFile]:
    """Read every table that the mapping names, and return the files used."""
    mapping, rules = extraction.mapping, list(enumerate(extraction.mapping.rules()))
    tables = [rule.table for rule in mapping.events] + [lookup.table for lookup in mapping.lookups.values()]
    parts = {table: dict.fromkeys(parts_of(table, files)) for table in tables}
    for name, found in parts.items():
        if not found and (name == mapping.roster or not mapping.lenient):
            raise InputError(f"{source} has no table named `{name}`; check --format or --mapping.")
    readers = {table: Cells(mapping.date_order, mapping.date_format, mapping.decimal) for table in tables}
    queue, done = dict.fromkeys(file for rule in mapping.events for file in parts[rule.table]), 0
    with track("Reading tables", sum(file.size for file in queue) or 1) as update:
        for file in queue:
            applying = [(place, rule) for place, rule in rules if file in parts[rule.table]]
            name, wanted = applying[0][1].table, {column for _, rule in applying for column in rule.columns}
            with file.open(wanted, mapping.encoding, scratch) as table:
                fits = [(place, rule.fitted(table.columns, table.label, mapping.lenient)) for place, rule in applying]
                fitted = [(place, rule) for place, rule in fits if rule]
                if mapping.lenient and name == "*" and not done and (unused := set(table.columns) - wanted - {""}):
                    log.warning("Columns of %s not imported: %s.", table.label, ", ".join(sorted(unused)))
                extraction.read(table, fitted, readers[name])
            update(done := done + file.size)
    extraction.spill.flush()
    if not extraction.kinds:
        raise InputError(f"{source} has no rows to import.")
    return {file for found in parts.values() for file in found}


def _excluding(named: pl.DataFrame, excluded: pl.Expr, reason: str) -> pl.DataFrame:
    return named.with_columns(reason=pl.when(excluded).then(pl.lit(reason)).otherwise("reason"))


def _with_repeats(
    listed: pl.Series, extraction: Extraction, subjects: pl.DataFrame, codes: pl.DataFrame, draft: Path
) -> pl.Series:
    """Add the other ids of the listed people, found in a draft import, since they cannot be traced later."""
    draft.mkdir()
    written, _ = write_events(draft, extraction, subjects, codes, extraction.ledger.draft(draft))
    if written.is_empty():
        return listed
    people = merge_duplicates(open_cohort(draft, use_splits=False), load_profile()).subjects
    repeats = people.filter(ID.is_in(listed.implode()).any().over("person"))["subject_id"]
    return pl.concat([listed, repeats]).unique()


def import_tables(
    source: str | Path,
    out: str | Path,
    *,
    format: str | None = None,
    mapping: str | Path | None = None,
    exclude_code: Sequence[str] = (),
    exclude_patients: str | Path | None = None,
    date_order: str | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> ImportSummary:
    """Convert a table, or a folder or zip of tables, into a MEDS folder at `out`.

    With neither `format` nor `mapping`, the tables' names decide between OMOP, Synthea and event tables.
    """
    source, out = Path(source), Path(out).resolve()
    if source.resolve().is_relative_to(out):
        raise InputError("--out cannot be the source or hold it; name a new folder.")
    files = find_tables(source, [out, *([Path(exclude_patients).resolve()] if exclude_patients else [])])
    chosen = _choose_format(format, mapping, files)
    rules = load_mapping(chosen, date_order=date_order, date_format=date_format, decimal=decimal, encoding=encoding)
    id_columns = {name for rule in rules.rules() for name in rule.subject}
    opted_out = read_id_list(exclude_patients, rules.encoding, id_columns) if exclude_patients else None
    prefixes = [exclude_code] if isinstance(exclude_code, str) else exclude_code
    exclusions = {"excluded_codes": bool(prefixes), "excluded_patients": opted_out is not None}

    with claimed(out) as root, TemporaryDirectory(dir=root) as folder:
        scratch, ledger = Path(folder), SkipLog(root)
        extraction = Extraction(rules, ledger, scratch)
        used = _extract(files, extraction, source, scratch)
        subjects, codes = name_subjects(extraction, source), name_codes(extraction, files, scratch)
        if opted_out is not None:
            listed, read = listed_subjects(opted_out, subjects.select(SOURCE_ID, ID).drop_nulls())
            listed = _with_repeats(listed, extraction, subjects, codes, scratch / "draft")
            log.info(f"Opt-outs: read {read}, and dropped {len(listed):,} patient(s).")
            subjects = _excluding(subjects, ID.is_in(listed.implode()), "excluded patient")
        for prefix in prefixes:  # a misspelt prefix would let the protected codes through
            if codes.filter(has_prefix([prefix])).is_empty():
                raise InputError(f"--exclude-code {prefix} matches no code; check its spelling and letter case.")
        codes = _excluding(codes, has_prefix(prefixes), "excluded code")
        subjects, codes = write_events(root, extraction, subjects, codes, ledger)
        if subjects.is_empty():
            reasons = ", ".join(dict.fromkeys(entry.reason for entry in ledger.summary())) or "no rule applies"
            raise InputError(f"No row of {source} gave an event ({reasons}).")
        describe(root, subjects, codes, exclusions)

    for entry in ledger.summary():
        rows = f"{entry.rows:,} row(s) {entry.fate}"
        log.warning(f"{entry.table}: {rows}: {entry.reason} (first: row {entry.first_row:,}).")
    return ImportSummary(
        out=out,
        format="mapping" if mapping else str(chosen),
        patients=subjects.height,
        events=int(codes["events"].sum()),
        codes=codes["code"].n_unique(),
        rows=extraction.rows,
        skipped=ledger.summary(),
        unused_tables=tuple(str(file.name) for file in files if file not in used),
        **exclusions,
    )

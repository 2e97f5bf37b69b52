"""Import tables as MEDS: find them, extract events, decode their codes and subjects, sort and write."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.people.exclude import IdList, listed_subjects, read_id_list
from synthehr.cohort.people.ids import SOURCE_ID
from synthehr.cohort.profile import has_prefix, load_profile
from synthehr.cohort.read import ID, open_cohort
from synthehr.cohort.table_files import TableFile
from synthehr.errors import InputError
from synthehr.progress import track
from synthehr.tables.cells import CellParser
from synthehr.tables.decode import decode_codes, decode_subjects
from synthehr.tables.extract import EventExtractor, PositionedRules
from synthehr.tables.mapping import FORMATS, TableMapping, load_mapping
from synthehr.tables.output import write_events, write_import_metadata
from synthehr.tables.output_folder import claim_output
from synthehr.tables.skip_log import SkipLog, SkippedRows
from synthehr.tables.source import SourceFile, files_of_table, find_tables

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportSummary:
    """What an import wrote, and what it left out."""

    out: Path
    format: str  # events, omop, synthea or mapping
    patients: int
    events: int
    codes: int
    rows: int  # read from the tables
    skipped: tuple[SkippedRows, ...]
    unused_tables: tuple[str, ...]
    excluded_codes: bool
    excluded_patients: bool


def _detect_format(files: Sequence[SourceFile]) -> str:
    """Return the shipped format whose roster table the source has, or else `events`. A lone file is always `events`."""
    if len(files) > 1:
        for name in FORMATS:
            roster = load_mapping(name).roster
            if roster and files_of_table(roster, files):
                return name
    return "events"


def _choose_mapping(format: str | None, mapping: str | Path | None, files: Sequence[SourceFile]) -> str | Path:
    """Return the path of the user's mapping, or the name of a shipped one."""
    if format and mapping:
        raise InputError("Pass either --format or --mapping, not both.")
    if format and format not in FORMATS:
        raise InputError(f"--format must be one of {', '.join(FORMATS)}.")
    if mapping:
        return Path(mapping)
    return format or _detect_format(files)


def _files_by_table(mapping: TableMapping, files: Sequence[SourceFile], source: Path) -> dict[str, list[SourceFile]]:
    """Return the files of each table that the mapping names, those of events first. Refuse a missing table."""
    tables = [rule.table for rule in mapping.events] + [lookup.table for lookup in mapping.lookups.values()]
    by_table = {table: files_of_table(table, files) for table in tables}
    for table, found in by_table.items():
        is_required = table == mapping.roster or not mapping.lenient
        if is_required and not found:
            raise InputError(f"{source} has no table named `{table}`; check --format or --mapping.")
    return by_table


def _rules_by_file(mapping: TableMapping, by_table: dict[str, list[SourceFile]]) -> dict[SourceFile, PositionedRules]:
    """Return the rules that apply to each file, with the files in the order in which the mapping first needs them."""
    rules: dict[SourceFile, PositionedRules] = {}
    for position, rule in enumerate(mapping.rules()):
        for file in by_table[rule.table]:
            rules.setdefault(file, []).append((position, rule))
    return rules


def _restrict_rules(rules: PositionedRules, table: TableFile, lenient: bool) -> PositionedRules:
    """Restrict each rule to the table's columns, and leave out the optional ones that do not apply."""
    restricted = [(position, rule.restrict_to(table.columns, table.label, lenient)) for position, rule in rules]
    return [(position, rule) for position, rule in restricted if rule is not None]


def _warn_of_unused_columns(table: TableFile, wanted: set[str]) -> None:
    unused = set(table.columns) - wanted - {""}
    if unused:
        log.warning("Columns of %s not imported: %s.", table.label, ", ".join(sorted(unused)))


def _extract_tables(extractor: EventExtractor, by_table: dict[str, list[SourceFile]], scratch: Path) -> None:
    """Read each file that gives events once, applying all of its rules."""
    mapping = extractor.mapping
    # The files of one table share a parser, so that what one shows of the date order holds for the next.
    parsers = {name: CellParser(mapping.date_order, mapping.date_format, mapping.decimal) for name in by_table}
    rules_by_file = _rules_by_file(mapping, by_table)
    bytes_read = 0
    with track("Reading tables", sum(file.size for file in rules_by_file) or 1) as update:
        for file, rules in rules_by_file.items():
            _, first_rule = rules[0]
            wanted = {column for _, rule in rules for column in rule.columns}
            with file.open(wanted, mapping.encoding, scratch) as table:
                restricted = _restrict_rules(rules, table, mapping.lenient)
                is_first_event_table = mapping.lenient and first_rule.table == "*" and bytes_read == 0
                if is_first_event_table:
                    _warn_of_unused_columns(table, wanted)
                extractor.extract(table, restricted, parsers[first_rule.table])
            bytes_read += file.size
            update(bytes_read)
    extractor.sorter.flush()


def _mark_skipped(decoded: pl.DataFrame, condition: pl.Expr, reason: str) -> pl.DataFrame:
    """Set the skip_reason of the decoded subjects, or codes, that meet a condition."""
    return decoded.with_columns(skip_reason=pl.when(condition).then(pl.lit(reason)).otherwise("skip_reason"))


def _with_duplicates(
    listed: pl.Series, extractor: EventExtractor, subjects: pl.DataFrame, codes: pl.DataFrame, draft: Path
) -> pl.Series:
    """Add to the listed subject ids those of the same people, by their records.

    These are found in a trial import at `draft`. Once the listed records are gone, nothing could lead to them.
    """
    draft.mkdir()
    written, _ = write_events(draft, extractor, subjects, codes, extractor.skip_log.for_draft(draft))
    if written.is_empty():
        return listed
    people = merge_duplicates(open_cohort(draft, use_splits=False), load_profile()).subjects
    same_people = people.filter(ID.is_in(listed.implode()).any().over("person"))
    return pl.concat([listed, same_people["subject_id"]]).unique()


def _exclude_patients(
    opt_outs: IdList, extractor: EventExtractor, subjects: pl.DataFrame, codes: pl.DataFrame, scratch: Path
) -> pl.DataFrame:
    """Return `subjects` with everyone who opted out marked as skipped."""
    listed, column_read = listed_subjects(opt_outs, subjects.select(SOURCE_ID, ID).drop_nulls())
    excluded = _with_duplicates(listed, extractor, subjects, codes, scratch / "draft")
    log.info(f"Opt-outs: read {column_read}, and dropped {len(excluded):,} patient(s).")
    return _mark_skipped(subjects, ID.is_in(excluded.implode()), "excluded patient")


def _exclude_codes(codes: pl.DataFrame, prefixes: Sequence[str]) -> pl.DataFrame:
    """Mark the codes with these prefixes as skipped. A misspelt prefix would let them through, so it is refused."""
    for prefix in prefixes:
        if codes.filter(has_prefix([prefix])).is_empty():
            raise InputError(f"--exclude-code {prefix} matches no code; check its spelling and letter case.")
    return _mark_skipped(codes, has_prefix(prefixes), "excluded code")


def _warn_of_skipped_rows(skipped: Sequence[SkippedRows]) -> None:
    for entry in skipped:
        rows = f"{entry.rows:,} row(s) {entry.fate}"
        log.warning(f"{entry.table}: {rows}: {entry.reason} (first: row {entry.first_row:,}).")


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
    `exclude_code` lists prefixes of codes to leave out, and `exclude_patients` is a file of the ids of those who opted
    out. The last four options override the mapping's keys of the same names.
    """
    source = Path(source)
    out = Path(out).resolve()
    if source.resolve().is_relative_to(out):
        raise InputError("--out cannot be the source or hold it; name a new folder.")
    not_tables = [out, Path(exclude_patients).resolve()] if exclude_patients else [out]
    files = find_tables(source, not_tables)
    chosen = _choose_mapping(format, mapping, files)
    table_mapping = load_mapping(
        chosen, date_order=date_order, date_format=date_format, decimal=decimal, encoding=encoding
    )
    opt_outs = None
    if exclude_patients:
        id_columns = {name for rule in table_mapping.rules() for name in rule.subject}
        opt_outs = read_id_list(exclude_patients, table_mapping.encoding, id_columns)
    prefixes = [exclude_code] if isinstance(exclude_code, str) else exclude_code
    exclusions = {"excluded_codes": bool(prefixes), "excluded_patients": opt_outs is not None}

    with claim_output(out) as root, TemporaryDirectory(dir=root) as folder:
        scratch = Path(folder)
        skip_log = SkipLog(root)
        extractor = EventExtractor(table_mapping, skip_log, scratch)
        by_table = _files_by_table(table_mapping, files, source)
        _extract_tables(extractor, by_table, scratch)
        if not extractor.kinds:
            raise InputError(f"{source} has no rows to import.")

        subjects = decode_subjects(extractor, source)
        codes = decode_codes(extractor, files, scratch)
        if opt_outs is not None:
            subjects = _exclude_patients(opt_outs, extractor, subjects, codes, scratch)
        codes = _exclude_codes(codes, prefixes)

        subjects, codes = write_events(root, extractor, subjects, codes, skip_log)
        if subjects.is_empty():
            reasons = ", ".join(dict.fromkeys(entry.reason for entry in skip_log.summary())) or "no rule applies"
            raise InputError(f"No row of {source} gave an event ({reasons}).")
        write_import_metadata(root, subjects, codes, exclusions)

    _warn_of_skipped_rows(skip_log.summary())
    used = {file for found in by_table.values() for file in found}
    return ImportSummary(
        out=out,
        format="mapping" if mapping else str(chosen),
        patients=subjects.height,
        events=int(codes["events"].sum()),
        codes=codes["code"].n_unique(),
        rows=extractor.rows,
        skipped=skip_log.summary(),
        unused_tables=tuple(str(file.name) for file in files if file not in used),
        **exclusions,
    )

"""Turn the numbers that extracted events carry into codes, descriptions and subject ids.

Both results have a `skip_reason`. Where it is not null, the events with that number are left out.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from synthehr.cohort.people.ids import clean_ids, make_key
from synthehr.cohort.read import CODE, ID, resolve_splits
from synthehr.errors import InputError
from synthehr.tables.extract import EventExtractor, EventKind
from synthehr.tables.mapping import TableMapping
from synthehr.tables.source import SourceFile, files_of_table
from synthehr.tables.templates import fill_templates, template_columns, template_fields

UNREPORTED = ""  # the skip reason of events that the mapping expects to be absent
_SWALLOWED_ROW = r"\n(.*[,;\t|]){2}"  # a line break and two separators: a quote was left open


def _keys_in_use(extractor: EventExtractor) -> dict[str, pl.Series]:
    """Return, for each lookup that the extracted events use, the distinct cells to look up."""
    parts = defaultdict(list)
    for kind in extractor.kinds.values():
        for column, lookup in template_fields(kind.rule.code + kind.rule.description):
            if lookup:
                cells = kind.codes.entries.select(key=extractor.mapping.cell(column))
                parts[lookup].append(cells.to_series())
    return {lookup: pl.concat(keys).unique() for lookup, keys in parts.items()}


def _read_lookup_table(
    keys: dict[str, pl.Series], files: Sequence[SourceFile], mapping: TableMapping, scratch: Path
) -> dict[str, pl.DataFrame]:
    """Read one table's files once for all the lookups in `keys`, and return each lookup's rows of key and text.

    Only the wanted keys are kept, since a vocabulary can be huge.
    """
    lookups = {name: lookup for name, lookup in mapping.lookups.items() if name in keys}
    columns = [column for lookup in lookups.values() for column in (lookup.key, *template_columns(lookup.text))]
    columns = list(dict.fromkeys(columns))
    found = {name: [pl.DataFrame(schema={"key": pl.String, "text": pl.String})] for name in lookups}
    for file in files:
        with file.open(columns, mapping.encoding, scratch) as table:
            for column in columns:
                if column not in table.columns:
                    raise InputError(f"{table.label} has no `{column}` column, which the mapping looks up.")
            for batch in table.batches(columns):
                for name, lookup in lookups.items():
                    key = mapping.cell(lookup.key)
                    rows = batch.filter(key.is_in(keys[name].implode()))
                    rows = rows.with_columns(key=key, text=mapping.fill_without_lookups(lookup.text))
                    # The trip through Arrow copies the text, which would otherwise keep its whole batch alive.
                    found[name].append(pl.DataFrame(rows.select("key", "text").to_arrow()))
    return {name: pl.concat(parts).drop_nulls().unique("key", keep="first") for name, parts in found.items()}


def _read_lookups(extractor: EventExtractor, files: Sequence[SourceFile], scratch: Path) -> dict[str, pl.DataFrame]:
    """Return the rows of key and text that the extracted events need, by the name of the lookup."""
    mapping = extractor.mapping
    keys_by_table: dict[str, dict[str, pl.Series]] = defaultdict(dict)
    for name, keys in _keys_in_use(extractor).items():
        keys_by_table[mapping.lookups[name].table][name] = keys
    lookups: dict[str, pl.DataFrame] = {}
    for table, table_keys in keys_by_table.items():
        lookups |= _read_lookup_table(table_keys, files_of_table(table, files), mapping, scratch)
    return lookups


def _decode_kind(kind: EventKind, mapping: TableMapping, lookups: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Return the rows of `decode_codes` for one kind of event, by filling in its rule's templates."""

    def read_field(column: str, lookup: str) -> pl.Expr:
        cell = mapping.cell(column)
        if not lookup:
            return cell
        table = lookups[lookup]
        return cell.replace_strict(table["key"], table["text"], default=None, return_dtype=pl.String)

    entries = kind.codes.entries
    if entries.width == 0:  # a constant code uses no cell, and has the number 0
        entries = pl.DataFrame({" constant": [0]})
    codes = entries.with_columns(
        code=fill_templates(kind.rule.code, read_field),
        description=fill_templates(kind.rule.description, read_field),
    )
    skip_reason = pl.when(CODE.is_null()).then(pl.lit(UNREPORTED if kind.rule.optional else "no code"))
    codes = codes.with_columns(kind=kind.number, position=kind.position, skip_reason=skip_reason)
    return codes.select("kind", "position", "code", "description", "skip_reason")


def decode_codes(extractor: EventExtractor, files: Sequence[SourceFile], scratch: Path) -> pl.DataFrame:
    """Return a row for each kind of event and code number, in order: kind, position, code, description, skip_reason."""
    lookups = _read_lookups(extractor, files, scratch)
    codes = pl.concat(_decode_kind(kind, extractor.mapping, lookups) for kind in extractor.kinds.values())
    if codes["code"].str.contains(_SWALLOWED_ROW).any():
        raise InputError("A code runs on over later rows of its table; close the quote that opens it.")
    return codes


def decode_subjects(extractor: EventExtractor, source: Path) -> pl.DataFrame:
    """Return a row for each subject number, in order: source_id, subject_id, split, canonical and skip_reason.

    Spellings of one id, such as `7` and `7.0`, have one subject_id, and the lowest of their numbers as `canonical`.
    """
    entries = extractor.subjects.entries
    subjects = entries.select(clean_ids(entries["id"], source), "split").with_row_index("number")
    # Only ids with events are numbered, so that the `Total` of a last row does not make every id a text id.
    with_events = extractor.sorter.events_per_subject.nonzero()[0]
    key = make_key(subjects["source_id"].gather(with_events))
    subjects = subjects.join(key, on="source_id", how="left", maintain_order="left")
    splits = resolve_splits(subjects.select(ID, "split").drop_nulls(), source)
    subjects = subjects.drop("split").join(splits, on="subject_id", how="left", maintain_order="left")

    roster = extractor.mapping.roster
    number = pl.col("number")
    in_roster = number.is_in(pl.concat(extractor.in_roster).implode()).any().over(ID)
    skip_reason = pl.when(~in_roster & bool(roster)).then(pl.lit(f"patient not in `{roster}`"))
    return subjects.select("source_id", ID, "split", canonical=number.min().over(ID), skip_reason=skip_reason)

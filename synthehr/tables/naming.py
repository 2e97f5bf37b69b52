"""Turn the numbers that extracted events carry into codes, descriptions and subject ids."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from synthehr.cohort.people.ids import clean_ids, make_key
from synthehr.cohort.read import CODE, ID, one_split_each
from synthehr.errors import InputError
from synthehr.tables.extract import Extraction, cell_of
from synthehr.tables.mapping import Lookup, Mapping, columns_of, fields, fill
from synthehr.tables.source import SourceFile, parts_of


def _look_up(
    lookups: dict[str, Lookup], keys: dict[str, pl.Series], files: Sequence[SourceFile], mapping: Mapping, scratch: Path
) -> dict[str, pl.DataFrame]:
    """Read one table for all the lookups that use it. Only the keys in use are kept: a vocabulary can be huge."""
    columns = list(
        dict.fromkeys(name for lookup in lookups.values() for name in (lookup.key, *columns_of(lookup.text)))
    )
    found = {name: [pl.DataFrame(schema={"key": pl.String, "text": pl.String})] for name in lookups}
    for file in files:
        with file.open(columns, mapping.encoding, scratch) as table:
            if missing := [name for name in columns if name not in table.columns]:
                raise InputError(f"{table.label} has no `{missing[0]}` column, which the mapping looks up.")
            for batch in table.batches(columns):
                for name, lookup in lookups.items():
                    key = cell_of(mapping, lookup.key)
                    text = fill(lookup.text, lambda column, _: cell_of(mapping, column))
                    used = batch.filter(key.is_in(keys[name].implode())).with_columns(key=key, text=text)
                    found[name].append(pl.DataFrame(used.select("key", "text").to_arrow()))
    return {name: pl.concat(parts).drop_nulls().unique("key", keep="first") for name, parts in found.items()}


def name_codes(extraction: Extraction, files: Sequence[SourceFile], scratch: Path) -> pl.DataFrame:
    """Return a row for each kind and code number, in order: kind, place, code, description and reason (to drop it)."""
    mapping, kinds = extraction.mapping, extraction.kinds
    keys = defaultdict(list)
    for _, rule, numbering in kinds.values():
        for column, name in fields(rule.code + rule.description):
            keys[name].append(numbering.rows.select(cell_of(mapping, column).alias("key")).to_series())
    found: dict[str, pl.DataFrame] = {}
    for table in {lookup.table for name, lookup in mapping.lookups.items() if name in keys}:
        lookups = {name: lookup for name, lookup in mapping.lookups.items() if name in keys and lookup.table == table}
        wanted = {name: pl.concat(keys[name]).unique() for name in lookups}
        found |= _look_up(lookups, wanted, parts_of(table, files), mapping, scratch)

    def cell(column: str, lookup: str) -> pl.Expr:
        plain = cell_of(mapping, column)
        return plain.replace_strict(*found[lookup], default=None, return_dtype=pl.String) if lookup else plain

    codes = pl.concat(
        (numbering.rows if numbering.rows.width else pl.DataFrame({" constant": [0]}))
        .with_columns(code=fill(rule.code, cell), description=fill(rule.description, cell))
        .with_columns(
            kind=kind, place=place, reason=pl.when(CODE.is_null()).then(pl.lit("" if rule.optional else "no code"))
        )
        .select("kind", "place", "code", "description", "reason")
        for (place, _), (kind, rule, numbering) in kinds.items()
    )
    if codes["code"].str.contains(r"\n(.*[,;\t|]){2}").any():
        raise InputError("A code runs on over later rows of its table; close the quote that opens it.")
    return codes


def name_subjects(extraction: Extraction, source: Path) -> pl.DataFrame:
    """Return a row for each subject number, in order: source_id, subject_id, split, home and reason (to drop it).

    Spellings of one id, such as `7` and `7.0`, have one subject_id, and the lowest of their numbers as their home.
    """
    spelled = extraction.subjects.rows
    subjects = spelled.select(clean_ids(spelled["id"], source), "split").with_row_index("home")
    key = make_key(subjects["source_id"].gather(extraction.spill.counts.nonzero()[0]))  # not the `Total` of a last row
    subjects = subjects.join(key, on="source_id", how="left", maintain_order="left")
    splits = one_split_each(subjects.select(ID, "split").drop_nulls(), source)
    subjects = subjects.drop("split").join(splits, on="subject_id", how="left", maintain_order="left")
    roster, enrolled = extraction.mapping.roster, pl.col("home").is_in(pl.concat(extraction.enrolled).implode())
    stranger = ~enrolled.any().over(ID) & bool(roster)
    return subjects.with_columns(
        pl.col("home").min().over(ID), reason=pl.when(stranger).then(pl.lit(f"patient not in `{roster}`"))
    )

"""Patient ids as users write them, and the key that ties a source's text ids to MEDS's integers."""

import polars as pl

from synthehr.cohort.layout import KEY_FILE
from synthehr.cohort.read import ID, Cohort, reading
from synthehr.cohort.table_files import text
from synthehr.errors import InputError

FIRST_ID = 1_000_000_001  # far from small source ids, so that the two kinds are not mistaken for each other
SOURCE_ID = pl.col("source_id")


def id_text(column: str) -> pl.Expr:
    """Read a column of ids as trimmed text, with `12.0` as `12`. A number of 16 digits keeps the `.0` of a float."""
    cell = text(column).replace(["NA", "NaN", "nan", "null", "None", "#N/A"], None)
    return cell.str.replace(r"^(-?\d{1,15})\.0+$", "$1")


def clean_ids(ids: pl.Series, label: object) -> pl.Series:
    """Return ids as `id_text` reads them. Refuse those that lost digits on a trip through floats."""
    ids = ids.to_frame("source_id").select(id_text("source_id")).to_series()
    if ids.str.contains(r"^-?(\d([.,]\d+)?[eE]\+\d+|\d\.\d+[eE]\d+|\d{16,}\.0+)$").any():
        raise InputError(f"{label} has ids that were rounded, like 1.23E+15; export the id column as text or integers.")
    return ids


def make_key(source_ids: pl.Series) -> pl.DataFrame:
    """Return source_id and subject_id. If every id is a plain 64-bit integer, each keeps its value."""
    ids = source_ids.drop_nulls().unique().sort()
    numbers = ids.cast(pl.Int64, strict=False)
    if not numbers.cast(pl.String).eq_missing(ids).all():
        numbers = pl.int_range(FIRST_ID, FIRST_ID + len(ids), eager=True)
    return pl.DataFrame({"source_id": ids, "subject_id": numbers})


def source_ids(cohort: Cohort) -> pl.DataFrame:
    """Return source_id and subject_id: the id that each subject had before any import gave it a number."""
    ids = cohort.subjects.select(ID.cast(pl.String).alias("source_id"), ID)
    if (path := cohort.root / KEY_FILE).exists():
        with reading(path):
            ids = ids.update(pl.read_parquet(path, glob=False).select(ids.columns), on="subject_id")
    return ids


def loosely(ids: pl.Expr) -> pl.Expr:
    """Spell ids without what people and spreadsheets change: letter case, leading zeros, spaces and punctuation."""
    folded = ids.str.normalize("NFKC").str.to_lowercase()
    bare = folded.str.replace_all(r"[^\p{L}\p{N}]", "").str.replace_all(r"(^|\D)0+(\d)", "${1}${2}")
    return pl.when(folded.str.contains(r"^-\d+$")).then("-" + bare).when(bare != "").then(bare).otherwise(folded)

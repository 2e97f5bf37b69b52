"""Patient ids as users write them, and the key that ties a source's text ids to MEDS's integers."""

import polars as pl

from synthehr.cohort.layout import KEY_FILE
from synthehr.cohort.read import ID, Cohort, reading
from synthehr.cohort.table_files import cell_text
from synthehr.errors import InputError

FIRST_ID = 1_000_000_001  # far from small source ids, so that the two kinds are not mistaken for each other
SOURCE_ID = pl.col("source_id")
_WORDS_FOR_NULL = ["NA", "NaN", "nan", "null", "None", "#N/A"]
# Scientific notation, or a float with more digits than it holds exactly.
_ROUNDED_ID = r"^-?(\d([.,]\d+)?[eE]\+\d+|\d\.\d+[eE]\d+|\d{16,}\.0+)$"


def id_text(column: str) -> pl.Expr:
    """Read a column of ids as trimmed text, with `12.0` as `12`.

    A number of 16 digits or more keeps its `.0`, so that `clean_ids` can see that a float may have rounded it.
    """
    cell = cell_text(column).replace(_WORDS_FOR_NULL, None)
    return cell.str.replace(r"^(-?\d{1,15})\.0+$", "$1")


def clean_ids(ids: pl.Series, label: object) -> pl.Series:
    """Return ids as `id_text` reads them. Refuse those that lost digits on a trip through floats."""
    ids = ids.to_frame("source_id").select(id_text("source_id")).to_series()
    if ids.str.contains(_ROUNDED_ID).any():
        raise InputError(f"{label} has ids that were rounded, like 1.23E+15; export the id column as text or integers.")
    return ids


def make_key(source_ids: pl.Series) -> pl.DataFrame:
    """Give each distinct source id a subject_id, and return both columns.

    If every id is a plain 64-bit integer, each keeps its value. Otherwise all are numbered in alphabetical order.
    """
    ids = source_ids.drop_nulls().unique().sort()
    numbers = ids.cast(pl.Int64, strict=False)
    all_plain_integers = numbers.cast(pl.String).eq_missing(ids).all()
    if not all_plain_integers:
        numbers = pl.int_range(FIRST_ID, FIRST_ID + len(ids), eager=True)
    return pl.DataFrame({"source_id": ids, "subject_id": numbers})


def source_ids(cohort: Cohort) -> pl.DataFrame:
    """Return source_id and subject_id: the id that each subject had before any import gave it a number."""
    ids = cohort.subjects.select(ID.cast(pl.String).alias("source_id"), ID)
    path = cohort.root / KEY_FILE
    if path.exists():
        with reading(path):
            ids = ids.update(pl.read_parquet(path, glob=False).select(ids.columns), on="subject_id")
    return ids


def normalise_ids(ids: pl.Expr) -> pl.Expr:
    """Strip from ids what people and spreadsheets change: letter case, leading zeros, spaces and punctuation.

    `AB-007` gives `ab7`. A negative integer keeps its sign, and an id with no letter or digit keeps its punctuation.
    """
    folded = ids.str.normalize("NFKC").str.to_lowercase()
    alphanumeric = folded.str.replace_all(r"[^\p{L}\p{N}]", "")
    stripped = alphanumeric.str.replace_all(r"(^|\D)0+(\d)", "${1}${2}")
    is_negative = folded.str.contains(r"^-\d+$")
    return pl.when(is_negative).then("-" + stripped).when(stripped != "").then(stripped).otherwise(folded)

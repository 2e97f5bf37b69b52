"""Patient ids as users write them, and the key that ties a source's text ids to MEDS's integers."""

import polars as pl

from synthehr.cohort.layout import KEY_FILE
from synthehr.cohort.read import ID, Cohort, reading
from synthehr.cohort.tables import text
from synthehr.errors import InputError

ID_COLUMNS = ("subject_id", "patient_id", "person_id", "mrn", "patient", "subject", "id")
FIRST_ID = 1_000_000_001  # far from small source ids, so that the two kinds are not mistaken for each other
SOURCE_ID = pl.col("source_id")


def clean_ids(ids: pl.Series, label: object) -> pl.Series:
    """Return ids as trimmed text, with `12.0` as `12`. Refuse those that lost digits on a trip through floats."""
    ids = ids.to_frame("id").select(text("id").replace(["NA", "NaN", "nan", "null", "None", "#N/A"], None)).to_series()
    if ids.str.contains(r"^-?(\d([.,]\d+)?[eE]\+\d+|\d\.\d+[eE]\d+|\d{16,}\.0+)$").any():
        raise InputError(f"{label} has ids that were rounded, like 1.23E+15; export the id column as text or integers.")
    return ids.str.replace(r"^(-?\d+)\.0+$", "$1").alias("source_id")


def make_key(source_ids: pl.Series) -> pl.DataFrame:
    """Return source_id and subject_id. If every id is a plain 64-bit integer, each keeps its value."""
    ids = source_ids.drop_nulls().unique().sort()
    numbers = ids.cast(pl.Int64, strict=False)
    if not numbers.cast(pl.String).eq_missing(ids).all():
        numbers = pl.int_range(FIRST_ID, FIRST_ID + len(ids), eager=True)
    return pl.DataFrame({"source_id": ids, "subject_id": numbers})


def cohort_key(cohort: Cohort) -> pl.DataFrame:
    """Return every spelling (source_id) by which a user may name a subject (subject_id)."""
    key = cohort.subjects.select(ID.cast(pl.String).alias("source_id"), ID)
    if (path := cohort.root / KEY_FILE).exists():
        with reading(path):
            kept = pl.read_parquet(path, glob=False).select(key.columns).join(key, on="subject_id", how="semi")
        key = pl.concat([kept, key]).unique("source_id", keep="first")
    return key


def find_subjects(listed: pl.DataFrame, key: pl.DataFrame) -> pl.DataFrame:
    """Add subject_id to rows that have a source_id; it is null where nobody matches.

    Spreadsheets drop leading zeros and people change letter case, so an id with no exact match is tried without them.
    """
    loose = SOURCE_ID.str.to_lowercase().str.strip_chars_start("0")
    exact = listed.join(key, on="source_id", how="left")
    rest = exact.filter(ID.is_null()).drop("subject_id").with_columns(loose=loose)
    rest = rest.join(key.select(ID, loose=loose), on="loose", how="left").drop("loose")
    return pl.concat([exact.drop_nulls("subject_id"), rest])

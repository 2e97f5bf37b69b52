"""Check a cohort's files as they stand: columns, metadata, ids, dates and ages, which batches of events do not show."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import meds
import polars as pl
import pyarrow.parquet as pq
from flexible_schema import SchemaValidationError, TableValidationError

from synthehr.audit.evidence import Evidence, sampling_metadata
from synthehr.audit.verdict import Check, CheckGroup, fail_if
from synthehr.cohort.layout import CODES_FILE, METADATA_FILES, SPLITS_FILE
from synthehr.cohort.read import CODE, SCHEMA, SPLITS, Cohort, is_sorted, reading
from synthehr.conventions import MADE_UP_YEARS, POOLED_AGE, YEAR

# The columns and keys that a cohort may have. Older versions of MEDS call the subject `patient_id`.
_EVENT_COLUMNS = {*SCHEMA, "patient_id", "text_value"}
_METADATA_COLUMNS = {
    CODES_FILE: {"code", "description", "parent_codes"},
    SPLITS_FILE: {"subject_id", "patient_id", "split"},
}
_DATASET_KEYS = {"dataset_name", "dataset_version", "etl_name", "etl_version", "meds_version", "created_at", "synthehr"}

_FILE_PATH = re.compile(
    r"(?:^|[\s=\"'(])(?:~|\.\.?)?/[^/\s]"  # /data, ~/data, ./data or ../data, at the start of a word
    r"|\b[A-Za-z]:[\\/]"  # a Windows drive
    r"|\\\\\w"  # a network share
)
_POOL_AGES = (
    "Pool every age over 89, and end each record before the age of 91. `synthehr generate` does so, if the --profile "
    "names the code for birth."
)
_RESAMPLE = "Sample a new candidate with `synthehr generate`, and do not edit it."


def _parquet_files(cohort: Cohort) -> Iterator[tuple[Path, set[str]]]:
    """Yield each Parquet file of a cohort with the columns that it may have."""
    for file in cohort.files:
        yield file, _EVENT_COLUMNS
    for name, columns in _METADATA_COLUMNS.items():
        if (cohort.root / name).exists():
            yield cohort.root / name, columns


def _metadata_column(cohort: Cohort, file_name: str, column: str) -> pl.Series:
    """Return the values in a column of a metadata table as text, with lists flattened. An absent one has none."""
    path = cohort.root / file_name
    with reading(path):
        if not path.exists() or column not in pl.read_parquet_schema(path):
            return pl.Series(column, dtype=pl.String)
        values = pl.read_parquet(path, columns=[column], glob=False)[column]
        if isinstance(values.dtype, pl.List):
            values = values.explode()
        return values.cast(pl.String).drop_nulls()


def _strings_in(content: Any) -> Iterator[str]:
    """Yield every string in parsed JSON, keys included."""
    if isinstance(content, dict):
        content = [*content, *content.values()]
    if isinstance(content, list):
        for part in content:
            yield from _strings_in(part)
    elif isinstance(content, str):
        yield content


def _check_absent(name: str, found: object, what: str, remedy: str, group: CheckGroup = CheckGroup.RARE) -> Check:
    """Fail if something was `found`. `what` names it in the finding."""
    finding = f"The files hold {what}." if found else f"The files hold no {what}."
    return Check(name, group, fail_if(found), finding, remedy)


def rare_codes_in_metadata(evidence: Evidence) -> pl.Series:
    """Return the codes that are not common, but that the candidate's metadata lists or mentions."""
    cohort = evidence.synthetic
    common = evidence.common_codes
    listed = _metadata_column(cohort, CODES_FILE, "code")

    dataset_strings = list(_strings_in(cohort.metadata()))
    mentions = {*dataset_strings, *_metadata_column(cohort, CODES_FILE, "parent_codes")}
    # A bare word can be both prose and a code, so only structured codes are looked for inside longer text.
    for text in (*dataset_strings, *_metadata_column(cohort, CODES_FILE, "description")):
        mentions |= {word.strip(".,;") for word in text.split() if "/" in word}
    rare = evidence.code_stats.filter(~CODE.is_in(common.implode()))["code"]
    # A code that begins a common one, as a parent or a stratum does, says nothing about its own few patients.
    mentioned = [code for code in rare.filter(rare.is_in(list(mentions))) if not common.str.starts_with(code).any()]
    return pl.concat([listed.filter(~listed.is_in(common.implode())), pl.Series(mentioned, dtype=pl.String)])


def check_contents(evidence: Evidence) -> list[Check]:
    """Check for what no cohort may hold, whoever made it: extra columns, text values, and rare codes in metadata."""
    has_extra_columns = False
    has_text = False
    for file, allowed in _parquet_files(evidence.synthetic):
        with reading(file):
            columns = set(pl.read_parquet_schema(file))
            has_both_ids = {"subject_id", "patient_id"} <= columns
            has_extra_columns |= has_both_ids or not columns <= allowed
            if "text_value" in columns:
                text_values = pl.scan_parquet(file, glob=False).select(pl.col("text_value").count()).collect().item()
                has_text |= text_values > 0
    return [
        _check_absent(
            "extra columns", has_extra_columns, "columns beyond the standard ones of MEDS", "Drop those columns."
        ),
        _check_absent("text values", has_text, "text values", "Drop the `text_value` column."),
        _check_absent(
            "rare codes in metadata",
            len(rare_codes_in_metadata(evidence)),
            f"codes in their metadata that fewer than {evidence.policy.min_people} training people have",
            "List only released codes in metadata/; private/rare_codes.txt names the others.",
        ),
    ]


def _has_real_ids(evidence: Evidence) -> bool:
    """Say whether an id in the candidate's events or splits is a real subject's too."""
    cohort = evidence.synthetic
    in_splits = (_metadata_column(cohort, SPLITS_FILE, column) for column in ("subject_id", "patient_id"))
    ids = pl.concat([cohort.subjects["subject_id"].cast(pl.String), *in_splits])
    return ids.is_in(evidence.subject_features["subject_id"].cast(pl.String).implode()).any()


def _has_real_dates(evidence: Evidence) -> bool:
    """Say whether a synthetic record starts within the real data's period, other than in the made-up years."""
    start = pl.col("start")
    first, last = evidence.subject_features.select(start.min().dt.truncate("1d"), pl.col("end").max()).row(0)
    in_real_period = start.is_between(pl.lit(first, SCHEMA["time"]), pl.lit(last, SCHEMA["time"]))
    in_made_up_years = start.dt.year().is_between(*MADE_UP_YEARS)
    return not evidence.synthetic_features.filter(in_real_period & ~in_made_up_years).is_empty()


def _has_unpooled_ages(evidence: Evidence) -> bool:
    """Say whether a synthetic record goes on past the year of age into which all older people are pooled."""
    # Where the profile does not know the code for birth, a record starts with it and its span is an age.
    age_at_end = (pl.col("end") - pl.coalesce("birth", "start")).dt.total_seconds() / YEAR
    return not evidence.synthetic_features.filter(age_at_end >= POOLED_AGE + 1).is_empty()


def _has_file_paths(evidence: Evidence) -> bool:
    """Say whether dataset.json holds a file path. A text that begins a common code is a stratum, and no path."""
    like_paths = (text for text in _strings_in(evidence.synthetic.metadata()) if _FILE_PATH.search(text))
    return any(not evidence.common_codes.str.starts_with(text).any() for text in like_paths)


def check_deidentified(evidence: Evidence) -> list[Check]:
    """Check for real ids, real dates, unpooled ages and file paths.

    These fail a run's own candidate, and are advice on another generator's output.
    """
    return [
        _check_absent(
            "ids", _has_real_ids(evidence), "ids that real subjects have", "Give synthetic patients new ids."
        ),
        _check_absent(
            "dates",
            _has_real_dates(evidence),
            "records that start within the real data's period",
            "Move records to made-up dates.",
        ),
        _check_absent(
            "ages", _has_unpooled_ages(evidence), f"events at an age of {POOLED_AGE + 1} or more", _POOL_AGES
        ),
        _check_absent("paths", _has_file_paths(evidence), "file paths in dataset.json", "Remove the paths."),
    ]


def _is_valid_meds(cohort: Cohort, codes: pl.Series) -> bool:
    """Apply MEDS's validators, and the rules of its specification that they do not see. `codes` are the events'."""
    if not all((cohort.root / name).exists() for name in METADATA_FILES):
        return False
    try:
        meds.DatasetMetadataSchema.validate(cohort.metadata())
        meds.CodeMetadataSchema.validate(pq.read_table(cohort.root / CODES_FILE))
        meds.SubjectSplitSchema.validate(pq.read_table(cohort.root / SPLITS_FILE))
        for file in cohort.files:
            meds.DataSchema.validate(pq.read_schema(file))
    except (SchemaValidationError, TableValidationError):
        return False
    lists_every_code = codes.is_in(_metadata_column(cohort, CODES_FILE, "code").implode()).all()
    one_file_per_subject = cohort.subjects["files"].list.len().max() == 1
    shards = (pl.read_parquet(file, columns=["subject_id", "time"], glob=False) for file in cohort.files)
    return lists_every_code and one_file_per_subject and all(map(is_sorted, shards))


def _has_parquet_metadata(file: Path) -> bool:
    """Say whether a Parquet file's footer holds any entry but its schema."""
    with reading(file):
        entries = pq.read_metadata(file).metadata or {}
    return bool(entries.keys() - {b"ARROW:schema"})


def _has_foreign_metadata(evidence: Evidence) -> bool:
    """Say whether the candidate's metadata holds anything that `synthehr generate` does not write."""
    cohort = evidence.synthetic
    real_descriptions = evidence.real.descriptions()
    signs = [
        not cohort.metadata().keys() <= _DATASET_KEYS,
        len(_metadata_column(cohort, CODES_FILE, "parent_codes")) > 0,
        any(real_descriptions.get(code) != text for code, text in cohort.descriptions().items()),
        _metadata_column(cohort, CODES_FILE, "code").is_duplicated().any(),
        not set(_metadata_column(cohort, SPLITS_FILE, "split")) <= set(SPLITS),
        *(_has_parquet_metadata(file) for file, _ in _parquet_files(cohort)),
    ]
    return any(signs)


def check_as_generated(evidence: Evidence) -> list[Check]:
    """Check that a run's own candidate is valid MEDS, sampled with the grammar, with only synthehr's metadata."""
    is_foreign = _has_foreign_metadata(evidence)
    is_invalid = not _is_valid_meds(evidence.synthetic, evidence.synthetic_codes)
    lacks_grammar = sampling_metadata(evidence.synthetic).get("grammar") is False
    return [
        _check_absent("foreign metadata", is_foreign, "metadata that synthehr does not write", _RESAMPLE),
        _check_absent("valid MEDS", is_invalid, "breaches of the MEDS standard", _RESAMPLE, CheckGroup.GLITCHES),
        _check_absent("grammar", lacks_grammar, "records sampled without the grammar", _RESAMPLE, CheckGroup.GLITCHES),
    ]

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

_COLUMNS = {CODES_FILE: {"code", "description", "parent_codes"}, SPLITS_FILE: {"subject_id", "patient_id", "split"}}
_EVENT_COLUMNS = {*SCHEMA, "patient_id", "text_value"}
_DATASET_KEYS = {"dataset_name", "dataset_version", "etl_name", "etl_version", "meds_version", "created_at", "synthehr"}
_PATH = re.compile(r"(?:^|[\s=\"'(])(?:~|\.\.?)?/[^/\s]|\b[A-Za-z]:[\\/]|\\\\\w")
_POOL = (
    "Pool every age over 89, and end each record before the age of 91. `synthehr generate` does so, if the --profile "
    "names the code for birth."
)
_RESAMPLE = "Sample a new candidate with `synthehr generate`, and do not edit it."


def _tables(cohort: Cohort) -> Iterator[tuple[Path, set[str]]]:
    """Yield each Parquet file with the columns that it may have."""
    yield from ((file, _EVENT_COLUMNS) for file in cohort.files)
    yield from ((cohort.root / name, columns) for name, columns in _COLUMNS.items() if (cohort.root / name).exists())


def _metadata_table(cohort: Cohort, name: str, column: str) -> pl.Series:
    """Return a metadata column's values as text, or none if it is absent."""
    path = cohort.root / name
    with reading(path):
        if not path.exists() or column not in pl.read_parquet_schema(path):
            return pl.Series(column, dtype=pl.String)
        values = pl.read_parquet(path, columns=[column], glob=False)[column]
        return (values.explode() if isinstance(values.dtype, pl.List) else values).cast(pl.String).drop_nulls()


def _texts(content: Any) -> Iterator[str]:
    if isinstance(content, dict):
        content = [*content, *content.values()]
    if isinstance(content, list):
        for part in content:
            yield from _texts(part)
    elif isinstance(content, str):
        yield content


def rare_codes_in_metadata(evidence: Evidence) -> pl.Series:
    cohort, common = evidence.synthetic, evidence.common_codes
    rare = evidence.codebook.filter(~CODE.is_in(common.implode()))["code"]
    listed = _metadata_table(cohort, CODES_FILE, "code")
    texts = [*_texts(cohort.metadata()), *_metadata_table(cohort, CODES_FILE, "description")]
    # A bare word can be both prose and a code, so only structured codes are looked for inside longer text.
    mentioned = {*_texts(cohort.metadata()), *_metadata_table(cohort, CODES_FILE, "parent_codes")}
    mentioned |= {word.strip(".,;") for text in texts for word in text.split() if "/" in word}
    # A code that begins a common one, as a parent or a stratum does, says nothing about its own few patients.
    named = [code for code in rare.filter(rare.is_in(list(mentioned))) if not common.str.starts_with(code).any()]
    return pl.concat([listed.filter(~listed.is_in(common.implode())), pl.Series(named, dtype=pl.String)])


def _check(name: str, found: object, what: str, remedy: str, group: CheckGroup = CheckGroup.RARE) -> Check:
    return Check(name, group, fail_if(found), f"The files hold {'' if found else 'no '}{what}.", remedy)


def check_contents(evidence: Evidence) -> list[Check]:
    """What no cohort may hold, whoever made it."""
    extra = text = False
    for file, allowed in _tables(evidence.synthetic):
        with reading(file):
            columns = set(pl.read_parquet_schema(file))
            extra |= bool(columns - allowed) or {"subject_id", "patient_id"} <= columns
            if "text_value" in columns:
                text |= pl.scan_parquet(file, glob=False).select(pl.col("text_value").count()).collect().item() > 0
    rare = f"codes in their metadata that fewer than {evidence.policy.min_people} training people have"
    return [
        _check("extra columns", extra, "columns beyond the standard ones of MEDS", "Drop those columns."),
        _check("text values", text, "text values", "Drop the `text_value` column."),
        _check(
            "rare codes in metadata",
            len(rare_codes_in_metadata(evidence)),
            rare,
            "List only released codes in metadata/; private/rare_codes.txt names the others.",
        ),
    ]


def check_identifiers(evidence: Evidence) -> list[Check]:
    """Ids, dates, ages and paths: enforced on a run's own candidate, and advice on another generator's output."""
    cohort, table, real = evidence.synthetic, evidence.synthetic_table, evidence.subject_table
    listed = (_metadata_table(cohort, SPLITS_FILE, name) for name in ("subject_id", "patient_id"))
    ids = pl.concat([cohort.subjects["subject_id"].cast(pl.String), *listed])
    collide = ids.is_in(real["subject_id"].cast(pl.String).implode()).any()
    start = pl.col("start")
    first, last = real.select(start.min().dt.truncate("1d"), pl.col("end").max()).row(0)
    in_real_period = start.is_between(pl.lit(first, SCHEMA["time"]), pl.lit(last, SCHEMA["time"]))
    dated = table.filter(in_real_period & ~start.dt.year().is_between(*MADE_UP_YEARS)).height
    # Where the profile does not know the code for birth, a record starts with it and its span is an age.
    age_at_end = (pl.col("end") - pl.coalesce("birth", "start")).dt.total_seconds() / YEAR
    aged = table.filter(age_at_end >= POOLED_AGE + 1).height
    pathlike = (text for text in _texts(cohort.metadata()) if _PATH.search(text))
    paths = any(not evidence.common_codes.str.starts_with(text).any() for text in pathlike)  # a stratum is no path
    return [
        _check("ids", collide, "ids that real subjects have", "Give synthetic patients new ids."),
        _check("dates", dated, "records that start within the real data's period", "Move records to made-up dates."),
        _check("ages", aged, f"events at an age of {POOLED_AGE + 1} or more", _POOL),
        _check("paths", paths, "file paths in dataset.json", "Remove the paths."),
    ]


def _is_valid_meds(cohort: Cohort, codes: pl.Series) -> bool:
    """Apply MEDS's validators, and the rules of its specification that they do not see."""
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
    rows = (pl.read_parquet(file, columns=["subject_id", "time"], glob=False) for file in cohort.files)
    listed = codes.is_in(_metadata_table(cohort, CODES_FILE, "code").implode()).all()
    return listed and cohort.subjects["files"].list.len().max() == 1 and all(map(is_sorted, rows))


def check_own_candidate(evidence: Evidence) -> list[Check]:
    """A run's own candidate holds nothing but what `synthehr generate` writes."""
    cohort, source = evidence.synthetic, evidence.real.descriptions()
    metadata = cohort.metadata()
    foreign = bool(metadata.keys() - _DATASET_KEYS) or len(_metadata_table(cohort, CODES_FILE, "parent_codes")) > 0
    foreign |= any(source.get(code) != text for code, text in cohort.descriptions().items())
    foreign |= _metadata_table(cohort, CODES_FILE, "code").is_duplicated().any()
    foreign |= not set(_metadata_table(cohort, SPLITS_FILE, "split")) <= set(SPLITS)
    for file, _ in _tables(cohort):
        with reading(file):
            foreign |= bool((pq.read_metadata(file).metadata or {}).keys() - {b"ARROW:schema"})
    invalid = not _is_valid_meds(cohort, evidence.synthetic_codes)
    ungrammatical = sampling_metadata(cohort).get("grammar") is False
    return [
        _check("foreign metadata", foreign, "metadata that synthehr does not write", _RESAMPLE),
        _check("valid MEDS", invalid, "breaches of the MEDS standard", _RESAMPLE, CheckGroup.GLITCHES),
        _check("grammar", ungrammatical, "records sampled without the grammar", _RESAMPLE, CheckGroup.GLITCHES),
    ]

"""The checks of a cohort's files as they stand."""

import json

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from synthehr.audit import canaries
from synthehr.audit.checks import contents
from synthehr.audit.evidence import Evidence
from synthehr.cohort.layout import CODES_FILE, DATASET_FILE
from synthehr.cohort.read import CODE, ID, TIME, open_cohort
from tests.audit.examples import named

SHARD = "data/train/0.parquet"


def edit_table(name, change):
    """Change a table, keeping the types of the columns that it had."""

    def edit(root, case):
        before = pq.read_schema(root / name)
        table = change(pl.read_parquet(root / name), case).to_arrow(compat_level=pl.CompatLevel.oldest())
        fields = [before.field(field.name) if field.name in before.names else field for field in table.schema]
        pq.write_table(table.cast(pa.schema(fields)), root / name)

    return edit


def edit_json(**entries):
    return lambda root, case: (root / DATASET_FILE).write_text(json.dumps(entries))


def rare_code(case):
    return case.members.filter(~CODE.is_in(case.common))["code"].max()


def born_long_ago(events):
    return events.with_columns(TIME - pl.duration(days=(CODE == "MEDS_BIRTH") * 9999))


EDITS = [
    ("extra columns", edit_table(SHARD, lambda table, case: table.with_columns(hadm_id=7))),
    ("extra columns", edit_table(CODES_FILE, lambda table, case: table.with_columns(count=7))),
    ("text values", edit_table(SHARD, lambda table, case: table.with_columns(text_value=pl.lit("Mr X")))),
    (
        "rare codes in metadata",
        edit_table(CODES_FILE, lambda t, case: t.with_columns(code=pl.lit(rare_code(case)))),
    ),
    ("rare codes in metadata", lambda root, case: edit_json(dataset_name=f"Has {rare_code(case)}.")(root, case)),
    ("ids", edit_table(SHARD, lambda table, case: table.with_columns(ID.replace(ID.min(), case.splits[0, 0])))),
    ("dates", edit_table(SHARD, lambda table, case: case.non_members.with_columns(-ID - 1))),
    ("ages", edit_table(SHARD, lambda table, case: born_long_ago(table))),
    (
        "ages",
        edit_table(SHARD, lambda table, case: born_long_ago(table).with_columns(CODE.replace("MEDS_BIRTH", "DOB"))),
    ),
    (
        "ages",
        edit_table(SHARD, lambda table, case: canaries.with_event(table, "LATE", TIME.min().dt.offset_by("123y"))),
    ),
    ("paths", edit_json(dataset_name="From /data/icu/2024")),
    ("foreign metadata", edit_json(notes="Mr X")),
    (
        "foreign metadata",
        edit_table(CODES_FILE, lambda table, case: table.with_columns(description=pl.lit("Mr X"))),
    ),
    ("valid MEDS", edit_table(SHARD, lambda table, case: table.reverse())),
    ("valid MEDS", edit_table(SHARD, lambda table, case: table.rename({"subject_id": "patient_id"}))),
    ("valid MEDS", edit_table(CODES_FILE, lambda table, case: table[1:])),
    ("valid MEDS", edit_json(dataset_name=7)),
    ("valid MEDS", lambda root, case: (root / CODES_FILE).unlink()),
]


@pytest.mark.parametrize(("name", "edit"), EDITS)
def test_the_raw_files_are_checked(case, run, name, edit):
    edit(run / "private/candidate", case)
    evidence = Evidence(case.real, open_cohort(run / "private/candidate"))
    steps = contents.check_contents, contents.check_deidentified, contents.check_as_generated
    assert name in named(check for step in steps for check in step(evidence))

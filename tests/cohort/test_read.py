import json
from datetime import date, datetime

import meds
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort import read
from synthehr.cohort.layout import has_other_files, meds_files
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, VALUE, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError

BIRTH = datetime(1931, 5, 4)
EVENTS = pl.DataFrame(
    [
        (-(2**63), None, "GENDER//F", None),  # static rows only
        (1, BIRTH, "MEDS_BIRTH", None),
        (1, BIRTH, "Gender/M", None),  # stamped at birth
        (1, datetime(1969, 12, 31, 23, 59, 59, 500), 'LAB//"Na" [mmol/L]', 140.5),
        (1, datetime(2020, 7, 1), "MEDS_DEATH", None),  # a bare date, then again
        (1, datetime(2020, 7, 1, 14), "MEDS_DEATH", None),
        (2**63 - 1, None, "血压 (収縮期)", 120.0),  # no birth
        (2**63 - 1, datetime(2150, 1, 1), 'LAB//"Na" [mmol/L]', None),
    ],
    schema=SCHEMA,
    orient="row",
)


def save(root, shards, splits=None, splits_name="subject_splits"):
    for name, table in shards.items():
        (path := root / f"data/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table.to_arrow() if isinstance(table, pl.DataFrame) else table, path)
    if splits is not None:
        (root / "metadata").mkdir()
        pl.DataFrame(splits).write_parquet(root / f"metadata/{splits_name}.parquet")
    return root


ORDINARY = {
    "one shard": {"0": EVENTS},
    "empty shards": {"0": EVENTS.clear(), "1": EVENTS, "2": pa.table({})},
    "patient_id": {"0": EVENTS.rename({"subject_id": "patient_id"})},
    "small strings": {"0": meds.DataSchema.align(EVENTS.to_arrow())},
    "categorical codes": {"0": EVENTS.with_columns(CODE.cast(pl.Categorical))},
    "nanoseconds": {"0": EVENTS.with_columns(TIME.dt.cast_time_unit("ns"))},
    "zoned": {"0": EVENTS.with_columns(TIME.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"))},
    "float64": {"0": EVENTS.with_columns(VALUE.cast(pl.Float64))},
    "NaN": {"0": EVENTS.with_columns(VALUE.fill_null(float("nan")))},
    "infinity": {"0": EVENTS.with_columns(VALUE.fill_null(float("-inf")))},
    "too large for float32": {"0": EVENTS.with_columns(VALUE.cast(pl.Float64).fill_null(1e300))},
    "unsorted": {"0": EVENTS[[7, 5, 1, 0, 6, 4, 2, 3]]},
    "a patient across shards": {"a/0": EVENTS[4:], "b/c/0": EVENTS[:4]},
    "unlike shards": {"0": EVENTS[:1].drop("numeric_value").with_columns(time=None), "1": EVENTS[1:]},
    "extra columns": {"0": EVENTS.with_columns(text_value=pl.lit("note"), hadm_id=7)},
    "odd names": {"site=[a]*/0": EVENTS, ".hidden/0": EVENTS},
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_meds_gives_the_clean_events(tmp_path, kind):
    cohort = open_cohort(save(tmp_path, ORDINARY[kind]))
    assert cohort.frame().equals(EVENTS) and cohort.frame().schema == SCHEMA
    assert (len(cohort), cohort.events, cohort.metadata(), cohort.descriptions()) == (3, 8, {}, {})
    assert cohort.only([1]).codes().to_list() == sorted(set(EVENTS["code"]))


def test_bare_dates_and_absent_values_are_read(tmp_path):
    table = pl.DataFrame({"subject_id": pl.Series([1], dtype=pl.Int32), "time": [date(1900, 1, 2)], "code": ["A"]})
    assert open_cohort(save(tmp_path, {"0": table})).frame().rows() == [(1, datetime(1900, 1, 2), "A", None)]


def test_a_linked_folder_of_shards_is_read(tmp_path):
    root = save(tmp_path / "meds", {"train/0": EVENTS[:1]})
    (root / "data/held_out").symlink_to(save(tmp_path / "elsewhere", {"0": EVENTS[1:]}) / "data")
    assert len(open_cohort(root).split("held_out")) == 2


@given(
    rows=st.lists(st.tuples(st.integers(0, 6), st.none() | st.integers(-3, 3), st.integers(0, 2)), min_size=1),
    size=st.integers(1, 9),
)
def test_batches_hold_whole_sorted_patients_however_rows_are_sharded(tmp_path_factory, rows, size):
    rows = sorted(rows, key=lambda row: row[2])
    table = pl.DataFrame(rows, schema=dict.fromkeys(["subject_id", "time", "shard"], pl.Int64), orient="row")
    table = table.with_columns(TIME.cast(pl.Datetime), code=pl.int_range(pl.len()).cast(pl.String))
    root = save(tmp_path_factory.mktemp("meds"), {str(n): part for (n,), part in table.group_by("shard")})
    patients = [part for batch in open_cohort(root).batches(size) for part in batch.partition_by("subject_id")]
    expected = sorted(range(len(rows)), key=lambda i: (rows[i][0], rows[i][1] is not None, rows[i][1] or 0))
    assert len(patients) == len({row[0] for row in rows})
    assert [int(c) for part in sorted(patients, key=lambda p: p[0, 0]) for c in part["code"]] == expected


@pytest.mark.parametrize("column", ["subject", "patient"])
def test_splits_come_from_the_metadata_or_the_folders(tmp_path, column, caplog):
    listed = {f"{column}_id": [1, 2**63 - 1, 99], "split": ["Validation", "external", "train"]}
    cohort = open_cohort(save(tmp_path, {"test/0": EVENTS[:1], "0": EVENTS[1:]}, listed, f"{column}_splits"))
    assert cohort.subjects.sort(ID)["split"].to_list() == ["held_out", "tuning", None]
    assert "1 subject(s)" in caplog.text


@pytest.mark.parametrize("folder", ["held-out", "Held Out", "TEST"])
def test_a_folder_names_its_split_however_it_is_spelled(tmp_path, folder):
    assert len(open_cohort(save(tmp_path, {f"{folder}/0": EVENTS})).split("held_out")) == 3


def test_every_shard_that_is_read_is_one_that_would_be_hashed(tmp_path):
    root = save(tmp_path / "meds", {"0": EVENTS[:1]})
    (root / "data/0.parquet").rename(root / "data/0.PARQUET")
    (root / "data/linked").symlink_to(save(tmp_path / "elsewhere", {"0": EVENTS[1:]}) / "data")
    assert [root / name for name in meds_files(root)] == list(open_cohort(root).files)
    assert len(meds_files(root)) == 2 and not has_other_files(root)
    (root / "data/.notes").touch()
    assert has_other_files(root)


BROKEN = {
    "no `code` column": ({"0": EVENTS.drop("code")}, None),
    "no `time` column": ({"0": EVENTS.drop("time")}, None),
    "no `subject_id` column": ({"0": EVENTS.drop("subject_id")}, None),
    "whole numbers": ({"0": EVENTS.with_columns(ID.cast(pl.String))}, None),
    "timestamps": ({"0": EVENTS.with_columns(TIME.cast(pl.String))}, None),
    "rows with no `code`": ({"0": EVENTS.with_columns(CODE.shift())}, None),
    "rows with no `subject_id`": ({"0": EVENTS.with_columns(ID.shift())}, None),
    "not in the expected format": ({"0": EVENTS.with_columns(numeric_value=CODE)}, None),
    "holds no events": ({"0": EVENTS.clear()}, None),
    "no parquet files": ({}, None),
    "are in two splits": ({"train/0": EVENTS[:3], "held_out/0": EVENTS[3:]}, None),
    "in two splits": ({"0": EVENTS}, {"subject_id": [1, 1], "split": ["train", "tuning"]}),
    "two splits": ({"train/0": EVENTS}, {"subject_id": [1], "split": ["held_out"]}),
    "subject_splits.parquet": ({"0": EVENTS}, {"subject_id": [1]}),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_meds_is_refused_in_one_line_that_quotes_no_record(tmp_path, message):
    with pytest.raises(InputError, match=message) as error:
        open_cohort(save(tmp_path, *BROKEN[message])).frame()
    assert "\n" not in str(error.value) and "GENDER" not in str(error.value)


def test_resplitting_ignores_torn_splits(tmp_path):
    assert len(open_cohort(save(tmp_path, *BROKEN["are in two splits"]), use_splits=False)) == 3


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_truncated_shard_is_named(tmp_path, kept):
    shard = save(tmp_path, {"0": EVENTS, "1": EVENTS}) / "data/1.parquet"
    shard.write_bytes(shard.read_bytes()[: int(kept * shard.stat().st_size)])
    with pytest.raises(InputError, match=r"1\.parquet.*truncated"):
        open_cohort(tmp_path)


def test_a_wrong_path_and_an_overlong_record_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="does not exist"):
        open_cohort(tmp_path / "absent")
    monkeypatch.setattr(read, "MAX_EVENTS_PER_SUBJECT", 4)
    with pytest.raises(InputError, match="over 4 events"):
        open_cohort(save(tmp_path, {"0": EVENTS[:4], "1": EVENTS[4:]}))


def test_written_meds_with_50000_codes_passes_the_validators_and_reads_back(tmp_path):
    many = pl.select(subject_id=2, time=BIRTH, code=pl.format("C//{}", pl.int_range(50_000)), numeric_value=None)
    batches = [EVENTS, many.cast(SCHEMA)]
    splits = pl.DataFrame({"subject_id": [-(2**63), 1, 2, 2**63 - 1], "person": [1, 1, 2, 3]})
    splits = splits.with_columns(split=pl.Series(["train", "train", "tuning", "held_out"]))
    write_cohort(tmp_path, batches, {"dataset_name": "x"}, {"MEDS_BIRTH": "Born", "UNSEEN": "Never"}, splits)
    for shard in tmp_path.glob("data/*/*.parquet"):
        meds.DataSchema.validate(pq.read_table(shard))
    meds.CodeMetadataSchema.validate(codes := pq.read_table(tmp_path / meds.code_metadata_filepath))
    meds.SubjectSplitSchema.validate(pq.read_table(tmp_path / meds.subject_splits_filepath))
    meds.DatasetMetadataSchema.validate(json.loads((tmp_path / meds.dataset_metadata_filepath).read_text()))
    cohort = open_cohort(tmp_path)
    assert cohort.frame().equals(pl.concat(batches).sort(ID, maintain_order=True))
    assert (len(codes), cohort.people, cohort.descriptions()) == (50_006, 3, {"MEDS_BIRTH": "Born"})


def test_the_official_etls_older_output_is_read(open_data):
    cohort = open_cohort(open_data / "mimic-iv-demo-meds")
    assert [len(cohort.split(name)) for name in read.SPLITS] == [80, 10, 10]
    assert sum(map(len, cohort.batches(300_000))) == 916_166


def test_person_of_answers_in_the_order_asked(tmp_path):
    people = pl.DataFrame({"subject_id": [-(2**63), 1, 2**63 - 1], "person": [7, 8, 7], "split": "train"})
    write_cohort(tmp_path, [EVENTS], {}, splits=people)
    asked = pl.Series([2**63 - 1, 1, 1, -(2**63)])
    assert open_cohort(tmp_path).person_of(asked).tolist() == [7, 8, 8, 7]
    assert open_cohort(tmp_path).person_of(asked.to_numpy()).tolist() == [7, 8, 8, 7]

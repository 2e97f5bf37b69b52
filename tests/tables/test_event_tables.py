import bz2
import gzip
import io
import lzma
import zipfile
from datetime import datetime

import meds
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort import unpack
from synthehr.cohort.layout import KEY_FILE
from synthehr.cohort.read import ID, SCHEMA, TIME, open_cohort
from synthehr.errors import InputError
from synthehr.tables import external_sort, extract
from synthehr.tables.importer import import_tables

HEADER = "subject_id,time,code,numeric_value\n"
TABLE = HEADER + "-9223372036854775807,,001,\n7,2020-01-25 08:30:00,250.00,1.5\n7,1961-03-14,NA,\n7,,é,-2\n"
ROWS = [
    (-9223372036854775807, None, "001", None),
    (7, None, "é", -2.0),
    (7, datetime(1961, 3, 14), "NA", None),
    (7, datetime(2020, 1, 25, 8, 30), "250.00", 1.5),
]


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(frame):
    frame.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


TYPED = pl.DataFrame(ROWS, schema=SCHEMA, orient="row")
SAVED = {
    "plain": TABLE,
    "Windows": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "old Mac": TABLE.replace("\n", "\r"),
    "macOS accents": TABLE.replace("é", "e\u0301"),
    "tabs": TABLE.replace(",", "\t"),
    "European": TABLE.replace(",", ";").replace("1.5", "1,5"),
    "spaces": TABLE.replace(",", ", ").replace("250.00", '"250.00"'),
    "titles": "Code,,,\n\n# exported today\n" + TABLE.replace("subject_id,time", "Subject ID,TIME ") + "  \n,,,\n",
    "float ids": TABLE.replace("\n7,1961", "\n7.0,1961"),
    "words for nothing": TABLE.replace(",,001,", ",NULL,001,NaN"),
    "gzip": {"e.csv.gz": gzip.compress(TABLE.encode())},
    "bzip2": {"e.CSV.BZ2": bz2.compress(TABLE.encode())},
    "xz": {"e.csv.xz": lzma.compress(TABLE.encode())},
    "zstd": {"e.csv.zst": pa.compress(TABLE.encode(), "zstd", asbytes=True)},
    "zip": {"e.zip": zipped({"a/e.csv.gz": gzip.compress(TABLE.encode()), "__MACOSX/._e.csv": "", "README.txt": "Hi"})},
    "parquet": {"e.parquet": parquet(TYPED.with_columns(TIME.dt.replace_time_zone("UTC"))[:, ::-1])},
    "parts": {"a[1].parquet": parquet(TYPED[:2]), "b.csv": TYPED[2:].write_csv(), "c.csv": HEADER.strip()},
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_gives_the_same_events_however_it_is_saved(imported, way):
    summary, rows = imported(SAVED[way])
    assert rows == ROWS
    assert (summary.patients, summary.events, summary.codes, summary.rows, summary.skipped) == (2, 4, 4, 4, ())


@pytest.mark.parametrize(
    "spelled",
    [
        "2020-01-25T20:30:00.000Z",
        "2020-01-25 15:00:00-05:30",
        "2020-01-25 21:30:00 +01",
        "2020/1/25 20:30",
        "20200125 20:30",
        "25.01.2020 20:30:00",
        "1/25/2020 8:30 PM",
        "25-JAN-2020 08:30:00 pm",
        "25JAN2020:20:30:00",
        "January 25, 2020 20:30",
    ],
)
def test_times_are_read_as_people_spell_them(imported, spelled):
    assert imported(f'{HEADER}1,"{spelled}",A,')[1][0][1] == datetime(2020, 1, 25, 20, 30)


def test_ambiguous_dates_need_an_option_or_a_date_that_settles_them(imported):
    table = HEADER + "1,01/02/2020,A,\n"
    for unsettled in (table, table + "2,13/02/2020,A,\n2,02/13/2020,A,\n"):
        with pytest.raises(InputError, match="--date-order"):
            imported(unsettled)
    assert imported(table, date_order="month-first")[1][0][1] == datetime(2020, 1, 2)
    assert imported(table + "2,13/02/2020,A,\n")[1][0][1] == datetime(2020, 2, 1)
    rows = imported(HEADER + "1,01/02/20,A,\n1,01/02/65,A,\n1,,A,\n", date_format="%d/%m/%y")[1]
    assert [row[1] for row in rows] == [None, datetime(1965, 2, 1), datetime(2020, 2, 1)]


@pytest.mark.parametrize(
    ("cells", "decimal", "values"),
    [
        (["1,234.5", "12,000", "−2"], None, [1234.5, 12000, -2]),
        (["1.234,5", "12.000", "1 234,5"], None, [1234.5, 12000, 1234.5]),
        (["1.125", "1e3", ".5"], None, [1.125, 1000, 0.5]),
        (["1,125"], "comma", [1.125]),
        (["1,125"], "point", [1125]),
        (["1,125"], None, None),
        (["1,5", "2.5"], None, None),
    ],
)
def test_the_decimal_mark_is_proved_or_asked_for(imported, cells, decimal, values):
    table = HEADER + "".join(f'1,,A,"{cell}"\n' for cell in cells)
    if values:
        assert [row[3] for row in imported(table, decimal=decimal)[1]] == values
    else:
        with pytest.raises(InputError, match="--decimal"):
            imported(table)


def test_every_skipped_row_is_listed_with_its_reason(imported):
    bad = ",,A,\nNULL,,A,\n7,2020-02-30,A,\n7,,B,<5\n7,,C,inf\nTotal,,,9\n"
    summary, rows = imported(TABLE + bad)
    assert sorted(rows, key=str) == sorted([*ROWS, (7, None, "B", None), (7, None, "C", None)], key=str)
    assert [(s.reason, s.rows, s.first_row, s.kept) for s in summary.skipped] == [
        ("no code", 1, 10, False),
        ("no finite number in `numeric_value`", 2, 8, True),
        ("no patient id", 2, 5, False),
        ("unreadable `time`", 1, 7, False),
    ]
    assert sorted(pl.read_csv(summary.out / "metadata/skipped.csv")["row"]) == [5, 6, 7, 8, 9, 10]


def test_text_ids_get_a_key_and_exclusions_leave_no_trace(imported, tmp_path):
    table = "subject_id,time,code,description\n007,,A,Aa\n7,,A,Aa\n7,,HIV//1,Secret\nout,,B,Secret\n"
    (tmp_path / "out.txt").write_text("out\n")
    summary, rows = imported(table, exclude_code=["HI"], exclude_patients=tmp_path / "out.txt")
    cohort = open_cohort(summary.out)
    key = dict(pl.read_parquet(summary.out / KEY_FILE).iter_rows())
    assert [(key[row[0]], row[2]) for row in rows] == [("007", "A"), ("7", "A")] and len(key) == 2
    assert cohort.descriptions() == {"A": "Aa"}
    assert [(s.reason, s.rows) for s in summary.skipped] == [("excluded code", 1), ("excluded patient", 1)]
    assert cohort.metadata()["synthehr"]["excluded_codes"] and cohort.metadata()["synthehr"]["excluded_patients"]
    assert summary.out.stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="hiv matches no code"):
        imported(table, exclude_code=["hiv"])


def test_a_note_on_one_patients_rows_does_not_become_a_codes_description(imported):
    rows = "1,,A,Called the daughter\n" * 9 + "2,,A,\n3,,A,\n" + "1,,B,Pulse\n2,,B,Pulse\n3,,B,\n1,,C,Weight\n"
    summary, _ = imported("subject_id,time,code,description\n" + rows)
    assert open_cohort(summary.out).descriptions() == {"B": "Pulse", "C": "Weight"}


def test_a_no_break_space_does_not_hide_a_code_from_exclusion(imported):
    _, rows = imported(HEADER + "1,,HIV test,\n2,,HIV\xa0test,\n2,,A,\n", exclude_code=["HIV test"])
    assert rows == [(2, None, "A", None)]


def test_splits_exist_only_if_the_source_has_them(imported):
    assert open_cohort(imported(TABLE)[0].out).subjects["split"].count() == 0
    summary, _ = imported("subject_id,time,code,split\n1,,A,train\n2,,A,Test\n2,,B,\n")
    assert open_cohort(summary.out).split("held_out").frame()["code"].to_list() == ["A", "B"]
    meds.DataSchema.validate(pq.read_table(summary.out / "data/held_out/0.parquet"))


def test_a_patient_in_no_known_split_does_not_become_a_member(imported):
    summary, _ = imported("subject_id,time,code,split\n1,,A,train\n2,,A,\n3,,A,external\n")
    assert open_cohort(summary.out).subjects.sort(ID)["split"].to_list() == ["train", None, None]
    meds.SubjectSplitSchema.validate(pq.read_table(summary.out / meds.subject_splits_filepath))


def test_a_meds_folder_keeps_its_events_and_splits(hospital, tmp_path):
    before = open_cohort(hospital)
    after = open_cohort(import_tables(hospital, tmp_path / "again").out)
    assert after.split("tuning").frame().equals(before.split("tuning").frame()) and after.events == before.events


BROKEN = {
    "is empty": "",
    "no rows": HEADER,
    "no `time` column": "subject_id,code\n1,A\n",
    "no `subject_id` column": "Smith,2020-01-01,A\n",
    "two columns named `code`": "subject_id,time,code,Code\n1,,A,B\n",
    "Line 6 .* 2 field": TABLE + "Smith,20",
    "Line 2 .* 5 field": HEADER + "1,,Smith,A,2\n",
    "quote that is not closed": HEADER + '1,,A,"2\n1,,Smith,3\n',
    "close the quote": 'subject_id,time,code\n1,,"A\n1,,Smith\n',
    "--encoding": TABLE.encode("cp1252"),
    "not utf-8": TABLE.encode("utf-16"),
    "four-digit years": HEADER + "1,01/02/50,A,\n",
    "--date-format": HEADER + "1,43835.35,A,\n",
    "rounded": HEADER + "4.78E+18,,A,\n",
    "were rounded": {"e.parquet": parquet(TYPED.with_columns(ID.cast(pl.Float64)))},
    "two splits": "subject_id,time,code,split\n1,,A,train\n1,,B,test\n",
    "not text, numbers or dates": {"e.parquet": parquet(TYPED.with_columns(code=[1]))},
    "gave an event": HEADER + "1,,,\n",
    "e.parquet.*truncated": {"e.parquet": parquet(TYPED)[:-9]},
    "e.csv.gz.*truncated": {"e.csv.gz": gzip.compress(TABLE.encode())[:-9]},
    "e.csv.zst.*truncated": {"e.csv.zst": pa.compress(TABLE.encode(), "zstd", asbytes=True)[:-9]},
    "e.zip.*truncated": {"e.zip": zipped({"e.csv": TABLE})[:-30]},
    "workbook": zipped({"xl/workbook.xml": ""}),
    "copies of one table": {"e.csv": TABLE, "e.zip": zipped({"e.csv": TABLE})},
    "holds no CSV": {"notes.pdf": ""},
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_source_is_refused_without_output_or_a_quoted_record(imported, tmp_path, message):
    with pytest.raises(InputError, match=message) as error:
        imported(BROKEN[message])
    assert "smith" not in str(error.value).lower() and "\n" not in str(error.value)
    assert not (tmp_path / "meds").exists() and not list(tmp_path.glob("*partial"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_an_option(imported, encoding):
    assert imported(TABLE.encode(encoding), encoding=encoding)[1] == ROWS


LARGE = (HEADER + "1,,A,\n" * 200_000).encode()


@pytest.mark.parametrize(
    ("module", "limit", "files"),
    [
        (unpack, "FREE_EXPANSION", {"e.zip": zipped({"e.csv": LARGE})}),
        (unpack, "FREE_EXPANSION", {"e.csv.gz": gzip.compress(LARGE)}),
        (external_sort, "MAX_EVENTS_PER_SUBJECT", TABLE),
        (extract, "MAX_CODES", TABLE),
    ],
    ids=["zip", "gzip", "events", "codes"],
)
def test_input_past_a_limit_is_refused(imported, monkeypatch, module, limit, files):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(InputError, match="the limit"):
        imported(files)


def test_a_zip_members_name_is_never_a_place_to_write(imported, tmp_path):
    imported({"e.zip": zipped({"e.csv": TABLE, "../../escaped.csv": TABLE})})
    assert not list(tmp_path.rglob("escaped.csv")) and not (tmp_path.parent / "escaped.csv").exists()


@given(
    st.lists(
        st.tuples(
            st.sampled_from([-(2**63), 0, 5, 2**63 - 1]),
            st.none() | st.datetimes(datetime(1800, 1, 1), datetime(2300, 1, 1)),
            st.from_regex(r'[A-Z0-9][a-z0-9 ,;"/.血]{0,6}\n?[a-z0-9]', fullmatch=True),
            st.none() | st.floats(width=32, allow_nan=False, allow_infinity=False),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_any_events_survive_a_trip_through_csv_files_and_tiny_batches(tmp_path_factory, rows):
    events = pl.DataFrame(rows, schema=SCHEMA, orient="row")
    folder = tmp_path_factory.mktemp("trip")
    events[:5].write_csv(folder / "0.csv")
    events[5:].with_columns(pl.format(" {}", ID).alias("subject_id")).write_csv(folder / "1.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(external_sort, "RUN_EVENTS", 1)
        patch.setattr(external_sort, "BATCH_EVENTS", 3)
        cohort = open_cohort(import_tables(folder, folder / "meds").out)
    assert cohort.frame().equals(events.sort(ID, TIME, maintain_order=True))
    assert cohort.subjects["files"].list.len().max() == 1

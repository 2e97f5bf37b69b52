import gzip
from dataclasses import replace

import polars as pl
import pytest

from synthehr.cohort.layout import KEY_FILE
from synthehr.cohort.people.exclude import without_patients
from synthehr.cohort.people.person_map import apply_person_map, read_person_map
from synthehr.cohort.read import open_cohort
from synthehr.errors import InputError
from synthehr.tables.importer import import_tables
from tests.cohort.people.subjects import cohort_of, ids


@pytest.mark.parametrize(
    "content",
    [
        "1\n3",
        "\ufeff1\r\n\r\n 3 \r\n",
        "1, 3\n",
        "1,\n3,\n",
        "Opted out\n001\n3.0\n",
        'Opt-outs, May\n\nage,"Patient ID"\n2,"1"\n4,"3"\n',
        "1\nsubject_id\n3\n",
        "1,left in May\nsubject_id,why\n3,moved\n",
        "Hospital Number,Date\n1,2024-01-02\n3,2024-01-04\n",
        "Opt-outs\nHospital Number,Date\n1,2024-01-02\n3,2024-01-04\n",
        "ID,subject_id\n1,3\n2,1\n",
        "subject_id,mrn,,\n1,X81,,\n3,X82,,\n",
        "'1\n\uff13\n",
    ],
)
def test_listed_patients_are_dropped_however_the_list_is_saved(file, content):
    assert ids(without_patients(cohort_of(5), file(content))) == [0, 2, 4]


def test_a_list_may_be_compressed_or_parquet_and_drops_the_whole_person(file, tmp_path):
    pl.DataFrame({"subject_id": [1]}).write_parquet(tmp_path / "list.parquet")
    for path in (tmp_path / "list.parquet", file(gzip.compress(b"1\n"), "list.txt.gz")):
        assert ids(without_patients(cohort_of(5, per_person=2), path)) == [2, 3, 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("77\n", "No id"),
        ("", "empty"),
        ("1\n3 # phoned\n", "among other text"),
        ("1\n3;4\n", "among other text"),
        ("subject_id\n", "no ids"),
        ("1,2\n3,4\n", "several columns"),
        ("ID,Hospital Number,Date\n1,3,2024-01-02\n2,4,2024-01-02\n", "several columns"),
        ("ID,Hospital Number\n2,H81\n4,H82\n", "several columns"),
        ("ID,Name\n1,Ann Example\n2,Bo Sample\n", "several columns"),
        ("patient_id,mrn\n1,4\n2,3\n", "several columns"),
        ("patient_id,person_id\n4,1\n2,3\n", "several columns"),
        ("Name,Age\nAnn Example,3\nBo Sample,1\n", "several columns"),
        ("Request ID,Study code\n4,1\n2,3\n", "several columns"),
        ("ID,Pseudonym\n4,1\n2,3\n", "several columns"),
        ("0\n2-4\n", "range of ids"),
        ("3 phoned\nsubject_id\n1\n", "among other text"),
        ("1\nMRN:3\n", "among other text"),
        ("1\nH003\n", "only by letters"),
        ("1\n4.78E+18\n", "rounded"),
        ("1\n3\n".encode("utf-16"), "--encoding"),
    ],
)
def test_a_list_that_could_miss_someone_is_refused(file, content, message):
    with pytest.raises(InputError, match=message):
        without_patients(cohort_of(5), file(content))


def test_lists_and_maps_use_the_text_ids_of_imported_data(file, tmp_path, caplog):
    import_tables(file("subject_id,time,code\nA-1,,X\nA-2,,Y\n007,,Z\n3,,W\n", "events.csv"), tmp_path / "meds")
    cohort = apply_person_map(open_cohort(tmp_path / "meds"), file("subject_id,person\nA-1,p\nA-2,p\n"))
    assert without_patients(cohort, file("a-2\n7\nunknown\n")).frame()["code"].to_list() == ["W"]
    assert "1 of the 3 entries" in caplog.text


def named(tmp_path, *source_ids):
    """A cohort whose subjects 0, 1, 2 and so on had these ids before their import."""
    (tmp_path / "metadata").mkdir()
    key = pl.DataFrame({"subject_id": range(len(source_ids)), "source_id": source_ids})
    key.write_parquet(tmp_path / KEY_FILE)
    return replace(cohort_of(len(source_ids)), root=tmp_path)


@pytest.mark.parametrize(
    ("content", "dropped"),
    [
        ("5\n", [0, 1]),
        ("005\n", [0, 1]),
        ("ab-07\n", [2, 3]),
        ("943 476 5919\n", [4]),
        ("Name,Krankenhausnummer,Age\nAnn Example,9434765919,5\n", [4]),
    ],
)
def test_everyone_whom_an_entry_may_mean_is_dropped(file, tmp_path, content, dropped):
    cohort = named(tmp_path, "5", "005", "AB-07", "ab7", "9434765919")
    assert ids(without_patients(cohort, file(content))) == [n for n in range(5) if n not in dropped]


def test_ids_in_an_unexpected_column_or_without_their_letters_are_not_passed_over(file, tmp_path):
    cohort = named(tmp_path, "H-81", "H-82", "H-83")
    with pytest.raises(InputError, match="several columns"):
        without_patients(cohort, file("subject_id,merged with\nH-81,H-82\n"))
    with pytest.raises(InputError, match="only by letters"):
        without_patients(cohort, file("H-81\n82\n"))


def test_the_log_says_which_column_was_read_and_how_many_people_went(file, caplog):
    caplog.set_level("INFO")
    without_patients(
        cohort_of(6, per_person=2), file("Date,Hospital Number\n2024-01-02,4\n2024-01-02,1\n2024-01-03,\n")
    )
    assert "1 row(s)" in caplog.text and "have no id" in caplog.text
    assert "column `hospital_number`" in caplog.text and "2 person(s) with 4 subject(s)" in caplog.text


def test_a_note_that_names_another_patient_is_refused(file, tmp_path):
    cohort = named(tmp_path, "410001", "410002", "12")
    assert ids(without_patients(cohort, file("mrn,note\n410001,410001 wrote on 12 May\n"))) == [1, 2]
    with pytest.raises(InputError, match="among other text"):
        without_patients(cohort, file("mrn,note\n410001,also her twin 410002\n"))


def test_patients_with_the_first_few_ids_are_not_taken_for_row_numbers(file):
    assert ids(without_patients(cohort_of(5), file("Patient ID,Why\n1,moved\n2,asked\n"))) == [0, 3, 4]


def test_row_numbers_that_are_no_ones_id_are_passed_over(file):
    listed = file("ID,Hospital Number,Date\n1,13,2024-01-02\n2,11,2024-01-02\n")
    assert ids(without_patients(cohort_of(14).only(range(10, 14)), listed)) == [10, 12]


def test_a_list_may_name_a_person_by_any_id_in_the_person_map(file):
    mapped = read_person_map(file("subject_id,person\n0,ann\n1,ann\n2,bo\n77,bo\n3,cy\n", "map.csv"), cohort_of(5))
    assert ids(without_patients(mapped.group(cohort_of(5)), file("Ann\n77\n"), person_map=mapped)) == [3, 4]


@pytest.mark.parametrize(("source", "saved"), [("cp1252", "cp1252"), ("utf-16", "utf-16"), ("cp1252", "utf-8-sig")])
def test_lists_and_maps_take_the_sources_encoding(file, tmp_path, source, saved):
    events = file("subject_id,time,code\nÄ1,,X\nÄ2,,Y\nÖ3,,Z\nB4,,W\n".encode(source), "events.csv")
    first = file("Ö3\nB4\n".encode(saved))
    cohort = open_cohort(import_tables(events, tmp_path / "meds", exclude_patients=first, encoding=source).out)
    assert cohort.frame()["code"].to_list() == ["X", "Y"]
    assert apply_person_map(cohort, file("subject_id,person\nÄ1,é\nÄ2,é\n".encode(saved)), source).people == 1
    assert without_patients(cohort, file("Ä1\n".encode(saved)), source).frame()["code"].to_list() == ["Y"]

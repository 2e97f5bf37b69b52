import zipfile
from datetime import datetime
from pathlib import PurePosixPath

import polars as pl
import pytest

from synthehr.cohort.profile import has_role, load_profile
from synthehr.cohort.read import open_cohort
from synthehr.errors import InputError
from synthehr.tables.importer import import_tables

TABLES = {
    "people.csv": "MRN,Name,Sex,Born,Died\n1,Secret,F,1950-02-03,\n",
    "labs_1.csv": "MRN,Day,Clock,Item,Unit,Result,Status\n1,2020-01-02,08:30,01,mg,5,final\n1,2020-01-02,,01,,6,void\n",
    "labs_2.csv": "MRN,Day,Clock,Item,Unit,Result,Status\n1,2020-01-03,,01,,7,final\n2,2020-01-03,,01,,8,final\n",
    "vitals/a.tsv": "MRN\tAt\tHeart Rate\tSBP\n1\t2020-01-04\t60\t\n1\t\t61\t120\n",
    "items.csv": "id,label\n01,Sodium\n",
    "billing.csv": "a\n1\n",
}
MAPPING = """
subject = "MRN"
roster = "people"
lookups.label = { table = "items", key = "id", text = "label" }

[[events]]
table = "people"
code = "GENDER//{Sex}"

[[events]]
table = "people.csv"
time = "Died"
code = "MEDS_DEATH"
optional = true

[[events]]
table = "labs"
time = ["{Day} {Clock}", "Day"]
code = ["LAB//{Item}//{Unit}", "LAB//{Item}"]
value = "Result"
description = "{Item:label}"
unless = { Status = "void" }

[[events]]
table = "vitals"
time = "At"
values = { "Heart Rate" = "VITAL//HR", SBP = "VITAL//SBP" }
"""


def test_a_mapping_reads_long_and_wide_tables(imported):
    summary, rows = imported(TABLES, MAPPING)
    assert rows == [
        (1, None, "GENDER//F", None),
        (1, datetime(2020, 1, 2, 8, 30), "LAB//01//mg", 5),
        (1, datetime(2020, 1, 3), "LAB//01", 7),
        (1, datetime(2020, 1, 4), "VITAL//HR", 60),
    ]
    assert [(s.table, s.reason, s.rows) for s in summary.skipped] == [
        ("labs_1.csv", "not selected by `where` or `unless`", 1),
        ("labs_2.csv", "patient not in `people`", 1),
        ("vitals/a.tsv", "no `at`", 1),
    ]
    assert summary.unused_tables == ("billing.csv",)
    assert open_cohort(summary.out).descriptions() == {"LAB//01//mg": "Sodium", "LAB//01": "Sodium"}


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('value = "Result"', 'value = "Reslt"', "no `reslt` column"),
        ("{Clock}", "{Clok}", "no `clok` column"),
        ('table = "labs"', 'table = "lab"', "no table named `lab`"),
        ("optional =", "optinal =", "optinal"),
        ("{Item:label}", "{Item:name}", "lookups.name"),
        ("{Sex}", "{Sex", "braces"),
        ('code = "MEDS_DEATH"', "", "either `code`"),
        ('key = "id"', 'key = "idd"', "no `idd` column"),
        ("roster =", "format_version = 2\nroster =", "format_version"),
        ('"MRN"', "MRN", "TOML"),
    ],
)
def test_a_mistake_in_a_mapping_is_named(imported, right, wrong, message):
    with pytest.raises(InputError, match=message):
        imported(TABLES, MAPPING.replace(right, wrong))


def test_omop_5_4_rows_become_codes_that_the_profile_knows(imported):
    summary, rows = imported(
        {
            "PERSON.csv": "person_id,gender_concept_id,year_of_birth,month_of_birth,race_concept_id\n"
            "1,8532,1950,3.0,8527\n",
            "visit_occurrence.csv": "person_id,visit_concept_id,visit_start_date,visit_end_date,"
            "discharged_to_concept_id\n"
            "1,9201,2020-01-02,2020-01-02,8536\n1,9203,2020-01-01,2020-01-01,0\n",
            "measurement.csv": "person_id,measurement_concept_id,measurement_date,measurement_datetime,value_as_number,"
            "unit_concept_id,measurement_source_value\n1,30,2020-01-02,,5,40,x\n1,0,2020-01-02,,,0,K\n",
            "death.csv": "person_id,death_date,death_datetime\n1,2020-01-05,2020-01-05 08:00:00\n",
            "CONCEPT.csv": "concept_id\tconcept_name\tvocabulary_id\tconcept_code\n"
            "30\tGlucose\tLOINC\t2345-7\n40\t\tUCUM\tmg/dL\n",
        }
    )
    assert [row[2] for row in rows] == [
        *("GENDER//F", "RACE//OMOP//8527", "MEDS_BIRTH", "ED_REGISTRATION", "ED_OUT", "HOSPITAL_ADMISSION//OMOP//9201"),
        *("LAB//LOINC//2345-7//mg/dL", "LAB//SOURCE//K", "HOSPITAL_DISCHARGE//OMOP//8536", "MEDS_DEATH"),
    ]
    assert (rows[2][1], rows[6][3], rows[-1][1]) == (datetime(1950, 3, 1), 5, datetime(2020, 1, 5, 8))
    assert (summary.format, summary.skipped) == ("omop", ())
    assert_roles(open_cohort(summary.out).frame())


def assert_roles(events):
    profile = load_profile()
    stays = [pattern for kind in ("hospital", "ed") for _, pattern in profile.stays[kind]]
    for pattern in (profile.female, profile.race, profile.birth, profile.death, *stays):
        assert events.filter(has_role(pattern)).height == 1


def test_a_current_synthea_export_is_imported_without_identifiers(imported):
    summary, rows = imported(
        {
            "patients.csv": "Id,BIRTHDATE,DEATHDATE,SSN,LAST,RACE,GENDER\n"
            "u-1,1950-01-01,2021-01-01,Secret,Secret,white,F\n",
            "encounters.csv": "Id,START,STOP,PATIENT,ENCOUNTERCLASS,CODE\n"
            "e,2020-01-01T10:00:00Z,2020-01-01T11:00:00Z,u-1,emergency,1\n"
            "f,2020-01-01T11:00:00Z,2020-01-03T10:00:00Z,u-1,inpatient,2\n",
            "observations.csv": "DATE,PATIENT,CODE,VALUE,UNITS\n2020-01-02T10:00:00Z,u-1,8302-2,170.5,cm\n"
            "2020-01-02T10:00:00Z,u-1,56799-0,1 Secret Street,\n",
        }
    )
    assert ("LAB//LOINC//8302-2//cm", 170.5) in [row[2:] for row in rows] and "Secret" not in str(rows)
    assert_roles(open_cohort(summary.out).frame())


OMOP = {
    "condition_occurrence": "^DIAGNOSIS",
    "drug_exposure": "^MEDICATION",
    "procedure_occurrence": "^PROCEDURE",
    "device_exposure": "^DEVICE",
    "visit_occurrence": "^(HOSPITAL_ADMISSION|ED_REGISTRATION|VISIT)",
    "person": "^MEDS_BIRTH",
    "death": "^MEDS_DEATH",
}
EUNOMIA = OMOP | {"measurement": "^LAB", "observation": "^OBSERVATION"}
SYNTHEA = {"patients": "^GENDER", "conditions": "^DIAGNOSIS", "medications": "^MEDICATION", "allergies": "^ALLERGY"}


@pytest.mark.parametrize(
    ("name", "patients", "kinds", "skipped"),
    [
        ("mimic-iv-demo-omop", 100, OMOP, {}),
        ("omop-eunomia-gibleed", 2694, EUNOMIA, {"drug_exposure": 1}),  # six years before the patient's birth
        ("synthea-csv-1k", 1000, SYNTHEA, {"allergies": 781}),  # of people who are not in patients.csv
    ],
)
def test_the_open_data_sets_import_with_their_tables_counts(open_data, tmp_path, name, patients, kinds, skipped):
    summary = import_tables(open_data / name, tmp_path / "meds")
    events = open_cohort(summary.out).frame()
    with zipfile.ZipFile(next((open_data / name).glob("*.zip"))) as archive:
        members = {PurePosixPath(member).stem.lower(): member for member in archive.namelist()}
        tables = {table: pl.read_csv(archive.read(members[table]), infer_schema=False) for table in kinds}
    assert summary.patients == patients
    assert {PurePosixPath(s.table).stem.lower(): s.rows for s in summary.skipped if "patient" in s.reason} == skipped
    for table, pattern in kinds.items():
        assert events.filter(has_role(pattern)).height == tables[table].height - skipped.get(table, 0)
    if "person" in tables:
        assert set(events["subject_id"]) == set(map(int, tables["person"][:, 0]))

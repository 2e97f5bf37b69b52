from datetime import datetime

import pytest

SOUND = """subject_id,time,code
1,,GENDER//F
1,1980-05-01 14:00,MEDS_BIRTH
1,1980-05-01 15:00,WEIGHED
1,2020-01-01,MEDS_DEATH
1,2020-01-01 18:00,LAST
1,,GENDER//F
2,1970-01-01,OTHER
"""


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("1,1975-01-01,DRUG", "over a day before the patient's birth"),
        ("1,2020-01-03,DRUG", "over a day after the patient's death"),
        ("1,1981-05-01,MEDS_BIRTH", "the patient has an earlier birth"),
        ("1,1999-01-01,MEDS_DEATH", "the patient has a later death"),
        ("1,,GENDER//M", "the patient has another sex at least as often"),
        ("2,2099-01-01,MEDS_BIRTH", "a birth after all of the patient's events"),
        ("2,1900-01-01,MEDS_DEATH", "a death before all of the patient's events"),
    ],
)
def test_a_row_that_no_patient_can_have_is_skipped_and_counted(imported, row, reason):
    summary, rows = imported(SOUND + row)
    assert [(entry.reason, entry.rows, entry.first_row, entry.fate) for entry in summary.skipped] == [
        (reason, 1, 8, "skipped")
    ]
    assert [row[2] for row in rows] == ["GENDER//F"] * 2 + ["MEDS_BIRTH", "WEIGHED", "MEDS_DEATH", "LAST", "OTHER"]
    assert summary.events == 7


def test_an_event_of_the_day_of_birth_and_a_race_before_it_move_to_the_birth(imported):
    summary, rows = imported(SOUND + "1,1980-05-01,VACCINE\n1,1900-01-01,RACE//X\n")
    assert [row[2] for row in rows if row[1] == datetime(1980, 5, 1, 14)] == ["MEDS_BIRTH", "VACCINE", "RACE//X"]
    assert [(entry.rows, entry.fate) for entry in summary.skipped] == [(2, "moved to the birth")]


@pytest.mark.parametrize(("month", "skipped"), [(lambda subject: 7, 0), (lambda subject: 1 + subject % 12, 2)])
def test_a_birth_or_a_death_known_to_the_year_or_month_loses_no_event_of_that_period(imported, month, skipped):
    others = [
        f"{subject},{year}-{month(subject):02}-15,{code}"
        for subject in range(2, 400)
        for year, code in ((1950, "MEDS_BIRTH"), (2020, "MEDS_DEATH"))
    ]
    lived = ["2010-02-01", "2010-07-03", "2015-07-28", "2015-12-01"]
    patient = ["1,2010-07-15,MEDS_BIRTH", "1,2015-07-15,MEDS_DEATH", *(f"1,{day},SEEN" for day in lived)]
    summary, rows = imported("\n".join(["subject_id,time,code", *patient, *others]))
    assert sum(entry.rows for entry in summary.skipped) == skipped
    times = {code: [row[1] for row in rows if row[0] == 1 and row[2] == code] for _, _, code, *_ in rows}
    assert times["MEDS_BIRTH"] + times["MEDS_DEATH"] == [min(times["SEEN"]), max(times["SEEN"])]


def test_a_death_stays_where_the_whole_record_is_its_certificate(imported):
    _, rows = imported("subject_id,time,code\n1,2020-01-01,MEDS_DEATH\n1,2020-01-09,CERTIFICATE\n")
    assert [row[2] for row in rows] == ["MEDS_DEATH"]

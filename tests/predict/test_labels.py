from datetime import timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort.histories import histories, history_batches
from synthehr.cohort.profile import load_profile
from synthehr.errors import InputError
from synthehr.predict.labels import prediction_times, task_labels
from synthehr.predict.task import Task, code_task, event_selector, load_task

PROFILE = load_profile()
IN, OUT, DEATH = "HOSPITAL_ADMISSION//X", "HOSPITAL_DISCHARGE//HOME", "MEDS_DEATH"


def answers(events, task):
    task = load_task(task)
    return task_labels(events, task, PROFILE).select("subject_id", task.column).rows()


def test_a_death_counts_up_to_the_instant_of_discharge_and_an_open_stay_has_no_answer(events_from):
    events = events_from(
        *[(1, 0, IN), (1, 5, OUT), (1, 5, DEATH)],
        *[(2, 0, IN), (2, 5, OUT), (2, 6, DEATH)],
        *[(3, 0, IN), (3, 5, "HOSPITAL_DISCHARGE//DIED")],
        *[(4, 0, IN), (4, 5, "LAB")],
    )
    assert answers(events, "hospital-mortality") == [(1, True), (2, False), (3, True), (4, None)]


def test_readmission_is_asked_of_live_discharges_and_includes_the_last_instant(events_from):
    events = events_from(
        *[(1, 0, OUT), (1, 720, IN)], *[(2, 0, OUT), (2, 721, IN)], *[(3, 0, OUT), (3, 0, DEATH)], (4, 0, OUT)
    )
    assert answers(events, "readmission-30d") == [(1, True), (2, False), (4, False)]
    assert task_labels(events, load_task("readmission-30d"), PROFILE)["censored"].to_list() == [False, False, True]


def test_a_stay_is_prolonged_once_it_has_lasted_and_the_composite_adds_its_other_outcomes(events_from):
    events = events_from(
        *[(1, 0, IN), (1, 240, OUT)],
        *[(2, 0, IN), (2, 241, OUT)],
        *[(3, 0, IN), (3, 300, "LAB")],
        *[(4, 0, IN), (4, 1, "ICU_ADMISSION"), (4, 9, OUT)],
        *[(5, 0, IN), (5, 0, "ICU_ADMISSION"), (5, 9, OUT)],
    )
    assert answers(events, "prolonged-stay") == [(1, False), (2, True), (3, True), (4, False), (5, False)]
    assert answers(events, "composite") == [(1, False), (2, True), (3, True), (4, True)]


def test_a_number_or_class_is_that_of_the_first_outcome_and_undefined_after_a_death(events_from):
    events = events_from(
        *[(1, 0, "ICU_ADMISSION"), (1, 24, "SOFA", 7), (1, 36, "ICU_DISCHARGE"), (1, 40, OUT), (1, 41, "DRG//9")],
        *[(2, 0, "ICU_ADMISSION"), (2, 3, "ICU_DISCHARGE"), (2, 3, DEATH)],
    )
    assert answers(events, "icu-length-of-stay") == [(1, 1.5), (2, None)]
    assert answers(events, "sofa") == [(1, 7), (2, None)]
    assert answers(events, "drg") == [(1, "DRG//9")]
    assert answers(events, "icu-mortality-24h") == [(1, False)]


def test_an_event_at_the_prediction_time_is_history_and_a_code_matches_only_whole_parts(events_from):
    events = events_from(
        *[(1, -1000, "MEDS_BIRTH"), (1, 0, "X"), (1, 24, "LAB//1")],
        *[(2, 0, "X"), (2, 24, "LAB//1"), (2, 25, "LAB//1//mg")],
        *[(3, 0, "X"), (3, 25, "LAB//10")],
    )
    task = code_task("LAB//1", "24h", "1d")
    assert answers(events, task) == [(1, False), (2, True), (3, False)]
    known = histories(events, prediction_times(events, task, PROFILE), PROFILE)
    assert known["code"].to_list() == ["MEDS_BIRTH", "X", "LAB//1", "X", "LAB//1", "X"]


def test_a_history_has_neither_late_demographics_nor_an_undated_death(events_from):
    events = events_from((1, None, DEATH), (1, None, "GENDER//F"), (1, 0, "X"), (1, 30, "RACE//WHITE"))
    at = prediction_times(events, code_task("X", "24h", "1d"), PROFILE)
    assert histories(events, at, PROFILE)["code"].to_list() == ["GENDER//F", "X"]


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 12), st.sampled_from("SOX")), min_size=1, max_size=25))
def test_labels_and_histories_agree_with_a_plain_loop(events_from, hours, rows):
    task = Task(name="t", start="S", after="1h", outcome="O", stop="X", within="4h")
    events = events_from(*rows)
    expected = []
    for subject, start in sorted({(who, hour) for who, hour, code in rows if code == "S"}):
        record = [(hour, code) for who, hour, code in rows if who == subject]
        outcomes = [hour for hour, code in record if code == "O"]
        stops = [hour for hour, code in record if code == "X"]
        now = start + 1
        if not any(start <= hour <= now for hour in outcomes) and now not in stops:
            end = min([now + 4, *(hour for hour in stops if hour > now)])
            history_size = sum(hour <= now for hour, _ in record)
            expected.append((subject, hours(now), any(now < hour <= end for hour in outcomes), history_size))
    labels = task_labels(events, task, PROFILE)
    sizes = [known["subject_id"].unique_counts() for _, known in history_batches(events, labels, PROFILE, 9)]
    found = labels.select("subject_id", "prediction_time", "boolean_value").rows()
    assert [(*row, size) for row, size in zip(found, (n for part in sizes for n in part), strict=True)] == expected


def test_a_task_file_may_have_a_byte_order_mark_and_start_early(tmp_path):
    (tmp_path / "mine.toml").write_text('start = "A"\nafter = "-1m"\noutcome = "B"\nwithin = "2w"\n', "utf-8-sig")
    task = load_task(tmp_path / "mine.toml")
    assert (task.name, task.after, task.within) == ("mine", timedelta(minutes=-1), timedelta(days=14))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('outcome = "B"', "needs a `stop` or `within`"),
        ('within = "1d"', "needs an `outcome`"),
        ('outcome = "B"\nwithin = 30', "no length of time"),
        ('outcome = "B"\nwithin = "0d"', "above zero"),
        ('outcome = "B"\nwithin = "1d"\nstops = "C"', "`stops`"),
        ("outcome = ", "not valid"),
    ],
)
def test_a_bad_task_file_gets_a_sentence_that_names_it(tmp_path, text, complaint):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=f"bad.toml.*{complaint}"):
        load_task(tmp_path / "bad.toml")


def test_unknown_tasks_and_roles_list_the_known_ones():
    with pytest.raises(InputError, match="readmission-30d"):
        load_task("readmission")
    with pytest.raises(InputError, match=r"@icu\.start"):
        pl.DataFrame({"code": ["A"]}).filter(event_selector(["@ward.start"], PROFILE))

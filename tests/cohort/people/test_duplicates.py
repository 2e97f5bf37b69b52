from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from synthehr.cohort.hospital import simulate
from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, VALUE, open_cohort, sort_events
from synthehr.cohort.write import write_cohort

PROFILE = load_profile()
PATIENTS = simulate(300)
LONG = PATIENTS.group_by(ID).len().filter(pl.col("len") > 80)["subject_id"].sort().to_list()
NOW = datetime(2020, 1, 1)


@pytest.fixture
def cohort_of(tmp_path):
    def write(*parts):
        write_cohort(tmp_path, [sort_events(pl.concat(part.cast(SCHEMA) for part in parts))], {})
        return open_cohort(tmp_path)

    return write


def merged(cohort, **options):
    """Return the subject ids of each person who has several."""
    people = merge_duplicates(cohort, PROFILE, **options).subjects.group_by("person").agg(ID.sort())
    return sorted(subjects for subjects in people["subject_id"].to_list() if len(subjects) > 1)


def copy_of(subject, new_id, events=PATIENTS):
    """Return a subject's events under a new id."""
    return events.filter(subject == ID).with_columns(subject_id=new_id)


def edited(events):
    """Lose a twentieth of the events, nudge a twentieth of the values, and start the clock 49 minutes later."""
    row = pl.int_range(pl.len())
    clinical = TIME.is_not_null() & (CODE != "MEDS_BIRTH")
    events = events.filter(~clinical | (row % 20 != 7))
    return events.with_columns(
        time=pl.when(clinical).then(TIME + timedelta(minutes=49)).otherwise(TIME),
        numeric_value=pl.when(row % 20 == 13).then(VALUE * 1.02).otherwise(VALUE),
    )


@pytest.mark.parametrize("dp", [False, True])
def test_a_record_held_twice_is_one_person_even_if_shifted_reordered_or_edited(cohort_of, dp):
    shifted = copy_of(LONG[1], 1002).reverse().with_columns(TIME + timedelta(days=1000))
    cohort = cohort_of(PATIENTS, copy_of(LONG[0], 1001), shifted, edited(copy_of(LONG[2], 1003)))
    assert merged(cohort, dp=dp) == [[LONG[0], 1001], [LONG[1], 1002], [LONG[2], 1003]]


def test_a_record_held_very_often_and_an_edited_one_without_values_are_found(cohort_of):
    claims = PATIENTS.with_columns(numeric_value=None)
    copies = [copy_of(LONG[0], 2000 + number, claims) for number in range(60)]
    lacking_one = copy_of(LONG[1], 1001, claims).filter(pl.int_range(pl.len()) != 40)
    assert merged(cohort_of(claims, *copies, lacking_one)) == [[LONG[0], *range(2000, 2060)], [LONG[1], 1001]]


def test_under_dp_two_records_merge_or_not_whoever_else_is_there(cohort_of):
    crowd = [edited(copy_of(LONG[0], 2000 + number)).slice(0, 70 + number) for number in range(60)]
    cohort = cohort_of(PATIENTS, *crowd)
    assert merged(cohort.only([2030, 2031]), dp=True) == [[2030, 2031]]
    assert any({2030, 2031} <= set(person) for person in merged(cohort, dp=True))


def test_a_merged_person_goes_whole_to_the_split_that_is_kept_back_unless_no_one_may_move(cohort_of):
    cohort = cohort_of(PATIENTS, copy_of(LONG[0], 1001), copy_of(LONG[0], 1002))
    split = pl.when(ID == 1002).then(pl.lit("held_out")).otherwise(pl.lit("train"))
    cohort = replace(cohort, subjects=cohort.subjects.with_columns(split=split))
    assert sorted(merge_duplicates(cohort, PROFILE).split("held_out").subjects["subject_id"]) == [LONG[0], 1001, 1002]
    assert merge_duplicates(cohort, PROFILE, move_splits=False).subjects["split"].equals(cohort.subjects["split"])
    assert merged(cohort, move_splits=False) == [[LONG[0], 1001]]


def registry(days_old, sexes, codes, first_id=0):
    """Short records: a sex, a birth, one of ten common diagnoses, and the given code where it is not None."""
    people = pl.DataFrame({"days": days_old, "sex": sexes, "own": pl.Series(codes, dtype=pl.String)})
    people = people.with_columns(subject_id=pl.int_range(pl.len()) + first_id)
    common = pl.Series(np.random.default_rng(first_id).integers(10, size=people.height))
    rows = [
        (None, "GENDER//" + pl.col("sex")),
        (NOW - pl.duration(days="days"), pl.lit("MEDS_BIRTH")),
        (NOW, pl.lit("COMMON//") + common.cast(pl.String)),
        (NOW, pl.col("own")),
    ]
    parts = (people.select(ID, time=time, code=code, numeric_value=None).cast(SCHEMA) for time, code in rows)
    return pl.concat(parts).drop_nulls("code")


def population(grain, sexes="FM", people=3000):
    """Return ages in days, known to `grain` days, and sexes."""
    rng = np.random.default_rng(0)
    return rng.integers(80 * 365, size=people) // grain * grain, rng.choice(list(sexes), people)


@pytest.mark.parametrize(("grain", "stays", "others"), [(1, 25, 0), (1, 5, 8), (1, 12, 60), (365, 25, 5)])
def test_holders_of_a_code_with_one_sex_and_birth_are_one_person(cohort_of, grain, stays, others):
    days, sexes = population(grain)
    everyone = registry(days, sexes, ["RARE"] * others + [None] * (len(days) - others))
    one_person = registry([41 * 365] * stays, ["F"] * stays, ["RARE"] * stays, first_id=5000)
    cohort = cohort_of(everyone, one_person)
    assert merged(cohort) == [list(range(5000, 5000 + stays))]
    assert merged(cohort, dp=True) == []


@pytest.mark.parametrize("sexes", ["FM", "F"])
@pytest.mark.parametrize(("grain", "people"), [(1, 3000), (30, 3000), (365, 3000), (365, 900)])
def test_codes_that_go_with_an_age_or_a_birth_merge_no_one(cohort_of, grain, people, sexes):
    days, sex = population(grain, sexes, people)
    days[:150] = 120 * 365  # a placeholder for an unknown birth
    days[150:300] = 0  # the newborn
    years = days // 365
    chance = np.random.default_rng(1).random(len(days))
    of_an_age = np.select(
        [(years == 0) & (sex == "F") & (chance < 0.5), (abs(years - 30) < 5) & (sex == "F") & (chance < 0.6)],
        ["NEWBORN_GIRL", "PREGNANCY"],
        None,
    )
    birth_years = registry(days[300:], sex[300:], [f"BIRTH_YEAR//{2019 - age}" for age in years[300:]], first_id=300)
    events = pl.concat([registry(days, sex, of_an_age.tolist()), birth_years.filter(CODE.str.contains("YEAR"))])
    assert merged(cohort_of(events)) == []


@pytest.mark.parametrize(("grain", "expected"), [(1, [[7, 5000]]), (365, [])])
def test_a_short_record_is_a_duplicate_only_if_an_exact_birth_rules_out_chance(cohort_of, grain, expected):
    days, sexes = population(grain)
    events = registry(days, sexes, [f"DIAGNOSIS//{subject % 2000}" for subject in range(len(days))])
    assert merged(cohort_of(events, copy_of(7, 5000, events))) == expected


def test_a_short_record_that_no_one_else_has_any_shingle_of_is_a_duplicate(cohort_of):
    events = registry(*population(365), [None] * 3000)
    body = [(7, NOW, code, value) for code, value in (("WEIGHT", 71.3), ("HEIGHT", 168), ("BMI", 25.3))]
    events = pl.concat([events, pl.DataFrame(body, SCHEMA, orient="row")])
    assert merged(cohort_of(events, copy_of(7, 5000, events))) == [[7, 5000]]


def with_order_sets(events, holders, then_labs):
    """Give each run of `holders` subjects one set of 14 orders with doses, and then perhaps lab values of their own."""
    rng = np.random.default_rng(0)
    subjects = events.select(ID.unique())
    orders = subjects.join(pl.DataFrame({"item": range(14)}), how="cross")
    code = pl.format("ORDER//{}//{}", ID // holders, "item")
    orders = orders.select(ID, time=NOW, code=code, numeric_value=5 * pl.col("item"))
    labs = pl.concat([subjects] * 5).with_columns(time=NOW + timedelta(days=1), code=pl.lit("LAB"))
    labs = labs.with_columns(numeric_value=rng.random(labs.height))
    return [events.filter(~CODE.str.starts_with("COMMON")), orders, *[labs] * then_labs]


@pytest.mark.parametrize("then_labs", [False, True])
@pytest.mark.parametrize("holders", [2, 20, 100])
def test_an_order_set_merges_no_strangers_and_hides_no_duplicate(cohort_of, holders, then_labs):
    events = registry(400 + 100 * np.arange(200), ["F"] * 200, [None] * 200)
    events = pl.concat(part.cast(SCHEMA) for part in with_order_sets(events, holders, then_labs))
    cohort = cohort_of(events, copy_of(7, 5000, events))
    assert merged(cohort) == merged(cohort, dp=True) == [[7, 5000]]


def test_a_long_record_held_twice_is_one_person_even_with_a_mistyped_birth(cohort_of):
    mistyped = pl.when(CODE == "MEDS_BIRTH").then(TIME - timedelta(days=3652)).otherwise(TIME)
    copies = pl.concat([copy_of(LONG[0], 1001), edited(copy_of(LONG[1], 1002))]).with_columns(time=mistyped)
    assert merged(cohort_of(PATIENTS, copies)) == [[LONG[0], 1001], [LONG[1], 1002]]


def test_records_with_one_birth_and_many_deaths_are_many_people(cohort_of):
    lives = registry([41 * 365] * 8, ["F"] * 8, ["RARE"] * 8, first_id=5000)
    deaths = lives.filter(code="RARE").with_columns(TIME + pl.duration(days=ID), code=pl.lit("MEDS_DEATH"))
    assert merged(cohort_of(registry(*population(1), [None] * 3000), lives, deaths)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"), [("physionet2012-meds", [[134684, 157361]]), ("nafld-meds", []), ("diabetes130-meds", [])]
)
def test_open_data_has_no_false_merges(open_data, name, expected):
    assert merged(open_cohort(open_data / name)) == expected

from datetime import timedelta

import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.preprocessing import scale

from synthehr.cohort import hospital as truth
from synthehr.cohort.hospital import simulate
from synthehr.cohort.profile import has_role, load_profile
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, VALUE, open_cohort
from synthehr.conventions import MIN_PEOPLE

ADMISSION = "^HOSPITAL_ADMISSION"
DISCHARGE = "^HOSPITAL_DISCHARGE"
DEATH = "^MEDS_DEATH"


@pytest.fixture(scope="module")
def events():
    return simulate()


def test_one_seed_gives_one_sorted_cohort_of_the_promised_size(events):
    assert events.schema == SCHEMA
    assert events.equals(events.sort(ID, TIME, maintain_order=True))
    assert events.equals(simulate()) and not events.equals(simulate(seed=1))
    assert 70 <= events.height / 4000 <= 90
    assert 150 <= events["code"].n_unique() <= 250
    assert simulate(3, first_id=10)["subject_id"].unique().to_list() == [10, 11, 12]


@pytest.mark.parametrize("kind", ["hospital", "icu", "ed"])
def test_stays_pair_and_take_time(events, kind):
    stay = load_profile().stays[kind]
    marks = events.filter(has_role(stay.start) | has_role(stay.end))
    assert marks.height > 1000
    assert marks.select((has_role(stay.start) == (pl.int_range(pl.len()) % 2 == 0)).all()).item()
    assert marks.group_by(ID).agg(ok=(pl.len() % 2 == 0) & TIME.is_unique().all())["ok"].all()


def test_death_ends_a_record_in_or_out_of_hospital(events):
    deaths = events.filter(has_role(DEATH))
    assert deaths.equals(events.filter(ID.is_last_distinct() & has_role(DEATH)))
    died = events.filter(CODE == "HOSPITAL_DISCHARGE//DIED")
    assert died.join(deaths, on=["subject_id", "time"]).height == died.height < deaths.height - 50


@pytest.mark.parametrize(
    ("diagnosis", "lab", "rise"),
    [
        (truth.DIABETES, truth.GLUCOSE, truth.DIABETES_GLUCOSE_RISE),
        (truth.KIDNEY_DISEASE, truth.CREATININE, truth.KIDNEY_DISEASE_CREATININE_RISE),
    ],
)
def test_conditions_raise_labs_by_the_stated_amount(events, diagnosis, lab, rise):
    patients = events.group_by(ID).agg(ill=CODE.str.starts_with(diagnosis).any(), lab=VALUE.filter(CODE == lab).first())
    well, ill = patients.group_by("ill").agg(pl.col("lab").mean()).sort("ill")["lab"]
    assert ill - well == pytest.approx(rise, rel=0.05)


def test_shares_rare_codes_and_codes_of_one_sex(events):
    diabetic = events.filter(CODE.str.starts_with(truth.DIABETES)).height
    assert truth.DIABETES_SHARE == 0.15
    assert diabetic / 4000 == pytest.approx(truth.DIABETES_SHARE, abs=0.02)
    assert all(0 < events.filter(CODE == code).height < MIN_PEOPLE for code in truth.RARE_CODES)
    sexes = events.filter(has_role("^GENDER")).select(ID, sex=CODE)
    seen = events.filter(CODE.is_in(list(truth.ONE_SEX_CODES))).join(sexes, on="subject_id").select(CODE, "sex")
    assert set(seen.iter_rows()) == set(truth.ONE_SEX_CODES.items())


def cases(events, at, until):
    """Return what is known at each `at` event, and the next `until` event: its code, value and delay."""
    known = events.filter(TIME.is_not_null() & has_role("^(LAB|DIAGNOSIS|ICU_ADM)"))
    names = [code for code, count in known["code"].value_counts().sort("code").iter_rows() if count > 100]
    latest = (pl.when(CODE == code).then(VALUE.fill_null(1)).forward_fill().over(ID).alias(code) for code in names)
    starts = events.filter(has_role(at)).select(ID, TIME)
    joined = {"on": "time", "by": "subject_id", "check_sortedness": False}
    features = starts.join_asof(known.select(ID, TIME, *latest), **joined).select(names).fill_null(0)
    ends = events.filter(has_role(until)).with_columns(ended=TIME)
    outcome = starts.join_asof(ends, strategy="forward", allow_exact_matches=False, **joined)
    return scale(features.to_numpy().astype(float)), outcome.with_columns(delay=pl.col("ended") - TIME)


DELAY = pl.col("delay")
TASKS = {
    "hospital mortality": (ADMISSION, DISCHARGE, has_role("DIED")),
    "ICU admission": (ADMISSION, f"{DISCHARGE}|^ICU_ADM", has_role("^ICU")),
    "prolonged stay": (ADMISSION, DISCHARGE, DELAY > timedelta(days=10)),
    "readmission": (f"{DISCHARGE}//(HOME|SKILLED)", ADMISSION, DELAY < timedelta(days=30)),
    "ED admission": ("^ED_REG", ADMISSION, DELAY < timedelta(hours=12)),
    "ED critical": ("^ED_REG", f"^ICU_ADM|{DEATH}", DELAY < timedelta(hours=12)),
    "ED return": ("^ED_OUT", "^ED_REG", DELAY < timedelta(hours=72)),
    "ICU mortality": ("^ICU_ADM", "^ICU_DIS", pl.col("dead")),
}


@pytest.mark.parametrize("task", TASKS)
def test_outcomes_are_common_and_predictable_from_the_past(events, task):
    at, until, label = TASKS[task]
    if task == "ED return":  # of those sent home
        events = events.filter(~(has_role(at) & has_role(ADMISSION).shift(-1)))
    x, outcome = cases(events.with_columns(dead=has_role(DEATH).any().over(ID, TIME)), at, until)
    y = outcome.select(label.fill_null(False)).to_series().to_numpy()
    half = len(x) // 2
    model = LogisticRegression(C=0.1).fit(x[:half], y[:half])
    assert 0.05 <= y.mean() <= 0.8
    assert roc_auc_score(y[half:], model.decision_function(x[half:])) > 0.75


@pytest.mark.parametrize(("until", "target"), [("^SOFA", VALUE), ("^ICU_DIS", DELAY.dt.total_minutes().log())])
def test_sofa_and_icu_length_of_stay_are_predictable(events, until, target):
    x, outcome = cases(events, "^ICU_ADM", until)
    y = outcome.select(target).to_series().to_numpy()
    half = len(x) // 2
    assert r2_score(y[half:], Ridge(10).fit(x[:half], y[:half]).predict(x[half:])) > 0.4


def test_drg_follows_a_live_discharge_and_its_diagnosis(events):
    drgs = events.with_columns(before=CODE.shift(), diagnosis=CODE.shift(2), gap=TIME.diff()).filter(has_role("^DRG"))
    assert drgs["before"].str.contains(f"{DISCHARGE}//(HOME|SKILLED)").all()
    assert (drgs["gap"] == timedelta(minutes=1)).all()
    assert drgs.group_by("diagnosis").agg(CODE.n_unique())["code"].max() == 2


def test_the_written_hospital_has_splits_descriptions_and_says_it_is_simulated(hospital):
    cohort = open_cohort(hospital)
    assert [len(cohort.split(name)) for name in ("train", "tuning", "held_out")] == [1400, 200, 400]
    assert cohort.frame().equals(simulate(2000))
    assert cohort.metadata()["synthehr"]["simulated"]
    assert cohort.descriptions()[truth.GLUCOSE] == "Glucose"

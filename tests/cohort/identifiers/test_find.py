import numpy as np
import pytest

from synthehr.cohort.identifiers import summaries
from synthehr.cohort.identifiers.dp_vote import BUDGET_SHARE, QUERY
from synthehr.cohort.identifiers.find import find_identifiers, find_identifiers_dp, read_cohort_spelling
from synthehr.cohort.identifiers.screening import Reason, Screening, screened
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import open_cohort
from synthehr.errors import InputError
from synthehr.privacy import counts
from synthehr.timeline.summary.summarise import select_common_codes
from tests.extracts import DAYS_A_YEAR, Extract, as_number, inside

PROFILE = load_profile()
AGES = {"years": (1, 90), "months": (12, 1080), "days": (DAYS_A_YEAR, 32_873), "hours": (24 * DAYS_A_YEAR, 788_940)}


def dates(extract):
    visit = extract.visit
    birth = extract.birth
    return {
        "year": as_number(visit, "%Y"),
        "year of birth": as_number(birth, "%Y"),
        "YYYYMMDD": as_number(visit, "%Y%m%d"),
        "DDMMYYYY": as_number(visit, "%d%m%Y"),
        "spreadsheet days": visit + 25_569,
        "days into a study": np.floor(visit - 13_990),
        "seconds": visit * 86_400,
        "birth in days": birth + 3653,
    }


def numbers(extract):
    rng = extract.rng
    people = extract.people
    return {
        "serial": 6_200_001 + np.arange(people),
        "random": rng.integers(10**8, 10**9, people),
        "postcode": extract.drawn_from(rng.integers(20_001, 29_999, 50)),
    }


def measurements(extract):
    rng = extract.rng
    people = extract.people
    return {
        "height": extract.whole(170, 10),
        "pulse": extract.whole(80, 12),
        "kidney function": 130 - extract.age + extract.whole(0, 12),
        "birth weight": extract.whole(3400, 500),
        "gestational age": extract.whole(275, 12),
        "score": rng.integers(0, 100, people),
        "platelets": extract.whole(250, 60) * 1000,
        "viral load": rng.lognormal(9, 2.5, people).round(),
        "dose": extract.drawn_from([1000, 2000, 2000, 2000, 25_000]),
        "concept": extract.drawn_from([201_826, 320_128, 4_329_847, 80_180, 40_481_087, 313_217, 28_060, 4_112_343]),
    }


def disguised(extract, columns, **options):
    """Add each column under a code that says nothing, and return the columns' names by code."""
    names = {}
    for name, values in columns.items():
        code = "FIELD//" + "".join(chr(65 + int(digit)) for digit in str(len(extract.parts)))
        extract.add(code, values, **options)
        names[code] = name
    return names


@pytest.mark.parametrize("holders", [11, 600])
@pytest.mark.parametrize("time", ["visit", None])
def test_values_are_classified_by_what_they_track_and_how_they_spread(tmp_path, holders, time):
    extract = Extract(600)
    options = {"holders": holders, "time": time}
    ages = disguised(extract, {unit: np.floor(extract.age * size) for unit, (size, _) in AGES.items()}, **options)
    dated = disguised(extract, dates(extract), **options)
    numbered = disguised(extract, numbers(extract), **options)
    disguised(extract, measurements(extract), **options)
    screening = find_identifiers(extract.write(tmp_path), PROFILE)
    assert screening.capped == {code: AGES[unit][1] for code, unit in ages.items()}
    assert screening.withheld == dict.fromkeys(dated, Reason.DATE_VALUES) | dict.fromkeys(
        numbered, Reason.NUMBER_VALUES
    )


def test_numbers_inside_codes_are_classified_like_values(tmp_path):
    extract = Extract(400)
    extract.add(inside("A//", extract.age)).add(inside("B//", as_number(extract.visit, "%Y")))
    extract.add(inside("C//", numbers(extract)["postcode"])).add(inside("D//P", numbers(extract)["serial"]))
    extract.add(inside("DIAGNOSIS//", numbers(extract)["postcode"])).add(inside("E//", measurements(extract)["score"]))
    cohort = extract.write(tmp_path)
    left = screened(cohort, find_identifiers(cohort, PROFILE)).frame()["code"]
    young = {f"A//{int(age)}" for age in extract.age if age < 90}
    assert set(left) == {code for code in cohort.codes() if code[0] in "EMV" or "DIAG" in code} | young | {"A//90"}


def test_without_births_ages_are_known_by_name_by_size_by_one_another_or_by_their_growth(tmp_path):
    named = Extract(200, births=False)
    named.add("PT_AGE", np.floor(named.age * DAYS_A_YEAR)).add("YOB", as_number(named.birth, "%Y"))
    named.add("A", np.floor(named.age * 12)).add("PULSE", named.whole(80, 12))
    screening = find_identifiers(named.write(tmp_path / "named"), PROFILE)
    assert (screening.capped, list(screening.withheld)) == ({"PT_AGE": 32_873, "A": 1080}, ["YOB"])

    repeated = Extract(200, births=False)
    for years in (0, 3):
        time = repeated.visit + years * DAYS_A_YEAR
        repeated.add("A", np.floor(repeated.age + years), time).add("B", np.floor(time - repeated.birth), time)
        repeated.add("C", np.floor(time), time).add("PULSE", repeated.whole(80, 12), time)
    screening = find_identifiers(repeated.write(tmp_path / "repeated"), PROFILE)
    assert (screening.capped, list(screening.withheld)) == ({"A": 90, "B": 32_873}, ["C"])


def test_the_data_overrules_a_name_that_says_years(tmp_path):
    children = Extract(100, ages=(0.5, 17))
    children.add("AGE", np.floor(children.age * 12)).add("HEIGHT", 70 + 6 * children.age + children.whole(0, 3))
    assert find_identifiers(children.write(tmp_path), PROFILE) == Screening(capped={"AGE": 1080})


def test_an_age_in_no_known_unit_and_small_serial_numbers_are_withheld(tmp_path):
    extract = Extract(300)
    extract.add("A", (extract.age - 60) / 20).add("B", extract.rng.permutation(300) + 1)
    screening = find_identifiers(extract.write(tmp_path), PROFILE)
    assert screening.withheld == {"A": Reason.AGE_VALUES, "B": Reason.NUMBER_VALUES}


def test_the_date_of_something_outside_the_record_is_withheld(tmp_path):
    extract = Extract(300)
    extract.add("A", np.floor(extract.visit + 25_569 - extract.rng.exponential(600, 300)))
    assert find_identifiers(extract.write(tmp_path), PROFILE).withheld == {"A": Reason.DATE_VALUES}


def test_a_length_of_stay_is_no_date_where_all_records_start_on_one_day(tmp_path):
    extract = Extract(200, period=1)
    days = extract.rng.exponential(6, 200)
    extract.add("A", days, extract.visit + days)
    assert find_identifiers(extract.write(tmp_path), PROFILE) == Screening()


def test_a_newborns_postcode_is_not_its_age_in_seconds(tmp_path):
    newborns = Extract(300, ages=(0, 0.001))
    newborns.add("A", numbers(newborns)["postcode"]).add("B", np.floor(newborns.visit + 25_569))
    screening = find_identifiers(newborns.write(tmp_path), PROFILE)
    assert screening == Screening(withheld={"A": Reason.NUMBER_VALUES, "B": Reason.DATE_VALUES})


def test_an_age_in_days_that_starts_at_birth_is_not_taken_for_years(tmp_path):
    newborns = Extract(50, ages=(0, 0.001))
    for days in (0, 1, 120):
        newborns.add("AGE", np.full(50, days), newborns.visit + days)
    assert find_identifiers(newborns.write(tmp_path), PROFILE) == Screening(capped={"AGE": 32_873})


def test_a_placeholder_for_unknown_or_an_odd_spread_hides_no_identifier(tmp_path):
    extract = Extract(400)
    unknown = extract.rng.random(400) < 0.5
    extract.add("A", np.where(unknown, 99_991_231, as_number(extract.visit, "%Y%m%d")))
    extract.add("B", np.where(unknown, 1, np.floor(extract.visit + 25_569)))
    extract.add("C", np.zeros(400)).add("C", as_number(extract.birth, "%m%Y"), extract.visit + 1)
    extract.add("D", np.exp(extract.rng.uniform(10, 16, 400)).round())
    extract.add("FIO2", np.where(unknown, 21, extract.whole(50, 12)))
    assert set(find_identifiers(extract.write(tmp_path), PROFILE).withheld) == set("ABCD")


def test_events_that_a_record_needs_lose_only_the_identifier(tmp_path):
    extract = Extract(50).add("HOSPITAL_ADMISSION//URGENT//Dr Placeholder")
    extract.add("MEDS_DEATH", as_number(extract.visit, "%Y%m%d"))
    cohort = extract.write(tmp_path)
    events = screened(cohort, find_identifiers(cohort, PROFILE)).frame()
    assert set(events["code"]) == {"VISIT", "MEDS_BIRTH", "HOSPITAL_ADMISSION//URGENT", "MEDS_DEATH"}
    assert (events.height, events["numeric_value"].count()) == (200, 0)


def test_a_screening_found_on_training_people_covers_codes_of_other_splits(tmp_path):
    extract = Extract(60)
    extract.add(["AGE//50"] * 59 + ["AGE//103"]).add(inside("A//", 5_000_001 + np.arange(60)))
    cohort = extract.write(tmp_path, split=["train"] * 40 + ["held_out"] * 20)
    view = screened(cohort, find_identifiers(cohort.split("train"), PROFILE))
    assert set(view.frame()["code"]) == {"VISIT", "MEDS_BIRTH", "AGE//50", "AGE//90"}


def test_an_allowed_code_is_left_alone_and_a_misspelt_one_is_refused(tmp_path):
    extract = Extract(30)
    cohort = extract.add("ZIP//10423").add("ZIP3//104").add("AGE", extract.age).write(tmp_path)
    screening = find_identifiers(cohort, PROFILE, ["ZIP", "AGE"])
    assert screening == Screening(withheld={"ZIP3//104": Reason.PLACE}, allowed=("AGE", "ZIP"))
    with pytest.raises(InputError, match="--allow-code ZI matches no code"):
        find_identifiers(cohort, PROFILE, ["ZI"])


def test_the_sample_of_people_does_not_depend_on_the_batches(tmp_path, monkeypatch):
    extract = Extract(900)
    cohort = extract.add("A", extract.age).add("B", extract.age, holders=20).write(tmp_path)
    spelling = read_cohort_spelling(cohort, PROFILE, ())
    samples = []
    for size in (500, 10_000):
        monkeypatch.setattr(summaries, "_SUMMARY_BATCH_EVENTS", size)
        samples.append(
            summaries.sample_summaries(summaries.batches_with_people(cohort), spelling).sort("name", "person")
        )
    assert samples[0].equals(samples[1])
    assert samples[0].height == summaries.SAMPLE_PEOPLE + 20


def test_the_simulated_hospital_has_no_identifier(hospital):
    assert find_identifiers(open_cohort(hospital), PROFILE) == Screening()


@pytest.mark.parametrize("name", ["mimic-iv-demo-meds", "eicu-demo-meds"])
def test_open_data_has_no_identifier(open_data, name):
    assert find_identifiers(open_cohort(open_data / name), PROFILE) == Screening()


@pytest.fixture
def mechanism(monkeypatch):
    """A mechanism for about ε = 8, with seeded noise."""
    monkeypatch.setattr(counts, "secret_rng", lambda: np.random.default_rng(0))
    return counts.GaussianMechanism(0.6, {QUERY: BUDGET_SHARE, "codes": 0.08}, 2.5e-6)


def test_no_identifier_is_left_for_a_dp_vocabulary_and_measurements_are(tmp_path, mechanism):
    extract = Extract(600)
    suspects = {}
    ages = {}
    for holders in (30, 60, 120, 600):
        suspects |= disguised(extract, dates(extract) | numbers(extract), holders=holders)
        ages |= disguised(extract, {"days": np.floor(extract.age * DAYS_A_YEAR)}, holders=holders)
    for name, values in measurements(extract).items():
        extract.add(name, values)
    cohort = extract.write(tmp_path)
    screening = find_identifiers_dp(cohort, PROFILE, mechanism)
    named = {name for _, name in select_common_codes(screened(cohort, screening), PROFILE, mechanism)}
    assert named >= measurements(extract).keys()
    assert not named & suspects.keys()
    assert screening.capped.keys() <= ages.keys()
    assert {screening.capped.get(code) for code in named & ages.keys()} == {32_873}


class RecordingMechanism:
    """A mechanism that keeps the votes, and answers 0 for every count."""

    def count(self, query, rows, keys):
        self.votes = {row for table in rows for row in table.iter_rows()}
        return keys.with_columns(count=0.0)

    def floor(self, query):
        return 1.0


def test_a_dp_search_learns_of_other_people_only_through_the_mechanism(tmp_path):
    extract = Extract(40)
    disguised(extract, dates(extract) | numbers(extract) | measurements(extract))
    cohort = extract.add(inside("A//", extract.age)).add("TEAM//Dr Placeholder").write(tmp_path)
    everyone = RecordingMechanism()
    few = RecordingMechanism()
    screenings = [
        find_identifiers_dp(cohort, PROFILE, everyone),
        find_identifiers_dp(cohort.only([3, 7]), PROFILE, few),
    ]
    assert few.votes == {vote for vote in everyone.votes if vote[0] in (3, 7)} != set()
    assert screenings == [Screening(withheld={"TEAM//Dr Placeholder": Reason.NAME})] * 2

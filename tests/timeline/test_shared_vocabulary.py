"""A tokenizer made elsewhere, or from summaries, fits the site's own data and spelling."""

import numpy as np
import pytest

from synthehr.cohort.profile import load_profile
from synthehr.errors import InputError
from synthehr.privacy.counts import GaussianMechanism
from synthehr.timeline.decode import decode
from synthehr.timeline.encode import encode
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.shared_vocabulary import extend_with_site, restrict_to_site
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import summarise
from tests.timeline.sites import SUMMARY_QUERIES, cohort_of, event_entry, patients, summary_tokenizer

PROFILE = load_profile().model_copy(update={"birth": "^(DOB|BORN)", "death": "^DECEASED$"})
HOME, HOSPICE = "HOSPITAL_DISCHARGE//HOME", "HOSPITAL_DISCHARGE//HOSPICE"


def born(code, count=300):
    """Patients aged 50 whose birth has the code that `code` gives for their number. Every other one dies."""
    return [
        [(-50 * 8766, code(number)), *person, *[(9, "DECEASED")] * (number % 2)]
        for number, person in enumerate(patients(count))
    ]


def written_codes(cohort, tokenizer):
    return set(decode(encode(cohort.frame(), tokenizer), tokenizer, np.random.default_rng(0))["code"])


def source_codes(cohort):
    return set(cohort.frame()["code"])


@pytest.mark.parametrize(
    ("theirs", "condition", "ours"),
    [
        pytest.param([(5, "SEPSIS", 1)], "SEPSIS", [(5, "SEPSIS", 1)], id="a condition is a whole code"),
        pytest.param([(5, "DX//A//1")], "DX//A", [(5, "DX//A//1"), (5, "DX//A")], id="a condition is an ancestor"),
        pytest.param([(5, HOSPICE)], "PH", [(5, HOSPICE), (6, HOME)], id="their ending is never our last discharge"),
        pytest.param([(None, "SMOKER")], "PH", [(5, "SMOKER", 2)], id="their static code is our timed one"),
    ],
)
def test_a_site_keeps_its_common_code_whatever_else_has_that_name(tmp_path, theirs, condition, ours):
    other = cohort_of([[*person, *theirs] for person in patients(50)], tmp_path / "other")
    site = cohort_of([[*person, *ours] for person in patients(50)], tmp_path / "site")
    extension = extend_with_site(fit_tokenizer(other, load_profile(), [condition]), site)
    (kept,) = extension.withhold_rare(site.batches())
    assert kept.equals(site.frame())


def test_a_sites_rare_codes_and_values_are_withheld_though_the_tokenizer_knows_them(tmp_path):
    extra = [(5, "THEIRS"), (5, "THEIRS//CHILD"), (5, "SCORE", 3)]
    other = cohort_of([[*person, (5, "THEIRS"), (5, "SCORE", 3)] for person in patients(50)], tmp_path / "other")
    site = cohort_of([[*one, *(extra if n < 5 else [(5, "SCORE")])] for n, one in enumerate(patients(50))], tmp_path)
    (kept,) = extend_with_site(fit_tokenizer(other, load_profile(), ["THEIRS"]), site).withhold_rare(site.batches())
    assert set(kept["code"]) == source_codes(site) - {"THEIRS", "THEIRS//CHILD"}
    assert kept.filter(code="SCORE")["numeric_value"].to_list() == [None] * 50


def test_a_dp_tokenizer_writes_the_profiles_own_codes(tmp_path):
    site = cohort_of(born(lambda number: "DOB" if number else "DOB//ONLY_MINE"), tmp_path / "site")
    mechanism = GaussianMechanism(0.5, dict.fromkeys(SUMMARY_QUERIES, 0.1), 1e-6)
    tokenizer = tokenizer_from_summaries([summarise(site, PROFILE, mechanism, tmp_path)])
    assert {"DOB", "DECEASED"} <= written_codes(site, tokenizer) <= source_codes(site) - {"DOB//ONLY_MINE"}


def test_each_site_writes_births_in_its_own_spelling(tmp_path):
    north = cohort_of(born(lambda number: "DOB"), tmp_path / "north")
    shared = summary_tokenizer([north], tmp_path, PROFILE)
    assert written_codes(north, shared) == source_codes(north)
    for name, people in (("south", born(lambda number: "BORN", 60)), ("undated", patients(60))):
        site = cohort_of(people, tmp_path / name)
        for tokenizer in (restrict_to_site(shared, site), extend_with_site(shared, site).tokenizer):
            assert written_codes(site, tokenizer) == source_codes(site)
            assert tokenizer.has_ages == (name == "south")


def test_no_birth_is_written_if_every_code_for_it_is_rare(tmp_path):
    site = cohort_of(born(lambda number: f"DOB//{number}", 60), tmp_path / "site")
    for tokenizer in (fit_tokenizer(site, PROFILE), summary_tokenizer([site], tmp_path, PROFILE)):
        assert written_codes(site, tokenizer) == {code for code in source_codes(site) if not code.startswith("DOB")}


def test_a_birth_code_that_few_of_many_people_have_is_found(tmp_path):
    site = cohort_of([*born(lambda number: "DOB", 12), *[[(0, "SODIUM")]] * 3000], tmp_path)
    assert fit_tokenizer(site, PROFILE).birth == "DOB"


def test_a_coarse_cell_of_stated_ages_stops_at_the_pooled_age(tmp_path):
    site = cohort_of([[(0, "AGE", age), (0, "WEIGHT", age)] for age in range(70, 85)], tmp_path / "site")
    shared = summary_tokenizer([site], tmp_path)
    age, weight = (event_entry(shared, code).bins.edges[-1] for code in ("AGE", "WEIGHT"))
    assert age < 91 < weight


def test_a_sites_sex_constraints_do_not_tell_nine_men_from_ten(tmp_path):
    """Nine are 2% of the code's people, and ten are too few for a summary to count."""
    woman = [(None, "GENDER//F"), (0, "MAMMOGRAM")]
    man = [(None, "GENDER//M"), (0, "MAMMOGRAM")]
    other_man = [(None, "GENDER//M"), (0, "OTHER")]
    for men in (9, 10):
        site = cohort_of([woman] * (450 - men) + [man] * men + [other_man] * 20, tmp_path / str(men))
        restricted = restrict_to_site(summary_tokenizer([site], tmp_path), site)
        assert event_entry(restricted, "MAMMOGRAM").never_in_sexes == (1,)


def test_an_extended_tokenizer_keeps_its_conditions_and_gains_the_sites(tmp_path):
    other = cohort_of(patients(50), tmp_path / "other")
    people = patients(60, mean=150)
    for person in people[::3]:
        person.append((5, "LOCAL//CODE"))
    site = cohort_of(people, tmp_path / "site")
    pretrained = fit_tokenizer(other, load_profile(), ["PREGNANT"])
    tokenizer = extend_with_site(pretrained, site, ["LOCAL"]).tokenizer

    assert tokenizer.conditions == ["LOCAL", "PREGNANT"]
    assert event_entry(tokenizer, "SODIUM").bins == event_entry(pretrained, "SODIUM").bins
    timelines = encode(site.frame(), tokenizer)
    for condition, every in (("LOCAL", 3), ("PREGNANT", 4)):
        having = timelines.owners[timelines.steps["code"] == tokenizer.index["has", condition]]
        assert having.tolist() == list(range(0, 60, every))
    with pytest.raises(InputError, match="--condition-on TYPO"):
        extend_with_site(pretrained, site, ["TYPO"])

"""Summaries, with small cells suppressed or with differential privacy, hide what is rare and keep what is common."""

import json
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort.profile import load_profile
from synthehr.errors import InputError
from synthehr.generate.train.dp.budget import QUERY_SHARES, PrivacyBudget
from synthehr.generate.train.dp.noisy_statistics import fit_dp_tokenizer
from synthehr.messages import as_json
from synthehr.privacy.answers import AnswerStore
from synthehr.privacy.counts import GaussianMechanism, SmallCellSuppression, bound_contributions
from synthehr.timeline.decode import decode
from synthehr.timeline.encode import encode
from synthehr.timeline.shared_vocabulary import restrict_to_site, with_agreed_sex_constraints
from synthehr.timeline.summary.summarise import summarise
from synthehr.timeline.summary.values import summarise_values
from tests.records import frame
from tests.timeline.sites import cohort_of, event_entry, patients, summary_counts, summary_tokenizer

ODD_VALUE = 98765.43


@pytest.fixture(scope="module")
def with_outsiders(tmp_path_factory):
    """One person has a code and a value of their own, many times and in 30 subjects. Ten others share a code."""
    outsider = [[(hour, code, ODD_VALUE) for hour in range(50) for code in ("ONLY_MINE", "SODIUM")]] * 30
    people = [*patients(600), *[[(0, "TEN_OF_US")]] * 10, *outsider]
    return cohort_of(people, tmp_path_factory.mktemp("outsiders"), [*range(610), *[610] * 30])


@pytest.mark.parametrize("epsilon", [8, 50])
def test_what_few_people_have_never_reaches_a_dp_tokenizer(with_outsiders, tmp_path, epsilon):
    seen = set()
    for _ in range(5):
        tokenizer, people = fit_dp_tokenizer(
            with_outsiders, load_profile(), [], mechanism_for(epsilon, tmp_path), tmp_path
        )
        text = json.dumps(as_json(tokenizer))
        assert "ONLY_MINE" not in text and "TEN_OF_US" not in text
        assert 140 < max(event_entry(tokenizer, "SODIUM").bins.edges) < 260
        assert abs(people - 611) < 100
        seen.add(text)
    assert len(seen) == 5


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 9), st.integers(1, 10**6)), min_size=1))
def test_a_person_moves_the_counts_by_one_whoever_else_is_there(rows):
    table = pl.DataFrame(rows, ["person", "family", "key", "amount"], orient="row").unique(["person", "family", "key"])
    for (person,), part in bound_contributions(table).group_by("person"):
        assert np.linalg.norm(part["amount"]) == pytest.approx(1)
        assert part["amount"].to_list() == pytest.approx(
            bound_contributions(table.filter(person=person))["amount"].to_list()
        )


def mechanism_for(epsilon, folder):
    return PrivacyBudget(epsilon, 1e-5).count_mechanism(
        AnswerStore(Path(mkdtemp(dir=folder)), dict.fromkeys(QUERY_SHARES, "key")), 11
    )


def holders(count):
    """Return the rows of a query with one key, which this many people have."""
    return [pl.DataFrame({"person": range(count), "family": 0, "amount": 1})]


def test_a_key_at_the_edge_of_being_rare_stays_out_and_a_common_one_gets_noise():
    assert not any(GaussianMechanism(3, {"q": 1}, 1e-6).select("q", holders(11)).height for _ in range(50))
    counts = [GaussianMechanism(3, {"q": 0.25}, 1e-6).select("q", holders(500))["count"].item() for _ in range(100)]
    assert np.mean(counts) == pytest.approx(500, abs=3) and np.std(counts) == pytest.approx(6, rel=0.3)


def test_a_query_is_answered_once():
    mechanism = GaussianMechanism(1, {"q": 1}, 1e-6)
    mechanism.select("q", holders(50))
    with pytest.raises(KeyError):
        mechanism.select("q", holders(50))


def test_a_summary_has_no_small_count_rare_code_or_rare_value(with_outsiders, tmp_path):
    summary = summarise(with_outsiders, load_profile(), SmallCellSuppression(), tmp_path)
    assert {name for _, name in summary.codes} == {"GENDER//F", "GENDER//M", "SODIUM", "PH", "PREGNANT"}
    counts = summary_counts(summary)
    assert min(counts) >= 11 and not any(count % 11 for count in counts)
    assert max(high for _, name, own in summary.series if name == "SODIUM" for _, _, high, _ in own.cells) < 260


def test_merged_bins_keep_both_sites_values_and_rules(tmp_path):
    sites = [patients(600, seed=1, mean=130), patients(300, seed=2, mean=150)]
    cohorts = [cohort_of(site, tmp_path / str(number)) for number, site in enumerate(sites)]
    shared = summary_tokenizer(cohorts, tmp_path)
    events = frame(*sites[0], *sites[1])
    again = decode(encode(events, shared), shared, np.random.default_rng(0))
    for code, step in (("SODIUM", 1), ("PH", 0.01)):
        before, after = (side.filter(code=code)["numeric_value"].to_numpy() for side in (events, again))
        assert np.mean(np.abs(before - after) <= 1.01 * step) > 0.9
        assert np.allclose(after / step, np.round(after / step), atol=1e-3)
    assert event_entry(shared, "PREGNANT").never_in_sexes == (1,)
    assert event_entry(shared, "SODIUM").never_in_sexes == ()


def test_too_few_people_for_the_budget_are_refused(tmp_path):
    with pytest.raises(InputError, match="larger --epsilon"):
        fit_dp_tokenizer(
            cohort_of(patients(20), tmp_path / "few"), load_profile(), [], mechanism_for(1, tmp_path), tmp_path
        )


@pytest.mark.parametrize("again", [False, True])
def test_a_merged_tokenizer_keeps_the_rules_about_discharges(tmp_path, again):
    def patient(number):
        earlier = ["HOSPITAL_DISCHARGE//HOME"] if again and number < 20 else []
        ending = ["HOSPITAL_DISCHARGE//DIED", "MEDS_DEATH"] if number % 3 == 0 else ["HOSPITAL_DISCHARGE//HOME"]
        return list(enumerate([*earlier, "ADMIT", *ending]))

    cohort = cohort_of([patient(number) for number in range(300)], tmp_path / "site")
    shared = summary_tokenizer([cohort], tmp_path)
    assert shared.one_discharge != again
    assert {entry.name for entry in shared.entries if entry.implies} == {"HOSPITAL_DISCHARGE//DIED"}


def test_a_sex_constraint_that_summaries_miss_holds_where_every_site_sees_it(tmp_path):
    female = patients(100)
    mixed = [[*person, (4, "PREGNANT")] for person in patients(100)]
    cohorts = [cohort_of(site, tmp_path / str(number)) for number, site in enumerate((female, female, mixed))]
    shared = summary_tokenizer(cohorts[:2], tmp_path)
    sites = [restrict_to_site(shared, cohort) for cohort in cohorts]
    tokenizers = shared, with_agreed_sex_constraints(shared, sites[:2]), with_agreed_sex_constraints(shared, sites)
    assert [event_entry(each, "PREGNANT").never_in_sexes for each in tokenizers] == [(), (1,), ()]


@pytest.mark.parametrize("negative", [1, 39, 40])
def test_a_summary_does_not_show_the_sign_of_anyones_zero(negative):
    values = np.zeros(40, np.float32)
    values[:negative] = -0.0
    table = pl.DataFrame({"person": np.arange(40), "family": 1, "value": values, "amount": np.ones(40, np.int64)})
    [(_, low, high, _)] = summarise_values(lambda: iter([table]), SmallCellSuppression())[1].cells
    assert json.dumps([low, high]) == "[0.0, 0.0]"

"""The fitter that reads records and the one that reads summaries learn the same grammar from clear evidence."""

from dataclasses import replace

import numpy as np
import pytest

from synthehr.cohort.profile import load_profile
from synthehr.errors import InputError
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.tokenizer import DEATH, StayRules
from tests.timeline.sites import cohort_of, event_entry, summary_tokenizer

HOURS_A_YEAR = 8766
DIED = "HOSPITAL_DISCHARGE//DIED"
MALE = 1


def patient(number):
    """Ages 5, 15, ... 95 in turn. Pregnancy is for women, dementia for the over-50s, and one in three dies."""
    age = 5 + 10 * (number % 10)
    is_female = (number // 10) % 2 == 0
    events = [
        (-age * HOURS_A_YEAR, "MEDS_BIRTH"),
        (None, "GENDER//F" if is_female else "GENDER//M"),
        (None, f"RACE//{number % 2}"),
        (None, "ALLERGY//NUTS"),
        (None, "ALLERGY//LATEX"),
        (0, "HOSPITAL_ADMISSION"),
        (1, "ICU_ADMISSION"),
        (2, "ICU_DISCHARGE"),
        (2, "ICU_ADMISSION"),
        (3, "ICU_DISCHARGE"),
        (3, "DOSE", 1 + number % 7),
        (3, "DOSE", 10),
    ]
    if is_female:
        events.append((1, "PREGNANT"))
    if age > 50:
        events.append((1, "DEMENTIA"))
    if number % 3 == 0:
        return [*events, (4, DIED), (4, "MEDS_DEATH")]
    return [*events, (4, "HOSPITAL_DISCHARGE//HOME")]


def fit_both_ways(people, folder):
    cohort = cohort_of(people, folder / "site")
    return {"records": fit_tokenizer(cohort, load_profile()), "summary": summary_tokenizer([cohort], folder)}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return fit_both_ways([patient(number) for number in range(1200)], tmp_path_factory.mktemp("rules"))


@pytest.mark.parametrize("fitter", ["records", "summary"])
def test_each_fitter_finds_the_constraints_that_the_data_was_made_with(tokenizers, fitter):
    tokenizer = tokenizers[fitter]
    events = [entry for entry in tokenizer.entries if entry.kind == "event"]
    assert {entry.name: entry.never_in_sexes for entry in events if entry.never_in_sexes} == {"PREGNANT": (MALE,)}
    assert {entry.name: entry.never_at_ages for entry in events if entry.never_at_ages} == {"DEMENTIA": (0, 1, 2, 3, 4)}
    assert {entry.name for entry in events if entry.twice} == {"DOSE"}
    assert event_entry(tokenizer, DIED).implies == (DEATH,)
    assert {entry.group for entry in tokenizer.entries if entry.kind == "static"} == {"sex", "RACE", None}
    assert tokenizer.stays["hospital"] == StayRules(False, False, False, False)
    assert tokenizer.stays["icu"] == StayRules(True, False, False, False)
    assert tokenizer.one_discharge


def test_both_fitters_give_the_same_entries_in_the_same_order(tokenizers):
    """A summary counts deaths only by discharge, so it does not learn that the code for death implies one."""
    for exact, merged in zip(tokenizers["records"].entries, tokenizers["summary"].entries, strict=True):
        implies = () if exact.key == ("event", "MEDS_DEATH") else exact.implies
        assert replace(exact, bins=None, implies=implies) == replace(merged, bins=None)
        assert (exact.bins is None) == (merged.bins is None)


def test_both_fitters_give_a_codes_common_values_the_same_shares(tokenizers):
    exact, merged = (event_entry(tokenizers[fitter], "DOSE").bins for fitter in ("records", "summary"))
    assert exact.common == merged.common == [1, 2, 3, 4, 5, 6, 7, 10]
    assert np.allclose(exact.shares, merged.shares, atol=0.01)


@pytest.mark.parametrize(
    ("women", "pregnant_men", "from_records", "from_summary"),
    [
        pytest.param(200, 2, (MALE,), (MALE,), id="a few breaches are errors"),
        pytest.param(200, 11, (), (), id="eleven breaches are common"),
        pytest.param(200, 6, (), (MALE,), id="a summary cannot see that six are over 2%"),
        pytest.param(20, 0, (MALE,), (), id="a summary needs more people to be sure"),
    ],
)
def test_the_fitters_differ_only_where_a_summary_hides_the_evidence(
    tmp_path, women, pregnant_men, from_records, from_summary
):
    woman = [(None, "GENDER//F"), (0, "PREGNANT")]
    pregnant_man = [(None, "GENDER//M"), (0, "PREGNANT")]
    man = [(None, "GENDER//M"), (0, "OTHER")]
    fitted = fit_both_ways([woman] * women + [pregnant_man] * pregnant_men + [man] * women, tmp_path)
    assert event_entry(fitted["records"], "PREGNANT").never_in_sexes == from_records
    assert event_entry(fitted["summary"], "PREGNANT").never_in_sexes == from_summary


def test_both_fitters_refuse_more_kinds_of_stay_than_the_state_has_bits_for(tmp_path):
    profile = load_profile()
    profile = profile.model_copy(update={"stays": profile.stays | dict.fromkeys("abcd", profile.stays["icu"])})
    cohort = cohort_of([patient(0)] * 12, tmp_path / "site")
    with pytest.raises(InputError, match="7 kinds of stay; the limit is 6"):
        fit_tokenizer(cohort, profile)
    with pytest.raises(InputError, match="7 kinds of stay; the limit is 6"):
        summary_tokenizer([cohort], tmp_path, profile)

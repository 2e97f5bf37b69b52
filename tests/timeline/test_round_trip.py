"""Encoding and decoding keep what is common, withhold what is rare, and tidy what is messy."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import open_cohort, sort_events
from synthehr.errors import InputError
from synthehr.model.corpus import build_corpus
from synthehr.timeline import vocabulary
from synthehr.timeline.decode import decode
from synthehr.timeline.encode import encode
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import StayRules, load_tokenizer
from tests.records import START, frame, story, tokenizer_of

BIRTH = (-40 * 8766, "MEDS_BIRTH")
USUAL = [
    (None, "GENDER//F"),
    BIRTH,
    (0, "HOSPITAL_ADMISSION"),
    (1, "LAB//K", 4.5),
    (1, "DIAGNOSIS//ICD//10//E11"),
    (3, "LAB//K", 3.5),
    (6, "HOSPITAL_DISCHARGE//HOME"),
    (6, "MEDS_DEATH"),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tokenizer_of(frame(*[USUAL] * 12), tmp_path_factory.mktemp("usual"))


def round_trip(events, tokenizer):
    return decode(encode(events, tokenizer), tokenizer, np.random.default_rng(0))


def clinical(events):
    """Return the timed events other than the birth, sorted."""
    return sorted(story(events.filter(pl.col("time").is_not_null(), pl.col("code") != "MEDS_BIRTH")))


def test_common_events_come_back_exactly_and_birth_as_a_date(tokenizer):
    back = round_trip(frame(USUAL), tokenizer)
    assert clinical(back) == clinical(frame(USUAL))
    birth = back.filter(code="MEDS_BIRTH")["time"].item()
    assert (birth.hour, birth.minute) == (0, 0)
    assert timedelta(0) <= START + timedelta(hours=BIRTH[0]) - birth < timedelta(days=2)
    assert story(back)[0] == (None, "GENDER//F", None)


def test_dropping_a_rare_event_keeps_the_time_it_spanned(tokenizer):
    timelines = encode(frame([(1, "LAB//K", 4.5), (2, "RARE"), (3, "LAB//K", 3.5)]), tokenizer)
    waited = vocab_arrays_of(tokenizer).gap_units[timelines.steps["gap"][-1]]
    assert set(waited) == {2}
    assert story(decode(timelines, tokenizer, np.random.default_rng(0))) == [(1, "LAB//K", 4.5), (3, "LAB//K", 3.5)]


def test_a_rare_code_falls_back_only_to_a_parent_that_is_a_common_code(tokenizer):
    events = frame([(0, "DIAGNOSIS//ICD//10//E1165"), (0, "DIAGNOSIS//ICD//10//E10"), (0, "HOSPITAL_DISCHARGE//MOON")])
    assert round_trip(events, tokenizer)["code"].to_list() == ["DIAGNOSIS//ICD//10//E11"]


def test_an_absurd_gap_cannot_overflow_a_date(tokenizer):
    far = frame([(0, "LAB//K", 4.5)]).with_columns(time=pl.lit(2**62).cast(pl.Datetime("us")))
    timelines = encode(pl.concat([frame([(0, "LAB//K", 4.5)]), far]), tokenizer)
    assert decode(timelines, tokenizer, np.random.default_rng(0))["time"].max().year == START.year + 125
    timelines.steps["clock"][-1] = 2**62
    assert decode(timelines, tokenizer, np.random.default_rng(0))["time"].max().year == START.year + 125


@pytest.mark.parametrize(
    "messy",
    [
        [(BIRTH[0], "GENDER//F"), *USUAL[1:]],
        [*USUAL, (2, "GENDER//F")],
        [*USUAL[:-1], (-8.5, "MEDS_DEATH")],
        [*USUAL, (-8.5, "MEDS_DEATH")],
        [*USUAL[:-1], (None, "MEDS_DEATH")],
        [*USUAL, (100, "LAB//K", 4.5), (BIRTH[0] - 100, "LAB//K", 4.5)],
        USUAL[::-1],
    ],
    ids=["sex at birth", "sex again", "death as a date", "death twice", "undated death", "outside life", "reversed"],
)
def test_ordinary_mess_gives_the_clean_timeline(tokenizer, messy):
    assert np.array_equal(encode(frame(messy), tokenizer).steps, encode(frame(USUAL), tokenizer).steps)


def test_patients_without_a_birth_or_without_events_keep_what_they_have(tokenizer):
    back = round_trip(frame([(None, "GENDER//F")], [(0, "LAB//K", 4.5)], [(0, "RARE")]), tokenizer)
    assert back.select("subject_id", "code").rows() == [(0, "GENDER//F"), (1, "LAB//K")]


def test_every_age_over_89_is_one_age(tokenizer):
    old = frame(*([(-years * 8766, "MEDS_BIRTH"), (0, "LAB//K", 4.5)] for years in (90, 97.3, 300)))
    assert encode(old, tokenizer).records["age"].tolist() == [90, 90, 90]


@given(st.lists(st.lists(st.tuples(st.integers(-(10**6), 10**4), st.sampled_from([3.5, 4.5])), min_size=1), min_size=1))
def test_times_codes_and_common_values_survive(tokenizer, patients):
    events = frame(*([(minutes / 60, "LAB//K", value) for minutes, value in patient] for patient in patients))
    assert round_trip(events, tokenizer).equals(events)


def test_the_simulated_hospital_keeps_its_values_and_their_precision(hospital, tmp_path):
    train = open_cohort(hospital).split("train")
    fit_tokenizer(train, load_profile()).save(tmp_path / "tokenizer.json")
    real = train.frame()
    back = round_trip(real, load_tokenizer(tmp_path / "tokenizer.json"))
    assert back.equals(sort_events(back)) and back.height > 0.99 * real.height
    for code in real.drop_nulls("numeric_value")["code"].unique():
        before, after = (side.filter(code=code)["numeric_value"].drop_nulls().to_numpy() for side in (real, back))
        assert ks_2samp(before, after).statistic < 0.04
        decimals = next(n for n in range(6) if np.allclose(before, before.round(n), atol=1e-5))
        assert np.allclose(after, after.round(decimals), atol=1e-5)


def test_the_published_scheme_has_deciles_decoded_to_means_and_no_short_gaps(hospital):
    train = open_cohort(hospital).split("train")
    tokenizer = fit_tokenizer(train, load_profile(), scheme="published")
    back = round_trip(train.frame(), tokenizer)
    assert back.group_by("code").agg(pl.col("numeric_value").n_unique())["numeric_value"].max() == 10
    assert len(tokenizer.gap_bins.series) <= 19
    gaps = back.filter(pl.col("code") != "MEDS_BIRTH").select(pl.col("time").diff().over("subject_id"))["time"]
    assert gaps.filter(gaps > timedelta(0)).min() >= timedelta(minutes=5)


def test_odd_codes_and_codes_that_are_only_sometimes_valued_come_back(tmp_path):
    odd = 'Hb [g/dl] "µ" 血红蛋白 (a|b'
    events = frame(*[[(0, odd, 1.5), (1, odd), (2, "x//")]] * 11)
    assert round_trip(events, tokenizer_of(events, tmp_path)).equals(events)


def test_births_keep_the_sources_spelling(tmp_path):
    events = frame(*[[(BIRTH[0], "MEDS_BIRTH//ESTIMATED"), (0, "A")]] * 11)
    assert set(round_trip(events, tokenizer_of(events, tmp_path))["code"]) == {"MEDS_BIRTH//ESTIMATED", "A"}


def test_the_grammar_learns_what_a_code_implies_and_allows_transfers(tmp_path):
    def stay(end, *more):
        return [
            (0, "HOSPITAL_ADMISSION"),
            (1, "ICU_ADMISSION"),
            (2, "ICU_DISCHARGE"),
            (2, "ICU_ADMISSION"),
            (3, "ICU_DISCHARGE"),
            (4, f"HOSPITAL_DISCHARGE//{end}"),
            *more,
        ]

    events = frame(*[stay("HOME"), stay("DIED", (4, "MEDS_DEATH"))] * 20)
    tokenizer = tokenizer_of(events, tmp_path)
    assert {entry.name for entry in tokenizer.entries if entry.implies} == {"HOSPITAL_DISCHARGE//DIED", "MEDS_DEATH"}
    assert tokenizer.one_discharge and tokenizer.stays["icu"] == StayRules(True, False, False, False)
    vocab = vocab_arrays_of(tokenizer)
    steps = build_corpus(encode(events, tokenizer), vocab).steps
    assert not (steps["state"][:-1] & vocab.banned_by[steps["code"][1:]]).any()
    home, died = (tokenizer.index["event", f"HOSPITAL_DISCHARGE//{end}"] for end in ("HOME", "DIED"))
    assert (steps["state"][np.flatnonzero(steps["code"] == home) - 1] & vocab.banned_by[died]).all()


def test_fifty_thousand_rare_codes_are_withheld(tmp_path):
    events = frame(*([(0, "A"), *((1, f"C{patient}-{n}") for n in range(2500))] for patient in range(20)))
    assert set(round_trip(events, tokenizer_of(events, tmp_path))["code"]) == {"A"}


def test_a_vocabulary_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_CODES", 3)
    with pytest.raises(InputError, match="the limit is 3"):
        tokenizer_of(frame(*[USUAL] * 12), tmp_path)

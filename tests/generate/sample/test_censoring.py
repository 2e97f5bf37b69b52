"""Follow-up ends before the age of 91."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import CODE, ID, SCHEMA, TIME, TRAIN, open_cohort, sort_events
from synthehr.cohort.write import write_cohort
from synthehr.conventions import YEAR
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.censoring import Censor
from synthehr.generate.sample.patients import CheckedShard, SamplingCounts, sample_patients
from synthehr.generate.sample.quotas import CohortPlan
from synthehr.generate.settings import Request
from synthehr.model.generator import Generator
from synthehr.model.transformer import ModelConfig
from synthehr.timeline.decode import decode
from synthehr.timeline.encode import encode
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokens import concatenate

START = datetime(2050, 3, 1)
IN, OUT, DEATH, VISIT, EXIT = "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE", "MEDS_DEATH", "VISIT", "LEFT_THE_STUDY"
BIRTH = TIME.filter(CODE == "MEDS_BIRTH").first().over(ID)
AGE = (TIME - BIRTH).dt.total_seconds() / YEAR


def records(*patients):
    """Make events from each patient's age at the start, or None, and (day, code[, value]) rows."""
    rows = []
    for subject, (age, events) in enumerate(patients):
        born = [] if age is None else [(-age * 365.25, "MEDS_BIRTH")]
        for day, code, *value in born + events:
            rows.append((subject, None if day is None else START + timedelta(days=day), code, *(value or [None])))
    return sort_events(pl.DataFrame(rows, SCHEMA, orient="row"))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    ages = [(None, "AGE", 85.0), (0, "AGE", 85.0)]
    stories = [[*ages, (0, VISIT), (1, IN), (3, OUT), (400, last)] for last in (DEATH, EXIT)]
    events = records(*[(age, story) for age in (60, None) for story in stories] * 11)
    root = tmp_path_factory.mktemp("meds")
    write_cohort(root, [events], {}, {}, events.select(ID.unique(), split=pl.lit(TRAIN)))
    return fit_tokenizer(open_cohort(root), load_profile(), [IN])


def censored(tokenizer, *patients, strata=()):
    """Return what became of the patients, and their decoded events."""
    result = Censor(tokenizer, strata)(encode(records(*patients), tokenizer))
    return result, decode(result.timelines, tokenizer, np.random.default_rng(0))


def story(events):
    clinical = events.filter(ID == 0, ~CODE.is_in(["MEDS_BIRTH", "AGE"]))
    return clinical.select((TIME - START).dt.total_days(), CODE).rows()


@pytest.mark.parametrize(
    ("age", "kept", "dropped"),
    [
        (88, [(0, VISIT), (1090, VISIT)], [(1096, VISIT), (2000, DEATH)]),
        (88, [(0, VISIT), (1090, DEATH)], []),
        (97, [(0, VISIT), (362, VISIT)], [(366, VISIT)]),
        (90, [(0, IN), (5, OUT), (300, VISIT)], [(350, IN), (355, VISIT), (370, OUT)]),
        (90, [(0, VISIT)], [(340, IN), (350, IN), (350, OUT), (370, OUT)]),
        (90, [(0, IN), (300, VISIT)], [(350, IN), (370, OUT)]),
        (90, [(0, OUT), (300, VISIT)], [(370, OUT)]),
        (None, [(0, VISIT), (90 * 365, VISIT)], [(92 * 365, VISIT)]),
    ],
    ids=["late death", "early death", "pooled", "open stay", "transfer", "never closed", "never opened", "no birth"],
)
def test_what_comes_at_91_or_belongs_to_a_stay_that_lasts_until_then_is_dropped(tokenizer, age, kept, dropped):
    result, events = censored(tokenizer, (age, kept + dropped))
    assert story(events) == kept
    assert (result.cut[0], result.spoiled[0]) == (bool(dropped), False)


@pytest.mark.parametrize("day", [None, 0], ids=["static", "timed"])
def test_with_no_birth_a_stated_age_sets_the_limit(tokenizer, day):
    _, events = censored(tokenizer, (None, [(day, "AGE", 85.0), (0, VISIT), (5 * 365, VISIT), (6 * 366, VISIT)]))
    assert story(events) == [(0, VISIT), (5 * 365, VISIT)]


def test_where_records_end_with_an_exit_code_a_censored_one_exits_just_before_91(tokenizer):
    others = [(60, [(0, VISIT), (9, EXIT)])] * 20
    _, events = censored(tokenizer, (90, [(0, VISIT), (900, DEATH)]), *others)
    assert story(events) == [(0, VISIT), (362, EXIT)]
    _, events = censored(tokenizer, (90, [(0, VISIT), (900, DEATH)]), *[(60, [(0, VISIT), (9, VISIT)])] * 20)
    assert story(events) == [(0, VISIT)]


def test_a_cut_spoils_a_record_that_it_empties_or_moves_out_of_a_stratum_that_was_asked_for(tokenizer):
    patients = (90, [(0, IN), (400, OUT)]), (90, [(0, VISIT), (400, DEATH)]), (90, [(0, VISIT), (400, IN), (401, OUT)])
    spoiled = [censored(tokenizer, *patients, strata=strata)[0].spoiled.tolist() for strata in ([], [DEATH], [IN])]
    assert spoiled == [[True, False, False], [True, True, False], [True, False, True]]


@given(st.lists(st.tuples(st.floats(85, 95), st.lists(st.integers(1, 500), max_size=8)), min_size=1, max_size=5))
def test_a_censored_record_is_the_longest_beginning_under_91_with_whole_stays(tokenizer, patients):
    def stays(gaps):
        days = np.cumsum(gaps[: len(gaps) // 2 * 2]).tolist()
        return [(0, VISIT), *((day, OUT if nth % 2 else IN) for nth, day in enumerate(days))]

    patients = [(age, stays(gaps)) for age, gaps in patients]
    whole = decode(encode(records(*patients), tokenizer), tokenizer, np.random.default_rng(0))
    completed = pl.when(CODE == IN).then(TIME.shift(-1)).otherwise(TIME)
    expected = whole.filter(completed < BIRTH + timedelta(seconds=91 * YEAR) - timedelta(days=2))
    events = censored(tokenizer, *patients)[1]
    assert events.equals(expected)
    assert events.select((TIME < BIRTH.dt.offset_by("91y")).all()).item()


DIES_SOON, DIES_LATE = (90, [(0, VISIT), (100, DEATH)]), (90, [(0, VISIT), (500, DEATH)])
LIVES, LONG_STAY = (90, [(0, VISIT), (100, VISIT)]), (90, [(0, IN), (500, OUT)])


@pytest.fixture
def cohort(tokenizer, monkeypatch):
    """Sample from a model that always continues a header in the same way, so that the truth is known."""
    checkpoint = Checkpoint(Generator(vocab_arrays_of(tokenizer), ModelConfig(1, 32, 1, 8)), tokenizer, 0, {})

    def recite(model, timelines, groups, *rest):
        chosen = np.concatenate(list(groups))
        yield CheckedShard(timelines[chosen], chosen, np.zeros(len(chosen), bool), chosen[:0])

    def sample(patients, weights, patterns, counts, censored=True, **options):
        plan = CohortPlan(encode(records(*patients), tokenizer), *map(np.array, (weights, patterns, counts)))
        totals = SamplingCounts()
        shards = list(
            sample_patients(checkpoint, plan, plan.counts, Request(**options), 0, totals, int, censored=censored)
        )
        events = decode(concatenate(shards), tokenizer, np.random.default_rng(0))
        assert (totals.patients, totals.tokens) == (sum(counts), sum(shard.tokens for shard in shards))
        assert events["subject_id"].unique().sort().to_list() == list(range(sum(counts)))
        assert events.select(AGE.max() < 91).item() == censored
        return events, totals

    monkeypatch.setattr("synthehr.generate.sample.patients.sample_from_headers", recite)
    return sample


def test_those_who_die_later_leave_the_cohort_alive_and_are_not_drawn_again(cohort):
    pool = [DIES_SOON, DIES_LATE, LIVES], [1, 1, 1], [0, 1, 2], [10, 30, 60]
    events, totals = cohort(*pool)
    assert (events.filter(CODE == DEATH).height, totals.censored, totals.redrawn) == (10, 30, 0)
    assert cohort(*pool, censored=False)[0].filter(CODE == DEATH).height == 40


def test_quotas_are_met_by_what_is_left_after_censoring_even_if_little_is(cohort):
    patients = [DIES_SOON, DIES_LATE, LIVES, LONG_STAY]
    events, totals = cohort(patients, [1, 9, 1, 1], [1, 1, 0, 0], [50, 50], mix={DEATH: 0.5})
    assert events.filter(CODE == DEATH).height == 50 and events.filter(CODE == IN).is_empty()
    assert totals.censored == 0 and totals.redrawn > 300


def test_a_stratum_that_no_one_reaches_before_91_is_refused(cohort):
    with pytest.raises(InputError, match="before the age of 91"):
        cohort([DIES_LATE], [1], [0], [20], where=[DEATH])

"""Cohorts sampled from a small model of the simulated hospital, judged on their decoded events."""

import json
import shutil
from dataclasses import replace
from functools import partial

import meds
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort.hospital import DIABETES, DIABETES_GLUCOSE_RISE, GLUCOSE, RARE_CODES
from synthehr.cohort.read import CODE, ID, TIME, open_cohort
from synthehr.errors import InputError
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.generate.sample.cohort import write_synthetic
from synthehr.generate.sample.quotas import _exact_counts, validate_strata
from synthehr.generate.settings import Request
from synthehr.model.corpus import build_corpus
from synthehr.model.windows import read_windows
from synthehr.run.folder import Run
from synthehr.storage import sha256
from synthehr.timeline.encode import encode
from tests.generate.short_records import CONDITION, train_on_short_records


@pytest.fixture(scope="module")
def checkpoint(trained_run):
    return load_checkpoint(trained_run / "private/model", torch.device("cpu"))


@pytest.fixture(scope="module")
def unseen(checkpoint, hospital):
    """The held-out patients of the simulated hospital, as timelines."""
    return encode(open_cohort(hospital).split("held_out").frame(), checkpoint.tokenizer)


def sample_cohort(run, folder, **options):
    shutil.rmtree(folder, ignore_errors=True)
    write_synthetic(Run(run), folder, Request(device="cpu", **options))
    return open_cohort(folder)


@pytest.fixture
def cohort(trained_run, tmp_path):
    """Sample from the model of the simulated hospital."""
    return partial(sample_cohort, trained_run, tmp_path / "cohort")


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    return train_on_short_records(tmp_path_factory.mktemp("short"))


@pytest.fixture
def short_cohort(short_run, tmp_path):
    """Sample from a model of short records, for tests of what does not depend on the patients."""
    return partial(sample_cohort, short_run, tmp_path / "cohort")


def patients(cohort):
    """Describe each patient from the decoded events alone."""
    born, start = TIME.filter(CODE == "MEDS_BIRTH").first(), TIME.filter(CODE != "MEDS_BIRTH").min()
    birthday_passed = start.dt.strftime("%m%d") >= born.dt.strftime("%m%d")
    return (
        cohort.frame()
        .group_by(ID)
        .agg(
            female=(CODE == "GENDER//F").any(),
            died=(CODE == "MEDS_DEATH").any(),
            diabetic=CODE.str.starts_with(DIABETES).any(),
            age=start.dt.year() - born.dt.year() - 1 + birthday_passed,
            glucose=pl.col("numeric_value").filter(CODE == GLUCOSE).mean(),
        )
    )


def test_a_default_cohort_is_valid_meds_with_the_training_sets_size_and_mix(cohort, hospital):
    synthetic, train = cohort(), open_cohort(hospital).split("train")
    assert len(synthetic) == len(train)
    ours, theirs = (
        patients(side).select("female", "died", "diabetic", pl.col("age") >= 60) for side in (synthetic, train)
    )
    assert np.allclose(ours.mean(), theirs.mean(), atol=0.045)
    assert ours.sum().row(0) != theirs.sum().row(0)
    assert not set(synthetic.subjects["subject_id"]) & set(open_cohort(hospital).subjects["subject_id"])
    for file in synthetic.files:
        meds.DataSchema.validate(pq.read_table(file))
    codes = pq.read_table(synthetic.root / "metadata/codes.parquet")
    meds.CodeMetadataSchema.validate(codes)
    meds.SubjectSplitSchema.validate(pq.read_table(synthetic.root / "metadata/subject_splits.parquet"))
    meds.DatasetMetadataSchema.validate(json.loads((synthetic.root / "metadata/dataset.json").read_text()))
    assert set(codes["code"].to_pylist()) == set(synthetic.frame()["code"])
    assert not set(codes["code"].to_pylist()) & set(RARE_CODES)


def test_the_grammar_holds_even_at_a_wild_temperature(cohort):
    events = cohort(patients=150, temperature=3).frame()
    depth = (CODE.str.starts_with("HOSPITAL_ADMISSION").cast(int) - CODE.str.starts_with("HOSPITAL_DISCH")).cum_sum()
    rules = events.group_by(ID).agg(
        one_sex=CODE.str.starts_with("GENDER").sum() <= 1,
        static_demographics=TIME.filter(CODE.str.contains("^(GENDER|RACE)")).is_null().all(),
        death_last=(CODE.head(pl.len() - 1) != "MEDS_DEATH").all(),
        in_order=(TIME.drop_nulls().diff().dt.total_seconds() >= 0).all(),
        paired=depth.is_between(0, 2).all() & (depth.last() == 0),
        no_stray_value=pl.col("numeric_value").filter(CODE.str.starts_with("DIAGNOSIS")).is_null().all(),
        no_missing_value=pl.col("numeric_value").filter(CODE == GLUCOSE).is_not_null().all(),
    )
    assert [name for name in rules.columns[1:] if not rules[name].all()] == []


def test_the_grammar_forbids_nothing_in_unseen_real_patients(checkpoint, unseen):
    vocab, steps = checkpoint.model.vocab, build_corpus(unseen, checkpoint.model.vocab).steps
    before, after = steps[:-1], steps[1:]
    same, ends = after["gap"] == 0, after["gap"] == 1
    in_range = (after["code"] >= vocab.follow_from[before["code"]]) & (after["code"] < vocab.follow_to[before["code"]])
    assert in_range[same].mean() > 0.9995
    assert (before["state"] & vocab.banned_by[after["code"]] == 0)[~ends].mean() > 0.9995
    assert (before["state"] & vocab.end_banned_by == 0)[ends].all()


@torch.no_grad()
def test_dropped_control_tokens_leave_no_trace_in_what_the_model_reads(checkpoint, unseen):
    model, one = checkpoint.model, unseen[np.array([0, 0])]
    second = (one.owners == 1) & model.vocab.is_control(one.steps["code"])
    one.steps["code"][second], one.steps["bin"][second], one.records["length"][1] = model.vocab.first_control, 0, 9
    corpus = build_corpus(one, model.vocab)
    for skipped in (0, 15):
        starts, stops = corpus.offsets[:-1] + skipped, corpus.offsets[1:]
        for drop in (True, False):
            inputs = model.embed(
                read_windows(corpus, starts, stops, np.full(2, drop), model.vocab, model.device)
            ).inputs
            assert torch.allclose(inputs[0, :-1], inputs[1, :-1], atol=1e-5) == drop


def test_one_model_and_seed_give_one_cohort_whatever_the_order_of_options(short_cohort):
    def file_hashes(seed, where, mix):
        return [sha256(file) for file in short_cohort(patients=40, seed=seed, where=where, mix=dict(mix)).files]

    where = ["GENDER//F", "age=40-79"]
    mix = [("MEDS_DEATH", 0.5), (CONDITION, 0.25)]
    first = file_hashes(1, where, mix)
    assert file_hashes(1, where[::-1], mix[::-1]) == first
    assert file_hashes(2, where, mix) != first


def test_quotas_are_met_exactly_in_the_decoded_events(cohort):
    mix = {"MEDS_DEATH": 0.5, "GENDER//F": 0.3, DIABETES: 0.415}
    table = patients(cohort(patients=40, where=["age=60-79"], mix=mix))
    assert table.select(pl.len(), pl.col("died", "female", "diabetic").sum()).row(0) == (40, 20, 12, 17)
    assert table["age"].is_between(60, 79).all()


def test_shares_that_split_the_cohort_are_rounded_to_fit(short_cohort):
    table = patients(short_cohort(patients=31, mix={"GENDER//F": 0.5, "GENDER//M": 0.5}))
    assert table.height == 31 and table["female"].sum() in (15, 16)


@given(st.lists(st.integers(0, 50), min_size=8, max_size=8), st.integers(0, 1000))
def test_any_margins_that_can_be_met_are(counts, seed):
    patterns = (np.arange(8)[:, None] >> np.arange(3)) & 1
    totals = [sum(counts), *(patterns.T @ counts)]
    found = _exact_counts(np.random.default_rng(seed).random(8) * 30, patterns, totals[0], totals[1:])
    assert [found.sum(), *(patterns.T @ found)] == totals and found.min() >= 0


def test_a_conditioned_cohort_shows_the_simulators_effect(cohort):
    table = patients(cohort(patients=600, mix={DIABETES: 0.5}))
    rise = table.filter("diabetic")["glucose"].mean() - table.filter(~pl.col("diabetic"))["glucose"].mean()
    assert 0.6 * DIABETES_GLUCOSE_RISE < rise < 1.4 * DIABETES_GLUCOSE_RISE


def test_a_stratum_needs_as_many_people_as_the_tokenizer_did(checkpoint, hospital):
    train, request = open_cohort(hospital).split("train").sample(60), Request(where=["GENDER//F"])
    women = patients(train)["female"].sum()
    validate_strata(request, replace(checkpoint.tokenizer, min_people=women), train)
    with pytest.raises(InputError, match=f"Fewer than {women + 1} training"):
        validate_strata(request, replace(checkpoint.tokenizer, min_people=women + 1), train)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["gender//f"]}, "Nearest: GENDER//F"),
        ({"where": ["age=old"]}, "no age range"),
        ({"where": ["age=0-3"]}, "Fewer than 11"),
        ({"where": ["GENDER//F", "GENDER//M"]}, "Fewer than 11"),
        ({"where": ["MEDS_DEATH"], "mix": {"MEDS_DEATH": 0.5}}, "not MEDS_DEATH"),
        ({"mix": {"GENDER//F": 0.8, "GENDER//M": 0.8}}, "contradict"),
        ({"where": ["SOFA"]}, "--condition-on SOFA"),
        ({"temperature": 0}, "--temp"),
        ({"temperature": float("nan")}, "--temp"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(cohort, options, message):
    with pytest.raises(InputError, match=message):
        cohort(patients=20, **options)

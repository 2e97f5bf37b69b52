"""A run whose vocabulary has rare codes, and whose training a cap cuts short, from the data to its reports."""

import json
import time

import numpy as np
import polars as pl
import pytest
import torch

import synthehr
from synthehr.cohort.read import TRAIN
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.generate.train.initial_model import continued_generator
from synthehr.generate.train.time_cap import TimeCap
from synthehr.model.corpus import build_corpus
from synthehr.model.likelihood import timeline_losses
from synthehr.model.rare import clusters
from synthehr.report.audit import data_card
from synthehr.run.folder import Run
from synthehr.timeline.encode import encode

CUT_SHORT = "training short, at"


@pytest.fixture(scope="module")
def run(hospital, tmp_path_factory):
    """The simulated hospital, with all but a few of its codes treated as rare."""
    folder = tmp_path_factory.mktemp("rare") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clusters, "MAX_UNCLUSTERED_CODES", 8)
        patch.setattr(clusters, "COMMON_CODES", 8)
        patch.setattr(TimeCap, "seconds_to_fit", lambda cap: 2.0)
        synthehr.train_generator(folder, synthehr.Training(hospital, size=1, train_minutes=1), device="cpu")
    synthehr.generate_cohort(folder, request=synthehr.Request(patients=60, device="cpu"))
    return Run(folder)


@pytest.fixture(scope="module")
def checkpoint(run):
    return load_checkpoint(run.model, torch.device("cpu"))


def test_rare_codes_are_stored_and_sampled(run, checkpoint):
    rare = np.array(checkpoint.tokenizer.names)[checkpoint.model.vocab.clusters.is_rare]
    sampled = synthehr.open_cohort(run.candidate).frame()
    assert len(rare) > 20 and sampled.filter(pl.col("code").is_in(rare))["code"].n_unique() > len(rare) / 2


def test_a_warm_start_keeps_the_clusters_and_the_losses(run, checkpoint):
    model = checkpoint.model
    corpus = build_corpus(encode(run.cohort().split(TRAIN).sample(20).frame(), checkpoint.tokenizer), model.vocab)
    continued = continued_generator(checkpoint, checkpoint.tokenizer, corpus).eval()
    assert np.array_equal(continued.vocab.clusters.of_code, model.vocab.clusters.of_code)
    before, after = (timeline_losses(each, corpus, np.arange(20), 4).mean_loss for each in (model, continued))
    np.testing.assert_allclose(after, before, rtol=0.01)


def test_the_first_audit_scores_the_attack_on_the_weights_and_says_that_training_was_cut_short(run):
    assert run.reference_weights.exists() and not run.attack_losses.exists()
    report = synthehr.audit_cohort(run.path)
    assert "calibrated loss" in {check.name for check in report.weights if "auc" in check.figures}
    assert run.attack_losses.exists() and not run.reference_weights.exists()
    assert 0 <= json.loads((run.report / "audit.json").read_text())["cut_short_at"] < 1
    assert CUT_SHORT in report.page.read_text() and CUT_SHORT in data_card(report)


def test_a_prediction_of_a_rare_code_says_that_training_was_cut_short(run, checkpoint):
    code = checkpoint.tokenizer.names[np.flatnonzero(checkpoint.model.vocab.clusters.is_rare)[0]]
    result = synthehr.predict_outcomes(run.path, code=[code], after="24h", within="1d", futures=1, score=False)
    assert 0 < result.table["predicted_boolean_probability"].mean() < 1
    assert any(CUT_SHORT in note for note in result.report.notes)


@pytest.mark.parametrize(("minutes", "spent", "left"), [(None, 5, np.inf), (1, 10, 48.8), (1, 100, 15)])
def test_the_time_to_read_the_data_counts_towards_the_cap(monkeypatch, minutes, spent, left):
    monkeypatch.setattr(time, "monotonic", lambda: spent)
    assert TimeCap(minutes, began=0).seconds_to_fit() == pytest.approx(left)

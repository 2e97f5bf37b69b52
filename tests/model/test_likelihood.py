"""Scoring timelines, and detecting a generator that has memorised its training patients."""

import copy

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.toy import toy_generator, toy_prompts
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.params import SamplingParams
from synthehr.model.corpus import build_corpus
from synthehr.model.likelihood import MAX_GAIN_AUC, MemorisationWatch, timeline_losses
from synthehr.model.training.optimise import ValidationScore, fit
from synthehr.model.training.schedule import TrainConfig
from synthehr.model.transformer import ModelConfig
from synthehr.model.windows import read_windows

PATIENTS = 24  # in each corpus


@pytest.fixture(scope="module")
def untrained():
    return toy_generator(ModelConfig(1, 32, 1, 16), codes=12, bins=6)


@pytest.fixture(scope="module")
def corpora(untrained):
    """Three corpora from one distribution: members, tuning patients, and more patients who are never trained on."""
    prompts = Prompts(toy_prompts(PATIENTS))
    samples = (sample_all(untrained, prompts, SamplingParams(max_steps=12), seed=seed) for seed in range(3))
    return [build_corpus(timelines, untrained.vocab) for timelines in samples]


@pytest.fixture(scope="module")
def overfitted(untrained, corpora):
    model = copy.deepcopy(untrained)
    fit(model, full_batch_backward(model, corpora[0]), lambda: ValidationScore(0.0), TrainConfig(steps=20, checks=1))
    return model


def whole_timelines(model, corpus):
    drop_controls = np.zeros(len(corpus), bool)
    return read_windows(corpus, corpus.offsets[:-1], corpus.offsets[1:], drop_controls, model.vocab, model.device)


def full_batch_backward(model, corpus):
    windows = whole_timelines(model, corpus)
    return lambda _rng: model(windows).mean().backward()


def mean_losses(model, corpus):
    return timeline_losses(model, corpus, np.arange(len(corpus)), max_windows=1).mean_loss


def watch_after_training(untrained, trained, members, tuning, **options):
    """Return a watch that has seen the untrained weights once, and whose model now has the trained ones."""
    model = copy.deepcopy(untrained)
    watch = MemorisationWatch(model, members, tuning, **options)
    assert not watch().memorising
    model.load_state_dict(trained.state_dict())
    return watch


@torch.no_grad()
def test_a_timelines_loss_is_the_mean_over_its_steps(overfitted, corpora):
    tuning = corpora[1]
    expected = overfitted(whole_timelines(overfitted, tuning)).sum((1, 2)).numpy() / tuning.records["steps"]
    assert mean_losses(overfitted, tuning) == pytest.approx(expected, rel=0.02)  # scoring may use bfloat16


def test_a_long_timeline_is_scored_on_a_limited_number_of_windows(untrained):
    prompts = Prompts(toy_prompts(2), max_steps=np.array([79, 4]))  # with START: five full windows, and a short one
    corpus = build_corpus(sample_all(untrained, prompts, SamplingParams(), seed=0), untrained.vocab)
    assert timeline_losses(untrained, corpus, np.arange(2), max_windows=3).steps.tolist() == [48, 5]


def test_the_watch_notices_a_model_that_has_memorised_its_members(untrained, overfitted, corpora):
    members, tuning, _ = corpora
    watch = watch_after_training(untrained, overfitted, members, tuning)
    assert watch().memorising
    assert watch.gain_auc > MAX_GAIN_AUC


def test_the_watch_raises_no_alarm_about_patients_who_were_not_trained_on(untrained, overfitted, corpora):
    _, tuning, strangers = corpora
    watch = watch_after_training(untrained, overfitted, strangers, tuning)
    assert not watch().memorising
    gains = [mean_losses(untrained, corpus) - mean_losses(overfitted, corpus) for corpus in (strangers, tuning)]
    assert watch.gain_auc == pytest.approx(roc_auc_score(np.repeat([1, 0], PATIENTS), np.concatenate(gains)), abs=0.01)


def test_a_resumed_watch_measures_gains_from_the_saved_reference(untrained, overfitted, corpora, tmp_path):
    members, tuning, _ = corpora
    watch_after_training(untrained, overfitted, members, tuning, path=tmp_path / "reference")
    assert MemorisationWatch(overfitted, members, tuning, tmp_path / "reference")().memorising
    assert not MemorisationWatch(overfitted, members, tuning)().memorising  # it takes these weights as its reference


def test_the_watch_stops_a_training_that_memorises(untrained, corpora):
    members, tuning, _ = corpora
    model = copy.deepcopy(untrained)
    watch = MemorisationWatch(model, members, tuning)
    result = fit(model, full_batch_backward(model, members), watch, TrainConfig(steps=60, checks=12))
    assert result.stopped_early
    assert (result.checks, result.best_check) == (2, 1)  # sooner than a loss that stops improving would end it

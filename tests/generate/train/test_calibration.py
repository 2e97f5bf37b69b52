import time

import numpy as np
import pytest
import torch

from synthehr.cohort.read import open_cohort
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.generate.train import calibration, moments
from synthehr.generate.train.corrections import estimate_corrections
from synthehr.generate.train.dp.noisy_statistics import TokenRates, noisy_moments
from synthehr.generate.train.moments import MomentLayout, amounts_of, moments_of
from synthehr.model.corpus import build_corpus
from synthehr.privacy.counts import GaussianMechanism
from synthehr.timeline.encode import encode


@pytest.fixture(autouse=True)
def fewest(monkeypatch):
    """The test hospital is too small to be tilted by default."""
    monkeypatch.setattr(moments, "fewest_people", lambda people: 500)


@pytest.fixture
def trained(trained_run):
    return load_checkpoint(trained_run / "private/model", torch.device("cpu"))


@pytest.fixture
def timelines(trained_run, trained):
    return encode(open_cohort(trained_run / "private/real").split("train").frame(), trained.tokenizer)


def test_a_small_cohort_is_not_tilted(trained):
    assert not trained.model.code_calibration.any() and not trained.model.gap_calibration.any()


def test_amounts_equal_a_count_made_one_step_at_a_time(trained, timelines):
    lexicon, some = trained.model.vocab, timelines[np.arange(12)]
    at = MomentLayout.of(lexicon)
    amounts = amounts_of(some, np.arange(12), lexicon, np.inf).toarray()
    for row, steps in zip(amounts, np.split(some.steps, some.offsets[1:-1]), strict=True):
        expected = np.zeros((lexicon.outcomes, len(at)))
        own, events = expected[lexicon.outcome[steps["code"]].sum()], steps[steps["code"] >= lexicon.first_event]
        own[at.records], own[at.steps] = 1, len(steps)
        np.add.at(own, at.gap[events["gap"]], 1)
        for code in set(events["code"]):
            bins = events["bin"][events["code"] == code]
            levels = lexicon.bin_middle[bins[bins > 0]] if bins.any() else [0]
            own[[at.has[code], at.again[code], at.first[code]]] = 1, len(bins) - 1, levels[0]
            own[at.level[code]] = np.mean(levels)
            own[at.goes_on[code]] = np.sum((steps["code"][:-1] == code) & (steps["gap"][1:] == 0))
        assert row == pytest.approx(expected.ravel(), abs=1e-5)


def test_a_moment_of_few_real_people_is_withheld_however_many_records_have_it(trained, timelines):
    lexicon, count = trained.model.vocab, len(timelines)
    corpus = build_corpus(timelines, lexicon)
    few = build_corpus(timelines[np.arange(499)], lexicon)
    assert moments_of(corpus, np.arange(count), lexicon).usable.any()
    assert not moments_of(corpus, np.arange(count) % 499, lexicon).usable.any()
    assert not moments_of(few, np.arange(499), lexicon, corpus).usable.any()
    assert not moments_of(corpus, np.arange(count), lexicon, min_people=count + 1).usable.any()


def test_a_sample_with_the_datas_own_moments_asks_for_no_tilt(trained, timelines):
    lexicon, person = trained.model.vocab, np.arange(len(timelines))
    wanted = moments_of(build_corpus(timelines, lexicon), person, lexicon)
    error, precision = estimate_corrections(
        amounts_of(timelines, person, lexicon, wanted.longest), wanted, MomentLayout.of(lexicon)
    )
    assert precision.any() and not error.any()


def test_tilting_keeps_to_its_time(trained, timelines):
    lexicon = trained.model.vocab
    calibration.code_calibration(
        trained, moments_of(build_corpus(timelines, lexicon), np.arange(len(timelines)), lexicon), end=0
    )
    assert not trained.model.code_calibration.any()


def test_one_person_moves_the_private_moments_by_at_most_one(trained, timelines):
    lexicon = trained.model.vocab
    rates = TokenRates(*([[1 / size] * size] for size in (lexicon.gaps, lexicon.codes)))

    def answer(some, person):
        moments = noisy_moments(some, person, lexicon, rates, 80, GaussianMechanism(1e-9, {"moments": 1}, 1e-6))
        return moments.sums * 1e-9 / moments.noise

    without = answer(timelines[np.arange(50)], np.arange(50))
    moved = [np.linalg.norm(answer(timelines[np.arange(n)], np.arange(n).clip(max=50)) - without) for n in (51, 300)]
    assert 0 < moved[0] <= 1 + 1e-5 and moved[1] == pytest.approx(1, abs=1e-5)


def test_tilting_brings_out_what_sets_an_outcome_apart(trained, timelines, monkeypatch):
    """The commonest lab is raised for one outcome alone, which the model has never seen."""
    lexicon, at, steps = trained.model.vocab, MomentLayout.of(trained.model.vocab), timelines.steps
    lab = np.bincount(steps["code"][(steps["bin"] > 0) & (steps["code"] >= lexicon.first_event)]).argmax()
    monkeypatch.setattr(moments, "fewest_people", lambda people: 50)
    wanted = moments_of(build_corpus(timelines, lexicon), np.arange(len(timelines)), lexicon)
    usual, raised = np.argsort(-wanted.sums[:, at.has[lab]])[:2]
    wanted.sums[raised, [at.first[lab], at.level[lab]]] += 1.5 * wanted.sums[raised, at.has[lab]]
    monkeypatch.setattr(calibration, "_ROUNDS", (5, 5))
    monkeypatch.setattr(calibration, "_MOST_PATIENTS", 400)
    calibration.code_calibration(trained, wanted, time.monotonic() + 3600)

    assert (
        not trained.model.code_calibration[0].any() and not trained.model.gap_calibration[0].any()
    )  # what prediction reads
    plan = calibration._evened(trained, wanted.longest)
    got = (
        calibration._sampled(trained.model, plan, 1000, np.random.default_rng(9), np.inf)
        .sum(0)
        .reshape(wanted.sums.shape)
    )
    for outcome in (usual, raised):
        aim, level = (sums[outcome, at.level[lab]] / sums[outcome, at.has[lab]] for sums in (wanted.sums, got))
        assert level == pytest.approx(aim, abs=0.5)

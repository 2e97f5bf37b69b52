"""The moments that calibration matches, measured exactly and with noise."""

import numpy as np
import pytest

from synthehr.generate.train import moments
from synthehr.generate.train.dp.noisy_statistics import TokenRates, noisy_moments
from synthehr.generate.train.moments import MomentLayout, measure_moments, statistics_by_person
from synthehr.model.corpus import build_corpus
from synthehr.privacy.counts import GaussianMechanism
from synthehr.timeline.vocab_arrays import NO_BIN, SAME_INSTANT


def statistics_one_code_at_a_time(steps, vocab):
    """Return one timeline's [outcomes, columns] statistics, the slow and obvious way."""
    layout = MomentLayout.of(vocab)
    blocks = np.zeros((vocab.outcomes, len(layout)))
    block = blocks[vocab.outcome[steps["code"]].sum()]
    block[layout.records] = 1
    block[layout.steps] = len(steps)
    events = steps[steps["code"] >= vocab.first_event]
    np.add.at(block, layout.gap[events["gap"]], 1)
    for code in set(events["code"]):
        bins = events["bin"][events["code"] == code]
        scores = vocab.bin_middle[bins[bins != NO_BIN]] if bins.any() else [0]
        followed_at_once = (steps["code"][:-1] == code) & (steps["gap"][1:] == SAME_INSTANT)
        block[layout.has_code[code]] = 1
        block[layout.later_events[code]] = len(bins) - 1
        block[layout.first_score[code]] = scores[0]
        block[layout.mean_score[code]] = np.mean(scores)
        block[layout.instant_continues[code]] = followed_at_once.sum()
    return blocks


def test_statistics_equal_a_count_made_one_code_at_a_time(checkpoint, timelines):
    vocab = checkpoint.model.vocab
    some = timelines[np.arange(12)]
    statistics = statistics_by_person(some, np.arange(12), vocab, np.inf).toarray()
    for row, steps in zip(statistics, np.split(some.steps, some.offsets[1:-1]), strict=True):
        assert row == pytest.approx(statistics_one_code_at_a_time(steps, vocab).ravel(), abs=1e-5)


def test_a_moment_of_few_real_people_is_withheld_however_many_records_have_it(checkpoint, timelines, monkeypatch):
    monkeypatch.setattr(moments, "min_people_per_moment", lambda people: 500)
    vocab = checkpoint.model.vocab
    count = len(timelines)
    corpus = build_corpus(timelines, vocab)
    few = build_corpus(timelines[np.arange(499)], vocab)
    assert measure_moments(corpus, np.arange(count), vocab).usable.any()
    assert not measure_moments(corpus, np.arange(count) % 499, vocab).usable.any()
    assert not measure_moments(few, np.arange(499), vocab, mixed=corpus).usable.any()
    assert not measure_moments(corpus, np.arange(count), vocab, min_people=count + 1).usable.any()


def test_one_person_moves_the_noisy_moments_by_at_most_one(checkpoint, timelines):
    vocab = checkpoint.model.vocab
    rates = TokenRates(gap=[[1 / vocab.gaps] * vocab.gaps], code=[[1 / vocab.codes] * vocab.codes])
    noise = 1e-9

    def scaled_answer(count):
        """The first 50 timelines are 50 people, and all the later ones are one more."""
        person = np.arange(count).clip(max=50)
        mechanism = GaussianMechanism(noise, {"moments": 1}, 1e-6)
        target = noisy_moments(timelines[np.arange(count)], person, vocab, rates, 80, mechanism)
        return target.sums * noise / target.noise

    without = scaled_answer(50)
    assert 0 < np.linalg.norm(scaled_answer(51) - without) <= 1 + 1e-5
    assert np.linalg.norm(scaled_answer(300) - without) == pytest.approx(1, abs=1e-5)

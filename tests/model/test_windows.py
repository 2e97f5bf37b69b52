"""A corpus, and the windows that are cut out of it."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from benchmarks.toy import toy_generator, toy_prompts
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.params import SamplingParams
from synthehr.model.corpus import build_corpus, open_corpus, write_corpus
from synthehr.model.transformer import ModelConfig
from synthehr.model.windows import read_windows, tile_timelines
from synthehr.timeline.vocab_arrays import NO_BIN, START


@pytest.fixture(scope="module")
def model():
    return toy_generator(ModelConfig(2, 32, 2, 16), codes=8, noise=0.2)


@pytest.fixture(scope="module")
def timelines(model):
    return sample_all(model, Prompts(toy_prompts(5), max_steps=np.array([9, 0, 40, 3, 21])), SamplingParams(), seed=0)


def windows(model, corpus, starts, stops):
    drop_controls = np.zeros(len(starts), bool)
    return read_windows(corpus, np.array(starts), np.array(stops), drop_controls, model.vocab, model.device)


def test_packed_timelines_do_not_see_each_other(model, timelines):
    corpus = build_corpus(timelines, model.vocab)
    packed = model(windows(model, corpus, [0], corpus.offsets[-1:]))[0]
    apart = model(windows(model, corpus, corpus.offsets[:-1], corpus.offsets[1:]))
    torch.testing.assert_close(
        packed,
        torch.cat([rows[:n] for rows, n in zip(apart, timelines.records["steps"], strict=True)]),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_window_from_mid_timeline_knows_what_came_before(model, timelines):
    corpus = build_corpus(timelines, model.vocab)
    whole, late = (model.embed(windows(model, corpus, [start], [70])).inputs[0] for start in (0, 30))
    torch.testing.assert_close(late, whole[30:], atol=1e-4, rtol=1e-4)


def test_a_corpus_written_in_batches_is_the_corpus_made_at_once(model, timelines, tmp_path):
    write_corpus(tmp_path, [timelines[np.arange(2)], timelines[np.arange(2, 5)]], model.vocab)
    assert np.array_equal(open_corpus(tmp_path).steps, build_corpus(timelines, model.vocab).steps)


def test_tiles_cover_every_step_once(model, timelines):
    starts, stops, _ = tile_timelines(build_corpus(timelines, model.vocab), np.arange(5), 16)
    covered = np.concatenate([np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)])
    assert covered.tolist() == list(range(len(timelines.steps)))


def test_precomputed_features_match_a_walk_through_each_timeline(model, timelines):
    vocab = model.vocab
    for index, step in enumerate(build_corpus(timelines, vocab).steps[:-1]):
        code = int(step["code"])
        if code == START:
            state = 0
            latest_index = {}
            bins = defaultdict(list)
        state = vocab.next_state(state, code)
        if step["bin"] != NO_BIN:
            bins[code].append(step["bin"])
        last_bin, count, _, slow_average, *_ = step["value_stats"]

        assert step["state"] == state
        assert step["steps_back"] == index - latest_index.get(code, index)
        assert count == len(bins[code])
        if bins[code]:
            assert last_bin == bins[code][-1]
        if 0 < count <= 20:  # up to here, the slow average is a plain mean
            assert slow_average == pytest.approx(vocab.bin_middle[bins[code]].mean(), abs=1e-5)
        latest_index[code] = index

import numpy as np
import pytest
import torch

from benchmarks.toy import toy_generator, toy_prompts
from synthehr.generate.sample.engine import Prompts, sample_all
from synthehr.generate.sample.step import SamplingParams
from synthehr.model.corpus import build_corpus, open_corpus, write_corpus
from synthehr.model.transformer import ModelConfig
from synthehr.model.windows import read_windows, tile_timelines


@pytest.fixture(scope="module")
def model():
    return toy_generator(ModelConfig(2, 32, 2, 16), codes=8, noise=0.2)


@pytest.fixture(scope="module")
def timelines(model):
    return sample_all(model, Prompts(toy_prompts(5), max_steps=np.array([9, 0, 40, 3, 21])), SamplingParams(), seed=0)


def windows(model, corpus, starts, stops):
    starts, stops = np.array(starts), np.array(stops)
    return read_windows(corpus, starts, stops, starts < 0, model.vocab, model.device)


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

"""The sampler, on a CPU and on a GPU if there is one, against the model read in one piece."""

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from benchmarks.toy import toy_generator, toy_prompts
from synthehr.generate.sample.engine import Prompts, sample, sample_all
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.rows import CAPPED, ENDED, prefill
from synthehr.generate.sample.step import Stepper
from synthehr.model.corpus import build_corpus
from synthehr.model.heads import BANNED, length_stage
from synthehr.model.transformer import ModelConfig
from synthehr.model.windows import INPUTS, read_windows
from synthehr.timeline.tokens import Timelines, concatenate
from synthehr.timeline.vocab_arrays import END, SAME_INSTANT

CONTEXT = 16
CLUSTERS = [0, 1, 2, 3, 2, 2, 4, 3, 3, 3, 5, 6, 5, 7, 7, 7, 7, 7, 7, 8]  # some interleaved, and the last code common
EXACT = SamplingParams(exact=True)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture(params=[None, CLUSTERS], ids=["common codes", "rare codes"])
def model(device, request):
    config = ModelConfig(2, 64, 2, CONTEXT)
    return toy_generator(config, codes=len(CLUSTERS), bins=6, noise=0.15, clusters=request.param).to_device(device)


def sampled(model, count, steps, seed=0, params=EXACT):
    """Return `count` timelines of this many new steps each."""
    return sample_all(model, Prompts(toy_prompts(count), max_steps=np.full(count, steps)), params, seed)


@torch.no_grad()
def uncached(model, timelines):
    """Read each timeline in one piece, with no cache and no running state."""
    corpus = build_corpus(timelines, model.vocab)
    starts, stops = corpus.offsets[:-1], corpus.offsets[1:]
    return model.forecast(read_windows(corpus, starts, stops, starts < 0, model.vocab, model.device))


@torch.no_grad()
def chance_of_each_code(model, timelines):
    """Return [timelines, steps, codes] by asking the plain model for its loss with each code in turn as the target."""
    corpus = build_corpus(timelines, model.vocab)
    starts, stops = corpus.offsets[:-1], corpus.offsets[1:]
    windows = read_windows(corpus, starts, stops, starts < 0, model.vocab, model.device)
    hidden, _ = model.run_transformer(windows, embedded := model.embed(windows))
    now = windows.step_state.columns(INPUTS)
    stage = length_stage(now.code, now.position, now.length, model.vocab)
    chances = []
    for code in range(model.vocab.codes):
        _, forecast = model.forecast_code(windows, hidden + embedded.time[:, 1:], stage, torch.full_like(stage, code))
        of_slot = forecast.logits.log_softmax(-1).gather(-1, forecast.slot[..., None])[..., 0]
        chances.append((of_slot - forecast.member_loss).exp())
    return torch.stack(chances, -1)


def head(timelines, steps):
    """Return the first steps of the first timeline."""
    records = timelines.records[:1].copy()
    records["steps"] = steps
    return Timelines(timelines.steps[:steps], records)


@pytest.mark.parametrize("length", [1, CONTEXT - 1, CONTEXT, CONTEXT + 1, 4 * CONTEXT])
@torch.no_grad()
def test_cached_and_uncached_logits_agree(model, length):
    prompt = head(sampled(model, 1, 5 * CONTEXT), length)
    stepper = Stepper(model, SamplingParams(exact=True, watch=np.eye(model.vocab.codes, dtype=bool)))
    rows = prefill(stepper.model, build_corpus(prompt, model.vocab), np.array([0]), drop_controls=False)
    rows.last_position.fill_(10**6)
    rows.horizon.fill_(10**12)
    stepper.draw_gap(rows)
    gaps, codes, rest = [], [], head(sampled(model, 1, 3 * CONTEXT), 2 * CONTEXT + 3)
    for index in range(len(rest.steps)):
        gaps.append(stepper.gap_logits(rows))
        output = stepper.step(rows)
        codes.append(output.chances)
        rest.steps[index] = tuple(column.item() for column in output[1:6])
    whole = prompt.followed_by(rest)
    expected_gaps = uncached(model, whole).gap[0, length - 1 : -1].log_softmax(-1).clamp(min=-50)
    torch.testing.assert_close(torch.cat(gaps).log_softmax(-1).clamp(min=-50), expected_gaps, atol=2e-3, rtol=0)
    expected_codes = chance_of_each_code(model, whole)[0, length - 1 : -1]
    torch.testing.assert_close(torch.cat(codes), expected_codes, atol=1e-6, rtol=2e-3)
    torch.testing.assert_close(expected_codes.sum(-1).cpu(), torch.ones(len(codes)))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_sampled_frequencies_match_a_known_distribution_over_200_tokens(device, temperature):
    model = toy_generator(ModelConfig(1, 32, 1, CONTEXT), codes=200, bins=4, noise=0).to_device(device)
    odds = torch.ones(200) if temperature == 1 else torch.linspace(1, 4, 200)
    with torch.no_grad():
        model.gap_head.out.bias[SAME_INSTANT] = BANNED / 100  # every code gets its own instant, so any can come
        model.code_head.recency[-200:] = odds.log()[:, None]
    code = sampled(model, 400, 100, params=SamplingParams(temperature)).steps["code"] - model.vocab.first_event
    counts, expected = np.bincount(code[code >= 0], minlength=200), odds.double().numpy() ** (1 / temperature)
    assert counts.min() > 0
    assert chisquare(counts, counts.sum() * expected / expected.sum()).pvalue > 1e-3


def test_fast_sampling_follows_the_distribution_that_the_plain_model_gives(model):
    """Refills, reduced precision and graphs all on: each token must come as often as the plain reading expects."""
    lengths = np.random.default_rng(0).integers(5, 3 * CONTEXT, 600)
    timelines = sample_all(model, Prompts(toy_prompts(600), max_steps=lengths), SamplingParams(), seed=1, batch=128)
    plain, steps = uncached(model, timelines), timelines.steps[timelines.steps["gap"] != END]
    real = torch.arange(plain.gap.shape[1]) < torch.as_tensor(lengths)[:, None]
    bins = torch.arange(1, len(model.vocab.bin_code), device=model.device)
    value = type(plain.value)(*(part[real][:, None] for part in plain.value))
    own = model.vocab_tensors.bin_code[bins] == torch.as_tensor(steps["code"].copy(), device=model.device)[:, None]
    new_values = (value.log_probability(bins, bins < 0, model.vocab_tensors).exp() * own).sum(0)
    for drawn, expected in (
        (steps["gap"], plain.gap[real].softmax(-1).sum(0)),
        (steps["code"], chance_of_each_code(model, timelines)[real].sum(0)),
        (steps["bin"][(steps["bin"] > 0) & ~steps["repeat"]] - 1, new_values),
    ):
        expected = expected.double().cpu().numpy()
        counts, usable = np.bincount(drawn, minlength=len(expected)), expected > 5
        assert abs(counts.sum() - expected.sum()) < 4 * np.sqrt(expected.sum())
        assert chisquare(counts[usable], expected[usable] * counts[usable].sum() / expected[usable].sum()).pvalue > 1e-3


@pytest.mark.slow
def test_a_compiled_step_samples_like_the_plain_one(model):
    prompts = Prompts(toy_prompts(2000), max_steps=np.full(2000, 40))
    sides = (
        concatenate([s.timelines for s in sample(model, [prompts], SamplingParams(), 0, compiled=c)])
        for c in (False, True)
    )
    lasts = [side.steps[side.offsets[1:] - 1] for side in sides]
    for token in ("gap", "code", "bin"):
        counts = np.array([np.bincount(last[token], minlength=200) for last in lasts])
        assert chi2_contingency(counts[:, counts.sum(0) > 10]).pvalue > 1e-3


def test_one_patient_can_end_at_once_while_another_runs_three_contexts(model):
    prompts = toy_prompts(2).followed_by(head(sampled(model, 1, 3), 3)[np.array([0, 0])])
    prompts.steps["code"][[1, 2, 3, 5, 6, 7]], prompts.steps["gap"][[1, 5]] = model.vocab.first_event, SAME_INSTANT
    prompts.steps["code"][3] = last = model.vocab.codes - 1
    model.vocab_tensors.may_wait[last], model.vocab_tensors.follow_from[last], model.vocab_tensors.may_end[last] = (
        False,
        last + 1,
        True,
    )
    params = SamplingParams(max_steps=3 * CONTEXT, avoid=np.arange(last + 1) == last)
    (shard,) = sample(model, [Prompts(prompts)], params, seed=0)
    assert shard.timelines.records["steps"].tolist() == [0, 3 * CONTEXT]
    assert shard.status.tolist() == [ENDED, CAPPED]


def test_every_request_comes_back_once_with_its_own_steps(model, monkeypatch):
    monkeypatch.setattr("synthehr.generate.sample.engine.SHARD_STEPS", 500)
    lengths = np.random.default_rng(0).integers(0, 70, 90)
    groups = (Prompts(toy_prompts(30), max_steps=part) for part in np.split(lengths, 3))
    shards = [shard.timelines for shard in sample(model, groups, SamplingParams(), seed=0, batch=8)]
    whole = concatenate(shards)
    assert len(shards) > 3 and sorted(whole.records["id"]) == list(range(90))
    assert np.array_equal(whole.records["steps"], lengths[whole.records["id"]])
    assert (np.diff(whole.steps["clock"])[np.diff(whole.owners) == 0] >= 0).all()


def test_one_seed_gives_one_sample(model):
    first, again, other = (sampled(model, 20, 30, seed, SamplingParams()).steps for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)

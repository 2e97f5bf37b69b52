"""What prediction needs from the sampler."""

from dataclasses import replace

import numpy as np
import pytest

from synthehr.cohort.histories import histories
from synthehr.conventions import DAY, HOUR
from synthehr.generate.sample.engine import Prompts, sample
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.rows import CAPPED, PAST_HORIZON
from synthehr.predict.encoded_task import code_mask
from synthehr.predict.futures import random_keys
from synthehr.predict.history import encode_histories
from synthehr.predict.labels import prediction_times
from synthehr.predict.task import load_task
from synthehr.timeline.tokens import concatenate

KEYED = SamplingParams(exact=True, keyed=True)


@pytest.fixture(scope="module")
def triaged(checkpoint, few_patients):
    profile = checkpoint.tokenizer.profile
    at = prediction_times(few_patients, load_task("ed-admission"), profile).head(6)
    encoded = encode_histories(histories(few_patients, at, profile), at, checkpoint.tokenizer)
    keys = random_keys(0, np.arange(len(encoded)))
    return Prompts(
        encoded.timelines, copies=8, drop_controls=True, after=encoded.now, horizon=encoded.now + 9 * DAY, keys=keys
    )


def continued(checkpoint, prompts, params=KEYED, **options):
    """Return the futures in the order of their prompts, and the shards that they came in."""
    shards = list(sample(checkpoint.model, [prompts], params, options.pop("seed", 0), **options))
    timelines = concatenate([shard.timelines for shard in shards])
    return timelines[np.argsort(timelines.records["id"])], shards


def one_prompt(prompts, row, **changes):
    rows = np.array([row])
    arrays = {name: getattr(prompts, name)[rows] for name in ("timelines", "after", "horizon", "keys")}
    return replace(prompts, **arrays | changes)


def first_clocks(futures):
    return futures.steps["clock"][futures.offsets[:-1][futures.records["steps"] > 0]]


def test_a_keyed_future_depends_on_neither_its_batch_nor_the_global_seed(checkpoint, triaged):
    together, _ = continued(checkpoint, triaged, batch=16)
    alone, _ = continued(checkpoint, one_prompt(triaged, 4), seed=1)
    assert np.array_equal(together[np.arange(32, 40)].steps, alone.steps)
    assert len({alone[np.array([copy])].steps.tobytes() for copy in range(8)}) == 8


def test_futures_lie_after_the_prediction_time_and_within_the_horizon(checkpoint, triaged):
    prompts = replace(triaged, after=triaged.after + 7 * HOUR)
    futures, _ = continued(checkpoint, prompts)
    prompt = futures.owners // prompts.copies
    assert len(futures.steps) > 100
    assert (
        (prompts.after[prompt] < futures.steps["clock"]) & (futures.steps["clock"] <= prompts.horizon[prompt])
    ).all()


def test_knowing_that_nothing_happened_is_the_same_as_discarding_futures_in_which_something_did(checkpoint, triaged):
    prompt = one_prompt(triaged, 0, copies=2500)
    params = replace(KEYED, max_steps=1)
    free = first_clocks(continued(checkpoint, prompt, params)[0])
    quiet_until = int(np.quantile(free, 0.5))
    assert (free > quiet_until).sum() > 500
    conditioned = first_clocks(continued(checkpoint, replace(prompt, after=np.array([quiet_until])), params)[0])
    for time in np.quantile(conditioned, [0.25, 0.5, 0.75]):
        assert (conditioned <= time).mean() == pytest.approx((free[free > quiet_until] <= time).mean(), abs=0.06)


def test_a_future_that_meets_a_stop_finishes_its_instant_and_goes_no_further(checkpoint, triaged):
    labs = code_mask(["LAB"], checkpoint.tokenizer)
    whole, _ = continued(checkpoint, triaged)
    stopped, shards = continued(checkpoint, triaged, replace(KEYED, stop_after_timestamp=labs))
    is_lab = labs[whole.steps["code"]]
    first_lab = np.full(len(whole), 2**60)
    np.minimum.at(first_lab, whole.owners[is_lab], whole.steps["clock"][is_lab])
    assert np.array_equal(stopped.steps, whole.steps[whole.steps["clock"] <= first_lab[whole.owners]])
    assert PAST_HORIZON in shards[0].status


def test_an_avoided_code_is_never_written_but_its_probability_is_reported(checkpoint, triaged):
    labs = code_mask(["LAB"], checkpoint.tokenizer)
    prompt = one_prompt(triaged, 0, copies=1000)
    params = replace(KEYED, max_steps=1, watch=labs[:, None])
    plain, _ = continued(checkpoint, prompt, params)
    avoiding, (shard,) = continued(checkpoint, prompt, replace(params, avoid=labs))
    assert not labs[avoiding.steps["code"]].any()
    assert 0.2 < shard.chances.mean() == pytest.approx(labs[plain.steps["code"]].mean(), abs=0.04)
    assert CAPPED in shard.status


def test_control_tokens_have_no_effect_on_a_future(checkpoint, triaged):
    steps = triaged.timelines.steps.copy()
    records = triaged.timelines.records.copy()
    index = checkpoint.tokenizer.index
    steps["code"][steps["code"] == index["lacks", "MEDS_DEATH"]] = index["has", "MEDS_DEATH"]
    records["length"] *= 3
    doomed = replace(triaged, timelines=replace(triaged.timelines, steps=steps, records=records))
    assert not np.array_equal(steps, triaged.timelines.steps)
    assert np.array_equal(continued(checkpoint, doomed)[0].steps, continued(checkpoint, triaged)[0].steps)

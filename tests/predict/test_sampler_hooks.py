"""What prediction needs from the sampler."""

from dataclasses import replace

import numpy as np
import pytest

from synthehr.cohort.histories import histories
from synthehr.conventions import DAY, HOUR
from synthehr.generate.sample.engine import Prompts, sample
from synthehr.generate.sample.rows import CAPPED, PAST_HORIZON
from synthehr.generate.sample.step import SamplingParams
from synthehr.predict.encoded_task import code_mask
from synthehr.predict.futures import random_keys
from synthehr.predict.history import encode_histories
from synthehr.predict.labels import prediction_times
from synthehr.predict.task import load_task
from synthehr.timeline.tokens import concatenate

KEYED = SamplingParams(exact=True, keyed=True)


@pytest.fixture(scope="module")
def triaged(trained, few):
    profile = trained.tokenizer.profile
    at = prediction_times(few, load_task("ed-admission"), profile).head(6)
    known = encode_histories(histories(few, at, profile), at, trained.tokenizer)
    keys = random_keys(0, np.arange(len(known)))
    return Prompts(
        known.timelines, copies=8, drop_controls=True, after=known.now, horizon=known.now + 9 * DAY, keys=keys
    )


def continued(trained, prompts, rules=KEYED, **options):
    shards = list(sample(trained.model, [prompts], rules, options.pop("seed", 0), **options))
    timelines = concatenate([shard.timelines for shard in shards])
    return timelines[np.argsort(timelines.records["id"])], shards


def only(prompts, row, **changes):
    rows = np.array([row])
    arrays = {name: getattr(prompts, name)[rows] for name in ("timelines", "after", "horizon", "keys")}
    return replace(prompts, **arrays | changes)


def first_clocks(futures):
    return futures.steps["clock"][futures.offsets[:-1][futures.records["steps"] > 0]]


def test_a_keyed_future_depends_on_neither_its_batch_nor_the_global_seed(trained, triaged):
    together, _ = continued(trained, triaged, batch=16)
    alone, _ = continued(trained, only(triaged, 4), seed=1)
    assert np.array_equal(together[np.arange(32, 40)].steps, alone.steps)
    assert len({alone[np.array([copy])].steps.tobytes() for copy in range(8)}) == 8


def test_futures_lie_after_the_prediction_time_and_within_the_horizon(trained, triaged):
    prompts = replace(triaged, after=triaged.after + 7 * HOUR)
    futures, _ = continued(trained, prompts)
    prompt = futures.owners // prompts.copies
    assert len(futures.steps) > 100
    assert (
        (prompts.after[prompt] < futures.steps["clock"]) & (futures.steps["clock"] <= prompts.horizon[prompt])
    ).all()


def test_knowing_that_nothing_happened_is_the_same_as_discarding_futures_in_which_something_did(trained, triaged):
    prompt, rules = only(triaged, 0, copies=2500), replace(KEYED, max_steps=1)
    free = first_clocks(continued(trained, prompt, rules)[0])
    quiet_until = int(np.quantile(free, 0.5))
    assert (free > quiet_until).sum() > 500
    told = first_clocks(continued(trained, replace(prompt, after=np.array([quiet_until])), rules)[0])
    for time in np.quantile(told, [0.25, 0.5, 0.75]):
        assert (told <= time).mean() == pytest.approx((free[free > quiet_until] <= time).mean(), abs=0.06)


def test_a_settled_future_finishes_its_instant_and_goes_no_further(trained, triaged):
    labs = code_mask(["LAB"], trained.tokenizer)
    whole, (settled, shards) = (
        continued(trained, triaged)[0],
        continued(trained, triaged, replace(KEYED, stop_after_timestamp=labs)),
    )
    first_lab = np.full(len(whole), 2**60)
    np.minimum.at(first_lab, whole.owners[labs[whole.steps["code"]]], whole.steps["clock"][labs[whole.steps["code"]]])
    assert np.array_equal(settled.steps, whole.steps[whole.steps["clock"] <= first_lab[whole.owners]])
    assert PAST_HORIZON in shards[0].status


def test_an_avoided_code_is_never_written_but_its_chance_is_reported(trained, triaged):
    labs = code_mask(["LAB"], trained.tokenizer)
    prompt, rules = only(triaged, 0, copies=1000), replace(KEYED, max_steps=1, watch=labs[:, None])
    plain, _ = continued(trained, prompt, rules)
    avoiding, (shard,) = continued(trained, prompt, replace(rules, avoid=labs))
    assert not labs[avoiding.steps["code"]].any()
    assert 0.2 < shard.chances.mean() == pytest.approx(labs[plain.steps["code"]].mean(), abs=0.04)
    assert CAPPED in shard.status


def test_hidden_hindsight_has_no_say(trained, triaged):
    steps, records = triaged.timelines.steps.copy(), triaged.timelines.records.copy()
    index = trained.tokenizer.index
    steps["code"][steps["code"] == index["lacks", "MEDS_DEATH"]] = index["has", "MEDS_DEATH"]
    records["length"] *= 3
    doomed = replace(triaged, timelines=replace(triaged.timelines, steps=steps, records=records))
    assert not np.array_equal(steps, triaged.timelines.steps)
    assert np.array_equal(continued(trained, doomed)[0].steps, continued(trained, triaged)[0].steps)

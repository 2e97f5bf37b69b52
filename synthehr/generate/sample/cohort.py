"""Sample a cohort from a run's model, and write it as MEDS."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.cohort.read import TRAIN
from synthehr.cohort.write import write_metadata, write_shard
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.generate.sample.dp_strata import validate_dp_strata
from synthehr.generate.sample.patients import SamplingCounts, sample_patients
from synthehr.generate.sample.quotas import plan_cohort, validate_strata
from synthehr.generate.settings import Request
from synthehr.model.device import all_reduce_sum, on_rank_zero, pick_device, rank, world_size
from synthehr.progress import track
from synthehr.run.folder import Run
from synthehr.timeline.decode import decode

_IDS = (10**12, 2**53 - 10**9)  # exact as floats too, since some readers make them so


@dataclass(frozen=True)
class Sampled:
    patients: int
    events: int
    tokens: int
    sample_seconds: float
    capped: int  # timelines cut at the length cap
    redrawn: int  # timelines replaced because they ended short of what their header promised
    demo: bool
    path: Path
    censored: int = 0  # timelines whose follow-up was ended before the age of 91


def _first_id(real_ids: pl.Series, patients: int, rng: np.random.Generator) -> int:
    while True:
        first = int(rng.integers(*_IDS))
        if not real_ids.is_between(first, first + patients).any():
            return first


def write_synthetic(run: Run, folder: Path, request: Request) -> Sampled:
    """Sample a cohort from the run's model into `folder`, as MEDS."""
    manifest = run.manifest()
    real = run.cohort()
    trained = load_checkpoint(run.model, pick_device(request.device))
    tokenizer, patients = trained.tokenizer, request.patients or trained.patients
    if manifest.privacy:
        validate_dp_strata(request, trained)
    else:
        validate_strata(request, tokenizer, real.split(TRAIN))
    began = time.monotonic()
    plan = plan_cohort(trained, request, patients)
    shares = [plan.counts // world_size() + (plan.counts % world_size() > other) for other in range(world_size())]
    # Cohorts that differ in anything get other ids, so that releases can be stacked.
    asked = [manifest.model_id, request.temperature, patients, sorted(request.where), sorted(request.mix.items())]
    rng = np.random.default_rng([request.seed, *repr(asked).encode()])
    first_id, tally, events = _first_id(real.subjects["subject_id"], patients, rng), SamplingCounts(), 0
    own_first_id = first_id + int(sum(share.sum() for share in shares[: rank()]))
    rng = np.random.default_rng([request.seed, own_first_id, 1])
    with track("Sampling", max(1, shares[rank()].sum())) as update:
        shards = sample_patients(trained, plan, shares[rank()], request, own_first_id, tally, update)
        for number, timelines in enumerate(shards):
            # A shared or noisy bin may reach past a pooled age, and a pack knows nothing of this site's screening.
            shard = manifest.screening.apply(decode(timelines, tokenizer, rng))
            write_shard(folder, f"{TRAIN}/{number * world_size() + rank()}", shard)
            events += shard.height
    counts = events, tally.tokens, tally.capped, tally.redrawn, tally.censored
    events, tokens, capped, redrawn, censored = all_reduce_sum(*counts)
    made = {
        "demo": manifest.demo,
        "model": manifest.model_id,
        "temperature": request.temperature,
        "where": sorted(request.where),
        "mix": dict(sorted(request.mix.items())),
        "conditions": [name for name in tokenizer.conditions if name in {*request.where, *request.mix}],
        "grammar": request.grammar,
        "packs": sorted(manifest.sources.packs),  # of the sites that must clear it
    }
    name = "synthehr demo cohort, from a simulated hospital" if manifest.demo else "synthehr synthetic cohort"
    splits = pl.LazyFrame().select(subject_id=pl.int_range(first_id, first_id + patients), split=pl.lit(TRAIN))
    on_rank_zero(
        lambda: write_metadata(
            folder, {"dataset_name": name, "synthehr": made}, tokenizer.descriptions, splits.collect()
        )
    )
    seconds = time.monotonic() - began
    return Sampled(patients, events, tokens, seconds, capped, redrawn, manifest.demo, run.candidate, censored)

"""Sample a cohort from a run's model, and write it as MEDS. Under torchrun, each rank samples a part of it."""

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
from synthehr.run.manifest import Manifest
from synthehr.timeline.decode import decode
from synthehr.timeline.tokenizer import Tokenizer

_FIRST_ID_RANGE = (10**12, 2**53 - 10**9)  # ids stay exact as floats, since some readers convert them


@dataclass(frozen=True)
class Sampled:
    """What was sampled, and where the run keeps its candidate."""

    patients: int
    events: int
    tokens: int
    sample_seconds: float
    capped: int  # timelines cut at the length cap
    redrawn: int  # timelines replaced because they did not do what their header said
    demo: bool
    path: Path
    censored: int = 0  # timelines whose follow-up was ended before the age of 91


def _choose_first_id(real_ids: pl.Series, model_id: str, request: Request, patients: int) -> int:
    """Return the start of a random run of `patients` ids that holds no real id.

    It is seeded by the model and the request, so that different cohorts get different ids and releases can be stacked.
    """
    identity = [model_id, request.temperature, patients, sorted(request.where), sorted(request.mix.items())]
    rng = np.random.default_rng([request.seed, *repr(identity).encode()])
    while True:
        first_id = int(rng.integers(*_FIRST_ID_RANGE))
        if not real_ids.is_between(first_id, first_id + patients).any():
            return first_id


def _counts_of_rank(counts: np.ndarray, process_rank: int) -> np.ndarray:
    """Return one rank's part of each pattern's patients. The lowest ranks each take one of any remainder."""
    quotient, remainder = np.divmod(counts, world_size())
    return np.where(process_rank < remainder, quotient + 1, quotient)


def _write_cohort_metadata(
    folder: Path, manifest: Manifest, tokenizer: Tokenizer, request: Request, ids: range
) -> None:
    """Write the MEDS metadata, with a record of how the cohort was sampled for the audit and `fidelity` to read."""
    sampling = {
        "demo": manifest.demo,
        "model": manifest.model_id,
        "cut_short_at": manifest.cut_short_at,
        "temperature": request.temperature,
        "where": sorted(request.where),
        "mix": dict(sorted(request.mix.items())),
        "conditions": [name for name in tokenizer.conditions if name in request.strata],
        "grammar": request.grammar,
        "packs": sorted(manifest.sources.packs),  # of the sites that must clear it
    }
    name = "synthehr demo cohort, from a simulated hospital" if manifest.demo else "synthehr synthetic cohort"
    splits = pl.select(subject_id=pl.int_range(ids.start, ids.stop), split=pl.lit(TRAIN))
    write_metadata(folder, {"dataset_name": name, "synthehr": sampling}, tokenizer.descriptions, splits)


def write_synthetic(run: Run, folder: Path, request: Request) -> Sampled:
    """Sample a cohort from the run's model into `folder`, as MEDS: validate the strata, plan, sample and decode."""
    manifest = run.manifest()
    real = run.cohort()
    checkpoint = load_checkpoint(run.model, pick_device(request.device))
    tokenizer = checkpoint.tokenizer
    patients = request.patients or checkpoint.patients
    if manifest.privacy:
        validate_dp_strata(request, checkpoint)
    else:
        validate_strata(request, tokenizer, real.split(TRAIN))

    began = time.monotonic()
    plan = plan_cohort(checkpoint, request, patients)
    first_id = _choose_first_id(real.subjects["subject_id"], manifest.model_id, request, patients)
    own_counts = _counts_of_rank(plan.counts, rank())
    own_first_id = first_id + sum(int(_counts_of_rank(plan.counts, lower).sum()) for lower in range(rank()))

    decoding_rng = np.random.default_rng([request.seed, own_first_id, 1])
    totals = SamplingCounts()
    own_events = 0
    with track("Sampling", max(1, own_counts.sum())) as update:
        shards = sample_patients(checkpoint, plan, own_counts, request, own_first_id, totals, update)
        for number, timelines in enumerate(shards):
            # A shared or noisy bin may reach past a pooled age, and a pack knows nothing of this site's screening.
            shard = manifest.screening.apply(decode(timelines, tokenizer, decoding_rng))
            write_shard(folder, f"{TRAIN}/{number * world_size() + rank()}", shard)
            own_events += shard.height

    events, tokens, capped, redrawn, censored = all_reduce_sum(
        own_events, totals.tokens, totals.capped, totals.redrawn, totals.censored
    )
    ids = range(first_id, first_id + patients)
    on_rank_zero(lambda: _write_cohort_metadata(folder, manifest, tokenizer, request, ids))
    return Sampled(
        patients=patients,
        events=events,
        tokens=tokens,
        sample_seconds=time.monotonic() - began,
        capped=capped,
        redrawn=redrawn,
        demo=manifest.demo,
        path=run.candidate,
        censored=censored,
    )

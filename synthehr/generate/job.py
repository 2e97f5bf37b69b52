"""`train` and `generate`: from real data to a candidate cohort."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch

from synthehr.cohort.read import TRAIN
from synthehr.cohort.write import write_metadata, write_shard
from synthehr.generate.patients import Tally, sample_patients
from synthehr.generate.private.strata import check_private_strata
from synthehr.generate.quotas import check_strata, plan_cohort
from synthehr.generate.settings import Request, Training
from synthehr.generate.train import ensure_model
from synthehr.generate.trained import load_trained
from synthehr.model.device import join_ranks, once, pick_device, rank, ranks, summed
from synthehr.progress import track
from synthehr.run import DEFAULT_RUN, Run, open_run
from synthehr.storage import partial_of, whole_folder
from synthehr.timeline.decode import decode

log = logging.getLogger(__name__)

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


@contextmanager
def _shared_run(path: str | Path, device: torch.device) -> Iterator[Run]:
    """Open a run for this process or, under torchrun, for all ranks; the first holds the lock."""
    join_ranks(device)
    with ExitStack() as stack:
        once(lambda: stack.enter_context(open_run(path, create=True)))
        yield Run(Path(path))


def _first_id(real_ids: pl.Series, patients: int, rng: np.random.Generator) -> int:
    while True:
        first = int(rng.integers(*_IDS))
        if not real_ids.is_between(first, first + patients).any():
            return first


def write_synthetic(run: Run, folder: Path, request: Request) -> Sampled:
    """Sample a cohort from the run's model into `folder`, as MEDS."""
    manifest = run.manifest()
    real = run.cohort()
    trained = load_trained(run.model, pick_device(request.device))
    tokenizer, patients = trained.tokenizer, request.patients or trained.patients
    if manifest.privacy:
        check_private_strata(request, trained)
    else:
        check_strata(request, tokenizer, real.split(TRAIN))
    began = time.monotonic()
    plan = plan_cohort(trained, request, patients)
    shares = [plan.counts // ranks() + (plan.counts % ranks() > other) for other in range(ranks())]
    # Cohorts that differ in anything get other ids, so that releases can be stacked.
    asked = [manifest.model_id, request.temperature, patients, sorted(request.where), sorted(request.mix.items())]
    rng = np.random.default_rng([request.seed, *repr(asked).encode()])
    first_id, tally, events = _first_id(real.subjects["subject_id"], patients, rng), Tally(), 0
    own_first_id = first_id + int(sum(share.sum() for share in shares[: rank()]))
    rng = np.random.default_rng([request.seed, own_first_id, 1])
    with track("Sampling", max(1, shares[rank()].sum())) as update:
        shards = sample_patients(trained, plan, shares[rank()], request, own_first_id, tally, update)
        for number, timelines in enumerate(shards):
            # A shared or noisy bin may reach past a pooled age, and a pack knows nothing of this site's screening.
            shard = manifest.screening.apply(decode(timelines, tokenizer, rng))
            write_shard(folder, f"{TRAIN}/{number * ranks() + rank()}", shard)
            events += shard.height
    counts = events, tally.tokens, tally.capped, tally.redrawn, tally.censored
    events, tokens, capped, redrawn, censored = summed(*counts)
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
    once(
        lambda: write_metadata(
            folder, {"dataset_name": name, "synthehr": made}, tokenizer.descriptions, splits.collect()
        )
    )
    seconds = time.monotonic() - began
    return Sampled(patients, events, tokens, seconds, capped, redrawn, manifest.demo, run.candidate, censored)


def train(
    run: str | Path = DEFAULT_RUN,
    training: Training | None = None,
    *,
    seed: int = 0,
    device: str = "auto",
    retrain: bool = False,
) -> Path:
    """Train the run's generator, or finish an interrupted training. Return the model's folder."""
    chosen = pick_device(device)
    with _shared_run(run, chosen) as opened:
        ensure_model(opened, training or Training(), seed, chosen, retrain)
        return opened.model


def generate(
    run: str | Path = DEFAULT_RUN, training: Training | None = None, request: Request | None = None
) -> Sampled:
    """Train if the run has no model, then sample a candidate. It stays in `private/` until `audit` passes it."""
    request = request or Request()
    device = pick_device(request.device)
    with _shared_run(run, device) as opened, ExitStack() as stack:
        ensure_model(opened, training or Training(), request.seed, device)
        once(lambda: stack.enter_context(whole_folder(opened.candidate)))
        sampled = write_synthetic(opened, partial_of(opened.candidate), request)
        once(opened.retire)
        once(stack.close)
    if sampled.capped:
        log.warning(f"{sampled.capped:,} timelines reached the length cap and were cut there.")
    if sampled.censored:
        log.info(f"{sampled.censored:,} timelines were ended before the age of 91, since ages over 89 are pooled.")
    return sampled

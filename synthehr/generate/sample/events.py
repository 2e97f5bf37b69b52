"""Sample events from another site's generator, to train on."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.patients import SamplingCounts, sample_patients
from synthehr.generate.sample.quotas import plan_cohort
from synthehr.generate.settings import Request
from synthehr.progress import track
from synthehr.timeline.decode import decode


def synthetic_events(checkpoint: Checkpoint, patients: int, seed: int, name: str) -> Iterator[pl.DataFrame]:
    """Yield batches of MEDS events, for patients with the mix of sex, age and conditions that the generator learnt.

    They are not censored at 91, or a model would learn from them that records end there. `name` labels the progress.
    """
    request = Request(seed=seed)
    plan = plan_cohort(checkpoint, request, patients)
    rng = np.random.default_rng(seed)
    with track(f"Sampling {name}", patients) as update:
        shards = sample_patients(checkpoint, plan, plan.counts, request, 0, SamplingCounts(), update, censored=False)
        for timelines in shards:
            yield decode(timelines, checkpoint.tokenizer, rng)

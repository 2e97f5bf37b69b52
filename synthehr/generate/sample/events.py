"""Draw training material from another site's generator."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.patients import SamplingCounts, sample_patients
from synthehr.generate.sample.quotas import plan_cohort
from synthehr.generate.settings import Request
from synthehr.progress import track
from synthehr.timeline.decode import decode


def synthetic_events(trained: Checkpoint, patients: int, seed: int, name: str) -> Iterator[pl.DataFrame]:
    """Yield batches of patients with the mix of sex, age and conditions that the generator was trained on.

    They are not censored at 91, or a model would learn from them that records end there.
    """
    request, rng = Request(seed=seed), np.random.default_rng(seed)
    plan = plan_cohort(trained, request, patients)
    with track(f"Sampling {name}", patients) as update:
        for timelines in sample_patients(
            trained, plan, plan.counts, request, 0, SamplingCounts(), update, censored=False
        ):
            yield decode(timelines, trained.tokenizer, rng)

"""Score patients under a run's model and under its early reference, for the audit's attack on the weights.

The first audit of a model does this, so that no cap on the time of a training can make the attack any weaker.
"""

import copy

import numpy as np
import polars as pl
from safetensors.torch import load_file

from synthehr.cohort.read import HELD_OUT, TRAIN
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.generate.train.corpora import encode_batches
from synthehr.model.corpus import Corpus, build_corpus
from synthehr.model.device import pick_device
from synthehr.model.generator import Generator
from synthehr.model.likelihood import timeline_losses
from synthehr.progress import track
from synthehr.run.folder import Run
from synthehr.storage import atomic_file

_MAX_ATTACKED_PATIENTS = 3_000  # of a split
_MAX_ATTACKED_STEPS = 256  # of each patient. More would sharpen the attack, and take longer to score.


def _losses(model: Generator, reference: Generator, corpus: Corpus) -> pl.DataFrame:
    """Return the mean loss of each patient under both models."""
    everyone = np.arange(len(corpus))
    windows = max(1, _MAX_ATTACKED_STEPS // model.config.context)
    losses, steps = timeline_losses(model, corpus, everyone, windows)
    reference_losses, _ = timeline_losses(reference, corpus, everyone, windows)
    subjects = corpus.records["id"]
    return pl.DataFrame({"subject_id": subjects, "loss": losses, "reference": reference_losses, "events": steps})


def score_attacked_patients(run: Run, device: str = "auto") -> None:
    """Write `run.attack_losses` for a fixed random choice of members and non-members, and delete the reference."""
    checkpoint = load_checkpoint(run.model, pick_device(device))
    model = checkpoint.model
    reference = copy.deepcopy(model)
    reference.load_state_dict(load_file(run.reference_weights))

    real = run.cohort()
    samples = [real.split(split).sample(_MAX_ATTACKED_PATIENTS) for split in (TRAIN, HELD_OUT)]
    tables = []
    with track("Scoring patients, to attack the weights", sum(map(len, samples))) as update:
        for sample in samples:
            for timelines in encode_batches(sample.batches(), checkpoint.tokenizer):
                tables.append(_losses(model, reference, build_corpus(timelines, model.vocab)))
                update(sum(table.height for table in tables))
    with atomic_file(run.attack_losses) as file:
        pl.concat(tables).write_parquet(file)
    run.reference_weights.unlink()

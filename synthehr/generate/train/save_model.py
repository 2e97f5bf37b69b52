"""Write a finished generator into its run, with the losses that the audit's attack on the weights needs."""

import shutil
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl
import torch

from synthehr.cohort.read import HELD_OUT, TRAIN
from synthehr.generate.pack import read_pack
from synthehr.generate.prepare.external_inputs import ExternalInputs
from synthehr.generate.prepare.real_data import screen_identifiers
from synthehr.generate.train.corpora import MAX_ATTACKED_PATIENTS
from synthehr.generate.train.train_and_calibrate import FittedGenerator
from synthehr.model.corpus import Corpus, open_corpus
from synthehr.model.likelihood import timeline_losses
from synthehr.run.folder import Run
from synthehr.run.manifest import ModelEntry
from synthehr.storage import atomic_folder

_MAX_ATTACKED_STEPS = 256  # of each patient. More would sharpen the attack, and take longer to score.


def _attack_losses(fitted: FittedGenerator, corpus: Corpus) -> pl.DataFrame:
    """Return the mean loss of a fixed random choice of patients, under the final model and under the reference."""
    model = fitted.checkpoint.model
    chosen = np.sort(np.random.default_rng(0).permutation(len(corpus))[:MAX_ATTACKED_PATIENTS])
    windows = max(1, _MAX_ATTACKED_STEPS // model.config.context)
    losses, steps = timeline_losses(model, corpus, chosen, windows)
    reference_losses, _ = timeline_losses(fitted.reference, corpus, chosen, windows)
    subjects = corpus.records["id"][chosen]
    return pl.DataFrame({"subject_id": subjects, "loss": losses, "reference": reference_losses, "events": steps})


def save_model(run: Run, fitted: FittedGenerator, **manifest_entries: Any) -> None:
    """Write `run.model`, record it in the manifest with the other entries, and delete the training's folder."""
    with atomic_folder(run.model) as folder:
        model_id = fitted.checkpoint.save(folder)
        losses = [_attack_losses(fitted, open_corpus(run.training / split)) for split in (TRAIN, HELD_OUT)]
        pl.concat(losses).write_parquet(folder / "losses.parquet")
    run.record(model=ModelEntry(id=model_id, **asdict(fitted.result)), **manifest_entries)
    shutil.rmtree(run.training)


def adopt_pack(run: Run, device: torch.device) -> None:
    """Make the `--generator` pack the run's model, with no training. The data is still screened, for the audit."""
    run.record(screening=screen_identifiers(run))
    external = ExternalInputs(run)
    with atomic_folder(run.model) as folder:
        model_id = read_pack(external.base, device).save(folder)
    run.record(model=ModelEntry(id=model_id), sources=external.sources())

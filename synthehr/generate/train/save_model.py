"""Write a finished generator into its run."""

import shutil
from dataclasses import asdict
from typing import Any

import torch
from safetensors.torch import save

from synthehr.generate.pack import read_pack
from synthehr.generate.prepare.external_inputs import ExternalInputs
from synthehr.generate.prepare.real_data import screen_identifiers
from synthehr.generate.train.train_and_calibrate import FittedGenerator
from synthehr.run.folder import Run
from synthehr.run.manifest import ModelEntry
from synthehr.storage import atomic_folder


def save_model(run: Run, fitted: FittedGenerator, **manifest_entries: Any) -> None:
    """Write `run.model`, record it in the manifest with the other entries, and delete the training's folder."""
    with atomic_folder(run.model) as folder:
        model_id = fitted.checkpoint.save(folder)
        (folder / run.reference_weights.name).write_bytes(save(fitted.reference.state_dict()))
    run.record(model=ModelEntry(id=model_id, **asdict(fitted.result)), **manifest_entries)
    shutil.rmtree(run.training)


def adopt_pack(run: Run, device: torch.device) -> None:
    """Make the `--generator` pack the run's model, with no training. The data is still screened, for the audit."""
    run.record(screening=screen_identifiers(run))
    external = ExternalInputs(run)
    pack = read_pack(external.base, device)
    with atomic_folder(run.model) as folder:
        model_id = pack.save(folder)
    run.record(model=ModelEntry(id=model_id, cut_short_at=pack.cut_short_at), sources=external.sources())

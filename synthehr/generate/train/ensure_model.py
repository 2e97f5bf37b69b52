"""Make sure that a run has its model: start, resume or repeat a training, or do nothing."""

import logging
import shutil
import time
from pathlib import Path

import torch

from synthehr.errors import InputError
from synthehr.generate.prepare.resolve_options import asks_for_new_training, resolve_training, restore_codes_on_refusal
from synthehr.generate.prepare.retraining import begin_retraining
from synthehr.generate.settings import Training
from synthehr.generate.train.dp.dp_training import train_dp_model
from synthehr.generate.train.save_model import adopt_pack
from synthehr.generate.train.standard_training import train_model
from synthehr.generate.train.time_cap import TimeCap
from synthehr.model.device import all_reduce_max, on_rank_zero
from synthehr.run.folder import Run
from synthehr.run.shortfall import shortfall_notes

log = logging.getLogger(__name__)

_NOISY_ANSWERS = "noisy-answers"  # under private/, so that it outlives any one try at a DP training


def ensure_model(run: Run, training: Training, seed: int, device: torch.device, retrain: bool = False) -> None:
    """Train, or finish training, unless the run has its model. With `retrain`, replace that once a new one is done."""
    began = time.monotonic()
    manifest = run.manifest()
    answers_folder = run.private / _NOISY_ANSWERS
    # A model, or an unfinished training, is given up only for a finished one.
    if manifest.model:
        replaces_earlier_work = retrain
    else:
        replaces_earlier_work = run.training.exists() and asks_for_new_training(run, training)
    all_reduce_max(0)  # a barrier: every rank has looked at the run before the first one changes it

    if replaces_earlier_work:
        _train_replacement(run, training, seed, answers_folder, began, device)
        return
    on_rank_zero(lambda: resolve_training(run, training, seed))
    with restore_codes_on_refusal(run, manifest.options):
        _finish_training(run, answers_folder, began, device)


def _train_replacement(
    run: Run, training: Training, seed: int, answers_folder: Path, began: float, device: torch.device
) -> None:
    """Train a new model in `run.retraining`, and swap it in. A try that is refused before it trains is deleted."""
    try:
        on_rank_zero(lambda: begin_retraining(run, training, seed))
        _finish_training(run.retraining, answers_folder, began, device)
    except InputError:
        if not run.retraining.training.exists():
            shutil.rmtree(run.retraining.path, ignore_errors=True)
        raise
    on_rank_zero(run.swap_in_retrained)


def _finish_training(run: Run, answers_folder: Path, began: float, device: torch.device) -> None:
    """Make the model that the run's manifest asks for, unless the run has it. `began` is when the command did."""
    manifest = run.manifest()
    if manifest.demo:
        log.warning("This run uses the built-in simulated hospital, so its output is a demo. Pass --data for your own.")
    if manifest.model:
        return
    entry = manifest.training
    assert entry  # `resolve_training` has written it
    if run.training.exists():
        log.info("Resuming the unfinished training.")
    if entry.options.generator:
        on_rank_zero(lambda: adopt_pack(run, device))
    elif entry.options.epsilon is not None:
        train_dp_model(run, entry, answers_folder, device)
    else:
        train_model(run, entry, TimeCap(entry.options.train_minutes, began), device)
    for note in shortfall_notes(run.manifest().cut_short_at):
        log.warning(note)

"""Make sure that a run has its model."""

import logging
import shutil
from pathlib import Path

import torch

from synthehr.errors import InputError
from synthehr.generate.prepare.resolve_options import asks_for_new_training, resolve_training, restore_codes_on_refusal
from synthehr.generate.prepare.retraining import begin_retraining
from synthehr.generate.settings import Training
from synthehr.generate.train.dp.budget import train_privately
from synthehr.generate.train.standard_training import _adopt, _keep, _train
from synthehr.model.device import all_reduce_max, on_rank_zero
from synthehr.run.folder import Run

log = logging.getLogger(__name__)
_NOISY_ANSWERS = "noisy-answers"  # under private/


def _finish_training(run: Run, answers: Path, device: torch.device) -> None:
    """Train the model that the run's manifest asks for, unless the run has it."""
    manifest = run.manifest()
    if manifest.demo:
        log.warning("This run uses the built-in simulated hospital, so its output is a demo. Pass --data for your own.")
    if manifest.model:
        return
    entry = manifest.training
    assert entry  # `settle` has written it
    if run.training.exists():
        log.info("Resuming the unfinished training.")
    if entry.options.generator:
        on_rank_zero(lambda: _adopt(run, device))
    elif entry.options.epsilon is not None:
        trained, reference, fitted, privacy = train_privately(run, entry, answers, device)
        _keep(run, trained, reference, fitted, privacy=privacy)
    else:
        _train(run, entry, device)


def _train_beside(run: Run, training: Training, seed: int, answers: Path, device: torch.device) -> None:
    """Train in `run.retraining`, and swap the result in. If the options are refused, nothing is left of the try."""
    try:
        on_rank_zero(lambda: begin_retraining(run, training, seed))
        _finish_training(run.retraining, answers, device)
    except InputError:
        if not run.retraining.training.exists():
            shutil.rmtree(run.retraining.path, ignore_errors=True)
        raise
    on_rank_zero(run.swap_in_retrained)


def ensure_model(run: Run, training: Training, seed: int, device: torch.device, retrain: bool = False) -> None:
    """Train, or finish training, unless the run has its model. With `retrain`, replace that once a new one is done."""
    before = run.manifest()
    answers = run.private / _NOISY_ANSWERS
    # A model, or an unfinished training, is given up only for a finished one.
    beside = retrain if before.model else run.training.exists() and asks_for_new_training(run, training)
    all_reduce_max(0)  # every rank has looked at the run before the first one changes it
    if beside:
        _train_beside(run, training, seed, answers, device)
        return
    on_rank_zero(lambda: resolve_training(run, training, seed))
    with restore_codes_on_refusal(run, before.options):
        _finish_training(run, answers, device)

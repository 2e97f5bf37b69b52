"""Fit a generator to corpora in two phases: train it to predict the next event, then calibrate its samples."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.cells import cell_shares, cells_of
from synthehr.generate.train.calibration import calibrate, calibration_seconds
from synthehr.generate.train.early_stopping import early_stopping_limits
from synthehr.generate.train.moments import TargetMoments, measure_moments
from synthehr.generate.train.next_event import LEARNING_RATE, pretrain
from synthehr.model.corpus import Corpus
from synthehr.model.device import on_rank_zero
from synthehr.model.generator import Generator
from synthehr.model.likelihood import MemorisationWatch
from synthehr.model.training.schedule import TrainResult
from synthehr.timeline.tokenizer import Tokenizer

# In the folder of an unfinished training:
RESUME_FILE = "checkpoint.safetensors"  # the optimiser's state
REFERENCE_FILE = "reference.safetensors"  # the weights at the first check

# For a warm start. The full rate would undo what the model has learned from other patients.
_WARM_START_LEARNING_RATE = LEARNING_RATE / 6


@dataclass(frozen=True)
class TrainingData:
    train: Corpus
    person: np.ndarray  # the person id of each timeline in `train`
    tuning: Corpus
    mixed: Corpus | None = None  # `train` together with synthetic patients

    @property
    def all_training(self) -> Corpus:
        """All that the weights are fitted to, real and synthetic."""
        return self.mixed or self.train


class FittedGenerator(NamedTuple):
    checkpoint: Checkpoint
    reference: Generator  # the model early in its training; the audit's attack on the weights compares losses with it
    result: TrainResult


def calibrate_trained(
    checkpoint: Checkpoint, result: TrainResult, target_moments: Callable[[], TargetMoments], seconds: float
) -> tuple[Checkpoint, TrainResult]:
    """Calibrate the checkpoint's trained model within `seconds`, if there are any, and add the time to `result`.

    `target_moments` is called only on the first rank, which alone ends up with the biases.
    """
    checkpoint.model.eval()
    began = time.monotonic()
    if seconds:
        on_rank_zero(lambda: calibrate(checkpoint, target_moments(), began + seconds))
    result = replace(result, seconds=result.seconds + time.monotonic() - began)
    return replace(checkpoint, cut_short_at=result.cut_short_at), result


def fit_generator(
    model: Generator,
    tokenizer: Tokenizer,
    data: TrainingData,
    seconds: float,
    seed: int,
    *,
    shared: bool = False,
    continued: bool = False,
    work: Path | None = None,
) -> FittedGenerator:
    """Train and calibrate `model` in place, without differential privacy, and within `seconds`.

    `shared` says that the weights will leave the site, so training stops sooner. `continued` says that the model is a
    warm start, so it learns more slowly. An interrupted training resumes from the files in `work`, if that is given.
    """
    limits = early_stopping_limits(len(data.train), len(data.tuning), shared)
    reference_file = work / REFERENCE_FILE if work else None
    resume_file = work / RESUME_FILE if work else None
    watch = MemorisationWatch(model, data.train, data.tuning, reference_file, limits.gain_auc)
    learning_rate = _WARM_START_LEARNING_RATE if continued else LEARNING_RATE

    reserved = calibration_seconds(seconds)
    train_seconds = seconds - reserved if seconds < math.inf else seconds
    result = pretrain(model, data.all_training, watch, train_seconds, limits.epochs, seed, resume_file, learning_rate)

    def target_moments() -> TargetMoments:
        return measure_moments(data.train, data.person, model.vocab, data.mixed, tokenizer.min_people)

    cells = cell_shares(cells_of(data.train, model.vocab), data.person, tokenizer.min_people)
    checkpoint = Checkpoint(model, tokenizer, len(data.train), cells)
    time_left = max(seconds - result.seconds, reserved / 2) if reserved else 0
    checkpoint, result = calibrate_trained(checkpoint, result, target_moments, time_left)
    return FittedGenerator(checkpoint, watch.reference, result)

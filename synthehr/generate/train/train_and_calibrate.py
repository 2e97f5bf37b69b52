"""Fit a generator to a training's corpora: descend on the likelihood, then tilt its samples to the data's moments."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.cells import cell_shares, cells_of
from synthehr.generate.train.calibration import tilt, tilting_minutes
from synthehr.generate.train.moments import moments_of
from synthehr.generate.train.next_event import MAX_EPOCHS, pretrain
from synthehr.model.corpus import Corpus
from synthehr.model.device import on_rank_zero
from synthehr.model.generator import Generator
from synthehr.model.likelihood import MAX_GAIN_AUC, MAX_SHARED_GAIN_AUC, MemorisationWatch
from synthehr.model.optimise import TrainConfig, TrainResult
from synthehr.timeline.tokenizer import Tokenizer

_PATIENTS_AN_EPOCH, _PATIENTS_A_SHARED_EPOCH = 400, 600
_CONTINUED_RATE = TrainConfig.learning_rate / 4  # the full rate would undo what the model knows from other patients


@dataclass(frozen=True)
class TrainingData:
    train: Corpus
    person: np.ndarray  # of each timeline of `train`
    tuning: Corpus
    mixed: Corpus | None = None  # `train` together with synthetic patients


def restraint(train: int, tuning: int, shared: bool) -> tuple[float, float]:
    """Return the most epochs, and `MemorisationWatch`'s limit. Both are lower for weights that are to be `shared`.

    Few patients show as members after a few passes over them, so the epochs do most of the work. The watch is noisy
    and is asked a dozen times, so under three standard errors it ends sound trainings at their start.
    """
    if not shared:
        return float(np.clip(train / _PATIENTS_AN_EPOCH, 5, MAX_EPOCHS)), MAX_GAIN_AUC
    epochs = float(np.clip(train / _PATIENTS_A_SHARED_EPOCH, 1, MAX_EPOCHS))
    return epochs, max(MAX_SHARED_GAIN_AUC, 0.5 + 3 / np.sqrt(6 * min(tuning, 500)))


def fit_generator(
    model: Generator,
    tokenizer: Tokenizer,
    material: TrainingData,
    minutes: float,
    seed: int,
    *,
    shared: bool = False,
    continued: bool = False,
    work: Path | None = None,
) -> tuple[Checkpoint, Generator, TrainResult]:
    """Return the generator, an early checkpoint of it, and how it went. Training resumes from the files in `work`."""
    train, tuning, tilting = material.train, material.tuning, tilting_minutes(minutes)
    everyone, (epochs, limit) = material.mixed or train, restraint(len(train), len(tuning), shared)
    watch = MemorisationWatch(model, train, tuning, work and work / "reference.safetensors", limit)
    checkpoint, rate = (
        work and work / "checkpoint.safetensors",
        _CONTINUED_RATE if continued else TrainConfig.learning_rate,
    )
    fitted = pretrain(model, everyone, watch, minutes - tilting, epochs, seed, checkpoint, rate)
    began = time.monotonic()
    cells = cell_shares(cells_of(train, model.vocab), material.person, tokenizer.min_people)
    trained = Checkpoint(model.eval(), tokenizer, len(train), cells)

    def match_moments() -> None:
        moments = moments_of(train, material.person, model.vocab, material.mixed, tokenizer.min_people)
        tilt(trained, moments, began + 60 * tilting)

    if tilting:
        on_rank_zero(match_moments)
    return trained, watch.reference, replace(fitted, seconds=fitted.seconds + time.monotonic() - began)

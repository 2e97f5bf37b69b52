"""How well a generator predicts given timelines, and whether it favours those that it was trained on."""

import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save

from synthehr.model.corpus import Corpus
from synthehr.model.device import mixed_precision, rank
from synthehr.model.generator import Generator
from synthehr.model.training.optimise import ValidationScore
from synthehr.model.windows import read_windows, tile_timelines
from synthehr.stats.auc import auc_of_groups, chance_error
from synthehr.storage import atomic_file
from synthehr.timeline.tokens import positions_within_runs

# The highest AUC with which a patient's gain, the fall in their loss, may tell members from others. Weights show far
# more than samples do, so weights that are to be shared need the stricter limit.
MAX_GAIN_AUC = 0.8
MAX_SHARED_GAIN_AUC = 0.53

# The most code logits, steps times clusters, in one batch. On a CPU, larger arrays cost page faults at every step.
_MAX_CPU_LOGITS = 3_100_000
_MAX_GPU_LOGITS = 64 * _MAX_CPU_LOGITS
_SCORING_STEPS_PER_BATCH = {"cpu": 4096, "cuda": 2**16}

# How much of each corpus `MemorisationWatch` scores. More makes its AUC less noisy, and takes time from training.
_WATCHED_STEPS = 64_000
_MIN_WATCHED_TIMELINES = 500
_MIN_WINDOWS_PER_TIMELINE = 2


class TimelineLosses(NamedTuple):
    """[timelines] each."""

    mean_loss: np.ndarray  # in nats for each step
    steps: np.ndarray  # that the mean is taken over


def windows_per_batch(model: Generator, steps: int) -> int:
    """Return how many full windows make a batch of about `steps` steps, or fewer if the vocabulary is large."""
    max_logits = _MAX_GPU_LOGITS if model.device.type == "cuda" else _MAX_CPU_LOGITS
    steps_that_fit = min(steps, max_logits // model.vocab.clusters.count)
    return max(1, steps_that_fit // model.config.context)


@torch.no_grad()
def timeline_losses(model: Generator, corpus: Corpus, timelines: np.ndarray, max_windows: int) -> TimelineLosses:
    """Return the mean loss of each of these timelines, over at most `max_windows` evenly spread windows of it."""
    starts, stops, owner = _evenly_spread_windows(corpus, timelines, model.config.context, max_windows)
    drop_controls = np.zeros(len(starts), bool)
    batch_size = windows_per_batch(model, _SCORING_STEPS_PER_BATCH[model.device.type])
    window_losses = []
    for first in range(0, len(starts), batch_size):
        batch = slice(first, first + batch_size)
        windows = read_windows(corpus, starts[batch], stops[batch], drop_controls[batch], model.vocab, model.device)
        with mixed_precision(model.device):
            window_losses.append(model(windows).sum((1, 2)))
    total_loss = np.bincount(owner, weights=torch.cat(window_losses).cpu().numpy())
    steps = np.bincount(owner, weights=stops - starts)
    return TimelineLosses(total_loss / steps, steps)


def _evenly_spread_windows(
    corpus: Corpus, timelines: np.ndarray, size: int, max_windows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Do as `tile_timelines` does, but keep at most `max_windows` windows of each timeline, evenly spaced."""
    starts, stops, owner = tile_timelines(corpus, timelines, size)
    window_counts = np.bincount(owner)
    # Of n windows, the i-th is kept if i * max_windows / n has reached a new whole number.
    kept = (positions_within_runs(window_counts) * max_windows) % window_counts[owner] < max_windows
    return starts[kept], stops[kept], owner[kept]


class MemorisationWatch:
    """Validates a generator during training, and detects memorisation with a membership attack on its loss.

    Pass it to `fit` as `validate`. The first call keeps the model as the `reference`, and saves it at `path` for a
    resumed training. A patient's gain is how far their loss has fallen since then, which allows for some records being
    easier to predict than others. The model is memorising if gains tell training patients (members) from tuning
    patients with an AUC above `limit`, and more than one standard error above chance.
    """

    def __init__(
        self, model: Generator, train: Corpus, tuning: Corpus, path: Path | None = None, limit: float = MAX_GAIN_AUC
    ) -> None:
        self.model = model
        self.train = train
        self.tuning = tuning
        self.path = path
        self.limit = limit
        self.gain_auc = 0.5  # at the latest call
        self.reference = copy.deepcopy(model).eval()
        self.reference_losses: tuple[TimelineLosses, TimelineLosses] | None = None
        if path and path.exists():
            self.reference.load_state_dict(load_file(path))
            self.reference_losses = self._watched_losses(self.reference)

    def __call__(self) -> ValidationScore:
        """Return the model's loss on tuning patients, and whether it is memorising."""
        members, others = self._watched_losses(self.model)
        if not (np.isfinite(members.mean_loss).all() and np.isfinite(others.mean_loss).all()):
            return ValidationScore(np.nan)  # such a model has no gains, and must not become the reference
        if self.reference_losses is None:
            self.reference_losses = (members, others)
            self._keep_as_reference()

        members_at_first, others_at_first = self.reference_losses
        member_gains = members_at_first.mean_loss - members.mean_loss
        other_gains = others_at_first.mean_loss - others.mean_loss
        self.gain_auc = auc_of_groups(member_gains, other_gains)
        threshold = max(self.limit, 0.5 + chance_error(len(member_gains), len(other_gains)))
        tuning_loss = float(np.average(others.mean_loss, weights=others.steps))
        return ValidationScore(tuning_loss, memorising=bool(self.gain_auc > threshold))

    def _watched_losses(self, model: Generator) -> tuple[TimelineLosses, TimelineLosses]:
        """Score a random sample of the training timelines and one of the tuning timelines, the same at every call."""
        windows = _WATCHED_STEPS // model.config.context
        wanted_timelines = max(windows // _MIN_WINDOWS_PER_TIMELINE, _MIN_WATCHED_TIMELINES)
        count = min(len(self.tuning), wanted_timelines)
        max_windows = max(_MIN_WINDOWS_PER_TIMELINE, windows // count)

        def score_sample(corpus: Corpus) -> TimelineLosses:
            sample = np.random.default_rng(0).permutation(len(corpus))[:count]
            return timeline_losses(model, corpus, sample, max_windows)

        return score_sample(self.train), score_sample(self.tuning)

    def _keep_as_reference(self) -> None:
        """Copy the model's current weights into `reference`, and have the first rank save them."""
        self.reference.load_state_dict(self.model.state_dict())
        if self.path and rank() == 0:
            with atomic_file(self.path) as partial:
                partial.write_bytes(save(self.reference.state_dict()))

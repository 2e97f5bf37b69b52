"""How well a generator predicts given timelines, and whether it favours those it was trained on."""

import copy
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save

from synthehr.model.corpus import Corpus
from synthehr.model.device import mixed_precision, rank
from synthehr.model.generator import Generator
from synthehr.model.optimise import ValidationScore
from synthehr.model.windows import read_windows, tile_timelines
from synthehr.storage import atomic_file

# How well gains may tell members from others. Weights show far more than samples do, so weights that are to be
# shared need the stricter limit.
MAX_GAIN_AUC, MAX_SHARED_GAIN_AUC = 0.8, 0.53
_MAX_LOGITS = 3_100_000  # steps times codes in one batch on a CPU; larger arrays cost page faults at every step
_WATCHED_STEPS = 64_000


def windows_per_batch(model: Generator, steps: int) -> int:
    most = _MAX_LOGITS * (64 if model.device.type == "cuda" else 1)
    return max(1, min(steps, most // model.vocab.codes) // model.config.context)


@torch.no_grad()
def timeline_losses(
    model: Generator, corpus: Corpus, timelines: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each timeline's mean loss, and the steps it is taken over: at most `most` evenly spread windows."""
    starts, stops, owner = tile_timelines(corpus, timelines, model.config.context)
    counts = np.bincount(owner)
    nth = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    starts, stops, owner = (array[nth * most % counts[owner] < most] for array in (starts, stops, owner))
    losses, size = [], windows_per_batch(model, 4096 if model.device.type == "cpu" else 2**16)
    for first in range(0, len(starts), size):
        part = slice(first, first + size)
        windows = read_windows(corpus, starts[part], stops[part], starts[part] < 0, model.vocab, model.device)
        with mixed_precision(model.device):
            losses.append(model(windows).sum((1, 2)))
    steps = np.bincount(owner, stops - starts)
    return np.bincount(owner, torch.cat(losses).cpu().numpy()) / steps, steps


class MemorisationWatch:
    """Scores checkpoints on tuning patients, and notices when members have gained more than they have.

    Gains are measured from the first checkpoint, the `reference`, which is kept at `path` for a resumed training.
    """

    def __init__(
        self, model: Generator, train: Corpus, tuning: Corpus, path: Path | None = None, limit: float = MAX_GAIN_AUC
    ) -> None:
        self.model, self.corpora, self.path = model, (train, tuning), path
        self.reference = copy.deepcopy(model).eval()
        self.reference_losses: list[np.ndarray] = []
        self.limit, self.gain_auc = limit, 0.5
        if path and path.exists():
            self.reference.load_state_dict(load_file(path))
            self.reference_losses = [losses for losses, _ in self._losses(self.reference)]

    def _losses(self, model: Generator) -> list[tuple[np.ndarray, np.ndarray]]:
        windows = _WATCHED_STEPS // model.config.context
        count = min(len(self.corpora[1]), max(windows // 2, 500))
        chosen = (np.random.default_rng(0).permutation(len(corpus))[:count] for corpus in self.corpora)
        most = max(2, windows // count)
        return [timeline_losses(model, corpus, some, most) for corpus, some in zip(self.corpora, chosen, strict=True)]

    def __call__(self) -> ValidationScore:
        (inside, _), (outside, steps) = self._losses(self.model)
        if not np.isfinite(np.concatenate([inside, outside])).all():  # no gain could be measured from, or to, this
            return ValidationScore(np.nan)
        if not self.reference_losses:
            self.reference_losses = [inside, outside]
            self.reference.load_state_dict(self.model.state_dict())
            if self.path and rank() == 0:
                with atomic_file(self.path) as partial:
                    partial.write_bytes(save(self.reference.state_dict()))
        members, others = self.reference_losses[0] - inside, self.reference_losses[1] - outside
        self.gain_auc = float(np.sign(members[:, None] - others).mean() + 1) / 2
        noise = np.sqrt((1 / len(members) + 1 / len(others)) / 12)
        return ValidationScore(
            float(np.average(outside, weights=steps)), bool(self.gain_auc > max(self.limit, 0.5 + noise))
        )

"""Fit a generator to token arrays: its size, its batches and its budget."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from synthehr.model.corpus import Corpus
from synthehr.model.cuda_graphs import capture_graph
from synthehr.model.device import mixed_precision, world_size
from synthehr.model.generator import Generator
from synthehr.model.likelihood import windows_per_batch
from synthehr.model.optimise import TrainConfig, TrainResult, ValidationScore, fit
from synthehr.model.windows import Windows, read_windows

HIDDEN_SHARE = 0.15  # of the windows are read without hindsight, as prediction reads them
MAX_EPOCHS = 12


def _gradients(model: Generator) -> Callable[[Windows], object]:
    """Return a function that sets the gradients from one batch. All batches must have one shape."""
    network = DistributedDataParallel(model, broadcast_buffers=False) if world_size() > 1 else model
    graph: list[tuple[Windows, Callable[[], list[torch.Tensor | None]]]] = []

    def eager(windows: Windows) -> list[torch.Tensor | None]:
        model.zero_grad()
        with mixed_precision(model.device):
            loss = network(windows).sum(-1).mean()
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    def replayed(windows: Windows) -> None:
        if not graph:
            graph.append((windows, capture_graph(lambda: eager(windows), lambda: eager(windows))))
        inputs, replay = graph[0]
        tree_map(torch.Tensor.copy_, inputs, windows)
        for parameter, gradient in zip(model.parameters(), replay(), strict=True):
            parameter.grad = gradient

    return replayed if model.device.type == "cuda" and world_size() == 1 else eager


def pretrain(
    model: Generator,
    train: Corpus,
    validate: Callable[[], ValidationScore],
    minutes: float,
    epochs: float = MAX_EPOCHS,
    seed: int = 0,
    checkpoint: Path | None = None,
    rate: float = TrainConfig.learning_rate,
) -> TrainResult:
    """Train on packed windows from anywhere in the corpus, for at most `minutes` and `epochs`."""
    device, total = model.device, int(train.offsets[-1])
    size = min(model.config.context, total)
    count = windows_per_batch(model, int(np.clip(total // 256, 2048, 4096 if device.type == "cpu" else 16384)))
    gradients = _gradients(model)

    def backward(rng: np.random.Generator) -> None:
        starts, hide = rng.integers(total - size + 1, size=count), rng.random(count) < HIDDEN_SHARE
        gradients(read_windows(train, starts, starts + size, hide, model.vocab, device))

    steps = max(1, int(epochs * total / (count * size * world_size())))
    # A rare code's vectors would learn its few patients by heart, so the smaller the data, the faster tables forget.
    budget = TrainConfig(
        steps, 60 * minutes, learning_rate=rate, embedding_weight_decay=min(60_000 / total, 0.15), seed=seed
    )
    return fit(model, backward, validate, budget, checkpoint)

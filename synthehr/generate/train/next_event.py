"""Train a generator by maximum likelihood to predict each next event, on windows drawn from a corpus."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from synthehr.model.corpus import Corpus
from synthehr.model.cuda_graphs import capture_graph
from synthehr.model.device import mixed_precision, world_size
from synthehr.model.generator import Generator
from synthehr.model.likelihood import windows_per_batch
from synthehr.model.training.optimise import ValidationScore, fit
from synthehr.model.training.schedule import TrainConfig, TrainResult
from synthehr.model.windows import Windows, read_windows
from synthehr.torch_internals import tree_map

MAX_EPOCHS = 12
LEARNING_RATE = 0.012

# The share of windows that are read without their control tokens, as prediction reads them. More would help
# prediction, and leave fewer windows to teach what the control tokens mean.
CONDITION_DROPOUT = 0.15

# Small batches give more updates, and large ones use a GPU better. There they are sized for this many updates an epoch.
_BATCH_STEPS = 2048
_UPDATES_PER_EPOCH_ON_GPU = 256
_MAX_BATCH_STEPS_ON_GPU = 16384

# A rare code's vectors would memorise its few patients, so the weight decay of embeddings is
# _EMBEDDING_DECAY_STEPS / (steps in the corpus), up to a cap. More decay would also blur the common codes.
_EMBEDDING_DECAY_STEPS = 60_000
_MAX_EMBEDDING_DECAY = 0.15

_Gradients = list[torch.Tensor | None]  # one for each parameter


class _GraphedBackward:
    """Sets a model's gradients by replaying `backward` as a CUDA graph, which is captured on the first batch."""

    def __init__(self, model: Generator, backward: Callable[[Windows], _Gradients]) -> None:
        self._model = model
        self._backward = backward
        self._graph: tuple[Windows, Callable[[], _Gradients]] | None = None  # the tensors it reads, and its replay

    def __call__(self, windows: Windows) -> None:
        if self._graph is None:
            first_batch = partial(self._backward, windows)
            self._graph = (windows, capture_graph(first_batch, first_batch))
        inputs, replay = self._graph
        tree_map(torch.Tensor.copy_, inputs, windows)
        for parameter, gradient in zip(self._model.parameters(), replay(), strict=True):
            parameter.grad = gradient


def _gradient_setter(model: Generator) -> Callable[[Windows], object]:
    """Return a function that sets the model's gradients from one batch. All batches must have the same shape."""
    network = DistributedDataParallel(model, broadcast_buffers=False) if world_size() > 1 else model

    def backward(windows: Windows) -> _Gradients:
        model.zero_grad()
        with mixed_precision(model.device):
            loss = network(windows).sum(-1).mean()
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    if model.device.type == "cuda" and world_size() == 1:
        return _GraphedBackward(model, backward)
    return backward


def _batch_windows(model: Generator, corpus_steps: int) -> int:
    """Return the number of windows in each rank's batch."""
    if model.device.type == "cpu":
        return windows_per_batch(model, _BATCH_STEPS)
    batch_steps = np.clip(corpus_steps // _UPDATES_PER_EPOCH_ON_GPU, _BATCH_STEPS, _MAX_BATCH_STEPS_ON_GPU)
    return windows_per_batch(model, int(batch_steps))


def pretrain(
    model: Generator,
    train: Corpus,
    validate: Callable[[], ValidationScore],
    seconds: float = math.inf,
    epochs: float = MAX_EPOCHS,
    seed: int = 0,
    resume_file: Path | None = None,
    learning_rate: float = LEARNING_RATE,
) -> TrainResult:
    """Train until the tuning loss levels off, within `seconds` and `epochs`. Leave the best weights in `model`.

    A window starts at a random step of the corpus, and may span several timelines. The optimiser's state is saved to
    `resume_file` as training goes, and is loaded from it if it exists.
    """
    corpus_steps = int(train.offsets[-1])
    window_steps = min(model.config.context, corpus_steps)
    batch_windows = _batch_windows(model, corpus_steps)
    set_gradients = _gradient_setter(model)

    def backward(rng: np.random.Generator) -> None:
        starts = rng.integers(corpus_steps - window_steps + 1, size=batch_windows)
        drop_controls = rng.random(batch_windows) < CONDITION_DROPOUT
        set_gradients(read_windows(train, starts, starts + window_steps, drop_controls, model.vocab, model.device))

    steps_per_update = batch_windows * window_steps * world_size()
    config = TrainConfig(
        steps=max(1, int(epochs * corpus_steps / steps_per_update)),
        seconds=seconds,
        until_plateau=True,
        batch=steps_per_update,
        learning_rate=learning_rate,
        embedding_weight_decay=min(_EMBEDDING_DECAY_STEPS / corpus_steps, _MAX_EMBEDDING_DECAY),
        seed=seed,
    )
    return fit(model, backward, validate, config, resume_file)

"""Choose a generator's size, and turn a size into a `ModelConfig`."""

import math
from dataclasses import replace

import numpy as np
import torch

from synthehr.generate.train.next_event import MAX_EPOCHS
from synthehr.model.device import world_size
from synthehr.model.transformer import ModelConfig

# The published context is 2,048 tokens, which are about 1,024 events.
PUBLISHED_CONFIG = ModelConfig(layers=3, width=768, heads=12, context=1024, dropout=0.3)

# A larger model fits better, but only with the data to fill it and the time to train it. The default size is
# _BASE_SIZE for a corpus of _BASE_STEPS steps and a training of _BASE_MINUTES on a CPU.
_BASE_SIZE = 3
_BASE_STEPS = 1e6
_BASE_MINUTES = 10
_EXTRA_SIZES_ON_GPU = 4  # that a GPU trains in the same time
_DEFAULT_SIZE_RANGE = (2, 12)

_DROPOUT = 0.1
_CPU_STEPS_PER_MINUTE = 2_000_000  # roughly, on two cores

# Under DP, size 1 suits this many people, and each further size needs four times as many.
_DP_BASE_PEOPLE = 20_000
_DP_MAX_SIZE_ON_CPU = 2  # a gradient for each person is slow
_DP_MAX_SIZE_ON_GPU = 6


def config_of_size(size: int | str, dropout: float = 0.0) -> ModelConfig:
    """Return the config for `--size`: that many layers, about 32 × (size + 1) wide.

    The size may also be "published", whose config has its own dropout.
    """
    if size == "published":
        return PUBLISHED_CONFIG
    layers = int(size)
    head_width = 32 if layers < 7 else 64
    heads = 32 * (layers + 1) // head_width
    context = 64 if layers < 4 else 128
    expansion = 2 if layers < 4 else 4  # on a CPU, the further steps that this leaves time for gain more
    return ModelConfig(layers, heads * head_width, heads, context, dropout, expansion)


def default_size(steps: int, minutes: float | None, device: torch.device) -> int:
    """Return the largest size that a corpus of `steps` steps can fill and that the device can train in time.

    One more size needs twice the data, and four times the time or the ranks. Without a cap on the `minutes`, the size
    is that of _BASE_MINUTES, so that it does not depend on a CPU's speed.
    """
    minutes = minutes or _BASE_MINUTES
    by_data = _BASE_SIZE + np.log2(max(steps, 1) / _BASE_STEPS)
    by_time = _BASE_SIZE + np.log2(minutes * world_size() / _BASE_MINUTES) / 2
    if device.type == "cuda":
        by_time += _EXTRA_SIZES_ON_GPU
    return int(np.clip(round(min(by_data, by_time)), *_DEFAULT_SIZE_RANGE))


def default_dropout(steps: int, minutes: float | None, device: torch.device) -> float:
    """Return the dropout: none unless the epochs will run out before the time does, since it slows learning."""
    minutes = minutes or _BASE_MINUTES
    steps_per_epoch_in_time = _CPU_STEPS_PER_MINUTE * minutes * world_size() / MAX_EPOCHS
    finishes_every_epoch = device.type == "cuda" or steps < steps_per_epoch_in_time
    return _DROPOUT if finishes_every_epoch else 0.0


def default_dp_config(people: int, device: torch.device) -> ModelConfig:
    """Return the config for DP-SGD, given a noisy count of people.

    The noise in a gradient grows with the number of weights, so the model stays tiny unless there are many people.
    """
    max_size = _DP_MAX_SIZE_ON_GPU if device.type == "cuda" else _DP_MAX_SIZE_ON_CPU
    size = int(np.clip(1 + math.log(people / _DP_BASE_PEOPLE, 4), 1, max_size))
    return replace(config_of_size(size), context=32 if size == 1 else 64, expansion=4)

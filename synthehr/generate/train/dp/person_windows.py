"""Read a fixed number of windows from each person, so that one person gives one gradient at a bounded cost."""

import math

import numpy as np
import torch
from torch import Tensor

from synthehr.model.corpus import Corpus
from synthehr.model.generator import Generator
from synthehr.model.windows import Windows, read_windows, tile_timelines
from synthehr.privacy.accounting import secret_rng
from synthehr.timeline.tokens import run_starts
from synthehr.torch_internals import tree_map

# Windows for each person. More show more of a long record, and make every gradient slower. The least is one each from
# its start, its end and its middle.
_MIN_WINDOWS = 3
_MAX_WINDOWS = 8
# The share of people who are read without their control tokens. It is lower than in `next_event`, which leaves more of
# the noisy gradient to teach what the control tokens mean.
DP_CONDITION_DROPOUT = 0.1


def windows_per_person(typical_steps: float, context: int) -> int:
    """Return how many windows to read of each person: enough to cover a typical record, within limits."""
    return int(np.clip(math.ceil(typical_steps / context), _MIN_WINDOWS, _MAX_WINDOWS))


def _choose_tiles(tiles: np.ndarray, windows: int, offsets: np.ndarray) -> np.ndarray:
    """Return [people, windows]: the first tile of each timeline, its last, and evenly spaced ones between them.

    A tile is one of the consecutive windows that cover a timeline. `tiles` is [people, 1], how many each timeline has.
    `offsets` is [people, 1] uniform draws, which make the inner tiles a systematic sample.
    """
    inner_windows = windows - 2
    inner_tiles = (tiles - 2).clip(min=0)
    inner = 1 + (np.arange(inner_windows) + offsets) / inner_windows * inner_tiles
    first = np.zeros_like(tiles)
    last = tiles - 1
    return np.hstack([first, last, inner.astype(int)]).clip(max=last)


def _window_weights(tiles: np.ndarray, windows: int) -> np.ndarray:
    """Return [people, windows] weights for the tiles that `_choose_tiles` picks.

    Each is weighted by the inverse of its chance of being drawn, so the weighted loss estimates the whole timeline's.
    A window that only repeats the first or the last tile of a short timeline gets 0. Each person's weights are then
    scaled to a root mean square of 1.
    """
    inner_windows = windows - 2
    inner_tiles = (tiles - 2).clip(min=0)
    first = np.ones(tiles.shape)
    last = np.where(tiles > 1, 1.0, 0.0)
    inner = np.tile(inner_tiles / inner_windows, inner_windows)
    weights = np.hstack([first, last, inner])
    weights /= np.sqrt((weights**2).mean(1, keepdims=True))
    weights[:, 0] = weights[:, 0].clip(min=1)  # the header is worth learning, however long the record
    return weights


class PersonWindows:
    """Draws `windows` windows from any person of a corpus. People are numbered from 0, in the order of their ids.

    `person` has an id for each timeline of the corpus. The draws are secret: no seed repeats them.
    """

    def __init__(self, model: Generator, corpus: Corpus, person: np.ndarray, windows: int) -> None:
        self.model = model
        self.corpus = corpus
        self.windows = windows
        self.rng = secret_rng()
        _, person_number, self._timeline_counts = np.unique(person, return_inverse=True, return_counts=True)
        self._timelines_by_person = np.argsort(person_number, kind="stable")
        self._person_starts = run_starts(self._timeline_counts)

    def __len__(self) -> int:
        return len(self._timeline_counts)

    def draw(self, people: np.ndarray) -> tuple[Windows, Tensor]:
        """Return [people, windows, ...] from one random timeline of each person, and [people, windows] weights."""
        model = self.model
        nth_timeline = self.rng.integers(self._timeline_counts[people])
        timelines = self._timelines_by_person[self._person_starts[people] + nth_timeline]

        starts, stops, owner = tile_timelines(self.corpus, timelines, model.config.context)
        tile_counts = np.bincount(owner)
        first_tile = run_starts(tile_counts)[:, None]
        tiles = tile_counts[:, None]
        nth_tile = _choose_tiles(tiles, self.windows, self.rng.random((len(people), 1)))
        chosen = (first_tile + nth_tile).ravel()

        drop_controls = (self.rng.random(len(people)) < DP_CONDITION_DROPOUT).repeat(self.windows)
        windows = read_windows(self.corpus, starts[chosen], stops[chosen], drop_controls, model.vocab, model.device)
        by_person = tree_map(lambda tensor: tensor.unflatten(0, (len(people), self.windows)), windows)
        weights = torch.as_tensor(_window_weights(tiles, self.windows), dtype=torch.float32, device=model.device)
        return by_person, weights

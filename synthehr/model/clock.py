"""The time grids of `timeline.clock`, for tensors."""

import torch
from torch import Tensor

from synthehr.conventions import HOUR
from synthehr.timeline.clock import HOURLY_PHASE, PERIODS, SINCE_START


def seconds_to_next_boundary(clock: Tensor, start: Tensor, beat: Tensor) -> Tensor:
    """Return [..., grids]: the seconds until each grid's next point, always above zero."""
    origins = {SINCE_START: start, HOURLY_PHASE: beat}
    return torch.stack([period - (clock - origins.get(grid, 0)) % period for grid, period in enumerate(PERIODS)], -1)


def next_hourly_phase(beat: Tensor, clock: Tensor, arrival: Tensor) -> Tensor:
    return torch.where((arrival > clock) & ((arrival - clock) % HOUR == 0), arrival % HOUR, beat)

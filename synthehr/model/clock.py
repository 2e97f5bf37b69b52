"""The time resolutions of `timeline.clock`, for tensors. All times are in seconds."""

import torch
from torch import Tensor

from synthehr.conventions import HOUR
from synthehr.timeline.clock import HOURLY_PHASE, PERIODS, SINCE_START


def seconds_to_next_boundary(clock: Tensor, start: Tensor, hourly_phase: Tensor) -> Tensor:
    """Return [..., resolutions]: the wait from `clock` until the next whole unit of each time resolution.

    A wait is always above zero: from a clock that is on a boundary, it is a full unit. Days since the start are counted
    from the timeline's `start`, phased hours from `hourly_phase`, and all other units from the clock's zero.
    """
    origins = {SINCE_START: start, HOURLY_PHASE: hourly_phase}
    waits = [period - (clock - origins.get(resolution, 0)) % period for resolution, period in enumerate(PERIODS)]
    return torch.stack(waits, -1)


def next_hourly_phase(hourly_phase: Tensor, clock: Tensor, arrival: Tensor) -> Tensor:
    """Return the hourly phase after a gap from `clock` to `arrival`. Only a gap of whole hours changes it."""
    is_whole_hours = (arrival > clock) & ((arrival - clock) % HOUR == 0)
    return torch.where(is_whole_hours, arrival % HOUR, hourly_phase)

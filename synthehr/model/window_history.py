"""Carry a `CodeHistory` through every step of a batch of windows at once, as the sampler does one step at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from synthehr.model.windows import INPUTS, TARGETS, Windows
from synthehr.timeline.vocab_arrays import VocabArrays


class WindowMemory(NamedTuple):
    """The rare codes that each step may point at. The slots are those of the history's memory, and then the steps."""

    code: Tensor  # [windows, slots]
    seen_at: Tensor  # [windows, slots]
    is_held: Tensor  # [windows, steps, slots] as of this step, the slot is its timeline's latest event of a rare code


def timeline_masks(position: Tensor) -> tuple[Tensor, Tensor]:
    """Tell apart the timelines that share a window, from each step's `position` [windows, steps] in its timeline.

    Returns two masks. The first, [windows, steps, steps], marks for each step itself and the window's earlier steps of
    the same timeline. The second, [windows, steps, 1], marks the steps whose timeline began before the window.
    """
    index = torch.arange(position.shape[1], device=position.device)
    timeline_start = (index - position)[..., None]
    own_steps_so_far = (index >= timeline_start) & (index <= index[:, None])
    return own_steps_so_far, timeline_start < 0


def seconds_since_each_cluster(windows: Windows, vocab: VocabArrays[Tensor]) -> Tensor:
    """Return [windows, steps, clusters]: the time from each cluster's last event, up to this step, until the next step.

    It is infinite for a cluster that the timeline has not had.
    """
    current = windows.step_state.columns(INPUTS)
    next_clock = windows.step_state.clock[:, TARGETS, None].float()
    own_steps_so_far, began_before_window = timeline_masks(current.position)
    # Start from the events before the window. Then each event within it lowers the time of its own cluster.
    seen_at = windows.history.seen_at[:, None, : vocab.clusters.count]
    since_cluster = torch.where(began_before_window, next_clock, torch.inf) - seen_at
    since_step = torch.where(own_steps_so_far, next_clock - current.clock.float()[:, None], torch.inf)
    cluster_of_step = vocab.clusters.of_code[current.code][:, None].expand_as(since_step)
    return since_cluster.scatter_reduce_(2, cluster_of_step, since_step, "amin")


def memory_of_windows(windows: Windows, vocab: VocabArrays[Tensor]) -> WindowMemory:
    """Return each step's memory. Unlike the sampler's, it forgets nothing in the course of a window."""
    current = windows.step_state.columns(INPUTS)
    history = windows.history
    slots_before = history.memory.shape[1]
    code = torch.cat([history.memory, current.code], 1)
    seen_at = torch.cat([history.seen_at[:, vocab.clusters.count :], current.clock.float()], 1)

    own_steps_so_far, began_before_window = timeline_masks(current.position)
    is_own = torch.cat([began_before_window.expand(-1, -1, slots_before), own_steps_so_far], -1)
    # A slot is replaced from the first later step that has its code.
    step = torch.arange(current.code.shape[1], device=code.device)[:, None]
    step_of_slot = torch.arange(code.shape[1], device=code.device) - slots_before
    replaces = (current.code[..., None] == code[:, None]) & (step > step_of_slot)
    is_replaced = replaces.cumsum(1, dtype=torch.int16) > 0
    return WindowMemory(code, seen_at, is_own & ~is_replaced & vocab.clusters.is_rare[code][:, None])

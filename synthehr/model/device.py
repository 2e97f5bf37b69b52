"""Where a model runs, at what precision, and together with which other processes (ranks) under torchrun."""

import os
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import distributed

from synthehr.errors import InputError
from synthehr.torch_internals import cpu_has_bfloat16

_COLLECTIVE_TIMEOUT = timedelta(hours=12)  # the other ranks wait while the first one tokenizes


def pick_device(name: str = "auto") -> torch.device:
    """Return the device for "auto", "cpu" or "cuda". Under torchrun, each process selects the GPU of its local rank."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device must be auto, cpu or cuda, not `{name}`.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was asked for, but torch finds no GPU; use --device cpu.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    """Say whether the hardware multiplies in bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bfloat16()


def mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return a context that computes in bfloat16 where the hardware has it, and changes nothing elsewhere."""
    return torch.autocast(device.type, torch.bfloat16, enabled and has_bfloat16(device), cache_enabled=False)


def free_memory(device: torch.device) -> int:
    """Return the bytes that a batch may plan on: a GPU's free memory, or half of the machine's physical memory."""
    if device.type == "cuda":
        free, _total = torch.cuda.mem_get_info(device)
        return free
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def init_distributed(device: torch.device) -> None:
    """Join the process group, if torchrun started this process and it has not joined yet."""
    if distributed.is_torchelastic_launched() and not distributed.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)


def rank() -> int:
    """Return this process's number, which is 0 when it runs alone."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    """Return the number of processes, which is 1 when this one runs alone."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def _all_reduce(values: list[float], operation: "distributed.ReduceOp.RedOpType") -> list[float]:
    """Wait for every rank, and combine each of `values` with its counterparts on the other ranks."""
    if world_size() == 1:
        return values
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    shared = torch.tensor(values, dtype=torch.float64, device=device)
    distributed.all_reduce(shared, operation)
    return shared.tolist()


def all_reduce_max(value: float) -> float:
    """Wait for every rank, and return the largest of their values."""
    return _all_reduce([value], distributed.ReduceOp.MAX)[0]


def all_reduce_sum(*counts: int) -> list[int]:
    """Wait for every rank, and return each count's total over all of them."""
    return [int(total) for total in _all_reduce(list(counts), distributed.ReduceOp.SUM)]


def on_rank_zero(work: Callable[[], object]) -> None:
    """Do `work` on the first rank while the others wait."""
    if rank() == 0:
        work()
    all_reduce_max(0)  # a barrier

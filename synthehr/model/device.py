"""Where a model runs, at what precision, and with which other processes."""

import os
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import distributed

from synthehr.errors import InputError

_PATIENCE = timedelta(hours=12)  # the other ranks wait while the first one tokenizes


def pick_device(name: str = "auto") -> torch.device:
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
    return torch.cpu._is_avx512_bf16_supported()


def mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled and has_bfloat16(device), cache_enabled=False)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def init_distributed(device: torch.device) -> None:
    """Meet the other processes, if torchrun started this one."""
    if distributed.is_torchelastic_launched() and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def _reduced(values: list[float], operation: "distributed.ReduceOp.RedOpType") -> list[float]:
    if world_size() == 1:
        return values
    shared = torch.tensor(values, dtype=torch.float64, device="cuda" if distributed.get_backend() == "nccl" else "cpu")
    distributed.all_reduce(shared, operation)
    return shared.tolist()


def all_reduce_max(value: float) -> float:
    """Wait for every rank, and return the largest of their values."""
    return _reduced([value], distributed.ReduceOp.MAX)[0]


def all_reduce_sum(*counts: int) -> list[int]:
    return [int(total) for total in _reduced(list(counts), distributed.ReduceOp.SUM)]


def on_rank_zero(work: Callable[[], object]) -> None:
    """Do `work` on the first rank while the others wait."""
    if rank() == 0:
        work()
    all_reduce_max(0)

"""Every private interface of torch that synthehr uses, so that a new version of torch can break only this module.

None of these has a public equivalent in every version that synthehr supports.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map  # walk the tensors in nested tuples, lists and dicts

__all__ = ["add_each_", "cpu_has_bfloat16", "lerp_each_", "mark_dynamic", "tree_leaves", "tree_map"]


def add_each_(totals: Sequence[Tensor], addends: Sequence[Tensor]) -> None:
    """Add each addend to its total in place. On a GPU this is one kernel, not one for each tensor."""
    torch._foreach_add_(list(totals), list(addends))


def lerp_each_(tensors: Sequence[Tensor], targets: Sequence[Tensor], weight: float) -> None:
    """Move each tensor in place towards its target, by `weight` of the distance. On a GPU this is one kernel."""
    torch._foreach_lerp_(list(tensors), list(targets), weight)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Tell `torch.compile` that this axis will change size, so that one compilation serves every size."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def cpu_has_bfloat16() -> bool:
    """Say whether this CPU has the AVX-512 instructions that multiply in bfloat16, and torch is allowed to use them."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()

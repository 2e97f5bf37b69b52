"""The Muon optimiser (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` does the same, but always in bfloat16, which most laptops' CPUs can only emulate, and slowly.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from synthehr.model.device import has_bfloat16

_MOMENTUM = 0.95
# Each Newton-Schulz iteration maps a singular value s to a s + b s³ + c s⁵. Five bring all but the tiniest near 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MIN_NORM = 1e-7


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return `matrices` [count, rows, columns] with their singular values near 1. It is fastest if rows ≤ columns."""
    a, b, c = _COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=_MIN_NORM)
    if has_bfloat16(x.device):
        x = x.bfloat16()
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _wide(matrix: Tensor) -> Tensor:
    """Return the matrix, or a transposed view of it if it has more rows than columns."""
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Muon(torch.optim.Optimizer):
    """Updates two-dimensional parameters, with Nesterov momentum and decoupled weight decay."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every matrix that has a gradient. Those of one shape are orthogonalised together."""
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[_wide(matrix).shape].append(matrix)

            for matrices in by_shape.values():
                updates = orthogonalise(torch.stack([_wide(self._with_momentum(matrix)) for matrix in matrices]))
                for matrix, update in zip(matrices, updates, strict=True):
                    rows, columns = matrix.shape
                    scale = max(1, rows / columns) ** 0.5  # so that the size of a row's update is alike in all shapes
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    _wide(matrix).sub_(update, alpha=group["lr"] * scale)

    def _with_momentum(self, matrix: Tensor) -> Tensor:
        """Add the matrix's gradient to its running average, and return the direction of the update."""
        assert matrix.grad is not None
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        average = state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM)
        return matrix.grad.lerp(average, _MOMENTUM)

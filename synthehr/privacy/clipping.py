"""DP-SGD with the person as the unit (Abadi et al., 2016): clip each person's gradient, add them up, add noise."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from synthehr.privacy.accounting import Gaussian, secret_rng


def clip_factors(norms: Tensor, clip: float) -> Tensor:
    """Return what scales each gradient down to a norm of at most `clip`; zero for one that is not finite."""
    return torch.where(norms.isfinite(), clip / norms.clamp(min=clip), 0)


def clipped_sum(
    parameters: Sequence[Tensor], loss_of: Callable[[int], Tensor], people: np.ndarray, clip: float
) -> list[Tensor]:
    """Add up these people's gradients, each clipped as a whole. A plain loop, which suits any model."""
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for person in people.tolist():
        gradient = torch.autograd.grad(loss_of(person), parameters, materialize_grads=True)
        if factor := float(clip_factors(nn.utils.get_total_norm(gradient, foreach=True), clip)):
            torch._foreach_add_(totals, gradient, alpha=factor)
    return totals


class PrivateGradients:
    """Sets a model's gradients to one DP-SGD step's. Pass it to `fit` as `backward`, or call it before a step.

    `sum_of(people, clip)` adds up one clipped gradient for each of those people, numbered from 0. The noisy sum is
    divided by `batch`, which must not be derived from an exact count of people unless that count is public.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        sum_of: Callable[[np.ndarray, float], Sequence[Tensor]],
        people: int,
        mechanism: Gaussian,
        batch: float,
        clip: float = 1.0,
    ) -> None:
        self.parameters, self.sum_of, self.people = parameters, sum_of, people
        self.mechanism, self.batch, self.clip = mechanism, batch, clip
        self.steps, self._rng = 0, secret_rng()

    def __call__(self, _seeded: object = None) -> None:
        if self.steps >= self.mechanism.steps:
            raise RuntimeError("A step beyond those that the privacy budget covers.")
        self.steps += 1
        sampled = np.flatnonzero(self._rng.random(self.people) < self.mechanism.rate)  # may be empty: noise alone
        for parameter, total in zip(self.parameters, self.sum_of(sampled, self.clip), strict=True):
            noise = torch.as_tensor(self._rng.normal(0, self.mechanism.noise * self.clip, tuple(total.shape)))
            parameter.grad = ((total + noise.to(total.device)) / self.batch).to(parameter.dtype)

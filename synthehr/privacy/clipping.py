"""DP-SGD with the person as the unit (Abadi et al., 2016): clip each person's gradient, add them up, add noise."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from synthehr.privacy.accounting import SampledGaussian, secret_rng
from synthehr.torch_internals import add_each_


def clip_and_sum(gradients: Sequence[Tensor], clip: float) -> list[Tensor]:
    """Scale each person's gradient down to an L2 norm of at most `clip`, and add them up.

    `gradients` has one tensor for each parameter, shaped [people, *parameter's shape], for one person or more. The norm
    is taken over all parameters together. A person whose gradient is not finite adds nothing.
    """
    parameter_norms = torch.stack([gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients])
    norms = parameter_norms.norm(dim=0)  # [people]
    factors = torch.where(norms.isfinite(), clip / norms.clamp(min=clip), 0)
    # Zero times NaN would spoil everyone's sum, so such people are left out. Usually there are none, and a slice
    # copies nothing.
    kept = slice(None) if factors.all() else factors > 0
    return [torch.tensordot(factors[kept], gradient[kept], dims=1) for gradient in gradients]


def clipped_sum(
    parameters: Sequence[Tensor], loss_of: Callable[[int], Tensor], people: np.ndarray, clip: float
) -> list[Tensor]:
    """Add up these people's clipped gradients, with one backward pass through `loss_of(person)` for each.

    This suits any model, and holds one person's gradient at a time. Where `torch.vmap` can give the gradients of many
    people at once, passing them to `clip_and_sum` is faster.
    """
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for person in people.tolist():
        gradients = torch.autograd.grad(loss_of(person), parameters, materialize_grads=True)
        batch_of_one = [gradient[None] for gradient in gradients]
        add_each_(totals, clip_and_sum(batch_of_one, clip))
    return totals


class DPGradients:
    """Sets a model's gradients to those of one DP-SGD step. Pass it to `fit` as `backward`, or call it before a step.

    Each call samples every one of the `people` independently (Poisson sampling), and `sum_of(sampled, clip)` adds up
    one clipped gradient for each sampled person, numbered from 0. Gaussian noise is added, and the sum is divided by
    `batch`, which must not be derived from an exact count of people unless that count is public.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        sum_of: Callable[[np.ndarray, float], Sequence[Tensor]],
        people: int,
        mechanism: SampledGaussian,
        batch: float,
        clip: float = 1.0,
    ) -> None:
        self.parameters = parameters
        self.sum_of = sum_of
        self.people = people
        self.mechanism = mechanism
        self.batch = batch
        self.clip = clip
        self.steps = 0  # taken so far
        self._rng = secret_rng()

    def __call__(self, _seeded_rng: object = None) -> None:
        """Set every parameter's `grad`. The seeded generator that `fit` passes is ignored: these draws are secret."""
        if self.steps >= self.mechanism.steps:
            raise RuntimeError("A step beyond those that the privacy budget covers.")
        self.steps += 1
        # The sample may be empty, and the gradient is then noise alone.
        sampled = np.flatnonzero(self._rng.random(self.people) < self.mechanism.rate)
        totals = self.sum_of(sampled, self.clip)
        noise_std = self.mechanism.noise * self.clip
        for parameter, total in zip(self.parameters, totals, strict=True):
            noise = torch.as_tensor(self._rng.normal(0, noise_std, tuple(total.shape)))
            noisy_total = total + noise.to(total.device)
            parameter.grad = (noisy_total / self.batch).to(parameter.dtype)

"""DP-SGD: clipping each person's gradient, sampling people, and adding noise."""

import math

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from synthehr.privacy.accounting import SampledGaussian
from synthehr.privacy.clipping import DPGradients, clip_and_sum, clipped_sum


def clip_and_sum_by_hand(gradients, clip):
    """Take one person at a time, with all of the person's parameters as one flat list of numbers."""
    totals = [np.zeros(gradient.shape[1:]) for gradient in gradients]
    for person in range(len(gradients[0])):
        own = [gradient[person].double().numpy() for gradient in gradients]
        length = math.hypot(*(number for part in own for number in part.ravel()))
        if math.isfinite(length):
            for total, part in zip(totals, own, strict=True):
                total += part if length <= clip else part * clip / length
    return totals


def random_gradients(spoiled_by=None):
    """Return 12 people's gradients for three parameters, with norms from far below 1 to far above it."""
    rng = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-3, 3, 12)
    gradients = [
        torch.randn(12, 4, 3, generator=rng) * sizes[:, None, None],
        torch.randn(12, 5, generator=rng) * sizes[:, None],
        torch.randn(12, generator=rng) * sizes,
    ]
    if spoiled_by is not None:
        gradients[1][7, 2] = spoiled_by
    return gradients


@pytest.mark.parametrize("spoiled_by", [None, math.nan, math.inf])
@pytest.mark.parametrize("clip", [0.5, 7.0])
def test_the_batch_and_the_loop_both_match_clipping_by_hand(clip, spoiled_by):
    gradients = random_gradients(spoiled_by)
    parameters = [torch.zeros(gradient.shape[1:], requires_grad=True) for gradient in gradients]

    def loss_of(person):
        """Return a linear loss, whose gradient is the person's own."""
        return sum((weight * gradient[person]).sum() for weight, gradient in zip(parameters, gradients, strict=True))

    expected = clip_and_sum_by_hand(gradients, clip)
    for totals in (clip_and_sum(gradients, clip), clipped_sum(parameters, loss_of, np.arange(12), clip)):
        for total, expected_total in zip(totals, expected, strict=True):
            np.testing.assert_allclose(total.numpy(), expected_total, atol=1e-5)


def test_removing_one_person_moves_the_sum_by_at_most_the_clip():
    gradients = random_gradients()
    everyone = parameters_to_vector(clip_and_sum(gradients, clip=2.0))
    distances = []
    for person in range(12):
        others = [gradient[torch.arange(12) != person] for gradient in gradients]
        distances.append(float((everyone - parameters_to_vector(clip_and_sum(others, clip=2.0))).norm()))
    assert max(distances) == pytest.approx(2.0, rel=1e-5)


def test_gradients_are_clipped_one_person_at_a_time():
    weight = torch.zeros(2, requires_grad=True)
    slopes = torch.tensor([[3.0, 4.0], [0.1, 0.0], [math.nan, 1.0], [0.0, 0.0]])
    (total,) = clipped_sum([weight], lambda person: weight @ slopes[person], np.arange(4), clip=1.0)
    assert total.tolist() == pytest.approx([0.6 + 0.1, 0.8])


def noise_only_steps(mechanism, people=1000):
    """Return DP-SGD for a weight whose true gradient is zero, that weight, and a list that collects each sample."""
    weight = torch.zeros(20_000)
    samples = []

    def zero_gradient(sampled, clip):
        samples.append(sampled)
        return [torch.zeros_like(weight)]

    return DPGradients([weight], zero_gradient, people, mechanism, batch=10, clip=3), weight, samples


def test_people_are_sampled_independently_and_the_noise_has_its_size():
    backward, weight, samples = noise_only_steps(SampledGaussian(2.0, 0.1, 300))
    for _ in range(300):
        backward()
    sizes = [len(sample) for sample in samples]
    assert np.mean(sizes) == pytest.approx(100, abs=4)
    assert np.var(sizes) == pytest.approx(90, rel=0.5)  # a fixed batch would have none
    assert float(weight.grad.std()) == pytest.approx(2 * 3 / 10, rel=0.03)
    with pytest.raises(RuntimeError, match="budget"):
        backward()


def test_no_seed_repeats_the_noise_or_the_sample():
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        backward, weight, samples = noise_only_steps(SampledGaussian(1.0, 0.5, 1))
        backward(np.random.default_rng(0))
        results.append((weight.grad.tolist(), samples[0].tolist()))
    assert results[0][0] != results[1][0] and results[0][1] != results[1][1]

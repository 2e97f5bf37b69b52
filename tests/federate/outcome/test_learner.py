from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from synthehr.federate.outcome import network
from synthehr.federate.outcome.client import SiteClient
from synthehr.federate.outcome.local_training import CLIP, ExamplesByPerson, LocalTrainer, RoundConfig, mechanisms
from synthehr.federate.outcome.network import Lstm
from synthehr.privacy.accounting import epsilon_spent
from synthehr.privacy.clipping import clipped_sum

PRIVATE = {"epsilon": 3, "rounds": 2, "local_steps": 1}


def shaken(plan):
    """A model in which no layer is zero, so that every parameter has a gradient."""
    weights = plan.classifier().weights()
    return plan.classifier(weights + np.random.default_rng(0).normal(0, 0.05, len(weights)))


def test_the_lstm_is_torchs_with_a_forget_bias_of_one():
    ours, theirs, x = Lstm(6), torch.nn.LSTM(6, 6, batch_first=True), torch.randn(3, 5, 6)
    weights = ours.read.weight, ours.recur.weight, ours.read.bias, (torch.arange(24) // 6 == 1).float()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), weights, strict=True)))
    assert torch.allclose(ours(x), theirs(x)[0][:, -1], atol=1e-6)


@pytest.mark.parametrize("kind", ["lstm", "transformer"])
def test_clipping_is_by_person_and_equals_a_plain_loop(plan_for, visits, kind, monkeypatch):
    model, examples = shaken(plan_for(3, network=kind)), visits.where(pl.col("person") <= 25)
    monkeypatch.setattr(network, "_NUMBERS_AT_ONCE", 4 * len(model.weights()))  # some people fill a chunk alone
    people, labels = ExamplesByPerson.of(examples), torch.tensor(examples.labels).float()
    assert set(np.bincount(people.owner).clip(max=5)) >= {1, 2, 5}

    def loss_of(person):
        rows = np.flatnonzero(people.owner == person)
        return binary_cross_entropy_with_logits(model(examples.inputs(rows)), labels[rows], reduction="sum")

    parameters = [p for p in model.parameters() if p.requires_grad]
    for chosen in (np.arange(2, len(people)), np.arange(0)):
        expected = clipped_sum(parameters, loss_of, chosen, 4.0)
        for ours, plain in zip(people.clipped_sum(model, chosen, 4.0), expected, strict=True):
            assert torch.allclose(ours, plain, atol=1e-4)


def test_a_person_whose_gradient_is_not_finite_adds_nothing(plan_for, visits):
    model, examples = shaken(plan_for(3)), visits.where(pl.col("person") <= 25)
    examples.features.data[0] = np.nan
    people = ExamplesByPerson.of(examples)
    everyone = np.arange(len(people))
    sums = (people.clipped_sum(model, chosen, 4.0) for chosen in (everyone, np.delete(everyone, people.owner[0])))
    assert all(torch.allclose(ours, theirs, atol=1e-4) for ours, theirs in zip(*sums, strict=True))
    assert np.isfinite(people.summary_sum(model.columns.summary)).all()


def test_one_person_moves_the_sum_of_summaries_only_so_far(plan_for, visits):
    examples, width = visits.where(pl.col("person") <= 40), plan_for(3).columns.summary
    examples = replace(examples, features=100 * examples.features)
    busiest = examples.table["person"].mode()[0]
    sums = [
        ExamplesByPerson.of(part).summary_sum(width) for part in (examples, examples.where(pl.col("person") != busiest))
    ]
    assert 1 < np.linalg.norm(sums[0] - sums[1]) <= 1.5 * network.SUMMARY_NORM + 1e-6


def test_a_private_site_adds_fresh_noise_of_the_size_that_is_accounted_for(plan_for, visits):
    plan = plan_for(3, **PRIVATE)
    budget, pace, start = mechanisms(plan.federation), plan.federation.pace, plan.classifier().weights()
    assert 2.9 < epsilon_spent(budget) <= 3 and budget.steps.steps == 2
    learner = LocalTrainer(plan, visits.where(pl.col("person") <= 200))

    def twice(number, pick):
        first, second = (pick(plan.classifier(learner.train(start, RoundConfig(number)).weights)) for _ in range(2))
        return float((first - second).detach().std()) / np.sqrt(2)

    # While the head is zero the embedding has no gradient, so it moves by noise alone.
    step_noise = pace.learning_rate * budget.steps.noise * CLIP / (pace.batch_share * learner.count)
    assert twice(1, lambda model: model.embed.weight) == pytest.approx(step_noise, rel=0.1)
    centre_noise = budget.centre.noise * 1.5 * network.SUMMARY_NORM / learner.count
    assert twice(0, lambda model: model.centre) == pytest.approx(centre_noise, rel=0.25)
    assert len({LocalTrainer(plan, learner.examples).count for _ in range(8)}) > 1


def test_without_dp_an_update_is_blind_to_a_code_that_few_people_have(plan_for, visits):
    plan, examples = plan_for(3, local_steps=2, batch_share=1), visits.where(pl.col("person") <= 60)
    rare = np.flatnonzero((examples.features[:, : plan.columns.codes] != 0).sum(0) == 1)
    learner = SiteClient(plan, examples).learner
    learner.train(learner.train(plan.classifier().weights(), RoundConfig(0)).weights, RoundConfig(1))
    assert len(rare) and not learner.model.centre[rare].any() and not learner.model.direct.weight[0, rare].any()
    assert learner.model.direct.weight.any()

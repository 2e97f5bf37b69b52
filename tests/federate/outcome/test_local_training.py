from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from synthehr.federate.outcome import network
from synthehr.federate.outcome.client import SiteClient
from synthehr.federate.outcome.dp import GRADIENT_CLIP, ExamplesByPerson, site_mechanisms
from synthehr.federate.outcome.local_training import LocalTrainer, RoundConfig
from synthehr.federate.outcome.network import SpanLstm
from synthehr.privacy.accounting import epsilon_spent
from synthehr.privacy.clipping import clipped_sum

PRIVATE = {"epsilon": 3, "rounds": 2, "local_steps": 1}


def perturbed_classifier(plan):
    """A model in which no layer is zero, so that every parameter has a gradient."""
    weights = plan.build_classifier().weights()
    return plan.build_classifier(weights + np.random.default_rng(0).normal(0, 0.05, len(weights)))


def test_the_lstm_is_torchs_with_a_forget_bias_of_one():
    ours, theirs, x = SpanLstm(6), torch.nn.LSTM(6, 6, batch_first=True), torch.randn(3, 5, 6)
    weights = ours.read.weight, ours.recur.weight, ours.read.bias, (torch.arange(24) // 6 == 1).float()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), weights, strict=True)))
    assert torch.allclose(ours(x), theirs(x)[0][:, -1], atol=1e-6)


@pytest.mark.parametrize("kind", ["lstm", "transformer"])
def test_clipping_is_by_person_and_equals_a_plain_loop(plan_for, visits, kind, monkeypatch):
    model, examples = perturbed_classifier(plan_for(3, network=kind)), visits.where(pl.col("person") <= 25)
    monkeypatch.setattr(network, "_FLOATS_PER_CHUNK", 4 * len(model.weights()))  # some people fill a chunk alone
    people, labels = ExamplesByPerson.from_examples(examples), torch.tensor(examples.labels).float()
    assert set(np.bincount(people.person_of_row).clip(max=5)) >= {1, 2, 5}

    def loss_of(person):
        rows = np.flatnonzero(people.person_of_row == person)
        return binary_cross_entropy_with_logits(model(examples.dense_features(rows)), labels[rows], reduction="sum")

    parameters = [p for p in model.parameters() if p.requires_grad]
    for chosen in (np.arange(2, len(people)), np.arange(0)):
        expected = clipped_sum(parameters, loss_of, chosen, 4.0)
        for ours, plain in zip(people.clipped_gradient_sum(model, chosen, 4.0), expected, strict=True):
            assert torch.allclose(ours, plain, atol=1e-4)


def test_a_person_whose_gradient_is_not_finite_adds_nothing(plan_for, visits):
    model, examples = perturbed_classifier(plan_for(3)), visits.where(pl.col("person") <= 25)
    examples.features.data[0] = np.nan
    people = ExamplesByPerson.from_examples(examples)
    everyone = np.arange(len(people))
    sums = (
        people.clipped_gradient_sum(model, chosen, 4.0)
        for chosen in (everyone, np.delete(everyone, people.person_of_row[0]))
    )
    assert all(torch.allclose(ours, theirs, atol=1e-4) for ours, theirs in zip(*sums, strict=True))
    assert np.isfinite(people.clipped_summary_sum(model.layout.summary_width)).all()


def test_one_person_moves_the_sum_of_summaries_only_so_far(plan_for, visits):
    examples, width = visits.where(pl.col("person") <= 40), plan_for(3).layout.summary_width
    examples = replace(examples, features=100 * examples.features)
    busiest = examples.table["person"].mode()[0]
    sums = [
        ExamplesByPerson.from_examples(part).clipped_summary_sum(width)
        for part in (examples, examples.where(pl.col("person") != busiest))
    ]
    assert 1 < np.linalg.norm(sums[0] - sums[1]) <= 1.5 * network.MAX_SUMMARY_NORM + 1e-6


def test_a_private_site_adds_fresh_noise_of_the_size_that_is_accounted_for(plan_for, visits):
    plan = plan_for(3, **PRIVATE)
    budget, sgd, start = site_mechanisms(plan.federation), plan.federation.local_sgd, plan.build_classifier().weights()
    assert 2.9 < epsilon_spent(budget) <= 3 and budget.sgd.steps == 2
    trainer = LocalTrainer(plan, visits.where(pl.col("person") <= 200))

    def twice(number, pick):
        first, second = (
            pick(plan.build_classifier(trainer.run_round_or_raise(start, RoundConfig(number)).weights))
            for _ in range(2)
        )
        return float((first - second).detach().std()) / np.sqrt(2)

    # While the head is zero the embedding has no gradient, so it moves by noise alone.
    step_noise = sgd.learning_rate * budget.sgd.noise * GRADIENT_CLIP / (sgd.batch_share * trainer.num_examples)
    assert twice(1, lambda model: model.embed.weight) == pytest.approx(step_noise, rel=0.1)
    centre_noise = budget.centre.noise * 1.5 * network.MAX_SUMMARY_NORM / trainer.num_examples
    assert twice(0, lambda model: model.centre) == pytest.approx(centre_noise, rel=0.25)
    assert len({LocalTrainer(plan, trainer.examples).num_examples for _ in range(8)}) > 1


def test_without_dp_an_update_is_blind_to_a_code_that_few_people_have(plan_for, visits):
    plan, examples = plan_for(3, local_steps=2, batch_share=1), visits.where(pl.col("person") <= 60)
    rare = np.flatnonzero((examples.features[:, : plan.layout.codes] != 0).sum(0) == 1)
    trainer = SiteClient(plan, examples).trainer
    trainer.run_round_or_raise(
        trainer.run_round_or_raise(plan.build_classifier().weights(), RoundConfig(0)).weights, RoundConfig(1)
    )
    assert len(rare) and not trainer.model.centre[rare].any() and not trainer.model.direct.weight[0, rare].any()
    assert trainer.model.direct.weight.any()

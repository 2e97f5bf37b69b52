from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits

from synthehr.errors import InputError
from synthehr.federate.outcome import protocol
from synthehr.federate.outcome.client import SiteClient, build_client_app
from synthehr.federate.outcome.coordinator import Coordinator, GlobalModel, TooFewAnswers, aggregation_strategy
from synthehr.federate.outcome.evaluate import classifier_auc, train_centralised
from synthehr.federate.outcome.local_training import LocalTrainer, ModelUpdate
from synthehr.federate.outcome.plan import Federation, save_classifier
from synthehr.federate.outcome.protocol import RequestRefused, vector_record
from synthehr.federate.outcome.simulation.arms import PoisonedSiteClient, train_federated
from synthehr.federate.outcome.transport.flower import ConfigRecord, Message, RecordDict
from synthehr.federate.outcome.transport.local_grid import LocalGrid

QUICK = {"rounds": 2, "local_steps": 2}


class LossyGrid(LocalGrid):
    """Loses every message of one kind to these sites."""

    kind, silent = "", ()

    def push_messages(self, messages):
        lost = [(site, self.kind) for site in self.silent]
        return super().push_messages(
            m for m in messages if (m.metadata.dst_node_id, m.metadata.message_type) not in lost
        )


def coordinator_of(plan, sites, kind="", silent=()):
    grid = LossyGrid({node: build_client_app(site) for node, site in enumerate(sites, 2)})
    grid.kind, grid.silent = kind, silent
    return Coordinator(grid, plan)


def final_weights(plan, parts, *lost_messages):
    coordinator = coordinator_of(plan, [SiteClient(plan, part) for part in parts], *lost_messages)
    return list(coordinator.run_rounds(GlobalModel(plan.build_classifier().weights())))[-1].weights


def train_request(plan, number):
    config = ConfigRecord({"plan": plan.digest, "server-round": number, "examples": 1000})
    return {2: {"arrays": vector_record(plan.build_classifier().weights()), "config": config}}


@pytest.fixture(scope="module")
def common_sites(split_visits):
    """Three unequal sites, with only the features that none of them withholds."""
    parts = split_visits(4, 2, 1)
    kept = np.all([abs(part.without_rare_features().features).sum(0) > 0 for part in parts], axis=0)
    return [replace(part, features=part.features.multiply(kept).tocsr()) for part in parts]


@pytest.mark.parametrize(("network", "secure"), [("lstm", False), ("transformer", True)])
def test_one_full_batch_round_equals_one_central_step(plan_for, common_sites, network, secure):
    plan = plan_for(3, network=network, secure=secure, rounds=1, local_steps=1, batch_share=1, learning_rate=0.5)
    start = plan.build_classifier().weights()
    start += np.random.default_rng(0).normal(0, 0.05, len(start)).astype(np.float32)
    *_, federated = coordinator_of(plan, [SiteClient(plan, part) for part in common_sites]).run_rounds(
        GlobalModel(start)
    )

    model, labels = (
        plan.build_classifier(start),
        torch.tensor(np.concatenate([part.labels for part in common_sites])).float(),
    )
    inputs = torch.cat([part.dense_features(np.arange(len(part))) for part in common_sites])
    model.centre.data = inputs[:, : plan.layout.summary_width].mean(0)
    before = model.weights()
    binary_cross_entropy_with_logits(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=40 / len(labels)).step()
    assert np.abs(model.weights() - before).max() > 0.01
    assert federated.weights == pytest.approx(model.weights(), abs=1e-5)


@pytest.mark.parametrize(
    ("stage", "counted"), [(protocol.SETUP, 2), (protocol.SHARE_KEYS, 2), (protocol.COLLECT, 2), (protocol.UNMASK, 3)]
)
def test_a_secure_round_survives_a_dropout_at_any_stage(plan_for, common_sites, stage, counted):
    options = {"rounds": 1, "local_steps": 2}
    secure = final_weights(plan_for(3, **options), common_sites, stage, [4])
    assert secure == pytest.approx(
        final_weights(plan_for(counted, secure=False, **options), common_sites[:counted]), abs=1e-5
    )


def test_a_round_without_a_quorum_ends_the_run(plan_for, common_sites):
    with pytest.raises(InputError, match="fewer than 2 sites"):
        final_weights(plan_for(3, **QUICK), common_sites, protocol.COLLECT, [3, 4])


def test_robust_rules_withstand_one_poisoned_site_in_five(plan_for, split_visits, visits):
    parts, test = split_visits(1, 1, 1, 1, 1), visits.split("held_out")

    def final_auc(rule, last):
        plan = plan_for(5, rule=rule, secure=False, rounds=4, local_steps=4, batch_share=0.1)
        sites = [SiteClient(plan, part) for part in parts[:-1]] + [last(plan, parts[-1])]
        return classifier_auc(train_federated(plan, plan.build_classifier().weights(), sites, test.split(""))[0], test)

    clean = final_auc("fedavg", SiteClient)
    assert clean > 0.75 and final_auc("fedavg", PoisonedSiteClient) < 0.6
    for rule in ("median", "trimmed-mean", "krum"):
        assert final_auc(rule, PoisonedSiteClient) > clean - 0.03


@pytest.mark.parametrize("spoil", [lambda weights: weights * np.nan, lambda weights: weights[1:]])
def test_a_malformed_update_is_left_out(plan_for, common_sites, spoil):
    class Broken(SiteClient):
        def compute_update(self, content):
            update = super().compute_update(content)
            return update._replace(weights=spoil(update.weights))

    plan = plan_for(3, secure=False, **QUICK)
    sites = [SiteClient(plan, common_sites[0]), SiteClient(plan, common_sites[1]), Broken(plan, common_sites[2])]
    *_, last = coordinator_of(plan, sites).run_rounds(GlobalModel(plan.build_classifier().weights()))
    assert np.array_equal(last.weights, final_weights(plan, common_sites[:2]))


def test_fedprox_keeps_sites_nearer_the_shared_model(plan_for, common_sites):
    def moved(**options):
        plan = plan_for(3, secure=False, rounds=1, local_steps=8, **options)
        return float(plan.build_classifier(final_weights(plan, common_sites)).direct.weight.detach().norm())

    assert moved(rule="fedprox", mu=1) < 0.7 * moved(rule="fedavg", mu=1)


@pytest.mark.parametrize(("sites", "faulty"), [(3, 1), (4, 1), (5, 2), (49, 1), (50, 24)])
def test_the_trimmed_mean_trims_the_faulty_number_from_each_end(sites, faulty):
    assert (
        int(aggregation_strategy(Federation(rule="trimmed-mean", secure=False, faulty=faulty), sites).beta * sites)
        == faulty
    )


@pytest.mark.parametrize(
    ("options", "sites", "message"),
    [
        ({"rule": "median"}, 5, "--no-secure"),
        ({"rule": "krum", "secure": False}, 4, "takes 5 to"),
        ({"rule": "trimmed-mean", "secure": False, "faulty": 2}, 4, "takes 5 to"),
        ({}, 2, "Secure aggregation takes 3"),
        ({}, 51, "to 50 sites"),
        ({"rule": "mean"}, 5, "--rule"),
        ({"learning_rate": float("nan")}, 5, "--learning-rate"),
        ({"epsilon": 0}, 5, "--epsilon"),
    ],
)
def test_what_cannot_work_is_refused(options, sites, message):
    with pytest.raises(InputError, match=message):
        Federation(**options).quorum(sites)


def test_a_site_under_secure_aggregation_sends_no_open_update(plan_for, common_sites):
    plan = plan_for(3, **QUICK)
    with pytest.raises(TooFewAnswers):
        coordinator_of(plan, [SiteClient(plan, common_sites[2])]).ask_sites(
            protocol.TRAIN, train_request(plan, 0), min_answers=1
        )


def test_a_site_stops_when_the_coordinator_runs_another_plan(plan_for, common_sites):
    agreed, other = plan_for(3, secure=False, **QUICK), plan_for(3, secure=False)
    with pytest.raises(InputError, match="another plan"):
        coordinator_of(other, [SiteClient(agreed, common_sites[2])]).ask_sites(
            protocol.TRAIN, train_request(other, 0), min_answers=1
        )


def test_no_request_or_restart_makes_a_site_overspend(plan_for, common_sites, tmp_path):
    plan = plan_for(3, secure=False, epsilon=3, rounds=2, local_steps=1)

    def answer(number):
        """Start the site afresh and ask it for one round."""
        site = SiteClient(plan, common_sites[2], tmp_path / "ledger")
        replies = coordinator_of(plan, [site]).ask_sites(protocol.TRAIN, train_request(plan, number), min_answers=0)
        sent = [
            (protocol.read_vector(r.content).tobytes(), r.content["metrics"]["num-examples"]) for r in replies.values()
        ]
        return sent, site.epsilon

    first, again, second = answer(1), answer(1), answer(2)
    assert first == again and first[0][0][0] != second[0][0][0] and first[0][0][1] == second[0][0][1]
    assert first[1] < second[1] <= 3
    assert [answer(number) for number in (1, 3, -1)] == [([], second[1])] * 3
    with pytest.raises(InputError, match="other terms"):
        SiteClient(plan_for(3, secure=False, epsilon=3, rounds=4, local_steps=1), common_sites[2], tmp_path / "ledger")


@pytest.mark.parametrize("secure", [False, True])
def test_a_malformed_request_is_refused_and_spends_nothing(plan_for, common_sites, secure):
    plan = plan_for(3, secure=secure, epsilon=3, rounds=2, local_steps=1)
    site, weights = SiteClient(plan, common_sites[2]), plan.build_classifier().weights()
    numbers = [0.5, 1.0, True, float("nan"), float("inf"), -1, "1", b"1", [1]]
    configs = [{"server-round": number, "examples": 1000} for number in numbers]
    configs += [{"server-round": 1, "examples": number} for number in numbers] + [{"examples": 1000}]
    requests = [
        {"arrays": vector_record(weights), "config": ConfigRecord({"plan": plan.digest, **config})}
        for config in configs
    ]
    valid = train_request(plan, 1)[2]
    requests += [valid | {"arrays": vector_record(bad)} for bad in (weights * np.nan, weights[1:], weights.astype(int))]
    requests.append({"config": valid["config"]})
    grid = LocalGrid({2: build_client_app(site)})
    replies = grid.send_and_receive(
        Message(RecordDict(request), 2, protocol.COLLECT if secure else protocol.TRAIN) for request in requests
    )
    assert [reply.error.code for reply in replies] == [protocol.REFUSED] * len(requests)
    assert (site.last_round, site.rounds_trained, site.last_update) == (-1, 0, None)


@given(st.lists(st.integers(-1, 4) | st.floats(0, 3) | st.booleans(), max_size=12))
def test_no_sequence_of_round_numbers_buys_more_rounds_than_the_plan_has(plan_for, common_sites, numbers):
    plan = plan_for(3, secure=False, **QUICK)
    site, taken = SiteClient(plan, common_sites[2]), []
    site.trainer.run_round = lambda weights, round: taken.append(round.number) or ModelUpdate(weights, 1)
    for number in numbers:
        with suppress(RequestRefused):
            site.compute_update(RecordDict(train_request(plan, number)[2]))
    assert [str(number) for number in taken] == [str(number) for number in range(3) if number in taken]


def test_a_diverged_round_is_refused_and_never_drawn_again(plan_for, common_sites, tmp_path, monkeypatch):
    plan, rounds = plan_for(3, secure=False, epsilon=3, rounds=2, local_steps=1), []
    monkeypatch.setattr(
        LocalTrainer, "_run_local_sgd", lambda self, round: rounds.append(self.model.base.data.fill_(np.nan))
    )
    for _ in range(2):
        site = SiteClient(plan, common_sites[2], tmp_path / "ledger")
        with pytest.raises(RequestRefused, match="diverged"):
            site.compute_update(RecordDict(train_request(plan, 1)[2]))
    assert len(rounds) == site.rounds_trained == 1


def test_a_diverged_outcome_model_is_neither_chosen_nor_saved(plan_for, common_sites, tmp_path, monkeypatch):
    plan = plan_for(3, **QUICK)
    start = plan.build_classifier().weights()
    with pytest.raises(InputError, match="diverged"):
        save_classifier(tmp_path / "model", plan, start * np.nan)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(LocalTrainer, "_run_local_sgd", lambda self, round: self.model.base.data.fill_(np.nan))
    with pytest.raises(InputError, match="diverged"):
        train_centralised(plan, start, common_sites[2], common_sites[1])


def test_megabytes_count_both_directions(plan_for, common_sites, visits):
    plan = plan_for(3, secure=False, **QUICK)
    start = plan.build_classifier().weights()
    _, curve, megabytes = train_federated(
        plan, start, [SiteClient(plan, part) for part in common_sites], visits.split("tuning")
    )
    assert len(curve) == 2 and 1 < megabytes * 1e6 / (3 * 3 * 2 * start.nbytes) < 1.1

"""The coordinator's side of the rounds: send the global model to the sites, and aggregate their updates.

It works over any Flower Grid, which is Flower's interface for messaging the sites. A site is known by its node id.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from synthehr.errors import InputError
from synthehr.federate.outcome import protocol
from synthehr.federate.outcome.local_training import ModelUpdate
from synthehr.federate.outcome.plan import FederatedPlan, Federation
from synthehr.federate.outcome.protocol import (
    Records,
    is_valid_weights,
    read_site_table,
    read_vector,
    site_table_record,
    vector_record,
)
from synthehr.federate.outcome.secure_aggregation import unmask_sum
from synthehr.federate.outcome.state import load_round_state, save_round_state
from synthehr.federate.outcome.transport.flower import ConfigRecord, Grid, Message, RecordDict, strategy

log = logging.getLogger(__name__)

_ATTEMPTS_PER_ROUND = 3
_POLL_SECONDS = 0.2  # between looks at who is connected


class GlobalModel(NamedTuple):
    """The weights that all the sites share, and the round that made them."""

    weights: np.ndarray
    round: int = -1  # before round 0
    total_examples: int = 0  # the most that any round so far has counted


def save_global_model(path: Path, model: GlobalModel, bytes_sent: int) -> None:
    """Record a finished round and the traffic so far, for a restart to resume from."""
    save_round_state(path, model.weights, {"round": model.round, "examples": model.total_examples, "bytes": bytes_sent})


def load_global_model(path: Path, initial_weights: np.ndarray) -> tuple[GlobalModel, int]:
    """Return the model and the bytes sent as last saved or, if nothing is saved, the initial model and 0."""
    if not path.exists():
        return GlobalModel(initial_weights), 0
    weights, state = load_round_state(path)
    log.info("Resuming after round %d.", state["round"])
    return GlobalModel(weights, state["round"], state["examples"]), state["bytes"]


class TooFewAnswers(Exception):
    """A round cannot be completed with the answers that came, and may be tried again."""


def aggregation_strategy(federation: Federation, sites: int) -> strategy.FedAvg:
    """Return Flower's strategy for a round in which this many sites take part."""
    match federation.rule:
        case "fedavg":
            return strategy.FedAvg()
        case "fedprox":
            return strategy.FedProx(proximal_mu=federation.mu)
        case "median":
            return strategy.FedMedian()
        case "trimmed-mean":  # Flower cuts int(beta * sites) from each end; the 0.01 keeps rounding from losing one
            return strategy.FedTrimmedAvg(beta=(federation.faulty + 0.01) / sites)
        case "krum":
            return strategy.Krum(num_malicious_nodes=federation.faulty)


def _is_valid_update(content: RecordDict, like: np.ndarray) -> bool:
    """Say whether a reply holds finite weights of the form of `like`, a positive count of examples, and nothing else.

    One NaN would pass through every aggregation rule, the median included.
    """
    weights = read_vector(content)
    metrics = content.metric_records["metrics"]
    count = metrics[protocol.NUM_EXAMPLES]
    has_nothing_else = len(content) == 2 and len(content.array_records["arrays"]) == 1 and len(metrics) == 1
    return has_nothing_else and isinstance(count, int) and count > 0 and is_valid_weights(weights, like)


def _is_valid_masked_update(content: RecordDict, like: np.ndarray) -> bool:
    """Say whether a reply holds one uint64 for each weight in `like`, and one more for the count of examples."""
    vector = read_vector(content)
    return vector.shape == (len(like) + 1,) and vector.dtype == np.uint64


def _read_scores(content: RecordDict) -> dict[str, float]:
    """Return the finite floats among a reply's metrics."""
    metrics = content.metric_records["metrics"]
    return {name: value for name, value in metrics.items() if isinstance(value, float) and np.isfinite(value)}


@dataclass
class Coordinator:
    """Runs a plan's rounds with whichever sites are connected, as long as they make a quorum."""

    grid: Grid
    plan: FederatedPlan
    site_names: Mapping[int, str] = field(default_factory=dict)  # by node id, for the log
    timeout: float = 600  # seconds for a site to answer
    wait: float = 0  # seconds for sites to connect

    def run_rounds(self, model: GlobalModel) -> Iterator[GlobalModel]:
        """Run the rounds that the plan has left after `model`, and yield the global model after each."""
        while model.round < self.plan.federation.rounds:
            model = self._run_round_with_retries(model)
            yield model

    def send_final_model(self, weights: np.ndarray) -> dict[int, dict[str, float]]:
        """Send the final weights to every connected site, and return the scores of those that answer."""
        requests = {site: {"arrays": vector_record(weights)} for site in self.grid.get_node_ids()}
        replies = self.ask_sites(
            protocol.EVALUATE, requests, lambda _, content: "metrics" in content.metric_records, min_answers=0
        )
        return {site: _read_scores(reply.content) for site, reply in replies.items()}

    def await_sites(self, grace: float = 0) -> None:
        """Wait for a quorum, and then up to `grace` seconds for the other sites, but no more than `wait` in all."""
        deadline = time.monotonic() + self.wait
        self._wait_until_connected(self.plan.quorum, deadline)
        connected = self._wait_until_connected(self.plan.sites, min(deadline, time.monotonic() + grace))
        if connected < self.plan.quorum:
            raise InputError(
                f"Only {connected} of {self.plan.sites} sites are connected, and a round needs {self.plan.quorum}; "
                "run the same command again to resume."
            )

    def _wait_until_connected(self, wanted: int, deadline: float) -> int:
        """Wait until `wanted` sites are connected or the deadline passes, and return how many are connected."""
        while True:
            connected = len(list(self.grid.get_node_ids()))
            if connected >= wanted or time.monotonic() >= deadline:
                return connected
            time.sleep(_POLL_SECONDS)

    def ask_sites(
        self,
        message_type: str,
        requests: Mapping[int, Records],
        is_valid: Callable[[int, RecordDict], bool] = lambda site, content: True,
        min_answers: int | None = None,
    ) -> dict[int, Message]:
        """Send each site its request, and return the valid replies that came in time, by site.

        Raise TooFewAnswers if there are fewer than `min_answers`, which is the quorum by default.
        """
        default_records = {"config": ConfigRecord({protocol.PLAN_DIGEST: self.plan.digest})}
        messages = [
            Message(RecordDict({**default_records, **records}), site, message_type)
            for site, records in requests.items()
        ]
        answers = {}
        for reply in self.grid.send_and_receive(messages, timeout=self.timeout):
            site = reply.metadata.src_node_id
            try:
                if site in requests and reply.has_content() and is_valid(site, reply.content):
                    answers[site] = reply
            except (KeyError, TypeError, ValueError):  # a reply that cannot even be read is not valid
                continue
        for site in requests.keys() - answers.keys():
            log.warning("%s gave no usable answer; going on without it.", self.site_names.get(site, f"Site {site}"))
        if min_answers is None:
            min_answers = self.plan.quorum
        if len(answers) < min_answers:
            raise TooFewAnswers
        return answers

    def _run_round_with_retries(self, before: GlobalModel) -> GlobalModel:
        for _ in range(_ATTEMPTS_PER_ROUND):
            self.await_sites()
            try:
                return self._run_round(before)
            except TooFewAnswers:
                continue
        raise InputError(
            f"Round {before.round + 1} failed {_ATTEMPTS_PER_ROUND} times, as fewer than {self.plan.quorum} sites "
            "gave a usable answer; see their messages, then run the same command again to resume."
        )

    def _run_round(self, before: GlobalModel) -> GlobalModel:
        """Have every connected site train from `before`, and return the aggregate of their updates."""
        # Not the strategy's `configure_train`, which waits for ever for a site that goes offline during the call.
        number = before.round + 1
        config = ConfigRecord(
            {
                protocol.PLAN_DIGEST: self.plan.digest,
                protocol.ROUND_NUMBER: number,
                protocol.TOTAL_EXAMPLES: before.total_examples,
            }
        )
        request = {"arrays": vector_record(before.weights), "config": config}
        requests = dict.fromkeys(sorted(self.grid.get_node_ids()), request)
        if self.plan.federation.secure:
            aggregate = self._aggregate_securely(requests, like=before.weights)
        else:
            aggregate = self._aggregate_in_the_clear(number, requests, like=before.weights)
        return GlobalModel(aggregate.weights, number, max(aggregate.num_examples, before.total_examples))

    def _aggregate_in_the_clear(self, number: int, requests: Mapping[int, Records], like: np.ndarray) -> ModelUpdate:
        """Collect each site's unmasked update for round `number`, and combine them by the plan's rule."""
        answers = self.ask_sites(protocol.TRAIN, requests, lambda _, content: _is_valid_update(content, like))
        replies = list(answers.values())
        counts: list[Any] = [reply.content.metric_records["metrics"][protocol.NUM_EXAMPLES] for reply in replies]
        arrays, _ = aggregation_strategy(self.plan.federation, len(replies)).aggregate_train(number, replies)
        assert arrays is not None
        return ModelUpdate(arrays["vector"].numpy().astype(np.float32), sum(counts))

    def _aggregate_securely(self, requests: Mapping[int, Records], like: np.ndarray) -> ModelUpdate:
        """Return the weighted mean of the sites' updates, by the four stages of secure aggregation.

        A site that fails to answer at one stage is left out of the later ones.
        """
        public_keys = self._collect_public_keys(list(requests))
        inboxes = self._exchange_shares(public_keys)
        masked = self._collect_masked_updates(requests, inboxes, like)
        revealed = self._collect_revealed_shares(summed_sites=list(masked), sharing_sites=set(inboxes))
        total = unmask_sum(masked, revealed, public_keys, self.plan.quorum)
        weighted_sum, count = total[:-1], total[-1]
        if count < len(masked) or not count.is_integer():  # then some mask has not come off
            raise TooFewAnswers
        return ModelUpdate((weighted_sum / count).astype(np.float32), int(count))

    def _ask_for_site_tables(
        self, message_type: str, requests: Mapping[int, Records], expected_sites: Callable[[int], set[int]]
    ) -> dict[int, dict[int, Any]]:
        """Return the table in each site's reply, provided that it has entries for exactly `expected_sites(site)`."""
        replies = self.ask_sites(
            message_type, requests, lambda site, content: read_site_table(content).keys() == expected_sites(site)
        )
        return {site: read_site_table(reply.content) for site, reply in replies.items()}

    def _collect_public_keys(self, sites: list[int]) -> dict[int, list[bytes]]:
        tables = self._ask_for_site_tables(protocol.SETUP, {site: {} for site in sites}, lambda site: {site})
        return {site: table[site] for site, table in tables.items()}

    def _exchange_shares(self, public_keys: Mapping[int, list[bytes]]) -> dict[int, dict[int, bytes]]:
        """Send out the public keys, and return the encrypted shares that come back, by recipient and then by sender."""
        requests = {site: {"table": site_table_record(public_keys)} for site in public_keys}
        sent = self._ask_for_site_tables(protocol.SHARE_KEYS, requests, lambda site: public_keys.keys() - {site})
        return {
            recipient: {sender: sent[sender][recipient] for sender in sent if sender != recipient} for recipient in sent
        }

    def _collect_masked_updates(
        self, train_requests: Mapping[int, Records], inboxes: Mapping[int, Mapping[int, bytes]], like: np.ndarray
    ) -> dict[int, np.ndarray]:
        """Send each site its request to train, with the shares addressed to it, and return the masked updates."""
        requests = {
            site: {**train_requests[site], "table": site_table_record(inbox)} for site, inbox in inboxes.items()
        }
        replies = self.ask_sites(protocol.COLLECT, requests, lambda _, content: _is_valid_masked_update(content, like))
        return {site: read_vector(reply.content) for site, reply in replies.items()}

    def _collect_revealed_shares(self, summed_sites: list[int], sharing_sites: set[int]) -> list[dict[int, bytes]]:
        """Tell the summed sites who is in the sum. Each answers with one share for every site that dealt shares."""
        summed = dict.fromkeys(summed_sites, True)
        requests = {site: {"table": site_table_record(summed)} for site in summed_sites}
        return list(self._ask_for_site_tables(protocol.UNMASK, requests, lambda _: sharing_sites).values())

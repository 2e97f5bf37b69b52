"""The coordinator's rounds, over any Flower Grid."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from synthehr.errors import InputError
from synthehr.federate.outcome import client
from synthehr.federate.outcome.client import as_arrays, as_table, table_of, vector_of
from synthehr.federate.outcome.local_training import ModelUpdate
from synthehr.federate.outcome.plan import FederatedPlan, Federation
from synthehr.federate.outcome.secure_aggregation import unmasked_sum
from synthehr.federate.outcome.transport.flower import ConfigRecord, Grid, Message, RecordDict, strategy

log = logging.getLogger(__name__)

_ATTEMPTS = 3


class GlobalModel(NamedTuple):
    """The shared model, and the round that made it."""

    weights: np.ndarray
    round: int = -1
    examples: int = 0


class TooFewAnswers(Exception):
    pass


def strategy_for(federation: Federation, sites: int) -> strategy.FedAvg:
    """Return Flower's strategy for a round in which this many sites take part."""
    match federation.rule:
        case "fedavg":
            return strategy.FedAvg()
        case "fedprox":
            return strategy.FedProx(proximal_mu=federation.mu)
        case "median":
            return strategy.FedMedian()
        case "trimmed-mean":  # Flower cuts int(beta * sites) from each end
            return strategy.FedTrimmedAvg(beta=(federation.faulty + 0.01) / sites)
        case "krum":
            return strategy.Krum(num_malicious_nodes=federation.faulty)


def _is_update(content: RecordDict, like: np.ndarray) -> bool:
    """One NaN would pass through every rule, the median included."""
    vector, metrics = vector_of(content), dict(content.metric_records["metrics"])
    alike = len(content) == 2 and len(content.array_records["arrays"]) == 1 and list(metrics) == ["num-examples"]
    counted = isinstance(count := metrics["num-examples"], int) and count > 0
    return alike and counted and (vector.shape, vector.dtype) == (like.shape, like.dtype) and np.isfinite(vector).all()


@dataclass
class Coordinator:
    grid: Grid
    plan: FederatedPlan
    names: Mapping[int, str] = field(default_factory=dict)
    timeout: float = 600  # seconds for a site to answer
    wait: float = 0  # seconds for sites to connect

    def _online(self, wanted: int, until: float) -> int:
        while (online := len(list(self.grid.get_node_ids()))) < wanted and time.monotonic() < until:
            time.sleep(0.2)
        return online

    def await_sites(self, grace: float = 0) -> None:
        """Wait for a quorum, and then up to `grace` seconds for the other sites."""
        deadline = time.monotonic() + self.wait
        self._online(self.plan.quorum, deadline)
        if (online := self._online(self.plan.sites, min(deadline, time.monotonic() + grace))) < self.plan.quorum:
            raise InputError(
                f"Only {online} of {self.plan.sites} sites are connected, and a round needs {self.plan.quorum}; "
                "run the same command again to resume."
            )

    def ask(
        self,
        kind: str,
        questions: Mapping[int, Mapping[str, Any]],
        valid: Callable[[int, RecordDict], object] = lambda site, content: True,
        least: int | None = None,
    ) -> dict[int, Message]:
        """Send each site its records, and return the well-formed answers that came in time."""
        stamp = {"config": ConfigRecord({"plan": self.plan.digest})}
        messages = [Message(RecordDict({**stamp, **records}), site, kind) for site, records in questions.items()]
        answers = {}
        for reply in self.grid.send_and_receive(messages, timeout=self.timeout):
            site = reply.metadata.src_node_id
            try:
                if site in questions and reply.has_content() and valid(site, reply.content):
                    answers[site] = reply
            except (KeyError, TypeError, ValueError):
                continue
        for site in questions.keys() - answers.keys():
            log.warning("%s gave no usable answer; going on without it.", self.names.get(site, f"Site {site}"))
        if len(answers) < (self.plan.quorum if least is None else least):
            raise TooFewAnswers
        return answers

    def _open_average(self, number: int, questions: Mapping[int, Mapping[str, Any]], like: np.ndarray) -> ModelUpdate:
        replies = list(self.ask(client.TRAIN, questions, lambda _, content: _is_update(content, like)).values())
        counts: list[Any] = [reply.content.metric_records["metrics"]["num-examples"] for reply in replies]
        arrays, _ = strategy_for(self.plan.federation, len(replies)).aggregate_train(number, replies)
        assert arrays is not None
        return ModelUpdate(arrays["vector"].numpy().astype(np.float32), sum(counts))

    def _secure_average(self, questions: Mapping[int, Mapping[str, Any]], like: np.ndarray) -> ModelUpdate:
        def tables(kind: str, asked: Mapping[int, Any], about: Callable[[int], set[int]]) -> dict[int, dict[int, Any]]:
            replies = self.ask(kind, asked, lambda site, content: table_of(content).keys() == about(site))
            return {site: table_of(reply.content) for site, reply in replies.items()}

        own_keys = tables(client.SETUP, {site: {} for site in questions}, lambda site: {site})
        keys = {site: table[site] for site, table in own_keys.items()}
        asked = {site: {"table": as_table(keys)} for site in keys}
        letters = tables(client.SHARE_KEYS, asked, lambda site: keys.keys() - {site})
        inboxes = {site: {other: letters[other][site] for other in letters if other != site} for site in letters}
        replies = self.ask(
            client.COLLECT,
            {site: {**questions[site], "table": as_table(inbox)} for site, inbox in inboxes.items()},
            lambda _, content: (vector_of(content).shape, vector_of(content).dtype) == ((len(like) + 1,), np.uint64),
        )
        vectors = {site: vector_of(reply.content) for site, reply in replies.items()}
        asked = {site: {"table": as_table(dict.fromkeys(vectors, True))} for site in vectors}
        shares = tables(client.UNMASK, asked, lambda _: set(letters))
        total = unmasked_sum(vectors, list(shares.values()), keys, self.plan.quorum)
        if total[-1] < len(vectors) or total[-1] % 1:  # the last number is a count, unless masks are left in it
            raise TooFewAnswers
        return ModelUpdate((total[:-1] / total[-1]).astype(np.float32), int(total[-1]))

    def _round(self, before: GlobalModel) -> GlobalModel:
        # Not the strategy's `configure_train`, which waits for ever for a site that goes offline during the call.
        number = before.round + 1
        config = ConfigRecord({"plan": self.plan.digest, "server-round": number, "examples": before.examples})
        question = {"arrays": as_arrays(before.weights), "config": config}
        questions = dict.fromkeys(sorted(self.grid.get_node_ids()), question)
        if self.plan.federation.secure:
            weights, examples = self._secure_average(questions, before.weights)
        else:
            weights, examples = self._open_average(number, questions, before.weights)
        return GlobalModel(weights, number, max(examples, before.examples))

    def rounds(self, progress: GlobalModel) -> Iterator[GlobalModel]:
        """Yield the shared model after each round that the plan has left."""
        failures = 0
        while progress.round < self.plan.federation.rounds:
            self.await_sites()
            try:
                progress, failures = self._round(progress), 0
            except TooFewAnswers:
                if (failures := failures + 1) == _ATTEMPTS:
                    raise InputError(
                        f"Round {progress.round + 1} failed {_ATTEMPTS} times, as fewer than {self.plan.quorum} sites "
                        "gave a usable answer; see their messages, then run the same command again to resume."
                    ) from None
            else:
                yield progress

"""A site as a Flower ClientApp. The same one answers in a simulation and in a deployment."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from synthehr.errors import InputError
from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.local_training import DIVERGED, LocalTrainer, ModelUpdate, RoundConfig, epsilon_after
from synthehr.federate.outcome.plan import FORMAT_VERSION, FederatedPlan
from synthehr.federate.outcome.secure_aggregation import RequestRefused, SecureAggregationClient
from synthehr.federate.outcome.transport.flower import (
    Array,
    ArrayRecord,
    ClientApp,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from synthehr.storage import atomic_file

log = logging.getLogger(__name__)

TRAIN, EVALUATE = "train", "evaluate"
SETUP, SHARE_KEYS, COLLECT, UNMASK = (f"train.{stage}" for stage in ("setup", "share_keys", "collect", "unmask"))
REFUSED = 100  # an error code outside Flower's own


def as_arrays(vector: np.ndarray) -> ArrayRecord:
    return ArrayRecord({"vector": Array(vector)})


def vector_of(content: RecordDict) -> np.ndarray:
    return content.array_records["arrays"]["vector"].numpy()


def as_table(by_site: Mapping[int, Any]) -> ConfigRecord:
    return ConfigRecord({str(site): entry for site, entry in by_site.items()})


def table_of(content: RecordDict) -> dict[int, Any]:
    return {int(site): entry for site, entry in content.config_records["table"].items()}


def save_state(path: Path, weights: np.ndarray, **numbers: float | str) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(
            save({"weights": weights}, {"state": json.dumps({"format_version": FORMAT_VERSION, **numbers})})
        )


def load_state(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    try:
        with safe_open(path, "np") as file:
            weights, numbers = file.get_tensor("weights"), json.loads(file.metadata()["state"])
        newer = numbers["format_version"] > FORMAT_VERSION
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged; restore it from a copy.") from error
    if newer:
        raise InputError(f"{path} has a format newer than ours; upgrade synthehr.")
    return weights, numbers


def _whole_number(content: RecordDict, name: str) -> int:
    number = content.config_records["config"].get(name)
    if type(number) is not int or number < 0:  # a bool is an instance of int
        raise RequestRefused(f"`{name}` must be a whole number, and not negative")
    return number


def _shared_weights(content: RecordDict, like: np.ndarray) -> np.ndarray:
    try:
        weights = vector_of(content)
    except (KeyError, TypeError, ValueError, EOFError):
        raise RequestRefused("the request holds no weights") from None
    if (weights.shape, weights.dtype) != (like.shape, like.dtype) or not np.isfinite(weights).all():
        raise RequestRefused("the weights do not fit the plan's network, or are not finite")
    return weights


class SiteClient:
    """Trains once at most for each round of its plan, so no coordinator can make it spend more than its budget."""

    def __init__(self, plan: FederatedPlan, train: OutcomeExamples, ledger: Path | None = None) -> None:
        self.plan, self.ledger = plan, ledger
        self.round, self.rounds_trained, self.latest = -1, 0, None
        if ledger and ledger.exists():
            weights, state = load_state(ledger)
            if state["plan"] != plan.digest:
                raise InputError(f"{ledger} records training under other terms than this invitation's for the study.")
            self.round, self.rounds_trained = state["round"], state["rounds_trained"]
            self.latest = ModelUpdate(weights, state["count"])
        if plan.federation.epsilon is None:  # under DP, no person's gradient may depend on who else is there
            train = train.without_rare_features()
        self.learner = LocalTrainer(plan, train, self.latest.examples if self.latest else None)
        self._masker: SecureAggregationClient | None = None

    @property
    def epsilon(self) -> float | None:
        return epsilon_after(self.plan.federation, self.rounds_trained)

    def update(self, content: RecordDict) -> ModelUpdate:
        """Answer a request to train. All of it is checked before any budget is spent."""
        round = RoundConfig(_whole_number(content, "server-round"), _whole_number(content, "examples"))
        weights = _shared_weights(content, like=self.learner.model.weights())
        if not self.round <= round.number <= self.plan.federation.rounds:
            raise RequestRefused("the round is over, or lies outside the plan")
        if round.number > self.round:  # a round that is asked for again gets the same answer, which costs nothing
            self.latest = self.learner.take_round(weights, round)
            self.round, self.rounds_trained = round.number, self.rounds_trained + (round.number > 0)
            if self.ledger:
                numbers = {"round": self.round, "rounds_trained": self.rounds_trained, "count": self.latest.examples}
                save_state(self.ledger, self.latest.weights, **numbers, plan=self.plan.digest)
                log.info("Trained for round %d of %d.", round.number, self.plan.federation.rounds)
        assert self.latest
        if not np.isfinite(self.latest.weights).all():  # only now, so that a failed round is never drawn again
            raise RequestRefused(DIVERGED)
        return self.latest

    def train(self, message: Message) -> dict[str, Any]:
        if self.plan.federation.secure:
            raise RequestRefused("the plan allows only masked updates")
        update = self.update(message.content)
        return {"arrays": as_arrays(update.weights), "metrics": MetricRecord({"num-examples": update.examples})}

    @property
    def masker(self) -> SecureAggregationClient:
        if not self._masker:
            raise RequestRefused("secure aggregation has not been set up")
        return self._masker

    def setup(self, message: Message) -> dict[str, Any]:
        self._masker = SecureAggregationClient(message.metadata.dst_node_id, self.plan.quorum)
        return {"table": as_table({self._masker.site: self._masker.public_keys()})}

    def share_keys(self, message: Message) -> dict[str, Any]:
        return {"table": as_table(self.masker.share_keys(table_of(message.content)))}

    def collect(self, message: Message) -> dict[str, Any]:
        update = self.update(message.content)
        weighted = update.examples * np.append(update.weights.astype(np.float64), 1)
        return {"arrays": as_arrays(self.masker.masked(table_of(message.content), weighted))}

    def unmask(self, message: Message) -> dict[str, Any]:
        return {"table": as_table(self.masker.unmask(list(table_of(message.content))))}


def client_app(site: SiteClient, finish: Callable[[np.ndarray], dict[str, float]] | None = None) -> ClientApp:
    """`finish` takes the final weights, and returns the figures that the coordinator may have."""
    app = ClientApp()

    def answer_with(handler: Callable[[Message], dict[str, Any]]) -> Callable[[Message, Context], Message]:
        def answer(message: Message, context: Context) -> Message:
            if message.content.config_records.get("config", ConfigRecord()).get("plan") != site.plan.digest:
                raise InputError("The coordinator runs another plan than the invitation's; ask for the current one.")
            try:
                return Message(RecordDict(handler(message)), reply_to=message)
            except RequestRefused as refusal:
                log.warning("Refused a request: %s.", refusal)
                return Message(Error(REFUSED, str(refusal)), reply_to=message)

        return answer

    app.train()(answer_with(site.train))
    for stage in (site.setup, site.share_keys, site.collect, site.unmask):
        app.train(stage.__name__)(answer_with(stage))
    if finish:
        app.evaluate()(answer_with(lambda message: {"metrics": MetricRecord({**finish(vector_of(message.content))})}))
    return app

"""A site's answers to the coordinator, as a Flower ClientApp. The same app serves a simulation and a deployment."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from synthehr.errors import InputError
from synthehr.federate.outcome import protocol
from synthehr.federate.outcome.dp import epsilon_after_rounds
from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.local_training import DIVERGED, LocalTrainer, ModelUpdate, RoundConfig
from synthehr.federate.outcome.plan import FederatedPlan
from synthehr.federate.outcome.protocol import (
    Records,
    RequestRefused,
    is_valid_weights,
    read_site_table,
    read_vector,
    site_table_record,
    vector_record,
)
from synthehr.federate.outcome.secure_aggregation import SecureAggregationClient
from synthehr.federate.outcome.state import load_round_state, save_round_state
from synthehr.federate.outcome.transport.flower import (
    ClientApp,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)

log = logging.getLogger(__name__)


def _require_whole_number(content: RecordDict, name: str) -> int:
    """Return an entry of a request's config, or refuse the request if that is not an int of at least 0."""
    number = content.config_records["config"].get(name)
    if type(number) is not int or number < 0:  # not isinstance, which would let a bool through
        raise RequestRefused(f"`{name}` must be a whole number, and not negative")
    return number


def _require_global_weights(content: RecordDict, like: np.ndarray) -> np.ndarray:
    """Return a request's weights, or refuse the request unless they are finite and of the shape and dtype of `like`."""
    try:
        weights = read_vector(content)
    except (KeyError, TypeError, ValueError, EOFError):
        raise RequestRefused("the request holds no weights") from None
    if not is_valid_weights(weights, like):
        raise RequestRefused("the weights do not fit the plan's network, or are not finite")
    return weights


class SiteClient:
    """One site's side of the rounds.

    It trains at most once for each round of its plan, so no coordinator can make it spend more than its privacy budget.
    Given a `ledger` file, it records each round there before it answers, so the same holds across restarts.
    """

    def __init__(self, plan: FederatedPlan, train: OutcomeExamples, ledger: Path | None = None) -> None:
        self.plan = plan
        self.ledger = ledger
        self.last_round = -1
        self.rounds_trained = 0  # without round 0, and without any round that the site missed
        self.last_update: ModelUpdate | None = None
        if ledger and ledger.exists():
            self._read_ledger(ledger)
        if plan.federation.epsilon is None:  # under DP, no person's gradient may depend on who else is there
            train = train.without_rare_features()
        earlier_count = self.last_update.num_examples if self.last_update else None
        self.trainer = LocalTrainer(plan, train, earlier_count)
        self._aggregation: SecureAggregationClient | None = None

    @property
    def epsilon(self) -> float | None:
        """The ε spent so far, or None without DP."""
        return epsilon_after_rounds(self.plan.federation, self.rounds_trained)

    def _read_ledger(self, ledger: Path) -> None:
        weights, state = load_round_state(ledger)
        if state["plan"] != self.plan.digest:
            raise InputError(f"{ledger} records training under other terms than this invitation's for the study.")
        self.last_round = state["round"]
        self.rounds_trained = state["rounds_trained"]
        self.last_update = ModelUpdate(weights, state["count"])

    def _write_ledger(self, ledger: Path, update: ModelUpdate) -> None:
        state: dict[str, float | str] = {
            "round": self.last_round,
            "rounds_trained": self.rounds_trained,
            "count": update.num_examples,
            "plan": self.plan.digest,
        }
        save_round_state(ledger, update.weights, state)

    def compute_update(self, content: RecordDict) -> ModelUpdate:
        """Return this site's update for a request to train. The request is validated before any budget is spent.

        A round that is asked for again gets the same update as before, which costs nothing.
        """
        config = RoundConfig(
            number=_require_whole_number(content, protocol.ROUND_NUMBER),
            total_examples=_require_whole_number(content, protocol.TOTAL_EXAMPLES),
        )
        weights = _require_global_weights(content, like=self.trainer.model.weights())
        if not self.last_round <= config.number <= self.plan.federation.rounds:
            raise RequestRefused("the round is over, or lies outside the plan")
        if config.number > self.last_round:
            self._train_and_record(weights, config)
        assert self.last_update
        # This comes after the round is recorded, so that a diverged round is never tried again with new noise.
        if not np.isfinite(self.last_update.weights).all():
            raise RequestRefused(DIVERGED)
        return self.last_update

    def _train_and_record(self, weights: np.ndarray, config: RoundConfig) -> None:
        self.last_update = self.trainer.run_round(weights, config)
        self.last_round = config.number
        if config.number > 0:
            self.rounds_trained += 1
        if self.ledger:
            self._write_ledger(self.ledger, self.last_update)
            log.info("Trained for round %d of %d.", config.number, self.plan.federation.rounds)

    def answer_train(self, message: Message) -> Records:
        """Train, and send the update unmasked. Only a plan without secure aggregation allows that."""
        if self.plan.federation.secure:
            raise RequestRefused("the plan allows only masked updates")
        update = self.compute_update(message.content)
        metrics = MetricRecord({protocol.NUM_EXAMPLES: update.num_examples})
        return {"arrays": vector_record(update.weights), "metrics": metrics}

    def _require_aggregation(self) -> SecureAggregationClient:
        if not self._aggregation:
            raise RequestRefused("secure aggregation has not been set up")
        return self._aggregation

    def answer_setup(self, message: Message) -> Records:
        """Begin a secure sum with fresh keys, and send their public halves."""
        site = message.metadata.dst_node_id
        self._aggregation = SecureAggregationClient(site, self.plan.quorum)
        return {"table": site_table_record({site: self._aggregation.public_keys()})}

    def answer_share_keys(self, message: Message) -> Records:
        """Take every site's public keys, and send encrypted shares of this site's secrets for each other site."""
        encrypted_shares = self._require_aggregation().share_keys(read_site_table(message.content))
        return {"table": site_table_record(encrypted_shares)}

    def answer_collect(self, message: Message) -> Records:
        """Train, and send the masked vector [n × weights, n], where n is the update's number of examples.

        From the sum of these vectors, the coordinator gets the weighted mean by dividing by the last entry.
        """
        update = self.compute_update(message.content)
        weighted = update.num_examples * np.append(update.weights.astype(np.float64), 1)
        masked = self._require_aggregation().mask_vector(read_site_table(message.content), weighted)
        return {"arrays": vector_record(masked)}

    def answer_unmask(self, message: Message) -> Records:
        """Take the list of sites whose vectors are in the sum, and send the shares that remove its masks."""
        shares = self._require_aggregation().reveal_shares(list(read_site_table(message.content)))
        return {"table": site_table_record(shares)}


def build_client_app(
    site: SiteClient, on_final_model: Callable[[np.ndarray], dict[str, float]] | None = None
) -> ClientApp:
    """Route each type of message to the site's answer.

    `on_final_model` is called with the final weights, and returns the scores that the coordinator may have.
    """
    app = ClientApp()
    app.train()(_as_flower_handler(site.answer_train, site.plan))
    secure_stages = {
        protocol.SETUP: site.answer_setup,
        protocol.SHARE_KEYS: site.answer_share_keys,
        protocol.COLLECT: site.answer_collect,
        protocol.UNMASK: site.answer_unmask,
    }
    for message_type, answer in secure_stages.items():
        action = message_type.removeprefix("train.")
        app.train(action)(_as_flower_handler(answer, site.plan))
    if on_final_model:

        def answer_evaluate(message: Message) -> Records:
            scores = on_final_model(read_vector(message.content))
            return {"metrics": MetricRecord({**scores})}

        app.evaluate()(_as_flower_handler(answer_evaluate, site.plan))
    return app


def _as_flower_handler(
    answer: Callable[[Message], Records], plan: FederatedPlan
) -> Callable[[Message, Context], Message]:
    """Wrap `answer` so that a request under another plan stops the site, and a refusal becomes an error reply."""

    def handle(message: Message, context: Context) -> Message:
        config = message.content.config_records.get("config", ConfigRecord())
        if config.get(protocol.PLAN_DIGEST) != plan.digest:
            raise InputError("The coordinator runs another plan than the invitation's; ask for the current one.")
        try:
            return Message(RecordDict(dict(answer(message))), reply_to=message)
        except RequestRefused as refusal:
            log.warning("Refused a request: %s.", refusal)
            return Message(Error(protocol.REFUSED, str(refusal)), reply_to=message)

    return handle

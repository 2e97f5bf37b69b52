"""What the sites agree on before training (the plan), and a trained model as a folder of its plan and its weights."""

import hashlib
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from synthehr.errors import InputError
from synthehr.federate.outcome.features import FeatureLayout
from synthehr.federate.outcome.network import DEFAULT_MODEL_CONFIG, OutcomeClassifier
from synthehr.model.finite import require_finite_weights
from synthehr.model.transformer import ModelConfig
from synthehr.predict.task import Task
from synthehr.privacy.accounting import DEFAULT_DELTA, validate_budget
from synthehr.storage import atomic_folder, read_versioned, write_json
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer

FORMAT_VERSION = 1  # of every file that an outcome study writes
MAX_SITES = 50
_WEIGHTS_FILE = "model.safetensors"
_PLAN_FILE = "plan.json"


class LocalSGDConfig(NamedTuple):
    """How a site trains within one round."""

    local_steps: int
    batch_share: float  # of the site's data, in each step
    learning_rate: float


_DEFAULT_SGD = LocalSGDConfig(local_steps=20, batch_share=0.05, learning_rate=0.3)
# DP adds noise at every step, which favours fewer and larger steps.
_DEFAULT_DP_SGD = LocalSGDConfig(local_steps=5, batch_share=0.3, learning_rate=0.35)


class Federation(BaseModel):
    """How the sites train together. Each field is the command-line option of the same name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    network: Literal["lstm", "transformer"] = "lstm"
    rule: Literal["fedavg", "fedprox", "median", "trimmed-mean", "krum"] = "fedavg"  # how updates are aggregated
    rounds: int = Field(20, ge=1, le=1000)
    local_steps: int | None = Field(None, ge=1, le=1000)
    batch_share: float | None = Field(None, gt=0, le=1)
    learning_rate: float | None = Field(None, gt=0, le=10)
    mu: float = Field(0.1, gt=0, le=1)  # the weight of FedProx's proximal term
    faulty: int = Field(1, ge=1)  # sites that a robust rule must withstand
    secure: bool = True  # use secure aggregation
    epsilon: float | None = None  # each site's budget; None trains without DP
    delta: float = DEFAULT_DELTA
    seed: int = Field(0, ge=0, lt=2**32)

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            first = error.errors()[0]
            option = str(first["loc"][0]).replace("_", "-")
            raise InputError(f"--{option}: {first['msg'].lower()}.") from error
        if self.epsilon is not None:
            validate_budget(self.epsilon, self.delta)
        if self.secure and self.robust:
            raise InputError(
                f"--rule {self.rule} compares the sites' updates, which secure aggregation hides; add --no-secure."
            )

    @property
    def robust(self) -> bool:
        """Whether the rule withstands faulty sites (is Byzantine-robust), for which it must see each site's update."""
        return self.rule not in ("fedavg", "fedprox")

    @property
    def local_sgd(self) -> LocalSGDConfig:
        """The options of local SGD, with defaults in place of those that were left out."""
        default = _DEFAULT_SGD if self.epsilon is None else _DEFAULT_DP_SGD
        return LocalSGDConfig(
            local_steps=self.local_steps or default.local_steps,
            batch_share=self.batch_share or default.batch_share,
            learning_rate=self.learning_rate or default.learning_rate,
        )

    def validate_site_count(self, sites: int) -> None:
        """Refuse a number of sites with which these options cannot work."""
        if self.robust:
            fewest = self._fewest_updates()
            limited_by = f"--rule {self.rule} with {self.faulty} faulty site(s)"
        elif self.secure:
            fewest = 3  # of two sites, each could subtract its own update from the sum
            limited_by = "Secure aggregation"
        else:
            fewest = 2
            limited_by = "A federation"
        if not fewest <= sites <= MAX_SITES:
            raise InputError(f"{limited_by} takes {fewest} to {MAX_SITES} sites, and there are {sites}.")

    def quorum(self, sites: int) -> int:
        """Return how many of the sites must answer in a round: over half of them, and enough for the rule."""
        self.validate_site_count(sites)
        majority = sites // 2 + 1
        return max(majority, self._fewest_updates())

    def _fewest_updates(self) -> int:
        """Return the fewest updates that the rule can aggregate."""
        if self.rule == "krum":
            return 2 * self.faulty + 3
        if self.robust:
            return 2 * self.faulty + 1
        return 2


def _task_as_json(task: Task) -> dict[str, Any]:
    """Return a task's fields, with each duration as a float of seconds."""
    return {name: value.total_seconds() if isinstance(value, timedelta) else value for name, value in task}


def _task_from_json(task: Any) -> Any:
    """Undo `_task_as_json`: a task's only floats are its durations."""
    if not isinstance(task, dict):
        return task
    return {name: timedelta(seconds=value) if isinstance(value, float) else value for name, value in task.items()}


@dataclass(frozen=True)
class FederatedPlan:
    """Everything that the sites and the coordinator must agree on. Its fields are stored, and hashed into `digest`."""

    task: Annotated[Task, BeforeValidator(_task_from_json), PlainSerializer(_task_as_json)]
    federation: Federation
    sites: int
    tokenizer: Tokenizer
    pretrained: ModelConfig | None = None  # of the generator that the transformer starts from

    @cached_property
    def quorum(self) -> int:
        return self.federation.quorum(self.sites)

    @cached_property
    def layout(self) -> FeatureLayout:
        return FeatureLayout.from_vocab(vocab_arrays_of(self.tokenizer))

    @cached_property
    def digest(self) -> str:
        """The plan's SHA-256. Every request carries it, so that a site can tell if the coordinator runs another."""
        return hashlib.sha256(_PLAN_ADAPTER.dump_json(self)).hexdigest()

    def build_classifier(self, weights: np.ndarray | None = None) -> OutcomeClassifier:
        """Return a new classifier with these weights, or else with the initial weights of the plan's seed."""
        with torch.random.fork_rng([]):
            torch.manual_seed(self.federation.seed)
            model = OutcomeClassifier(self.layout, self.federation.network, self.pretrained or DEFAULT_MODEL_CONFIG)
        if self.pretrained and self.federation.epsilon:  # noise on so many weights would undo the pretraining
            model.sequence.requires_grad_(False)
        if weights is not None:
            model.set_weights(weights)
        return model


_PLAN_ADAPTER = TypeAdapter(FederatedPlan)


def save_classifier(folder: Path, plan: FederatedPlan, weights: np.ndarray) -> None:
    """Write a model's plan and weights to a folder, unless a weight is NaN or infinite."""
    model = plan.build_classifier(weights)
    require_finite_weights(model)
    # The parameters are views of one vector, and safetensors refuses tensors that share memory.
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    plan_json = _PLAN_ADAPTER.dump_python(plan, mode="json")
    with atomic_folder(folder) as staging:
        (staging / _WEIGHTS_FILE).write_bytes(save(tensors))
        write_json(staging / _PLAN_FILE, {"format_version": FORMAT_VERSION, **plan_json})


def load_classifier(folder: Path) -> tuple[FederatedPlan, OutcomeClassifier]:
    try:
        plan = _PLAN_ADAPTER.validate_python(read_versioned(folder / _PLAN_FILE, FORMAT_VERSION))
        model = plan.build_classifier()
        model.load_state_dict(load_file(folder / _WEIGHTS_FILE))
    except (ValidationError, SafetensorError, RuntimeError, FileNotFoundError) as error:
        raise InputError(f"The outcome model in {folder} is damaged; restore it from a copy.") from error
    require_finite_weights(model)
    return plan, model

"""What the sites agree on before training: the task, the tokenizer, the network and the rules."""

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
from synthehr.federate.outcome.examples import FeatureLayout
from synthehr.federate.outcome.network import SHAPE, OutcomeClassifier
from synthehr.model.finite import require_finite_weights
from synthehr.model.transformer import ModelConfig
from synthehr.predict.task import Task
from synthehr.privacy.accounting import DEFAULT_DELTA, validate_budget
from synthehr.storage import atomic_folder, read_versioned, write_json
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer

FORMAT_VERSION = 1
MAX_SITES = 50
_WEIGHTS, _PLAN = "model.safetensors", "plan.json"


class LocalSGDConfig(NamedTuple):
    local_steps: int
    batch_share: float
    learning_rate: float


_PLAIN_PACE, _PRIVATE_PACE = (
    LocalSGDConfig(20, 0.05, 0.3),
    LocalSGDConfig(5, 0.3, 0.35),
)  # noise favours fewer and larger steps


class Federation(BaseModel):
    """How the sites train together. Each field is the command-line option of the same name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    network: Literal["lstm", "transformer"] = "lstm"
    rule: Literal["fedavg", "fedprox", "median", "trimmed-mean", "krum"] = "fedavg"
    rounds: int = Field(20, ge=1, le=1000)
    local_steps: int | None = Field(None, ge=1, le=1000)
    batch_share: float | None = Field(None, gt=0, le=1)
    learning_rate: float | None = Field(None, gt=0, le=10)
    mu: float = Field(0.1, gt=0, le=1)  # FedProx's pull towards the shared model
    faulty: int = Field(1, ge=1)  # sites that a robust rule must withstand
    secure: bool = True
    epsilon: float | None = None
    delta: float = DEFAULT_DELTA
    seed: int = Field(0, ge=0, lt=2**32)

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg'].lower()}.") from error
        if self.epsilon is not None:
            validate_budget(self.epsilon, self.delta)
        if self.secure and self.robust:
            raise InputError(
                f"--rule {self.rule} compares the sites' updates, which secure aggregation hides; add --no-secure."
            )

    @property
    def robust(self) -> bool:
        return self.rule not in ("fedavg", "fedprox")

    @property
    def pace(self) -> LocalSGDConfig:
        usual = _PLAIN_PACE if self.epsilon is None else _PRIVATE_PACE
        return LocalSGDConfig(*(getattr(self, name) or default for name, default in usual._asdict().items()))

    def quorum(self, sites: int) -> int:
        """Return how many of the sites a round needs, or refuse a federation that is too small for its rules."""
        least, reason = 2, "A federation"
        if self.robust:
            least = 2 * self.faulty + (3 if self.rule == "krum" else 1)
            reason = f"--rule {self.rule} with {self.faulty} faulty site(s)"
        elif self.secure:  # of two sites, each could subtract its own update from the sum
            least, reason = 3, "Secure aggregation"
        if not least <= sites <= MAX_SITES:
            raise InputError(f"{reason} takes {least} to {MAX_SITES} sites, and there are {sites}.")
        return max(sites // 2 + 1, least if self.robust else 2)


def _task_from_json(task: Any) -> Any:
    if isinstance(task, dict):
        return {key: timedelta(seconds=x) if isinstance(x, float) else x for key, x in task.items()}
    return task


def _task_as_json(task: Task) -> dict[str, Any]:
    return {key: x.total_seconds() if isinstance(x, timedelta) else x for key, x in task}


@dataclass(frozen=True)
class FederatedPlan:
    task: Annotated[Task, BeforeValidator(_task_from_json), PlainSerializer(_task_as_json)]
    federation: Federation
    sites: int
    tokenizer: Tokenizer
    pretrained: ModelConfig | None = None  # of the generator that the transformer starts from

    @cached_property
    def quorum(self) -> int:
        return self.federation.quorum(self.sites)

    @cached_property
    def columns(self) -> FeatureLayout:
        return FeatureLayout.of(vocab_arrays_of(self.tokenizer))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(PLAN_JSON.dump_json(self)).hexdigest()

    def classifier(self, weights: np.ndarray | None = None) -> OutcomeClassifier:
        """Return the network, with these weights or else its first ones."""
        with torch.random.fork_rng([]):
            torch.manual_seed(self.federation.seed)
            model = OutcomeClassifier(self.columns, self.federation.network, self.pretrained or SHAPE)
        if self.pretrained and self.federation.epsilon:  # noise on so many weights would undo the pretraining
            model.sequence.requires_grad_(False)
        return model if weights is None else model.with_weights(weights)


PLAN_JSON = TypeAdapter(FederatedPlan)


def save_classifier(folder: Path, plan: FederatedPlan, weights: np.ndarray) -> None:
    model = plan.classifier(weights)
    require_finite_weights(model)
    with atomic_folder(folder) as partial:
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        (partial / _WEIGHTS).write_bytes(save(tensors))
        write_json(partial / _PLAN, {"format_version": FORMAT_VERSION, **PLAN_JSON.dump_python(plan, mode="json")})


def load_classifier(folder: Path) -> tuple[FederatedPlan, OutcomeClassifier]:
    try:
        plan = PLAN_JSON.validate_python(read_versioned(folder / _PLAN, FORMAT_VERSION))
        model = plan.classifier()
        model.load_state_dict(load_file(folder / _WEIGHTS))
    except (ValidationError, SafetensorError, RuntimeError, FileNotFoundError) as error:
        raise InputError(f"The outcome model in {folder} is damaged; restore it from a copy.") from error
    require_finite_weights(model)
    return plan, model

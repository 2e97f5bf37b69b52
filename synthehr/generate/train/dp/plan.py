"""What a DP training fixes before its first step. It is stored, so that resuming neither queries nor plans again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter

from synthehr.generate.train.dp.noisy_statistics import TokenRates
from synthehr.generate.train.moments import TargetMoments
from synthehr.model.transformer import ModelConfig
from synthehr.privacy.accounting import SampledGaussian

_PLAN_FILE = "settled.json"
_MOMENTS_FILE = "moments.npz"


@dataclass(frozen=True)
class SGDPlan:
    mechanism: SampledGaussian  # the noise multiplier, the sampling rate and the steps
    windows: int  # read of each sampled person
    people: int  # a noisy count of the training set
    cut_short_at: float | None = None  # the share of the usual gradients that a cap on time leaves, if not all

    @property
    def batch(self) -> float:
        """The expected number of people in a step, by the noisy count."""
        return self.mechanism.rate * self.people


@dataclass(frozen=True)
class DPPlan:
    """The noisy answers that training needs, and the decisions made from them. An alias is a field's stored key."""

    config: Annotated[ModelConfig, Field(alias="shape")]
    cells: dict[int, float]
    rates: TokenRates
    statistics: SampledGaussian  # all the noisy queries, composed
    sgd: Annotated[SGDPlan, Field(alias="plan")]
    abandoned_delta: float = 0.0  # see `PrivacyBudget`


_PLAN_JSON = TypeAdapter(DPPlan)


def save_plan(work: Path, plan: DPPlan, moments: TargetMoments) -> None:
    (work / _PLAN_FILE).write_bytes(_PLAN_JSON.dump_json(plan, by_alias=True))
    np.savez(work / _MOMENTS_FILE, **vars(moments))


def load_plan(work: Path) -> DPPlan:
    return _PLAN_JSON.validate_json((work / _PLAN_FILE).read_bytes())


def load_moments(work: Path) -> TargetMoments:
    return TargetMoments(**np.load(work / _MOMENTS_FILE))

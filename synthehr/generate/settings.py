"""What a user can ask of training and of sampling."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from synthehr.audit.policy import Policy
from synthehr.errors import InputError

MAX_PATIENTS = 100_000_000
TEMPERATURE_RANGE = (0.01, 10.0)
MAX_SIZE = 24
DEMO_MINUTES = 0.75  # the cap on training on the simulated hospital

# Groups of `Training` fields: those that bring a tokenizer or model from outside, and those that list code prefixes.
STARTING_POINT_OPTIONS = ("tokenizer", "start_from", "generator")
CODE_LIST_OPTIONS = ("condition_on", "exclude_code", "allow_code")
_INCOMPATIBLE_OPTIONS = {
    # What comes from outside may have been made from this site's patients, outside any privacy budget.
    "epsilon": (*STARTING_POINT_OPTIONS, "synthetic", "bins"),
    "tokenizer": ("start_from", "generator", "bins"),
    "start_from": ("generator", "bins", "size"),
    "generator": ("synthetic", "bins", "size", "condition_on", "train_minutes"),
}


def option_flag(name: str) -> str:
    """Return what to call the setting `name` in a message: the command-line option that sets it, if one does."""
    if name == "min_people":
        return "The policy's min_people"
    return f"--{name.replace('_', '-')}"


def validate_combination(given: set[str]) -> None:
    """Refuse options that cannot go together. `given` names the fields of `Training` that are set."""
    for name, others in _INCOMPATIBLE_OPTIONS.items():
        clashing = given.intersection(others)
        if name in given and clashing:
            raise InputError(f"{option_flag(name)} cannot be combined with {option_flag(min(clashing))}.")


@dataclass(frozen=True)
class Training:
    """Options that shape a model. One left unset takes its default, or on a trained run the model's own."""

    data: str | Path | None = None  # a MEDS folder or an event table; by default the simulated hospital
    resplit: bool | None = None  # draw new splits, and ignore the data's own
    person_map: str | Path | None = None  # a table that says which subjects are one person
    exclude_code: Sequence[str] | None = None  # code prefixes to leave out
    exclude_patients: str | Path | None = None  # an opt-out list
    profile: str | Path | None = None  # says which codes mean birth, death, sex and stays
    condition_on: Sequence[str] | None = None  # code prefixes that a `Request` may then use as strata
    bins: str | None = None  # fitted or published
    size: int | str | None = None  # 1 to MAX_SIZE, or published
    train_minutes: float | None = None  # a cap; by default the data decides how long training takes
    epsilon: float | None = None  # train with differential privacy
    delta: float | None = None
    tokenizer: str | Path | None = None  # a federation's shared one
    start_from: str | Path | None = None  # a pack to continue training
    generator: str | Path | None = None  # a pack to use as it is
    synthetic: Sequence[str | Path] | None = None  # MEDS cohorts, or packs to sample, to train on besides the data
    encoding: str | None = None  # of an event table, a person map and an opt-out list; by default UTF-8
    allow_code: Sequence[str] | None = None  # codes to keep although they look like identifiers
    policy: str | Path | Policy | None = None  # the run's audits use it, and the model obeys its `min_people`

    def __post_init__(self) -> None:
        """Refuse values that cannot work."""
        validate_combination({name for name, value in vars(self).items() if value not in (None, ())})
        if isinstance(self.synthetic, str | Path):
            raise InputError("`synthetic` takes a list of cohorts or packs.")
        if self.train_minutes is not None and not 0 < self.train_minutes < math.inf:
            raise InputError("--train-minutes must be a number above 0.")
        if self.bins not in (None, "fitted", "published"):
            raise InputError(f"--bins must be fitted or published, not `{self.bins}`.")
        valid_sizes = ("published", *map(str, range(1, MAX_SIZE + 1)))
        if self.size is not None and str(self.size) not in valid_sizes:
            raise InputError(f"--size must be a whole number from 1 to {MAX_SIZE}, or published.")
        for name in CODE_LIST_OPTIONS:
            codes = getattr(self, name)
            if isinstance(codes, str) or "" in (codes or ()):
                raise InputError(f"{option_flag(name)} takes a list of code prefixes, none of them empty.")


@dataclass(frozen=True)
class Request:
    """The cohort to sample."""

    temperature: float = 1.0
    patients: int | None = None  # by default as many as were trained on
    seed: int = 0
    where: Sequence[str] = ()  # strata that every patient is in
    mix: Mapping[str, float] = field(default_factory=dict)  # strata, each with its exact share of the patients
    grammar: bool = True  # without it the model may break the rules about stays, sex, age and conditions
    device: str = "auto"

    def __post_init__(self) -> None:
        """Refuse values that cannot work."""
        lowest, highest = TEMPERATURE_RANGE
        if not lowest <= self.temperature <= highest:
            raise InputError(f"--temp must be a number from {lowest:g} to {highest:g}.")
        if self.patients is not None and not 1 <= self.patients <= MAX_PATIENTS:
            raise InputError(f"--patients must be from 1 to {MAX_PATIENTS:,}.")
        if self.seed < 0:
            raise InputError("--seed must not be negative.")
        if isinstance(self.where, str):
            raise InputError("`where` takes a list of strata.")
        for stratum, share in self.mix.items():
            if not 0 <= share <= 1:
                raise InputError(f"--mix {stratum}={share}: a share must be from 0 to 1.")

    @property
    def strata(self) -> set[str]:
        """Every stratum that `where` or `mix` names."""
        return {*self.where, *self.mix}

"""The thresholds that turn measurements into a verdict, and which of them an audit follows."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from synthehr.configuration import as_input_error, read_toml
from synthehr.run.manifest import Manifest

_DEFAULTS = read_toml(Path(__file__).with_name("policy.toml"))
_STRICTER_WHEN_HIGHER = {"min_people", "min_non_members", "false_alarm"}  # every other key is stricter when lower

Share = Annotated[float, Field(ge=0, le=1)]
ShareBound = Annotated[float, Field(gt=0, le=1)]  # no upper bound is under 0
Auc = Annotated[float, Field(ge=0.5, le=1)]


class Policy(BaseModel):
    """The audit's thresholds. See policy.toml for each key's meaning and default."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)
    min_people: int = Field(ge=1)
    min_non_members: int = Field(ge=2)
    min_subgroup: int = Field(ge=11)
    false_alarm: float = Field(ge=1e-9, le=0.5)
    max_auc: Auc
    max_auc_bound: float = Field(gt=0.5, le=1)
    max_subgroup_auc_bound: float = Field(default=_DEFAULTS["max_subgroup_auc_bound"], gt=0.5, le=1)
    max_tpr: Share
    max_tpr_bound: ShareBound = _DEFAULTS["max_tpr_bound"]
    copy_floor: float = Field(gt=0)
    copy_margin: float = Field(ge=1)
    max_value_odds: float = Field(ge=1)
    max_value_odds_bound: float = Field(default=_DEFAULTS["max_value_odds_bound"], gt=1)
    max_risk: Share
    max_risk_bound: ShareBound = _DEFAULTS["max_risk_bound"]
    max_excess_bound: Share = _DEFAULTS["max_excess_bound"]
    max_glitch_excess: Share
    max_glitch_excess_bound: ShareBound = _DEFAULTS["max_glitch_excess_bound"]
    sensitive_codes: list[Annotated[str, Field(min_length=1)]] = Field(max_length=50)

    @property
    def loosened(self) -> list[str]:
        """The keys that let through more than their defaults do."""
        defaults = load_policy().model_dump(exclude={"sensitive_codes"})
        return [key for key, default in defaults.items() if _is_looser(key, getattr(self, key), default)]

    def level(self, tests: int) -> float:
        """Return the one-sided significance level of one among `tests` tests (Bonferroni)."""
        return self.false_alarm / 2 / max(tests, 1)


GivenPolicy = str | Path | Policy | None  # what a command takes: a policy, the path of its TOML file, or neither


def _is_looser(key: str, value: float, default: float) -> bool:
    return value < default if key in _STRICTER_WHEN_HIGHER else value > default


def load_policy(path: str | Path | None = None) -> Policy:
    """Return the default policy, with the keys in the file at `path` laid over it."""
    try:
        return Policy(**_DEFAULTS | (read_toml(path) if path else {}))
    except ValidationError as error:
        raise as_input_error(error, path) from error


def as_policy(policy: GivenPolicy) -> Policy:
    """Return the policy itself, the one in a file, or for None the default."""
    return policy if isinstance(policy, Policy) else load_policy(policy)


def non_default_keys(policy: Policy) -> dict[str, Any]:
    """Return the keys that differ from their defaults, with their values.

    A run stores only these, so the others follow the defaults of whichever version of synthehr audits it.
    """
    defaults = load_policy().model_dump()
    return {key: value for key, value in policy.model_dump().items() if value != defaults[key]}


def policy_for(manifest: Manifest, policy: GivenPolicy = None) -> Policy:
    """Return the policy that a command was given, or else the one that its run was trained under."""
    if policy is not None:
        return as_policy(policy)
    return Policy(**load_policy().model_dump() | manifest.policy)


def never_looser(policy: Policy) -> Policy:
    """Put loosened keys back to their defaults. Other sites rely on a pack or a clearance, and see no policy."""
    defaults = load_policy()
    return policy.model_copy(update={key: getattr(defaults, key) for key in policy.loosened})

"""Which policy an audit follows: the one that it is given, or else the one that its run was trained under."""

from pathlib import Path
from typing import Any

from synthehr.audit.policy import Policy, load_policy
from synthehr.run.manifest import Manifest

GivenPolicy = str | Path | Policy | None


def given_policy(policy: GivenPolicy) -> Policy:
    return policy if isinstance(policy, Policy) else load_policy(policy)


def changed_keys(policy: Policy) -> dict[str, Any]:
    """Return what a run stores of a policy. The other keys follow the defaults of whichever release audits it."""
    default = load_policy().model_dump()
    return {key: value for key, value in policy.model_dump().items() if value != default[key]}


def policy_for(manifest: Manifest, policy: GivenPolicy = None) -> Policy:
    if policy is not None:
        return given_policy(policy)
    return Policy(**load_policy().model_dump() | manifest.policy)


def never_looser(policy: Policy) -> Policy:
    """Put loosened keys back to their defaults. Other sites rely on a pack or a clearance, and see no policy."""
    default = load_policy()
    return policy.model_copy(update={key: getattr(default, key) for key in policy.loosened})

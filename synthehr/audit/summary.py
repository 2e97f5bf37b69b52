"""Put the checks together with what a reader needs to know about the run."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import polars as pl

from synthehr.audit.checks import copies, membership
from synthehr.audit.checks.attack_scores import detectable_auc
from synthehr.audit.evidence import CANDIDATE, Evidence, sampling_metadata
from synthehr.audit.result import AuditReport
from synthehr.audit.verdict import Check, CheckGroup, Verdict, count_in_words, min_reported_count
from synthehr.cohort.profile import has_prefix, has_role
from synthehr.cohort.read import HELD_OUT, TRAIN
from synthehr.fidelity.metrics.r2 import headline_r2
from synthehr.run.manifest import Manifest


def _population(evidence: Evidence) -> dict[str, Any]:
    members, non_members = (evidence.real.split(name).people for name in (TRAIN, HELD_OUT))
    return {
        "unit": evidence.real.unit,
        "members": count_in_words(members, evidence.policy),
        "non_members": count_in_words(non_members, evidence.policy),
        "synthetic_patients": len(evidence.synthetic),
        "synthetic_events": evidence.synthetic.events,
    }


def _sensitivity(evidence: Evidence) -> dict[str, Any]:
    """The smallest leaks that would have been found."""
    found: dict[str, Any] = {"smallest_copy": None, "copies_caught": {}, "smallest_share": {}, "smallest_auc": None}
    if evidence.measured("sharing"):
        found |= copies.sensitivity(evidence)
        if not evidence.too_few(targets := evidence.targets(CANDIDATE)):
            members, attacks = int(evidence.mask("member")[targets].sum()), membership.ATTACKS * len(evidence.releases)
            auc = detectable_auc(members, int(targets.sum()) - members, attacks, evidence.policy)
            found |= {"smallest_auc": round(auc, 2)}
    return found


def _fidelity(evidence: Evidence) -> dict[str, float | None]:
    members = evidence.comparable.split(TRAIN)
    if members.people < min_reported_count(evidence.policy):
        return {}
    figures = headline_r2(members, evidence.synthetic)
    return {name: round(value, 4) if math.isfinite(value) else None for name, value in figures.items()}


def _shown_policy(evidence: Evidence) -> dict[str, Any]:
    """The policy, without the names of sensitive codes that few people have."""
    common = evidence.codebook.filter(pl.col("people") >= min_reported_count(evidence.policy))
    names = [
        code if common.filter(has_prefix([code])).height else "(withheld)" for code in evidence.policy.sensitive_codes
    ]
    return evidence.policy.model_dump() | {"sensitive_codes": names}


def _blind_spots(evidence: Evidence) -> list[str]:
    advice = [
        f"No code in the real data is known to mean {role}, so the checks that need it saw nothing. If the data "
        "records it, name its codes with --profile."
        for role in ("birth", "sex")
        if evidence.codebook.filter(has_role(getattr(evidence.profile, role))).is_empty()
    ]
    released = evidence.synthetic_codes.to_frame()
    advice += [
        f"Sensitive code {number} of the policy is not in the candidate. If it should be, check its spelling."
        for number, prefix in enumerate(evidence.policy.sensitive_codes, start=1)
        if released.filter(has_prefix([prefix])).is_empty()
    ]
    if evidence.real.subjects["split"].has_nulls():
        advice.append("Some real subjects are in no known split. They were taken to be unseen by the generator.")
    return advice


def _guarantee(manifest: Manifest) -> dict[str, Any] | None:
    if manifest.privacy is None:
        return None
    return manifest.privacy.model_dump() | {"covers_splits": manifest.source.private_splits}


def summarise(
    manifest: Manifest,
    evidence: Evidence,
    checks: list[Check],
    advice: list[str],
    files: dict[str, str],
    weights: list[Check] | None,
    allowed: Sequence[str],
) -> AuditReport:
    """Make the report. `manifest` is the run's from before this audit was recorded."""
    excluded = {"codes": manifest.source.excluded_codes, "patients": manifest.source.excluded_patients}
    checks = sorted(checks, key=lambda check: list(CheckGroup).index(check.group))
    readable = evidence.measured("codebook")
    return AuditReport(
        checks=[check for check in checks if check.verdict is not Verdict.NOT_TESTED],
        not_tested=[check for check in checks if check.verdict is Verdict.NOT_TESTED],
        weights=weights,
        advice=advice + (_blind_spots(evidence) if readable else []),
        population=_population(evidence),
        sensitivity=_sensitivity(evidence),
        fidelity=_fidelity(evidence),
        policy=_shown_policy(evidence) if readable else evidence.policy.model_dump(exclude={"sensitive_codes"}),
        loosened=evidence.policy.loosened,
        earlier_attempts=dict(Counter(attempt.verdict for attempt in manifest.attempts)),
        earlier_releases=len(evidence.earlier),
        demo=manifest.demo or bool(sampling_metadata(evidence.synthetic).get("demo")),
        privacy=_guarantee(manifest),
        exclusions=[kind for kind, any_excluded in excluded.items() if any_excluded],
        identifiers=manifest.screening.reasons(),
        allowed_codes=len(set(allowed)),
        steered=evidence.steered,
        files=files,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        synthehr_version=version("synthehr"),
    )

"""Make the report: the checks, together with what a reader needs to know about the run."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import polars as pl

from synthehr.audit.checks.copy_controls import copy_sensitivity
from synthehr.audit.checks.membership import ATTACKS_PER_RELEASE
from synthehr.audit.checks.power import detectable_auc
from synthehr.audit.evidence import CANDIDATE, Evidence, sampling_metadata
from synthehr.audit.result import AuditReport
from synthehr.audit.verdict import Check, CheckGroup, Verdict, count_in_words, min_reported_count
from synthehr.cohort.profile import has_prefix, has_role
from synthehr.cohort.read import HELD_OUT, TRAIN
from synthehr.fidelity.metrics.r2 import headline_r2
from synthehr.run.manifest import Manifest


def _population(evidence: Evidence) -> dict[str, Any]:
    """Return the sizes of what was compared, with small counts of real people suppressed."""
    return {
        "unit": evidence.real.unit,
        "members": count_in_words(evidence.real.split(TRAIN).people, evidence.policy),
        "non_members": count_in_words(evidence.real.split(HELD_OUT).people, evidence.policy),
        "synthetic_patients": len(evidence.synthetic),
        "synthetic_events": evidence.synthetic.events,
    }


def _smallest_auc(evidence: Evidence) -> float | None:
    """Return the smallest AUC of a membership attack that would have been failed, or None with too few people."""
    targets = evidence.targets(CANDIDATE)
    if evidence.too_few_to_compare(targets):
        return None
    members = int(evidence.is_member[targets].sum())
    non_members = int(targets.sum()) - members
    attacks = ATTACKS_PER_RELEASE * len(evidence.releases)
    return round(detectable_auc(members, non_members, attacks, evidence.policy), 2)


def _sensitivity(evidence: Evidence) -> dict[str, Any]:
    """Return the smallest leaks that would have been found. If the n-gram index crashed, none would."""
    if not evidence.is_computed("overlap"):
        return {"smallest_copy": None, "copies_caught": {}, "smallest_share": {}, "smallest_auc": None}
    return copy_sensitivity(evidence) | {"smallest_auc": _smallest_auc(evidence)}


def _fidelity(evidence: Evidence) -> dict[str, float | None]:
    """Return the headline figures of fidelity against the comparable members, unless those are too few to show."""
    members = evidence.comparable.split(TRAIN)
    if members.people < min_reported_count(evidence.policy):
        return {}
    figures = headline_r2(members, evidence.synthetic)
    return {name: round(value, 4) if math.isfinite(value) else None for name, value in figures.items()}


def _publishable_policy(evidence: Evidence) -> dict[str, Any]:
    """Return the policy without the names of sensitive codes that few people have, or might have."""
    if not evidence.is_computed("code_stats"):  # computing it crashed, and would again
        return evidence.policy.model_dump(exclude={"sensitive_codes"})
    common = evidence.code_stats.filter(pl.col("people") >= min_reported_count(evidence.policy))
    names = [
        code if common.filter(has_prefix([code])).height else "(withheld)" for code in evidence.policy.sensitive_codes
    ]
    return evidence.policy.model_dump() | {"sensitive_codes": names}


def _blind_spots(evidence: Evidence) -> list[str]:
    """Return advice on what the checks could not see: unknown codes for birth or sex, sensitive codes and splits."""
    if not evidence.is_computed("code_stats"):  # computing it crashed, and would again
        return []
    advice = [
        f"No code in the real data is known to mean {role}, so the checks that need it saw nothing. If the data "
        "records it, name its codes with --profile."
        for role in ("birth", "sex")
        if evidence.code_stats.filter(has_role(getattr(evidence.profile, role))).is_empty()
    ]
    synthetic_codes = evidence.synthetic_codes.to_frame()
    # Sensitive codes go by their place in the policy, since a report must not name one that may be rare.
    advice += [
        f"Sensitive code {number} of the policy is not in the candidate. If it should be, check its spelling."
        for number, prefix in enumerate(evidence.policy.sensitive_codes, start=1)
        if synthetic_codes.filter(has_prefix([prefix])).is_empty()
    ]
    if evidence.real.subjects["split"].has_nulls():
        advice.append("Some real subjects are in no known split. They were taken to be unseen by the generator.")
    return advice


def _dp_guarantee(manifest: Manifest) -> dict[str, Any] | None:
    if manifest.privacy is None:
        return None
    return manifest.privacy.model_dump() | {"covers_splits": manifest.source.private_splits}


def make_report(
    manifest: Manifest,
    evidence: Evidence,
    checks: list[Check],
    *,
    files: dict[str, str],
    allowed_codes: Sequence[str],
    advice: Sequence[str] = (),
    weights: list[Check] | None = None,
) -> AuditReport:
    """Make the report of an audit. `manifest` is the run's from before this audit was recorded."""
    excluded = {"codes": manifest.source.excluded_codes, "patients": manifest.source.excluded_patients}
    checks = sorted(checks, key=lambda check: list(CheckGroup).index(check.group))
    return AuditReport(
        checks=[check for check in checks if check.verdict is not Verdict.NOT_TESTED],
        not_tested=[check for check in checks if check.verdict is Verdict.NOT_TESTED],
        weights=weights,
        advice=[*advice, *_blind_spots(evidence)],
        population=_population(evidence),
        sensitivity=_sensitivity(evidence),
        fidelity=_fidelity(evidence),
        policy=_publishable_policy(evidence),
        loosened=evidence.policy.loosened,
        earlier_attempts=dict(Counter(attempt.verdict for attempt in manifest.attempts)),
        earlier_releases=len(evidence.earlier),
        demo=manifest.demo or bool(sampling_metadata(evidence.synthetic).get("demo")),
        cut_short_at=manifest.cut_short_at,
        privacy=_dp_guarantee(manifest),
        exclusions=[kind for kind, any_excluded in excluded.items() if any_excluded],
        identifiers=manifest.screening.reasons(),
        allowed_codes=len(set(allowed_codes)),
        steered=evidence.steered,
        files=files,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        synthehr_version=version("synthehr"),
    )

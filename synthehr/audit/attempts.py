"""Run an audit for any command, and record it, so that no one can sample until luck gives a PASS."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from synthehr.audit import release
from synthehr.audit.checklist import CHECKLIST, run_checks
from synthehr.audit.checks.identifiers import IDENTIFIERS, OLD_AGES
from synthehr.audit.checks.rare import RARE_VALUES
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN, suited_to
from synthehr.audit.verdict import Check, CheckGroup, Verdict, fail_if, overall
from synthehr.run.folder import Run
from synthehr.run.manifest import Attempt, AuditKind, Manifest

log = logging.getLogger(__name__)

EARLIER_ATTEMPTS = "model's earlier attempts"


@dataclass(frozen=True)
class AuditContext:
    """Which command audits which model, under which policy."""

    kind: AuditKind
    model: str | None  # None for another generator's cohort
    policy: Policy
    files: Mapping[str, str] = field(default_factory=dict)  # SHA-256 by name, of a cohort that may be handed out


def _exposes_members(check: Check) -> bool:
    """Say whether a check measures a leak of the model, which another sample could hide by chance."""
    by_group = check.group in (CheckGroup.COPIES, CheckGroup.MEMBERSHIP, CheckGroup.ANONYMETER)
    return by_group or check.name.startswith((RARE_VALUES, IDENTIFIERS, OLD_AGES))


def check_not_barred(manifest: Manifest, model: str) -> Check:
    """Fail a model that has leaked once."""
    barred = model in manifest.barred
    finding = f"{'An' if barred else 'No'} earlier audit found this model copying or exposing its members."
    remedy = f"This model is barred from release. {RETRAIN}"
    return Check(EARLIER_ATTEMPTS, CheckGroup.MEMBERSHIP, fail_if(barred), finding, remedy)


def _withdraw_releases(run: Run, attempt: Attempt) -> None:
    """Withdraw every release of a barred model, and the standing one if the run's candidate has not passed."""
    manifest = run.manifest()
    leaked = f"A later audit found that the model behind this release exposes its members ({attempt.time})."
    if attempt.model == manifest.model_id and attempt.barred:
        release.withdraw_standing(run, leaked)
    elif attempt.kind == "audit" and attempt.verdict != Verdict.PASS:
        release.withdraw_standing(run, f"A later audit of this run, on {attempt.time}, ended in {attempt.verdict}.")
    discredited = [own.files.items() for own in manifest.attempts if own.files and own.model in manifest.barred]
    for folder in run.numbered_folders() if discredited else ():
        released = release.reported_files(folder).items()
        if any(files <= released for files in discredited):
            release.withdraw(folder, leaked)
    if attempt.barred and attempt.model in manifest.packed:
        log.warning("This model was packed before it was barred. Ask whoever has the pack to stop using it.")


def run_audit(
    run: Run,
    occasion: AuditContext,
    evidence: Evidence | None,
    steps: Iterable[str] = CHECKLIST,
    further: Sequence[Check] = (),
    on_weights: Sequence[Check] = (),
) -> list[Check]:
    """Examine a cohort by these `steps`, record the attempt, and withdraw the releases that it discredits.

    Return those checks with the `further` ones and those `on_weights`, which the caller has made. The attempt is in
    the manifest before anything tells its verdict. Weights that show their members may still write safe cohorts, so
    a check `on_weights` never bars the model.
    """
    manifest = run.manifest()
    checks = [*(run_checks(evidence, steps) if evidence else []), *further]
    if occasion.model:
        checks.append(check_not_barred(manifest, occasion.model))
    failed = [check for check in checks if check.verdict is Verdict.FAIL]
    attempt = Attempt(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        kind=occasion.kind,
        model=occasion.model,
        verdict=overall([*checks, *on_weights]).value,
        failed=sorted({check.group.value for check in failed}),
        barred=any(map(_exposes_members, failed)),
        loosened=occasion.policy.loosened,
        min_people=occasion.policy.min_people,
        files=dict(occasion.files),
    )
    run.record(attempts=[*manifest.attempts, attempt])
    _withdraw_releases(run, attempt)
    return suited_to(manifest, [*checks, *on_weights])

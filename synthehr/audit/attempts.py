"""Run an audit for any command, and record it, so that no one can sample until luck gives a PASS."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from synthehr.audit import release
from synthehr.audit.checklist import CHECKLIST, run_checks
from synthehr.audit.checks.identifiers import IDENTIFIERS, OLD_AGES
from synthehr.audit.checks.rare import RARE_VALUES
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN, with_adapted_remedies
from synthehr.audit.verdict import Check, CheckGroup, Verdict, fail_if, overall
from synthehr.run.folder import Run
from synthehr.run.manifest import Attempt, AuditKind, Manifest

log = logging.getLogger(__name__)

EARLIER_ATTEMPTS = "model's earlier attempts"  # the name of a check
# A FAIL in one of these groups, or of a check whose name starts so, bars the model from release.
_BARRING_GROUPS = (CheckGroup.COPIES, CheckGroup.MEMBERSHIP, CheckGroup.ANONYMETER)
_BARRING_NAMES = (RARE_VALUES, IDENTIFIERS, OLD_AGES)


@dataclass(frozen=True)
class AuditContext:
    """Which command audits which model, under which policy."""

    kind: AuditKind
    model: str | None  # the model's id, or None for another generator's cohort
    policy: Policy
    files: Mapping[str, str] = field(default_factory=dict)  # SHA-256 by name, of a cohort that may be handed out


def _bars_model(failed: Check) -> bool:
    """Say whether a failed check shows a leak of the model itself, which another sample could hide by chance."""
    return failed.group in _BARRING_GROUPS or failed.name.startswith(_BARRING_NAMES)


def check_not_barred(manifest: Manifest, model: str) -> Check:
    """Fail a model that an earlier audit found leaking."""
    barred = model in manifest.barred
    finding = f"{'An' if barred else 'No'} earlier audit found this model copying or exposing its members."
    remedy = f"This model is barred from release. {RETRAIN}"
    return Check(EARLIER_ATTEMPTS, CheckGroup.MEMBERSHIP, fail_if(barred), finding, remedy)


def _archived_releases_of_barred_models(run: Run, manifest: Manifest) -> list[Path]:
    """Return the folders `earlier/N` whose report lists all the files of some audited cohort of a barred model."""
    cohorts = [attempt.files for attempt in manifest.attempts if attempt.files and attempt.model in manifest.barred]
    if not cohorts:
        return []
    folders = []
    for folder in run.numbered_folders():
        reported = release.reported_files(folder)
        if any(files.items() <= reported.items() for files in cohorts):
            folders.append(folder)
    return folders


def _withdraw_releases(run: Run, attempt: Attempt) -> None:
    """Withdraw every release of a barred model, and the current release if the run's candidate has not passed."""
    manifest = run.manifest()
    leaked = f"A later audit found that the model behind this release exposes its members ({attempt.time})."
    if attempt.model == manifest.model_id and attempt.barred:
        release.withdraw_current(run, leaked)
    elif attempt.kind == "audit" and attempt.verdict != Verdict.PASS:
        release.withdraw_current(run, f"A later audit of this run, on {attempt.time}, ended in {attempt.verdict}.")
    for folder in _archived_releases_of_barred_models(run, manifest):
        release.withdraw(folder, leaked)
    if attempt.barred and attempt.model in manifest.packed:
        log.warning("This model was packed before it was barred. Ask whoever has the pack to stop using it.")


def run_audit(
    run: Run,
    context: AuditContext,
    evidence: Evidence | None,
    names: Iterable[str] = CHECKLIST,
    further: Sequence[Check] = (),
    on_weights: Sequence[Check] = (),
) -> list[Check]:
    """Run these entries of the `CHECKLIST`, record the attempt, and withdraw the releases that it discredits.

    `further` and `on_weights` are checks that the caller has already run; they are recorded and returned with the
    rest. Without `evidence`, no entry is run. The attempt is in the manifest before anything tells its verdict. Weights
    that show their members may still write safe cohorts, so a check `on_weights` never bars the model.
    """
    manifest = run.manifest()
    checks = run_checks(evidence, names) if evidence else []
    checks += further
    if context.model:
        checks.append(check_not_barred(manifest, context.model))
    failed = [check for check in checks if check.verdict is Verdict.FAIL]
    attempt = Attempt(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        kind=context.kind,
        model=context.model,
        verdict=overall([*checks, *on_weights]).value,
        failed=sorted({check.group.value for check in failed}),
        barred=any(map(_bars_model, failed)),
        loosened=context.policy.loosened,
        min_people=context.policy.min_people,
        files=dict(context.files),
    )
    run.record(attempts=[*manifest.attempts, attempt])
    _withdraw_releases(run, attempt)
    return with_adapted_remedies(manifest, [*checks, *on_weights])

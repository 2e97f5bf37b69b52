"""The audit that a site's generator must pass before its weights may leave the site."""

from pathlib import Path
from tempfile import TemporaryDirectory

from synthehr.audit.attempts import AuditContext, run_audit
from synthehr.audit.checklist import PACK_CHECKS, check_files_for_run, check_weights_for_run
from synthehr.audit.evidence import evidence_for_run
from synthehr.audit.policy import Policy
from synthehr.audit.verdict import Check, Verdict, overall
from synthehr.cohort.read import TRAIN, open_cohort
from synthehr.errors import InputError
from synthehr.generate.checkpoint import WEIGHTS
from synthehr.generate.sample.cohort import write_synthetic
from synthehr.generate.settings import Request
from synthehr.generate.train.attack_losses import score_attacked_patients
from synthehr.run.folder import Run
from synthehr.run.manifest import Manifest
from synthehr.storage import sha256

# Whoever holds the weights can sample without end, so the audited sample is this many times the training split.
OVERSAMPLING = 10


def require_packable(run: Run, manifest: Manifest) -> None:
    """Refuse a run unless its weights are intact, use a shared tokenizer, and saw no pack or unaudited cohort."""
    if not manifest.model or not manifest.sources.tokenizer:
        raise InputError(
            f"{run.path} has no generator of a shared tokenizer; make one with `synthehr train --tokenizer FILE`."
        )
    if manifest.sources.packs or manifest.sources.unaudited:
        raise InputError("This generator has learned from patients whom this site cannot audit, so it stays here.")
    if sha256(run.model / WEIGHTS) != manifest.model_id:
        raise InputError(f"The weights in {run.model} are not those that this run trained; train again.")


def audit_generator(run: Run, policy: Policy, device: str) -> list[Check]:
    """Attack the run's weights and, if they hold up, audit a large sample. Return the recorded checks."""
    manifest = run.manifest()
    context = AuditContext("pack", manifest.model_id, policy)
    real = run.cohort()
    if run.reference_weights.exists():
        score_attacked_patients(run, device)
    weight_checks = check_weights_for_run(run, real, policy)
    if overall(weight_checks) is not Verdict.PASS or manifest.model_id in manifest.barred:
        return run_audit(run, context, None, on_weights=weight_checks)  # no sample could make this a PASS
    with TemporaryDirectory(prefix=".scratch-", dir=run.private) as scratch:
        sample = Path(scratch) / "sample"
        write_synthetic(run, sample, Request(patients=OVERSAMPLING * len(real.split(TRAIN)), device=device))
        evidence = evidence_for_run(run, open_cohort(sample), policy)
        file_checks = check_files_for_run(run, evidence)
        return run_audit(run, context, evidence, PACK_CHECKS, further=file_checks, on_weights=weight_checks)

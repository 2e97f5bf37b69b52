"""`synthehr audit`: check a run's candidate or another generator's output, report, and release on a PASS."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from synthehr.audit import release
from synthehr.audit.attempts import AuditContext, run_audit
from synthehr.audit.checklist import advice_on_outside_files, check_candidate_files, check_files, check_weights_for_run
from synthehr.audit.checks.sites import check_sites
from synthehr.audit.checks.weights import check_audit_covers_model
from synthehr.audit.evidence import Evidence, evidence_for_run, sampling_metadata
from synthehr.audit.findings import write_private_findings
from synthehr.audit.policy import GivenPolicy, Policy, as_policy, policy_for
from synthehr.audit.remedies import with_adapted_remedies
from synthehr.audit.result import AuditReport
from synthehr.audit.summary import make_report
from synthehr.audit.verdict import Check, Verdict
from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.layout import has_other_files
from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.people.person_map import apply_person_map
from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import TRAIN, Cohort, open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.pipeline.outside_cohorts import outside_paths, require_no_model
from synthehr.report.audit import data_card, write_audit_page
from synthehr.run.folder import DATA_CARD, Run, open_run
from synthehr.run.manifest import Manifest
from synthehr.storage import write_json

log = logging.getLogger(__name__)

PathLike = str | Path
# Under report/: the whole report of a differentially private release, whose own audit.json holds only verdicts.
FIGURES = "audit-figures.json"


def audit_cohort(
    run: PathLike = DEFAULT_RUN,
    *,
    real: PathLike | None = None,
    synthetic: PathLike | None = None,
    policy: GivenPolicy = None,
    profile: PathLike | None = None,
    person_map: PathLike | None = None,
    allow_code: Sequence[str] | None = None,
) -> AuditReport:
    """Audit the candidate of `run`, write `report/`, and on a PASS write `release/`.

    With `real` and `synthetic`, judge any generator's MEDS output instead, and write only the report.
    """
    outside = outside_paths(real, synthetic, profile=profile, person_map=person_map, allow_code=allow_code)
    if outside is None:
        with open_run(run) as opened:
            return _audit_candidate(opened, policy_for(opened.manifest(), policy))

    thresholds = as_policy(policy)
    code_roles = load_profile(profile)
    files = release.file_hashes(Path(outside.synthetic))  # before anything is read
    real_cohort = _open_outside_real(outside.real, code_roles, person_map)
    synthetic_cohort = open_cohort(outside.synthetic, use_splits=False)
    with open_run(run, create=True) as opened:
        require_no_model(opened, opened.release)
        evidence = Evidence(real_cohort, synthetic_cohort, code_roles, thresholds, scratch=opened.private)
        return _audit_outside(opened, evidence, files, allow_code or ())


def _audit_candidate(run: Run, policy: Policy) -> AuditReport:
    """Snapshot a run's candidate, check its files and events, attack the weights, report, and release on a PASS."""
    manifest = run.manifest()
    sampling = _require_current_candidate(run, manifest)
    allowed_codes = manifest.options.allow_code
    with release.snapshot(run) as audited:
        files = release.file_hashes(audited)
        evidence = evidence_for_run(run, open_cohort(audited, use_splits=False), policy, files)
        unscreened = open_cohort(run.real)

        file_checks = [
            *check_sites(manifest, sampling, files),
            *check_files(evidence, unscreened, allowed_codes),
            *check_candidate_files(evidence),
        ]
        checks = run_audit(run, AuditContext("audit", manifest.model_id, policy, files), evidence, further=file_checks)
        weights = _check_weights(run, manifest, evidence)

        report = make_report(manifest, evidence, checks, files=files, allowed_codes=allowed_codes, weights=weights)
        write_private_findings(run, report.checks, evidence, unscreened, allowed_codes)
        if report.verdict is Verdict.PASS:
            return _release(run, report, audited)
        return _write_report(run, report)


def _require_current_candidate(run: Run, manifest: Manifest) -> dict[str, Any]:
    """Refuse a run that has no candidate of its present model. Return the candidate's sampling metadata."""
    if not run.candidate.is_dir():
        raise InputError(f"{run.path} has no candidate to audit; sample one with `synthehr generate`.")
    sampling = sampling_metadata(open_cohort(run.candidate, use_splits=False))
    if sampling.get("model", manifest.model_id) != manifest.model_id:
        raise InputError(f"The candidate in {run.path} is not from its present model; run `synthehr generate` again.")
    if has_other_files(run.candidate):
        log.warning("The candidate holds files that are no part of MEDS. They will not be released.")
    return sampling


def _check_weights(run: Run, manifest: Manifest, evidence: Evidence) -> list[Check] | None:
    """Return the checks that decide whether the run's weights may be shared, or None if it has no model."""
    if not run.model.exists():
        return None
    if run.reference_weights.exists():
        from synthehr.generate.train.attack_losses import score_attacked_patients  # the one part that needs torch

        score_attacked_patients(run)
    checks = check_weights_for_run(run, evidence.real, evidence.policy) + check_audit_covers_model(evidence, manifest)
    return with_adapted_remedies(manifest, checks)


def _audit_outside(run: Run, evidence: Evidence, files: dict[str, str], allowed_codes: Sequence[str]) -> AuditReport:
    """Check the files and events of another generator's output, and report. `files` has its hashes."""
    manifest = run.manifest()
    synthetic = evidence.synthetic
    evidence = _allowing_screened_codes(evidence, allowed_codes)

    file_checks = [
        *check_files(evidence, evidence.real, allowed_codes),
        *check_sites(Manifest(), sampling_metadata(synthetic), files),
    ]
    checks = run_audit(run, AuditContext("audit", None, evidence.policy, files), evidence, further=file_checks)
    advice = advice_on_outside_files(evidence)
    if has_other_files(synthetic.root):
        advice.append("The folder holds files that are no part of MEDS and were not audited. Do not pass them on.")

    report = make_report(manifest, evidence, checks, files=files, allowed_codes=allowed_codes, advice=advice)
    if files != release.file_hashes(synthetic.root):
        raise InputError(f"{synthetic.root} changed while it was being audited; audit it again.")
    write_private_findings(run, report.checks, evidence, evidence.real, allowed_codes)
    return _write_report(run, report)


def _open_outside_real(path: PathLike, profile: Profile, person_map: PathLike | None) -> Cohort:
    """Open the real data behind another generator, and group its subjects into people, each left in its own split."""
    cohort = open_cohort(path)
    if cohort.subjects["split"].is_null().all():
        log.warning("%s has no splits, so all its patients count as members and it cannot PASS.", path)
        cohort = replace(cohort, subjects=cohort.subjects.with_columns(split=pl.lit(TRAIN)))
    if person_map:
        cohort = apply_person_map(cohort, person_map)
    return merge_duplicates(cohort, profile, move_splits=False)


def _allowing_screened_codes(evidence: Evidence, allowed_codes: Sequence[str]) -> Evidence:
    """Put on the allow-list the codes that are common only once ages are pooled and identifiers cut out of codes.

    A generator that was trained on screened data writes such codes, though no real record has them as they stand.
    """
    if evidence.synthetic_codes.is_in(evidence.common_codes.implode()).all():
        return evidence
    screening = find_identifiers(evidence.real.split(TRAIN), evidence.profile, allowed_codes)
    if not screening.renamed:
        return evidence
    after_screening = replace(evidence, real=screened(evidence.real, screening))
    return replace(evidence, rare_code_allow_list=after_screening.common_codes.to_list())


def _release(run: Run, report: AuditReport, audited: Path) -> AuditReport:
    """Release the audited files, unless they are the release already: that and its report never change."""
    report = replace(report, release=run.release)
    if release.reuse_release(run, report.files):
        return _write_report(run, report, name="audit-again")
    if run.has_current_release():
        run.archive_release()  # a release of other files, or one that has been altered since
    card = data_card(report)
    report = _write_report(run, replace(report, files=report.files | {DATA_CARD: release.text_hash(card)}))
    release.publish(run, audited, report.files, card)
    return report


def _write_report(run: Run, report: AuditReport, name: str = "audit") -> AuditReport:
    """Write the report as JSON and as a page, and return it with the page's path."""
    for stale in run.report.glob(f"{name}*"):
        stale.unlink()
    content = report.as_json()
    goes_into_dp_release = report.release and report.privacy and name == "audit"
    if goes_into_dp_release:
        write_json(run.report / FIGURES, content)
        content = report.without_figures()
    page = run.report / f"{name}.html"
    write_audit_page(page, report)
    write_json(run.report / f"{name}.json", content)
    return replace(report, page=page)

"""Audit a run's candidate or another generator's output: examine, record, report, and release on a PASS."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from synthehr.audit import release
from synthehr.audit.attempts import AuditContext, run_audit
from synthehr.audit.checklist import check_files, inconclusive_on_crash
from synthehr.audit.checks import contents
from synthehr.audit.checks.sites import check_sites
from synthehr.audit.checks.weights import check_model_weights, check_reach
from synthehr.audit.evidence import Evidence, evidence_for_run, sampling_metadata
from synthehr.audit.findings import write_private_findings
from synthehr.audit.policy import GivenPolicy, Policy, as_policy, policy_for
from synthehr.audit.remedies import suited_to
from synthehr.audit.result import AuditReport
from synthehr.audit.summary import summarise
from synthehr.audit.verdict import CheckGroup, Verdict
from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.layout import has_other_files
from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.people.person_map import apply_person_map
from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import TRAIN, Cohort, open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.report.audit import data_card, write_audit_page
from synthehr.run.folder import DATA_CARD, Run, open_run
from synthehr.run.manifest import Manifest
from synthehr.storage import write_json

log = logging.getLogger(__name__)

PathLike = str | Path
FIGURES = "audit-figures.json"  # under report/: the whole report, where a private release holds only its verdicts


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
    if real is None and synthetic is None:
        if profile or person_map or allow_code:
            raise InputError(
                "A run keeps the profile, person map and allowed codes of its training; leave those options out."
            )
        with open_run(run) as opened:
            return _audit_candidate(opened, policy_for(opened.manifest(), policy))
    if real is None or synthetic is None:
        raise InputError("Give --real and --synthetic together, or neither to audit a run's own candidate.")
    rules = as_policy(policy)
    roles = load_profile(profile)
    files = release.file_hashes(Path(synthetic))  # before anything is read
    cohorts = _open_real(real, roles, person_map), open_cohort(synthetic, use_splits=False)
    with open_run(run, create=True) as opened:
        if any(folder.exists() for folder in (opened.model, opened.candidate, opened.release)):
            raise InputError(f"{opened.path} holds a model; give --real and --synthetic a --run folder of their own.")
        evidence = Evidence(*cohorts, roles, rules, scratch=opened.private)
        return _audit_outside(opened, evidence, files, allow_code or ())


def _open_real(path: PathLike, profile: Profile, person_map: PathLike | None) -> Cohort:
    cohort = open_cohort(path)
    if cohort.subjects["split"].is_null().all():
        log.warning("%s has no splits, so all its patients count as members and it cannot PASS.", path)
        cohort = replace(cohort, subjects=cohort.subjects.with_columns(split=pl.lit(TRAIN)))
    return merge_duplicates(apply_person_map(cohort, person_map) if person_map else cohort, profile, move_splits=False)


def _with_pooled_codes(evidence: Evidence, allowed: Sequence[str]) -> Evidence:
    """Vouch for the codes that are common only once ages are pooled and identifiers cut out of codes."""
    if evidence.synthetic_codes.is_in(evidence.common_codes.implode()).all():
        return evidence
    screening = find_identifiers(evidence.real.split(TRAIN), evidence.profile, allowed)
    if not screening.renamed:
        return evidence
    return replace(
        evidence, rare_code_allow_list=replace(evidence, real=screened(evidence.real, screening)).common_codes.to_list()
    )


def _audit_outside(run: Run, evidence: Evidence, files: dict[str, str], allowed: Sequence[str]) -> AuditReport:
    manifest = run.manifest()
    synthetic = evidence.synthetic
    evidence = _with_pooled_codes(evidence, allowed)
    further = check_files(evidence, evidence.real, allowed) + check_sites(
        Manifest(), sampling_metadata(synthetic), files
    )
    checks = run_audit(run, AuditContext("audit", None, evidence.policy, files), evidence, further=further)
    advisory = inconclusive_on_crash("ids and dates", CheckGroup.RARE, partial(contents.check_identifiers, evidence))
    advice = [f"{check.finding} {check.remedy}" for check in advisory if check.verdict is not Verdict.PASS]
    if has_other_files(synthetic.root):
        advice.append("The folder holds files that are no part of MEDS and were not audited. Do not pass them on.")
    report = summarise(manifest, evidence, checks, advice, files, None, allowed)
    if files != release.file_hashes(synthetic.root):
        raise InputError(f"{synthetic.root} changed while it was being audited; audit it again.")
    write_private_findings(run, report.checks, evidence, evidence.real, allowed)
    return _write(run, report)


def _audit_candidate(run: Run, policy: Policy) -> AuditReport:
    if not run.candidate.is_dir():
        raise InputError(f"{run.path} has no candidate to audit; sample one with `synthehr generate`.")
    manifest = run.manifest()
    sampling = sampling_metadata(open_cohort(run.candidate, use_splits=False))
    if sampling.get("model", manifest.model_id) != manifest.model_id:
        raise InputError(f"The candidate in {run.path} is not from its present model; run `synthehr generate` again.")
    if has_other_files(run.candidate):
        log.warning("The candidate holds files that are no part of MEDS. They will not be released.")
    with release.snapshot(run) as audited:
        files = release.file_hashes(audited)
        evidence = evidence_for_run(run, open_cohort(audited, use_splits=False), policy, files)
        allowed = manifest.options.allow_code
        unscreened = open_cohort(run.real)
        further = check_sites(manifest, sampling, files) + check_files(evidence, unscreened, allowed)
        for step in (contents.check_identifiers, contents.check_own_candidate):
            further += inconclusive_on_crash("the files", CheckGroup.RARE, partial(step, evidence))
        checks = run_audit(run, AuditContext("audit", manifest.model_id, policy, files), evidence, further=further)

        weights = inconclusive_on_crash(
            "the weights", CheckGroup.MEMBERSHIP, partial(check_model_weights, run, evidence.real, policy)
        )
        weights = suited_to(manifest, weights + check_reach(evidence, manifest))
        report = summarise(manifest, evidence, checks, [], files, weights if run.model.exists() else None, allowed)
        write_private_findings(run, report.checks, evidence, unscreened, allowed)
        return _release(run, report, audited) if report.verdict is Verdict.PASS else _write(run, report)


def _release(run: Run, report: AuditReport, audited: Path) -> AuditReport:
    """Release the audited files, unless they are the release already: that and its report never change."""
    if release.keep_standing(run, report.files):
        return _write(run, replace(report, release=run.release), name="audit-again")
    if run.has_released():
        run.archive_release()  # a release of other files, or one that has been altered since
    card = data_card(report)
    report = _write(
        run, replace(report, files=report.files | {DATA_CARD: release.text_hash(card)}, release=run.release)
    )
    release.publish(run, audited, report.files, card)
    return report


def _write(run: Run, report: AuditReport, name: str = "audit") -> AuditReport:
    """Write the report as JSON and as a page, and return it with the page's path."""
    for stale in run.report.glob(f"{name}*"):
        stale.unlink()
    content = report.as_json()
    if report.release and report.privacy and name == "audit":
        write_json(run.report / FIGURES, content)
        content = report.without_figures()
    page = run.report / f"{name}.html"
    write_audit_page(page, report)
    write_json(run.report / f"{name}.json", content)
    return replace(report, page=page)

"""Audit a run's candidate or another generator's output: examine, record, report, and release on a PASS."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from synthehr.audit import contents, release
from synthehr.audit.attempts import check_bar, record_attempt
from synthehr.audit.copies import who_matched_whom
from synthehr.audit.evidence import Evidence, sampling_of
from synthehr.audit.examine import examine, guarded
from synthehr.audit.policy import Policy, load_policy
from synthehr.audit.result import AuditReport
from synthehr.audit.sites import check_sites
from synthehr.audit.summary import summarise
from synthehr.audit.verdict import Group, Verdict
from synthehr.audit.weights import check_model, check_reach
from synthehr.cohort.layout import has_other_files
from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import TRAIN, Cohort, open_cohort
from synthehr.cohort.split import with_people
from synthehr.errors import InputError
from synthehr.report.audit import data_card, write_report
from synthehr.run import DEFAULT_RUN, Run, open_run
from synthehr.storage import whole_file, write_json

log = logging.getLogger(__name__)

PathLike = str | Path


def audit(
    run: PathLike = DEFAULT_RUN,
    *,
    real: PathLike | None = None,
    synthetic: PathLike | None = None,
    policy: PathLike | Policy | None = None,
    profile: PathLike | None = None,
    person_map: PathLike | None = None,
) -> AuditReport:
    """Audit the candidate of `run`, write `report/`, and on a PASS write `release/`.

    With `real` and `synthetic`, judge any generator's MEDS output instead, and write only the report.
    """
    rules = policy if isinstance(policy, Policy) else load_policy(policy)
    if real is None and synthetic is None:
        if profile or person_map:
            raise InputError("A run keeps the profile and person map of its training; leave those options out.")
        with open_run(run) as opened:
            return _audit_candidate(opened, rules)
    if real is None or synthetic is None:
        raise InputError("Give --real and --synthetic together, or neither to audit a run's own candidate.")
    files = release.hashes(Path(synthetic))  # before anything is read
    cohorts = _open_real(real, person_map), open_cohort(synthetic, use_splits=False)
    roles = load_profile(profile)
    with open_run(run, create=True) as opened:
        if any(folder.exists() for folder in (opened.model, opened.candidate, opened.release)):
            raise InputError(f"{opened.path} holds a model; give --real and --synthetic a --run folder of their own.")
        return _audit_outside(opened, Evidence(*cohorts, roles, rules, scratch=opened.private), files)


def _open_real(path: PathLike, person_map: PathLike | None) -> Cohort:
    cohort = open_cohort(path)
    if cohort.subjects["split"].is_null().all():
        log.warning("%s has no splits, so all its patients count as members and it cannot PASS.", path)
        cohort = replace(cohort, subjects=cohort.subjects.with_columns(split=pl.lit(TRAIN)))
    return with_people(cohort, person_map) if person_map else cohort


def _audit_outside(run: Run, evidence: Evidence, files: dict[str, str]) -> AuditReport:
    synthetic, checks = evidence.synthetic, examine(evidence)
    checks += guarded("the files", Group.RARE, partial(contents.check_contents, evidence))
    checks += check_sites({}, sampling_of(synthetic), files)
    identifiers = guarded("ids and dates", Group.RARE, partial(contents.check_identifiers, evidence))
    advice = [f"{check.finding} {check.remedy}" for check in identifiers if check.verdict is not Verdict.PASS]
    if has_other_files(synthetic.root):
        advice.append("The folder holds files that are no part of MEDS and were not audited. Do not pass them on.")
    if files != release.hashes(synthetic.root):
        raise InputError(f"{synthetic.root} changed while it was being audited; audit it again.")
    report = summarise(run.manifest(), evidence, checks, advice, files, weights=None)
    _record(run, report, model=None)
    _write(run, report, evidence)
    return report


def _audit_candidate(run: Run, policy: Policy) -> AuditReport:
    if not run.candidate.is_dir():
        raise InputError(f"{run.path} has no candidate to audit; sample one with `synthehr generate`.")
    manifest, real = run.manifest(), open_cohort(run.real)
    model, sampling = manifest.get("model", {}).get("id"), sampling_of(open_cohort(run.candidate, use_splits=False))
    if sampling.get("model", model) != model:
        raise InputError(f"The candidate in {run.path} is not from its present model; run `synthehr generate` again.")
    if has_other_files(run.candidate):
        log.warning("The candidate holds files that are no part of MEDS. They will not be released.")
    with release.snapshot(run) as audited:
        files, candidate = release.hashes(audited), open_cohort(audited, use_splits=False)
        earlier = [open_cohort(folder, use_splits=False) for folder in release.earlier_releases(run, files)]
        profile, vouched = Profile(**manifest["profile"]), manifest.get("sources", {}).get("codes", ())
        evidence = Evidence(real, candidate, profile, policy, earlier, run.private, vouched)
        checks = [*examine(evidence), check_bar(manifest["attempts"], model), *check_sites(manifest, sampling, files)]
        for step in (contents.check_contents, contents.check_identifiers, contents.check_own_candidate):
            checks += guarded("the files", Group.RARE, partial(step, evidence))
        weights = guarded("the weights", Group.MEMBERSHIP, partial(check_model, run, real, policy))
        weights += check_reach(evidence, manifest)
        report = summarise(manifest, evidence, checks, [], files, weights if run.model.exists() else None)

        _record(run, report, model)
        passed = report.verdict is Verdict.PASS
        if run.release.exists() and not (passed and release.holds(run.release, files)):
            _withdraw(run, report)
        if not passed:
            _write(run, report, evidence)
            return report
        card = data_card(report)
        report = replace(report, files=files | {release.CARD: release.text_hash(card)}, release=run.release)
        _write(run, report, evidence)
        release.publish(run, audited, report.files, card)
        return report


def _record(run: Run, report: AuditReport, model: str | None) -> None:
    details = {"time": report.created, "loosened": report.loosened, "files": report.files}
    record_attempt(run, model, report.verdict, report.checks, **details)


def _withdraw(run: Run, report: AuditReport) -> None:
    """Move the standing release to `earlier/`. It may have been handed out, so later audits still count it."""
    run.retire()
    if report.verdict is not Verdict.PASS:
        note = f"A later audit of this run, on {report.created}, ended in {report.verdict}. Do not hand this out.\n"
        (run.earlier[-1] / "WITHDRAWN.txt").write_text(note, encoding="utf-8")
        log.warning("The standing release was withdrawn to %s.", run.earlier[-1])


def _write(run: Run, report: AuditReport, evidence: Evidence) -> None:
    for stale in (*run.report.glob("audit.*"), run.private / "matches.csv", run.private / "rare_codes.txt"):
        stale.unlink(missing_ok=True)
    write_json(run.report / release.REPORT, report.as_json())
    write_report(run.report / "audit.html", report)
    failed = {check.name for check in report.checks if check.verdict is not Verdict.PASS}
    if failed & {"copied records", "held-out people unseen"}:
        with whole_file(run.private / "matches.csv") as partial_file:
            who_matched_whom(evidence).write_csv(partial_file)
    if failed & {"rare codes", "rare codes in metadata"}:
        codes = pl.concat([evidence.synthetic_codes, contents.rare_codes_in_metadata(evidence)]).unique().sort()
        with whole_file(run.private / "rare_codes.txt") as partial_file:
            rare = codes.filter(~codes.is_in(evidence.common_codes.implode()))
            partial_file.write_text("".join(f"{code}\n" for code in rare), encoding="utf-8")

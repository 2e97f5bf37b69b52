"""An audit protects only the people that it can see, so each site behind a cohort audits it against its own."""

from dataclasses import replace
from pathlib import Path

from synthehr.audit import release
from synthehr.audit.attempts import AuditContext, check_not_barred, run_audit
from synthehr.audit.checklist import CHECKLIST, check_files
from synthehr.audit.evidence import evidence_for_run, sampling_metadata
from synthehr.audit.policy import GivenPolicy, never_looser, policy_for
from synthehr.audit.verdict import Check, Verdict, overall
from synthehr.cohort.read import open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.federate.synthesis.site_verdict import Clearance
from synthehr.messages import require_vacant, write_message
from synthehr.run.folder import open_run

LEAK_STEPS = [name for name in CHECKLIST if name != "glitches"]  # glitches expose no one


def clear_cohort(
    cohort: str | Path, out: str | Path, run: str | Path = DEFAULT_RUN, policy: GivenPolicy = None
) -> tuple[Clearance, list[Check]]:
    """Audit a cohort that this site's pack stands behind, and write the verdict for the site that sampled it."""
    out = require_vacant(out)
    sampling = sampling_metadata(open_cohort(cohort, use_splits=False))
    with open_run(run) as opened, release.snapshot(opened, Path(cohort)) as audited:
        manifest = opened.manifest()
        if not (own := sorted(manifest.packed.keys() & set(sampling.get("packs", ())))):
            raise InputError(f"No generator that {opened.path} has packed is behind {cohort}; check --run.")
        model = str(sampling.get("model"))
        files = release.file_hashes(audited)
        rules = never_looser(policy_for(manifest, policy))
        evidence = evidence_for_run(opened, open_cohort(audited, use_splits=False), rules, files)
        # This site withheld its rare codes from its summary and its pack, so any that are here came from elsewhere.
        evidence = replace(evidence, rare_code_allow_list=evidence.synthetic_codes.to_list())
        further = check_files(evidence, open_cohort(opened.real), manifest.options.allow_code)
        further += [check_not_barred(manifest, pack) for pack in own if pack in manifest.barred]
        checks = run_audit(opened, AuditContext("clear", model, rules, files), evidence, LEAK_STEPS, further)
        verdict = overall(checks)
        if verdict is Verdict.PASS:
            release.keep_private_copy(opened, audited, files)
    clearance = Clearance(manifest.packed[own[0]], own[0], model, files, verdict, [c.as_json() for c in checks])
    write_message(out, clearance)
    return clearance, checks

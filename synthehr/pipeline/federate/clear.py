"""`federate clear`: a site audits, against its own patients, a cohort that its pack contributed to.

An audit protects only the people that it can see, so every contributing site must do this before a release.
"""

from dataclasses import replace
from pathlib import Path

from synthehr.audit import release
from synthehr.audit.attempts import AuditContext, check_not_barred, run_audit
from synthehr.audit.checklist import LEAK_CHECKS, check_files_for_run
from synthehr.audit.evidence import evidence_for_run, sampling_metadata
from synthehr.audit.policy import GivenPolicy, never_looser, policy_for
from synthehr.audit.verdict import Check, Verdict, overall
from synthehr.cohort.read import open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.federate.synthesis.site_verdict import SiteVerdictMessage
from synthehr.messages import require_vacant, write_message
from synthehr.run.folder import open_run


def clear_cohort(
    cohort: str | Path, out: str | Path, run: str | Path = DEFAULT_RUN, policy: GivenPolicy = None
) -> tuple[SiteVerdictMessage, list[Check]]:
    """Audit a cohort that this site's pack contributed to, and write the verdict for the site that sampled it."""
    out = require_vacant(out)
    sampling = sampling_metadata(open_cohort(cohort, use_splits=False))
    with open_run(run) as opened, release.snapshot(opened, Path(cohort)) as snapshot:
        manifest = opened.manifest()
        own_packs = sorted(manifest.packed.keys() & set(sampling.get("packs", ())))
        if not own_packs:
            raise InputError(f"No generator that {opened.path} has packed is behind {cohort}; check --run.")
        model_id = str(sampling.get("model"))
        files = release.file_hashes(snapshot)
        audit_policy = never_looser(policy_for(manifest, policy))

        evidence = evidence_for_run(opened, open_cohort(snapshot, use_splits=False), audit_policy, files)
        # This site withheld its rare codes from its summary and its pack, so any that are here came from elsewhere.
        evidence = replace(evidence, rare_code_allow_list=evidence.synthetic_codes.to_list())
        further = check_files_for_run(opened, evidence)
        further += [check_not_barred(manifest, pack) for pack in own_packs if pack in manifest.barred]
        context = AuditContext("clear", model_id, audit_policy, files)
        checks = run_audit(opened, context, evidence, LEAK_CHECKS, further=further)
        verdict = overall(checks)
        if verdict is Verdict.PASS:  # the cohort may now be released, so this site's later audits must take it in
            release.keep_private_copy(opened, snapshot, files)

    message = SiteVerdictMessage(
        site=manifest.packed[own_packs[0]],
        pack=own_packs[0],
        model=model_id,
        files=files,
        verdict=verdict,
        checks=[check.as_json() for check in checks],
    )
    write_message(out, message)
    return message, checks

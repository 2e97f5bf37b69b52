"""`federate accept`: the site that sampled a cohort enters the contributing sites' verdicts on it."""

from collections.abc import Sequence
from pathlib import Path

from synthehr.audit import release
from synthehr.audit.attempts import AuditContext, run_audit
from synthehr.audit.checks.sites import check_sites
from synthehr.audit.policy import policy_for
from synthehr.audit.verdict import Verdict
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.federate.synthesis.site_verdict import read_site_verdict
from synthehr.run.folder import open_run


def accept_clearances(clearances: Sequence[str | Path], run: str | Path = DEFAULT_RUN) -> list[str]:
    """Enter the sites' verdicts in the run, for its next audit. Return the sites that have not passed the candidate.

    A FAIL does not wait for that audit: it bars the model and withdraws its releases at once.
    """
    with open_run(run) as opened:
        manifest = opened.manifest()
        site_of_pack = manifest.sources.packs
        if not site_of_pack or not opened.candidate.exists():
            raise InputError(f"{opened.path} has no candidate that other sites stand behind.")
        files = release.file_hashes(opened.candidate)
        verdicts = list(manifest.clearances)
        for path in clearances:
            message = read_site_verdict(Path(path), manifest, files)
            verdicts.append(message.manifest_entry())
            opened.record(clearances=verdicts)
            if message.verdict is Verdict.FAIL:
                site_checks = check_sites(opened.manifest(), {}, files)
                context = AuditContext("accept", message.model, policy_for(manifest))
                run_audit(opened, context, None, further=site_checks)
    passed_packs = {entry.pack for entry in verdicts if entry.files == files and entry.verdict == Verdict.PASS}
    return sorted(site for pack, site in site_of_pack.items() if pack not in passed_packs)

"""A site's verdict on a cohort that its pack stands behind, and how the sampling site enters it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synthehr.audit import release
from synthehr.audit.attempts import AuditContext, run_audit
from synthehr.audit.checks.sites import check_sites
from synthehr.audit.policy import policy_for
from synthehr.audit.verdict import Verdict
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.messages import read_message
from synthehr.run.folder import open_run
from synthehr.run.manifest import SiteVerdict


@dataclass(frozen=True)
class Clearance:
    """One site's verdict on one cohort. Like an audit's report, it is safe to pass on."""

    site: str
    pack: str  # the id of the generator that the site contributed
    model: str  # the id of the one that sampled the cohort
    files: dict[str, str]
    verdict: Verdict
    checks: list[dict[str, Any]]


def accept_clearances(clearances: Sequence[str | Path], run: str | Path = DEFAULT_RUN) -> list[str]:
    """Enter the sites' verdicts in the run, for its next audit. Return those that have not passed the candidate."""
    with open_run(run) as opened:
        manifest = opened.manifest()
        packs = manifest.sources.packs
        if not packs or not opened.candidate.exists():
            raise InputError(f"{opened.path} has no candidate that other sites stand behind.")
        files = release.file_hashes(opened.candidate)
        kept = list(manifest.clearances)
        for path in map(Path, clearances):
            own = read_message(path, Clearance, "clearance")
            if own.pack not in packs or own.model != manifest.model_id:
                raise InputError(f"The clearance of site {own.site} ({path}) is about another generator's cohort.")
            if own.files != files and own.verdict is not Verdict.FAIL:  # a leak counts against all of a model's cohorts
                raise InputError(f"The clearance of site {own.site} ({path}) is not about the present candidate.")
            kept.append(SiteVerdict(pack=own.pack, model=own.model, files=own.files, verdict=own.verdict.value))
            opened.record(clearances=kept)
            if own.verdict is Verdict.FAIL:
                failed = check_sites(opened.manifest(), {}, files)
                run_audit(opened, AuditContext("accept", own.model, policy_for(manifest)), None, further=failed)
    passed = {entry.pack for entry in kept if entry.files == files and entry.verdict == Verdict.PASS}
    return sorted(site for pack, site in packs.items() if pack not in passed)

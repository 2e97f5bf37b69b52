"""Check a model that learned from other sites' generators or cohorts, whose members this audit cannot see."""

from collections.abc import Mapping
from typing import Any

from synthehr.audit.verdict import Check, CheckGroup, Verdict, inconclusive_if
from synthehr.run.manifest import Manifest, SiteVerdict

_NAME = "contributing sites"


def _check_clearances(sites: Mapping[str, str], clearances: list[SiteVerdict], files: Mapping[str, str]) -> Check:
    """Pass if every site has cleared exactly these files, and fail if one has failed any cohort of the model.

    `sites` has each contributing site's name by the id of its pack.
    """
    failed = sorted({sites[clearance.pack] for clearance in clearances if clearance.verdict == Verdict.FAIL})
    if failed:
        finding = f"A cohort of this model failed its audit at: {', '.join(failed)}."
        return Check(_NAME, CheckGroup.MEMBERSHIP, Verdict.FAIL, finding, "Have those sites train and pack again.")
    cleared_packs = {
        clearance.pack for clearance in clearances if clearance.files == files and clearance.verdict == Verdict.PASS
    }
    waiting = sorted(site for pack, site in sites.items() if pack not in cleared_packs)
    finding = f"Each of {len(sites)} contributing site(s) has passed this cohort against its own patients."
    if waiting:
        finding = f"The patients of these sites are behind the model, and have not been audited: {', '.join(waiting)}."
    remedy = (
        "Send the candidate to each of those sites for `synthehr federate clear`, and enter their answers in the run "
        "that sampled it with `synthehr federate accept`. Then audit that run again."
    )
    return Check(_NAME, CheckGroup.MEMBERSHIP, inconclusive_if(waiting), finding, remedy)


def check_sites(manifest: Manifest, sampling: Mapping[str, Any], files: Mapping[str, str]) -> list[Check]:
    """Check that everyone else whose patients are behind a cohort has audited it. With no one else, return nothing.

    The packs behind it are those that either the run's manifest or the cohort's `sampling` metadata names. `files` has
    the cohort's hashes.
    """
    sites = {str(pack): f"pack {str(pack)[:8]}" for pack in sampling.get("packs", ())} | manifest.sources.packs
    checks = []
    if sites:
        clearances = [
            clearance
            for clearance in manifest.clearances
            if clearance.model == manifest.model_id and clearance.pack in sites
        ]
        checks.append(_check_clearances(sites, clearances, files))
    if manifest.sources.unaudited:
        finding = "The model was trained on a synthetic cohort that no audit released, and may have its leaks."
        remedy = "Give --synthetic only releases that `synthehr verify` accepts, or packs, and train again."
        checks.append(Check("synthetic training data", CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, finding, remedy))
    return checks

"""A model that learned from other sites' generators has members whom this audit cannot see."""

from collections.abc import Mapping
from typing import Any

from synthehr.audit.verdict import Check, CheckGroup, Verdict, doubt_if
from synthehr.run.manifest import Manifest, SiteVerdict

_NAME = "contributing sites"


def _check_packs(packs: Mapping[str, str], clearances: list[SiteVerdict], files: Mapping[str, str]) -> Check:
    failed = sorted({packs[own.pack] for own in clearances if own.verdict == Verdict.FAIL})
    if failed:
        finding = f"A cohort of this model failed its audit at: {', '.join(failed)}."
        return Check(_NAME, CheckGroup.MEMBERSHIP, Verdict.FAIL, finding, "Have those sites train and pack again.")
    passed = {own.pack for own in clearances if own.files == files and own.verdict == Verdict.PASS}
    waiting = sorted(site for pack, site in packs.items() if pack not in passed)
    finding = f"Each of {len(packs)} contributing site(s) has passed this cohort against its own patients."
    remedy = (
        "Send the candidate to each of those sites for `synthehr federate clear`, and enter their answers in the run "
        "that sampled it with `synthehr federate accept`. Then audit that run again."
    )
    unseen = f"The patients of these sites are behind the model, and have not been audited: {', '.join(waiting)}."
    return Check(_NAME, CheckGroup.MEMBERSHIP, doubt_if(waiting), unseen if waiting else finding, remedy)


def check_sites(manifest: Manifest, sampling: Mapping[str, Any], files: Mapping[str, str]) -> list[Check]:
    """Either the run or the cohort may say that others stand behind it."""
    packs = {str(pack): f"pack {pack!s:.8}" for pack in sampling.get("packs", ())} | manifest.sources.packs
    clearances = [own for own in manifest.clearances if own.model == manifest.model_id and own.pack in packs]
    checks = [_check_packs(packs, clearances, files)] if packs else []
    if manifest.sources.unaudited:
        finding = "The model was trained on a synthetic cohort that no audit released, and may have its leaks."
        remedy = "Give --synthetic only releases that `synthehr verify` accepts, or packs, and train again."
        checks.append(Check("synthetic training data", CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, finding, remedy))
    return checks

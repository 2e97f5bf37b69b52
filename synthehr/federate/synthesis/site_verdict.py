"""The message with a site's verdict on a cohort that its pack contributed to. The commands call it a clearance."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from synthehr.audit.verdict import Verdict
from synthehr.errors import InputError
from synthehr.messages import read_message
from synthehr.run.manifest import Manifest, SiteVerdict


@dataclass(frozen=True)
class SiteVerdictMessage:
    """One site's verdict on one cohort. Like an audit's report, it is safe to pass on."""

    KIND: ClassVar[str] = "Clearance"
    site: str
    pack: str  # the id of the generator that the site contributed
    model: str  # the id of the one that sampled the cohort
    files: dict[str, str]  # the cohort's SHA-256 hashes, by file name
    verdict: Verdict
    checks: list[dict[str, Any]]

    def manifest_entry(self) -> SiteVerdict:
        """Return the part of the message that the sampling site keeps in its manifest."""
        return SiteVerdict(pack=self.pack, model=self.model, files=self.files, verdict=self.verdict.value)


def read_site_verdict(path: Path, manifest: Manifest, candidate_files: Mapping[str, str]) -> SiteVerdictMessage:
    """Read a site's verdict, and refuse it unless it is about this run's model and the candidate with these hashes.

    A FAIL may be about any cohort of the model, since a leak in one counts against them all.
    """
    message = read_message(path, SiteVerdictMessage, "clearance")
    if message.pack not in manifest.sources.packs or message.model != manifest.model_id:
        raise InputError(f"The clearance of site {message.site} ({path}) is about another generator's cohort.")
    if message.files != candidate_files and message.verdict is not Verdict.FAIL:
        raise InputError(f"The clearance of site {message.site} ({path}) is not about the present candidate.")
    return message

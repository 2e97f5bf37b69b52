"""Name the patients and codes behind the checks that did not pass. These files are for the steward alone."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from synthehr.audit.checks.contents import rare_codes_in_metadata
from synthehr.audit.checks.copies import list_copies
from synthehr.audit.checks.identifiers import identifiers_in
from synthehr.audit.evidence import Evidence
from synthehr.audit.verdict import Check, Verdict
from synthehr.cohort.read import Cohort
from synthehr.run.folder import Run
from synthehr.storage import atomic_file

_MATCHES = "matches.csv"
_RARE_CODES = "rare_codes.txt"
_IDENTIFYING_CODES = "identifying_codes.txt"


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_file(path) as partial:
        partial.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_private_findings(
    run: Run, checks: Iterable[Check], evidence: Evidence, unscreened: Cohort, allowed_codes: Sequence[str]
) -> None:
    """Write under `private/` each file that the remedy of a check names, and delete those of earlier audits.

    `unscreened` is the real data with its identifiers still in it.
    """
    for stale in (_MATCHES, _RARE_CODES, _IDENTIFYING_CODES):
        (run.private / stale).unlink(missing_ok=True)
    remedies = " ".join(check.remedy for check in checks if check.verdict is not Verdict.PASS)
    if _MATCHES in remedies:
        with atomic_file(run.private / _MATCHES) as partial:
            list_copies(evidence).write_csv(partial)
    if _RARE_CODES in remedies:
        codes = pl.concat([evidence.synthetic_codes, rare_codes_in_metadata(evidence)]).unique().sort()
        _write_lines(run.private / _RARE_CODES, codes.filter(~codes.is_in(evidence.common_codes.implode())))
    if _IDENTIFYING_CODES in remedies:
        found = identifiers_in(unscreened, evidence.synthetic, evidence.profile, allowed_codes)
        _write_lines(run.private / _IDENTIFYING_CODES, found.lines())

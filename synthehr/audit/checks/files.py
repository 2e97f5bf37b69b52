"""Check a cohort's files for what no cohort may hold."""

from collections.abc import Sequence
from functools import partial

from synthehr.audit.checks import contents, identifiers
from synthehr.audit.evidence import Evidence
from synthehr.audit.examine import guarded
from synthehr.audit.verdict import Check, Group
from synthehr.cohort.read import Cohort


def check_files(evidence: Evidence, unscreened: Cohort, allowed: Sequence[str]) -> list[Check]:
    """Check what no cohort may hold, whoever made it: extra columns, text, rare codes in metadata, identifiers."""
    find = partial(identifiers.check_identifying_codes, unscreened, evidence.synthetic, evidence.profile, allowed)
    checks = guarded("the files", Group.RARE, partial(contents.check_contents, evidence))
    return checks + guarded("identifiers", Group.RARE, find)

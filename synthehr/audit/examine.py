"""Run every check and control on a pair of cohorts. Nothing here writes a file that outlives the call."""

import logging
import traceback
from collections.abc import Callable, Iterable
from functools import partial

import polars as pl

from synthehr.audit.checks import anonymeter, copies, glitches, membership, rare
from synthehr.audit.evidence import Evidence
from synthehr.audit.verdict import Check, Group, Verdict
from synthehr.errors import InputError
from synthehr.progress import track

log = logging.getLogger(__name__)

Step = Callable[[Evidence], list[Check]]
STEPS: dict[str, tuple[Group, Step]] = {
    "copies": (Group.COPIES, copies.check_copies),
    "membership attacks": (Group.MEMBERSHIP, membership.check_membership),
    "rare content": (Group.RARE, rare.check_rare),
    "anonymeter": (Group.ANONYMETER, anonymeter.check_anonymity),
    "glitches": (Group.GLITCHES, glitches.check_glitches),
    "planted copies": (Group.CONTROLS, copies.control_copies),
    "planted members": (Group.CONTROLS, membership.control_membership),
    "planted rare content": (Group.CONTROLS, rare.control_rare),
    "anonymeter's controls": (Group.CONTROLS, anonymeter.control_anonymity),
    "non-members": (Group.CONTROLS, copies.control_non_members),
}


def guarded(name: str, group: Group, step: Callable[[], list[Check]]) -> list[Check]:
    """Run some checks. A crash is INCONCLUSIVE, and does not hide what the other checks find."""
    try:
        return step()
    except (InputError, OSError):
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        # The exception's own text may quote a record.
        log.warning("The check of %s crashed:\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
        finding = f"The check crashed ({type(error).__name__})."
        return [Check(name, group, Verdict.INCONCLUSIVE, finding, "This is a bug in synthehr; please report it.")]


def examine(evidence: Evidence, steps: Iterable[str] = STEPS) -> list[Check]:
    """Judge the events of a synthetic cohort by these of the `STEPS`."""
    first, *rest = (partial(guarded, name, STEPS[name][0], partial(STEPS[name][1], evidence)) for name in steps)
    checks = first()  # this builds the index, which shows its own progress
    with track("Running checks", len(rest)) as update:
        for done, step in enumerate(rest, start=1):
            checks += step()
            update(done)
    return checks

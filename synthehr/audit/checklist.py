"""Run every check and control on a pair of cohorts. Nothing here writes a file that outlives the call."""

import logging
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import polars as pl

from synthehr.audit.checks import anonymeter, contents, copies, glitches, identifiers, membership, rare, weights
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import Policy
from synthehr.audit.verdict import Check, CheckGroup, Verdict
from synthehr.cohort.read import Cohort, open_cohort
from synthehr.errors import InputError
from synthehr.progress import track
from synthehr.run.folder import Run

log = logging.getLogger(__name__)

CheckFunction = Callable[[Evidence], list[Check]]
CHECKLIST: dict[str, tuple[CheckGroup, CheckFunction]] = {
    "copies": (CheckGroup.COPIES, copies.check_copies),
    "membership attacks": (CheckGroup.MEMBERSHIP, membership.check_membership),
    "rare content": (CheckGroup.RARE, rare.check_rare),
    "anonymeter": (CheckGroup.ANONYMETER, anonymeter.check_anonymity),
    "glitches": (CheckGroup.GLITCHES, glitches.check_glitches),
    "planted copies": (CheckGroup.CONTROLS, copies.control_copies),
    "planted members": (CheckGroup.CONTROLS, membership.control_membership),
    "planted rare content": (CheckGroup.CONTROLS, rare.control_rare),
    "anonymeter's controls": (CheckGroup.CONTROLS, anonymeter.control_anonymity),
    "non-members": (CheckGroup.CONTROLS, copies.control_non_members),
}


def inconclusive_on_crash(name: str, group: CheckGroup, step: Callable[[], list[Check]]) -> list[Check]:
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


def run_checks(evidence: Evidence, steps: Iterable[str] = CHECKLIST) -> list[Check]:
    """Judge the events of a synthetic cohort by these of the `STEPS`."""
    first, *rest = (
        partial(inconclusive_on_crash, name, CHECKLIST[name][0], partial(CHECKLIST[name][1], evidence))
        for name in steps
    )
    checks = first()  # this builds the index, which shows its own progress
    with track("Running checks", len(rest)) as update:
        for done, step in enumerate(rest, start=1):
            checks += step()
            update(done)
    return checks


def check_files(evidence: Evidence, unscreened: Cohort, allowed: Sequence[str]) -> list[Check]:
    """Check what no cohort may hold, whoever made it: extra columns, text, rare codes in metadata, identifiers."""
    find = partial(identifiers.check_identifying_codes, unscreened, evidence.synthetic, evidence.profile, allowed)
    checks = inconclusive_on_crash("the files", CheckGroup.RARE, partial(contents.check_contents, evidence))
    return checks + inconclusive_on_crash("identifiers", CheckGroup.RARE, find)


# Glitches expose no one, so a site that audits another site's cohort for leaks leaves them out.
LEAK_CHECKS = [name for name in CHECKLIST if name != "glitches"]
# `federate pack` searches a sample of ten times the cohort's size for copies, members and rare content.
PACK_CHECKS = [name for name in LEAK_CHECKS if not name.startswith("anonymeter")]


def check_files_for_run(run: Run, evidence: Evidence) -> list[Check]:
    """Apply `check_files` with a run's own real data and allowed codes."""
    return check_files(evidence, open_cohort(run.real), run.manifest().options.allow_code)


def check_weights_for_run(run: Run, real: Cohort, policy: Policy) -> list[Check]:
    """Attack the run's model by its losses. A crash is INCONCLUSIVE."""
    return inconclusive_on_crash(
        "the weights", CheckGroup.MEMBERSHIP, partial(weights.check_model_weights, run, real, policy)
    )

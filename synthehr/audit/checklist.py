"""The list of the audit's checks, and the code that runs them. Nothing here writes a file that outlives the call.

To add a check:

1. In `checks/`, write `check_x(evidence) -> list[Check]`. Judge a statistic with `verdict_by_limits`, and word every
   count with `count_in_words` or `share_in_words`. What several checks need is a cached property of `Evidence`.
2. Put its limits in `policy.toml`, in `Policy` and in the table of docs/audit.md. A key counts as stricter when it is
   lower, unless `policy._STRICTER_WHEN_HIGHER` names it.
3. Write its positive control, `check_x_controls(evidence)`: insert a leak with `canaries`, run the check on that, and
   pass the result to `positive_control`. A check that has gone blind then makes the audit INCONCLUSIVE.
4. Add both to `CHECKLIST`. A FAIL among copies, membership or anonymeter bars the model; see `attempts` for others.

A check that reads the files as they stand, and not their events, goes into `check_files` instead.
"""

import logging
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import polars as pl

from synthehr.audit.checks import (
    anonymeter,
    contents,
    copies,
    copy_controls,
    glitches,
    identifiers,
    membership,
    rare,
    weights,
)
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import Policy
from synthehr.audit.verdict import Check, CheckGroup, Verdict
from synthehr.cohort.read import Cohort, open_cohort
from synthehr.errors import InputError
from synthehr.progress import track
from synthehr.run.folder import Run

log = logging.getLogger(__name__)

CheckFunction = Callable[[Evidence], list[Check]]


class ChecklistEntry(NamedTuple):
    """A function that returns checks, and the group under which a crash of it is reported."""

    group: CheckGroup
    function: CheckFunction


CHECKLIST = {
    "copies": ChecklistEntry(CheckGroup.COPIES, copies.check_copies),
    "membership attacks": ChecklistEntry(CheckGroup.MEMBERSHIP, membership.check_membership),
    "rare content": ChecklistEntry(CheckGroup.RARE, rare.check_rare),
    "anonymeter": ChecklistEntry(CheckGroup.ANONYMETER, anonymeter.check_anonymeter),
    "glitches": ChecklistEntry(CheckGroup.GLITCHES, glitches.check_glitches),  # with its own controls
    "planted copies": ChecklistEntry(CheckGroup.CONTROLS, copy_controls.check_copy_controls),
    "planted members": ChecklistEntry(CheckGroup.CONTROLS, membership.check_membership_controls),
    "planted rare content": ChecklistEntry(CheckGroup.CONTROLS, rare.check_rare_controls),
    "anonymeter's controls": ChecklistEntry(CheckGroup.CONTROLS, anonymeter.check_anonymeter_controls),
    "non-members": ChecklistEntry(CheckGroup.CONTROLS, copy_controls.check_splits_are_disjoint),
}
# For `federate clear`, which looks only for leaks. Glitches expose no one.
LEAK_CHECKS = [name for name in CHECKLIST if name != "glitches"]
# For `federate pack`, which searches a very large sample for copies, members and rare content.
PACK_CHECKS = [name for name in LEAK_CHECKS if not name.startswith("anonymeter")]


def checks_in_groups(groups: Collection[CheckGroup]) -> list[str]:
    """Return the names of the entries of the `CHECKLIST` that are in these groups."""
    return [name for name, entry in CHECKLIST.items() if entry.group in groups]


def inconclusive_on_crash(name: str, group: CheckGroup, function: Callable[[], list[Check]]) -> list[Check]:
    """Return the checks of `function`, or one INCONCLUSIVE check if it crashes, so that the others can still run.

    Bad input and errors of the file system are raised.
    """
    try:
        return function()
    except (InputError, OSError):
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        # Only the traceback is logged, since the exception's own text may quote a record.
        log.warning("The check of %s crashed:\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
        finding = f"The check crashed ({type(error).__name__})."
        return [Check(name, group, Verdict.INCONCLUSIVE, finding, "This is a bug in synthehr; please report it.")]


def _run_entry(name: str, evidence: Evidence) -> list[Check]:
    group, function = CHECKLIST[name]
    return inconclusive_on_crash(name, group, lambda: function(evidence))


def run_checks(evidence: Evidence, names: Iterable[str] = CHECKLIST) -> list[Check]:
    """Check the events of a synthetic cohort by these entries of the `CHECKLIST`."""
    first, *rest = names
    checks = _run_entry(first, evidence)  # this builds the n-gram index, which shows its own progress
    with track("Running checks", len(rest)) as update:
        for done, name in enumerate(rest, start=1):
            checks += _run_entry(name, evidence)
            update(done)
    return checks


def check_files(evidence: Evidence, unscreened: Cohort, allowed_codes: Sequence[str]) -> list[Check]:
    """Check what no cohort may hold, whoever made it: extra columns, text, rare codes in metadata, identifiers.

    `unscreened` is the real data with its identifiers still in it.
    """
    checks = inconclusive_on_crash("the files", CheckGroup.RARE, lambda: contents.check_contents(evidence))
    return checks + inconclusive_on_crash(
        "identifiers",
        CheckGroup.RARE,
        lambda: identifiers.check_identifying_codes(unscreened, evidence.synthetic, evidence.profile, allowed_codes),
    )


def check_files_for_run(run: Run, evidence: Evidence) -> list[Check]:
    """Apply `check_files` with a run's own real data and allowed codes."""
    return check_files(evidence, open_cohort(run.real), run.manifest().options.allow_code)


def check_candidate_files(evidence: Evidence) -> list[Check]:
    """Check what a run's own candidate must meet besides: no real ids or dates, and only what `generate` writes."""
    checks = inconclusive_on_crash("the files", CheckGroup.RARE, lambda: contents.check_deidentified(evidence))
    return checks + inconclusive_on_crash("the files", CheckGroup.RARE, lambda: contents.check_as_generated(evidence))


def advice_on_outside_files(evidence: Evidence) -> list[str]:
    """Return advice on the ids, dates, ages and paths in another generator's output, which do not fail it."""
    checks = inconclusive_on_crash("ids and dates", CheckGroup.RARE, lambda: contents.check_deidentified(evidence))
    return [f"{check.finding} {check.remedy}" for check in checks if check.verdict is not Verdict.PASS]


def check_weights_for_run(run: Run, real: Cohort, policy: Policy) -> list[Check]:
    """Attack the run's model by its losses, to decide whether its weights may be shared."""
    return inconclusive_on_crash(
        "the weights", CheckGroup.MEMBERSHIP, lambda: weights.check_model_weights(run, real, policy)
    )

"""Checks, their verdicts, and how to word a count without exposing a few people."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from synthehr.audit.policy import Policy
from synthehr.conventions import MIN_PEOPLE
from synthehr.stats.interval import Interval

ENOUGH_NON_MEMBERS = "enough non-members"  # the name of a control
# Findings that many checks share.
TOO_FEW = "There are too few members or non-members to compare."
UNSETTLED = "The people are too few either to show a leak or to rule one out."


class Verdict(StrEnum):
    """The result of a check or of an audit, from best to worst."""

    NOT_TESTED = "NOT TESTED"  # of one check that the data leaves nothing to test; never an audit's verdict
    PASS = "PASS"
    INCONCLUSIVE = "INCONCLUSIVE"
    FAIL = "FAIL"


class CheckGroup(StrEnum):
    """The sections of a report, in order."""

    COPIES = "copies"
    MEMBERSHIP = "membership"
    RARE = "rare"
    ANONYMETER = "anonymeter"
    GLITCHES = "glitches"
    CONTROLS = "controls"  # these test the audit, not the cohort


@dataclass(frozen=True)
class Check:
    """One result, safe to publish: no field names a patient or a rare code, or reveals a small count."""

    name: str
    group: CheckGroup
    verdict: Verdict
    finding: str
    remedy: str = ""  # what to do unless it passed
    figures: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "group": self.group.value,
            "verdict": self.verdict.value,
            "finding": self.finding,
            "remedy": "" if self.verdict is Verdict.PASS else self.remedy,
            **self.figures,
        }


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst verdict, ignoring NOT TESTED. If nothing was tested, return INCONCLUSIVE."""
    tested = (verdict for verdict in verdicts if verdict is not Verdict.NOT_TESTED)
    return max(tested, key=list(Verdict).index, default=Verdict.INCONCLUSIVE)


def overall(checks: Iterable[Check]) -> Verdict:
    """Return the worst verdict of these checks."""
    return worst(check.verdict for check in checks)


def verdict_by_limits(figure: Interval, first_limit: float, second_limit: float, *, significant: bool) -> Verdict:
    """Judge a figure that grows with the leak. This is the rule of every statistical check.

    FAIL if the figure is shown to be over `first_limit`: by its lower bound, or by an estimate over it that differs
    from chance (`significant`). PASS only if its upper bound is under `second_limit`, so a test too weak to fail cannot
    pass either. A bound that is NaN never passes.
    """
    if figure.low > first_limit or (figure.value > first_limit and significant):
        return Verdict.FAIL
    if figure.low <= first_limit and figure.high < second_limit:
        return Verdict.PASS
    return Verdict.INCONCLUSIVE


def fail_if(failed: object) -> Verdict:
    return Verdict.FAIL if failed else Verdict.PASS


def inconclusive_if(doubtful: object) -> Verdict:
    return Verdict.INCONCLUSIVE if doubtful else Verdict.PASS


def not_tested(name: str, group: CheckGroup, why: str) -> Check:
    """List a check that the data leaves nothing to test. One that only lacks people is INCONCLUSIVE instead."""
    return Check(name, group, Verdict.NOT_TESTED, why)


def positive_control(name: str, *checks_on_canaries: Check) -> Check:
    """Pass if at least one of these checks, which were run on a cohort with canaries in it, failed as it should."""
    missed = overall(checks_on_canaries) is not Verdict.FAIL
    finding = "The check missed the planted fault." if missed else "The check caught the planted fault."
    remedy = "The audit is too weak on this cohort to be trusted. Hold out more people, or sample more patients."
    return Check(name, CheckGroup.CONTROLS, inconclusive_if(missed), finding, remedy)


def min_reported_count(policy: Policy) -> int:
    """Return the smallest count of people that a report may show. A policy can raise it but not lower it."""
    return max(policy.min_people, MIN_PEOPLE)


def count_in_words(count: int, policy: Policy, total: int = 0) -> str:
    """Word a count of people, suppressing a small one.

    Give `total` where it is published too, since the difference is a count as well.
    """
    least = min_reported_count(policy)
    if 0 < count < least:
        return f"fewer than {least}"
    if count and 0 < total - count < least:
        return f"all but fewer than {least}"
    return f"{count:,}"


def share_in_words(count: int, total: int, policy: Policy, people: tuple[int, int] | None = None) -> str:
    """Word `count` of `total` as a percentage, unless it or the remainder rests on a few people.

    Where the things counted are not people, `people` gives how many people are behind the count and the remainder.
    """
    least = min_reported_count(policy)
    people_counted, people_remaining = people or (count, total - count)
    if not count:
        return "none"
    if people_counted < least:
        return f"fewer than {least}"
    if 0 < people_remaining < least:
        return f"all but fewer than {least}"
    return f"{count / total:.1%}" if count / total >= 0.001 else "under 0.1%"


def round_up(number: float) -> int:
    """Round up to two significant digits, and at least to tens."""
    digits = len(str(int(number)))
    unit = 10 ** max(1, digits - 2)
    return int(math.ceil(number / unit) * unit)

"""Checks, their verdicts, and how to word a count without exposing a few people."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from synthehr.audit.policy import Policy
from synthehr.conventions import MIN_PEOPLE
from synthehr.stats.roc import Interval

ENOUGH = "enough non-members"  # the name of a control
TOO_FEW = "There are too few members or non-members to compare."
UNSETTLED = "The people are too few either to show a leak or to rule one out."


class Verdict(StrEnum):
    """From best to worst."""

    NOT_TESTED = "NOT TESTED"  # of one check that the data leaves nothing to test; never an audit's verdict
    PASS = "PASS"
    INCONCLUSIVE = "INCONCLUSIVE"
    FAIL = "FAIL"


class CheckGroup(StrEnum):
    COPIES = "copies"
    MEMBERSHIP = "membership"
    RARE = "rare"
    ANONYMETER = "anonymeter"
    GLITCHES = "glitches"
    CONTROLS = "controls"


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
        remedy = "" if self.verdict is Verdict.PASS else self.remedy
        head = {"name": self.name, "group": self.group.value, "verdict": self.verdict.value}
        return head | {"finding": self.finding, "remedy": remedy} | self.figures


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst verdict; nothing tested is no pass."""
    tested = (verdict for verdict in verdicts if verdict is not Verdict.NOT_TESTED)
    return max(tested, key=list(Verdict).index, default=Verdict.INCONCLUSIVE)


def overall(checks: Iterable[Check]) -> Verdict:
    """Return the worst verdict of these checks."""
    return worst(check.verdict for check in checks)


def by_bounds(figure: Interval, limit: float, bound: float, *, significant: bool) -> Verdict:
    """Judge a figure that grows with the leak. This is the rule of every statistical check.

    FAIL if it is shown to be over `limit`: by its lower bound, or by an estimate over it that differs from chance
    (`significant`). PASS only if its upper bound is under `bound`, so a test too weak to fail cannot pass either.
    """
    if figure.low > limit or (figure.value > limit and significant):
        return Verdict.FAIL
    return Verdict.PASS if figure.low <= limit and figure.high < bound else Verdict.INCONCLUSIVE


def not_tested(name: str, group: CheckGroup, why: str) -> Check:
    """List a check that the data leaves nothing to test. One that only lacks people is INCONCLUSIVE instead."""
    return Check(name, group, Verdict.NOT_TESTED, why)


def fail_if(failed: object) -> Verdict:
    return Verdict.FAIL if failed else Verdict.PASS


def doubt_if(doubtful: object) -> Verdict:
    return Verdict.INCONCLUSIVE if doubtful else Verdict.PASS


def min_reported_count(policy: Policy) -> int:
    """The smallest count that a report may show. A policy can raise it but not lower it."""
    return max(policy.min_people, MIN_PEOPLE)


def count_in_words(count: int, policy: Policy, total: int = 0) -> str:
    """Word a count of people. Give `total` where it is published too, since the difference is a count as well."""
    least = min_reported_count(policy)
    if 0 < count < least:
        return f"fewer than {least}"
    return f"all but fewer than {least}" if count and 0 < total - count < least else f"{count:,}"


def share_in_words(count: int, total: int, policy: Policy, people: tuple[int, int] | None = None) -> str:
    """Word `count` of `total`. Where those are not people, `people` gives the people inside and outside the count."""
    least = min_reported_count(policy)
    inside, outside = people or (count, total - count)
    if not count:
        return "none"
    if inside < least:
        return f"fewer than {least}"
    if 0 < outside < least:
        return f"all but fewer than {least}"
    return f"{count / total:.1%}" if count / total >= 0.001 else "under 0.1%"


def round_up(number: float) -> int:
    """Round up to two significant digits, and at least to tens."""
    step = 10 ** max(1, len(str(int(number))) - 2)
    return int(math.ceil(number / step) * step)


def control(name: str, *on_planted_leak: Check) -> Check:
    """Confirm that checks, run on a candidate with a planted leak, failed it."""
    missed = overall(on_planted_leak) is not Verdict.FAIL
    finding = "The check missed the planted fault." if missed else "The check caught the planted fault."
    remedy = "The audit is too weak on this cohort to be trusted. Hold out more people, or sample more patients."
    return Check(name, CheckGroup.CONTROLS, doubt_if(missed), finding, remedy)

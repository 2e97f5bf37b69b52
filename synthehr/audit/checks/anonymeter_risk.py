"""Judge one of anonymeter's attacks by its risk: its success on members beyond its success on non-members."""

import warnings
from typing import Any, NamedTuple, Self

import numpy as np
from anonymeter.stats.confidence import EvaluationResults

from synthehr.audit.checks.power import hold_out, more_needed
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import (
    TOO_FEW,
    UNSETTLED,
    Check,
    CheckGroup,
    Verdict,
    by_bounds,
    min_reported_count,
    not_tested,
    round_up,
    share_in_words,
)
from synthehr.stats.rates import Rate, attack_risk, compare_rates, difference, growth_needed
from synthehr.stats.roc import Interval
from synthehr.stats.significance import excess_p

_NEARLY_ALL = 0.8  # of non-members; above this, the risk's denominator may be too small to bound it


class Successes(NamedTuple):
    """How often an attack worked on `size` members and as many non-members."""

    size: int
    members: Rate
    non_members: Rate
    queried: int | None = None  # for singling out: its queries, or the distinct released patients if those are fewer

    @classmethod
    def counted(cls, size: int, hits: int, chance_hits: int) -> Self:
        return cls(size, Rate(hits / size, size), Rate(chance_hits / size, size))

    @property
    def hits(self) -> tuple[int, int]:
        """The members, and the non-members, on whom the attack worked."""
        return round(self.members.share * self.size), round(self.non_members.share * self.size)


def too_few_people(name: str, non_members: int, policy: Policy) -> Check:
    return Check(name, CheckGroup.ANONYMETER, Verdict.INCONCLUSIVE, TOO_FEW, more_needed(0, non_members, 1, policy))


def too_few_holders(name: str, policy: Policy) -> Check:
    least = min_reported_count(policy)
    finding = f"Fewer than {least} members, or fewer than {least} non-members, have this code."
    remedy = f"Hold out enough people for {least} of them to have it, or leave it out of the data with --exclude-code."
    return Check(name, CheckGroup.ANONYMETER, Verdict.INCONCLUSIVE, finding, remedy)


def _by_risk(successes: Successes, level: float, policy: Policy) -> tuple[Verdict, Interval]:
    """Return the verdict on the risk, and the risk. The library's own interval narrows when an attack is lucky."""
    size = successes.size
    hits, chance_hits = successes.hits
    with warnings.catch_warnings(action="ignore"):  # it warns whenever an attack fails, which is what we hope for
        value = EvaluationResults(size, hits, 0, chance_hits).risk().value
    interval = compare_rates(attack_risk, successes.members, successes.non_members, level)._replace(value=value)
    significant = excess_p(hits, size, chance_hits, size) < level
    return by_bounds(interval, policy.max_risk, policy.max_risk_bound, significant=significant), interval


def _queries_too_few(successes: Successes, level: float, policy: Policy) -> bool:
    """Say whether singling out had too few released patients to show a leak.

    A copy singles out its one member but, by chance, several non-members. So a small release of copies cannot reach
    the limit, and may even seem to expose the non-members.
    """
    if successes.queried is None:
        return False
    turned = Successes(successes.size, successes.non_members, successes.members)
    fewest = max(policy.max_risk * successes.size, min_reported_count(policy))
    return successes.queried <= fewest or _by_risk(turned, level, policy)[0] is Verdict.FAIL


def _figures(successes: Successes, interval: Interval, policy: Policy) -> dict[str, Any]:
    members, non_members = (share_in_words(hits, successes.size, policy) for hits in successes.hits)
    figures: dict[str, Any] = {"members": members, "non_members": non_members, "risk": None}
    if "fewer" not in members + non_members:
        figures["risk"] = {name: round(float(np.clip(x, 0, 1)), 2) for name, x in interval._asdict().items()}
    return figures


def judge_risk(name: str, successes: Successes, non_members: int, level: float, policy: Policy) -> Check:
    """Judge an attack. `non_members` is how many the audit has in all, for the advice."""
    verdict, interval = _by_risk(successes, level, policy)
    if verdict is not Verdict.FAIL and _queries_too_few(successes, level, policy):
        finding = "The release has too few distinct patients for the attack's queries to show a leak."
        remedy = f"Sample about {round_up(2 * successes.size):,} patients or more, at a temperature near 1."
        return Check(name, CheckGroup.ANONYMETER, Verdict.INCONCLUSIVE, finding, remedy)
    figures = _figures(successes, interval, policy)
    finding = f"Works on members: {figures['members']}. On non-members: {figures['non_members']}."
    if verdict is not Verdict.INCONCLUSIVE:
        return Check(name, CheckGroup.ANONYMETER, verdict, finding, RETRAIN, figures)

    rates = successes.members, successes.non_members
    hardly_missed = successes.non_members.share > _NEARLY_ALL
    if hardly_missed and compare_rates(difference, *rates, level).high < policy.max_excess_bound:
        why = (
            "The attack works on nearly all non-members too, which leaves no room to measure a risk. "
            f"Its success on members is higher by less than {policy.max_excess_bound:.0%} of them."
        )
        return not_tested(name, CheckGroup.ANONYMETER, why)
    growth = growth_needed(attack_risk, *rates, policy.max_risk_bound)
    if hardly_missed:
        growth = min(growth, growth_needed(difference, *rates, policy.max_excess_bound))
    remedy = hold_out(growth * non_members, non_members, policy)
    return Check(name, CheckGroup.ANONYMETER, verdict, f"{finding} {UNSETTLED}", remedy, figures)

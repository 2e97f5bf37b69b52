"""Judge one of anonymeter's attacks by its risk: its success on members beyond its success on non-members."""

from typing import Any

import numpy as np

from synthehr.audit.checks.anonymeter_attacks import AttackSuccess
from synthehr.audit.checks.power import hold_out_remedy
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import (
    UNSETTLED,
    Check,
    CheckGroup,
    Verdict,
    min_reported_count,
    not_tested,
    round_up,
    share_in_words,
    verdict_by_limits,
)
from synthehr.stats.interval import Interval
from synthehr.stats.rates import attack_risk, compare_rates, difference, growth_needed
from synthehr.stats.significance import excess_p

_NEARLY_ALL = 0.8  # of non-members; above this, the risk's denominator may be too small to bound it


def _risk_verdict(success: AttackSuccess, level: float, policy: Policy) -> tuple[Verdict, Interval]:
    """Return the verdict on the risk, and the risk.

    The estimate is the library's. The bounds are ours, since the library's get too narrow when an attack is lucky.
    """
    member_hits, non_member_hits = success.hits
    risk = compare_rates(attack_risk, success.members, success.non_members, level)._replace(value=success.risk())
    significant = excess_p(member_hits, success.size, non_member_hits, success.size) < level
    return verdict_by_limits(risk, policy.max_risk, policy.max_risk_bound, significant=significant), risk


def _has_too_few_queries(success: AttackSuccess, level: float, policy: Policy) -> bool:
    """Say whether singling out had too few released patients to show a leak.

    A copy singles out its one member but, by chance, several non-members. So a small release of copies cannot reach
    the limit, and may even seem to expose the non-members.
    """
    if success.queries is None:  # another attack
        return False
    if success.queries <= max(policy.max_risk * success.size, min_reported_count(policy)):
        return True
    swapped = AttackSuccess(success.size, members=success.non_members, non_members=success.members)
    verdict_on_non_members, _ = _risk_verdict(swapped, level, policy)
    return verdict_on_non_members is Verdict.FAIL


def _figures(success: AttackSuccess, risk: Interval, policy: Policy) -> dict[str, Any]:
    """Return the figures to publish. The risk is left out where it would give a suppressed count away."""
    members, non_members = (share_in_words(hits, success.size, policy) for hits in success.hits)
    figures: dict[str, Any] = {"members": members, "non_members": non_members, "risk": None}
    is_suppressed = "fewer" in members or "fewer" in non_members
    if not is_suppressed:
        figures["risk"] = {name: round(float(np.clip(number, 0, 1)), 2) for name, number in risk._asdict().items()}
    return figures


def check_risk(name: str, success: AttackSuccess, non_members: int, level: float, policy: Policy) -> Check:
    """Judge an attack at the one-sided `level`. `non_members` is how many the audit has in all, for the advice."""
    verdict, risk = _risk_verdict(success, level, policy)
    if verdict is not Verdict.FAIL and _has_too_few_queries(success, level, policy):
        finding = "The release has too few distinct patients for the attack's queries to show a leak."
        remedy = f"Sample about {round_up(2 * success.size):,} patients or more, at a temperature near 1."
        return Check(name, CheckGroup.ANONYMETER, Verdict.INCONCLUSIVE, finding, remedy)
    figures = _figures(success, risk, policy)
    finding = f"Works on members: {figures['members']}. On non-members: {figures['non_members']}."
    if verdict is not Verdict.INCONCLUSIVE:
        return Check(name, CheckGroup.ANONYMETER, verdict, finding, RETRAIN, figures)

    # Where the attack works on nearly everyone, it is enough to bound the difference of the two rates.
    rates = (success.members, success.non_members)
    works_on_nearly_all = success.non_members.share > _NEARLY_ALL
    if works_on_nearly_all and compare_rates(difference, *rates, level).high < policy.max_excess_bound:
        why = (
            "The attack works on nearly all non-members too, which leaves no room to measure a risk. "
            f"Its success on members is higher by less than {policy.max_excess_bound:.0%} of them."
        )
        return not_tested(name, CheckGroup.ANONYMETER, why)
    growth = growth_needed(attack_risk, *rates, policy.max_risk_bound)
    if works_on_nearly_all:
        growth = min(growth, growth_needed(difference, *rates, policy.max_excess_bound))
    remedy = hold_out_remedy(growth * non_members, non_members, policy)
    return Check(name, CheckGroup.ANONYMETER, verdict, f"{finding} {UNSETTLED}", remedy, figures)

"""Rare content: codes that too few people have, and exact values that point at members."""

import numpy as np
import polars as pl

from synthehr.audit import canaries
from synthehr.audit.checks.power import hold_out, more_needed
from synthehr.audit.evidence import CANDIDATE, PLANTED, Evidence
from synthehr.audit.overlap.ngrams import EXACT_VALUES
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import (
    TOO_FEW,
    UNSETTLED,
    Check,
    CheckGroup,
    Verdict,
    by_bounds,
    control,
    fail_if,
    not_tested,
    share_in_words,
)
from synthehr.cohort.read import CODE
from synthehr.stats.rates import clustered_rate, compare_rates, growth_needed, odds_ratio
from synthehr.stats.significance import ratio_excess_p

RARE_VALUES = "rare values"
_FEWEST_TO_PLANT = 50


def _code_check(codes: pl.Series, evidence: Evidence) -> Check:
    found = not codes.is_in(evidence.common_codes.implode()).all()
    finding = f"codes that fewer than {evidence.policy.min_people} training people have."
    return Check(
        "rare codes",
        CheckGroup.RARE,
        fail_if(found),
        f"The candidate holds {finding}" if found else f"The candidate holds no {finding}",
        "private/rare_codes.txt lists those codes, which the generator must withhold. "
        "`synthehr train --retrain` trains a model that does, under this audit's min_people.",
    )


def judge_excess(
    found: np.ndarray, held: np.ndarray, is_member: np.ndarray, level: float, policy: Policy
) -> tuple[Verdict, float]:
    """Judge the odds that a member's item is `found` over those for a non-member's.

    Where items are too few to bound the odds, it is enough to bound the share of members exposed beyond chance.
    Return the verdict, and how many times as many people would settle an INCONCLUSIVE.
    """
    rates = clustered_rate(found, held, is_member), clustered_rate(found, held, ~is_member)
    holders = np.mean(held[is_member] > 0)

    def exposed(rate: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        return np.asarray(holders * (rate - baseline))

    odds = compare_rates(odds_ratio, *rates, level)
    significant = bool(held[~is_member].any()) and ratio_excess_p(found, held, is_member) < level
    verdict = by_bounds(odds, policy.max_value_odds, policy.max_value_odds_bound, significant=significant)
    if verdict is not Verdict.INCONCLUSIVE:
        return verdict, 1.0
    if compare_rates(exposed, *rates, level).high < policy.max_excess_bound:
        return Verdict.PASS, 1.0
    ways = ((odds_ratio, policy.max_value_odds_bound), (exposed, policy.max_excess_bound))
    return verdict, min(growth_needed(statistic, *rates, bound) for statistic, bound in ways)


def excess_check(
    evidence: Evidence, name: str, group: CheckGroup, found: np.ndarray, held: np.ndarray, release: str, remedy: str
) -> Check:
    """Check whether, of the rare items that people hold, members' are released more often than non-members'."""
    policy, targets = evidence.policy, evidence.targets(release)
    found, held, is_member = found[targets].astype(float), held[targets], evidence.mask("member")[targets]
    non_members = int((~is_member).sum())
    if evidence.too_few(targets):
        return Check(name, group, Verdict.INCONCLUSIVE, TOO_FEW, more_needed(is_member.sum(), non_members, 1, policy))
    if not held[is_member].any():
        return not_tested(name, group, "No member has one under the released codes.")
    verdict, growth = judge_excess(found, held, is_member, policy.level(2 * len(evidence.releases)), policy)
    shares = {
        side: share_in_words(
            int(found[s].sum()), int(held[s].sum()), policy, (int((found[s] > 0).sum()), int((found < held)[s].sum()))
        )
        for side, s in {"members": is_member, "non_members": ~is_member}.items()
    }
    finding = f"Released: {shares['members']} of members' and, by chance, {shares['non_members']} of non-members'."
    if verdict is Verdict.INCONCLUSIVE:
        finding += f" {UNSETTLED}"
        remedy = hold_out(growth * non_members, non_members, policy)
    return Check(name, group, verdict, finding, remedy, shares)


def _value_check(evidence: Evidence, release: str) -> Check:
    held, found = evidence.sharing.shared[EXACT_VALUES]
    name = RARE_VALUES if release == CANDIDATE else f"{RARE_VALUES}, {release}"
    remedy = "The generator repeats values that it was trained on. It should draw rare ones from a smooth density."
    return excess_check(evidence, name, CheckGroup.RARE, found[release], held, release, f"{remedy} {RETRAIN}")


def check_rare(evidence: Evidence) -> list[Check]:
    values = (_value_check(evidence, release) for release in evidence.releases)
    return [_code_check(evidence.synthetic_codes, evidence), *values]


def control_rare(evidence: Evidence) -> list[Check]:
    rarest = evidence.codebook.sort("people", CODE).filter(~CODE.is_in(evidence.common_codes.implode()))["code"]
    spoiled = canaries.with_event(evidence.hosts, rarest[-1] if len(rarest) else "A CODE THAT NOBODY HAS")
    checks = [control("planted rare code", _code_check(spoiled["code"], evidence))]

    held, found = evidence.sharing.shared[EXACT_VALUES]
    members, non_members = (evidence.targets(PLANTED) & evidence.mask(side) for side in ("member", "non_member"))
    # Where chance leaves hardly anyone with an unreleased rare value, there is no such leak to plant.
    withheld = (found[PLANTED] < held)[non_members]
    name = "planted rare values"
    if withheld.sum() * min(members.sum() / max(len(withheld), 1), 1) < _FEWEST_TO_PLANT:
        why = "Too few people have a rare value that chance does not release, so there is no such leak to plant."
        return [*checks, not_tested(name, CheckGroup.CONTROLS, why)]
    return [*checks, control(name, _value_check(evidence, PLANTED))]

"""Rare content: codes that too few people have, and exact values that point at members."""

import numpy as np
import polars as pl

from synthehr.audit import canaries
from synthehr.audit.checks.power import hold_out_remedy, more_people_remedy
from synthehr.audit.evidence import CANDIDATE, WITH_CANARIES, Evidence
from synthehr.audit.overlap.ngrams import EXACT_VALUES
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import (
    TOO_FEW,
    UNSETTLED,
    Check,
    CheckGroup,
    Verdict,
    fail_if,
    not_tested,
    positive_control,
    share_in_words,
    verdict_by_limits,
)
from synthehr.cohort.read import CODE
from synthehr.stats.rates import clustered_rate, compare_rates, growth_needed, odds_ratio
from synthehr.stats.significance import ratio_excess_p

RARE_VALUES = "rare values"  # the name of a check
_MIN_PEOPLE_FOR_CONTROL = 50  # on each side, with a rare value that chance does not release


def _check_rare_codes(codes: pl.Series, evidence: Evidence) -> Check:
    """Fail if any of these codes is not common among the members."""
    has_rare = not codes.is_in(evidence.common_codes.implode()).all()
    rare_codes = f"codes that fewer than {evidence.policy.min_people} training people have"
    finding = f"The candidate holds {rare_codes}." if has_rare else f"The candidate holds no {rare_codes}."
    remedy = (
        "private/rare_codes.txt lists those codes, which the generator must withhold. "
        "`synthehr train --retrain` trains a model that does, under this audit's min_people."
    )
    return Check("rare codes", CheckGroup.RARE, fail_if(has_rare), finding, remedy)


def rare_items_verdict(
    found: np.ndarray, held: np.ndarray, is_member: np.ndarray, level: float, policy: Policy
) -> tuple[Verdict, float]:
    """Judge the odds that a member's rare item is released over those for a non-member's.

    For each person, `held` counts their items and `found` those that are released. Where items are too few to bound the
    odds ratio, it is enough to bound the share of members exposed beyond chance. Return the verdict, and how many times
    as many people would settle an INCONCLUSIVE.
    """
    rates = (clustered_rate(found, held, is_member), clustered_rate(found, held, ~is_member))
    share_with_items = np.mean(held[is_member] > 0)

    def share_exposed(rate: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        return np.asarray(share_with_items * (rate - baseline))

    odds = compare_rates(odds_ratio, *rates, level)
    significant = bool(held[~is_member].any()) and ratio_excess_p(found, held, is_member) < level
    verdict = verdict_by_limits(odds, policy.max_value_odds, policy.max_value_odds_bound, significant=significant)
    if verdict is not Verdict.INCONCLUSIVE:
        return verdict, 1.0
    if compare_rates(share_exposed, *rates, level).high < policy.max_excess_bound:
        return Verdict.PASS, 1.0
    growth_for_odds = growth_needed(odds_ratio, *rates, policy.max_value_odds_bound)
    growth_for_share = growth_needed(share_exposed, *rates, policy.max_excess_bound)
    return verdict, min(growth_for_odds, growth_for_share)


def _share_released(found: np.ndarray, held: np.ndarray, policy: Policy) -> str:
    """Word the share of some people's items that are released, unless it rests on a few of those people."""
    people_with_released = int((found > 0).sum())
    people_with_unreleased = int((found < held).sum())
    return share_in_words(int(found.sum()), int(held.sum()), policy, (people_with_released, people_with_unreleased))


def check_rare_items(
    evidence: Evidence, name: str, group: CheckGroup, found: np.ndarray, held: np.ndarray, release: str, remedy: str
) -> Check:
    """Check whether members' rare items, such as values or whole records, are released more often than non-members'.

    For each real person, `held` counts their items and `found` those in the release. `remedy` is for a FAIL.
    """
    policy = evidence.policy
    targets = evidence.targets(release)
    found = found[targets].astype(float)
    held = held[targets]
    is_member = evidence.is_member[targets]
    non_members = int((~is_member).sum())
    if evidence.too_few_to_compare(targets):
        remedy = more_people_remedy(is_member.sum(), non_members, 1, policy)
        return Check(name, group, Verdict.INCONCLUSIVE, TOO_FEW, remedy)
    if not held[is_member].any():
        return not_tested(name, group, "No member has one under the released codes.")

    verdict, growth = rare_items_verdict(found, held, is_member, policy.level(2 * len(evidence.releases)), policy)
    shares = {
        "members": _share_released(found[is_member], held[is_member], policy),
        "non_members": _share_released(found[~is_member], held[~is_member], policy),
    }
    finding = f"Released: {shares['members']} of members' and, by chance, {shares['non_members']} of non-members'."
    if verdict is Verdict.INCONCLUSIVE:
        finding += f" {UNSETTLED}"
        remedy = hold_out_remedy(growth * non_members, non_members, policy)
    return Check(name, group, verdict, finding, remedy, shares)


def _check_rare_values(evidence: Evidence, release: str) -> Check:
    """Check the exact values, each with its code, that only a few real people have."""
    held, found = evidence.overlap.totals[EXACT_VALUES]
    name = RARE_VALUES if release == CANDIDATE else f"{RARE_VALUES}, {release}"
    remedy = "The generator repeats values that it was trained on. It should draw rare ones from a smooth density."
    return check_rare_items(evidence, name, CheckGroup.RARE, found[release], held, release, f"{remedy} {RETRAIN}")


def check_rare(evidence: Evidence) -> list[Check]:
    """Check the candidate's codes, and its values both alone and with earlier releases."""
    on_codes = _check_rare_codes(evidence.synthetic_codes, evidence)
    return [on_codes, *(_check_rare_values(evidence, release) for release in evidence.releases)]


def _check_rare_code_control(evidence: Evidence) -> Check:
    """Give the carriers the commonest of the rare codes, and confirm that the check of codes fails them."""
    rare_codes = evidence.code_stats.sort("people", CODE).filter(~CODE.is_in(evidence.common_codes.implode()))["code"]
    canary = rare_codes[-1] if len(rare_codes) else "A CODE THAT NOBODY HAS"
    with_canary = canaries.with_event(evidence.carriers, canary)
    return positive_control("planted rare code", _check_rare_codes(with_canary["code"], evidence))


def _check_rare_value_control(evidence: Evidence) -> Check:
    """Confirm that the check of values fails the candidate with canaries, where those add any rare values to it."""
    name = "planted rare values"
    held, found = evidence.overlap.totals[EXACT_VALUES]
    targets = evidence.targets(WITH_CANARIES)
    copied_members = (targets & evidence.is_member).sum()
    # Count the non-members with a rare value that chance does not release, and scale that to the smaller side.
    has_unreleased = (found[WITH_CANARIES] < held)[targets & evidence.is_non_member]
    smaller_side_ratio = min(copied_members / max(len(has_unreleased), 1), 1)
    if has_unreleased.sum() * smaller_side_ratio < _MIN_PEOPLE_FOR_CONTROL:
        why = "Too few people have a rare value that chance does not release, so there is no such leak to plant."
        return not_tested(name, CheckGroup.CONTROLS, why)
    return positive_control(name, _check_rare_values(evidence, WITH_CANARIES))


def check_rare_controls(evidence: Evidence) -> list[Check]:
    """Return the positive controls of rare codes and of rare values."""
    return [_check_rare_code_control(evidence), _check_rare_value_control(evidence)]

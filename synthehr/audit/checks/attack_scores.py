"""Judge membership attacks by their scores, whatever they attacked: a cohort, a generator or a classifier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

from synthehr.audit.checks.power import more_needed
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import (
    TOO_FEW,
    UNSETTLED,
    Check,
    CheckGroup,
    Verdict,
    by_bounds,
    doubt_if,
    min_reported_count,
    worst,
)
from synthehr.stats.auc import auc_with_error, chance_error
from synthehr.stats.roc import LOW_FPR, POWER, UNCORRECTED, Interval, tpr_at, true_positives

FALSE_POSITIVE_RATES = {"tpr_at_1_percent": 0.01, "tpr_at_0.1_percent": 0.001}
_CURVE_POINTS = 40


@dataclass(frozen=True)
class Attack:
    """One score for each person; higher means "member"."""

    name: str
    score: np.ndarray
    is_member: np.ndarray
    subgroups: Mapping[str, np.ndarray] = field(default_factory=dict)  # a Boolean for each person

    def sides(self, among: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        return self.score[self.is_member & among], self.score[~self.is_member & among]


def _judge_auc(
    members: np.ndarray, non_members: np.ndarray, level: float, bound: float, policy: Policy
) -> tuple[Verdict, Interval]:
    """Return the verdict on an AUC, and the AUC. An attack that is reliably wrong leaks too, once it is turned round.

    The lower bound is corrected for the number of tests. The upper bound needs no correction, since a PASS asks that
    every attack's bound be low.
    """
    auc, error = auc_with_error(members, non_members)
    corrected, plain = error * stats.norm.isf([level, UNCORRECTED])
    shown, turned = (Interval(value, max(value - corrected, 0), min(value + plain, 1)) for value in (auc, 1 - auc))
    stronger = max(shown, turned)
    return by_bounds(stronger, policy.max_auc, bound, significant=stronger.low > 0.5), shown


def _judge_tpr(members: np.ndarray, non_members: np.ndarray, level: float, policy: Policy) -> Verdict:
    """Judge the true-positive rate at few false positives. A PASS rests on the upper bound that the report shows."""
    shown = tpr_at(members, non_members, LOW_FPR, level, min_reported_count(policy))
    rate = tpr_at(members, non_members, LOW_FPR, level)._replace(high=shown.high)
    return by_bounds(rate, policy.max_tpr, policy.max_tpr_bound, significant=rate.low > LOW_FPR)


def _rounded(interval: Interval) -> dict[str, Any]:
    return {name: None if np.isnan(x) else round(float(x), 3) for name, x in interval._asdict().items()}


def _rates(members: np.ndarray, non_members: np.ndarray, level: float, policy: Policy) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for key, fpr in FALSE_POSITIVE_RATES.items():
        if len(non_members) * fpr < 1:
            figures[key] = {"value": None, "low": None, "high": None, "note": "too few non-members"}
            continue
        rate = tpr_at(members, non_members, fpr, level, min_reported_count(policy))
        few = f"{'all but ' if rate.low > 0.5 else ''}fewer than {min_reported_count(policy)} people"
        figures[key] = _rounded(rate) | {"note": few if np.isnan(rate.value) else ""}
    return figures


def _curve(members: np.ndarray, non_members: np.ndarray, policy: Policy) -> list[list[float]]:
    """Return coarse points of the ROC curve, leaving out those that rest on a few members."""
    allowed, least = np.geomspace(1, len(non_members), _CURVE_POINTS).astype(int), min_reported_count(policy)
    false = np.unique(true_positives(non_members, non_members, allowed))  # fewer than allowed where scores tie
    true = true_positives(members, non_members, false)
    shown = (false > 0) & (true >= least) & ((true <= len(members) - least) | (true == len(members)))
    points = np.column_stack([false / len(non_members), true / len(members)])[shown]
    return [[float(f"{rate:.2g}") for rate in point] for point in points]


def _judge(attack: Attack, tests: int, policy: Policy) -> Check:
    members, non_members = attack.sides()
    sizes = (len(members), len(non_members), tests, policy)
    if min(len(members), len(non_members)) < min_reported_count(policy):
        return Check(attack.name, CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, TOO_FEW, more_needed(*sizes))
    if np.isnan(attack.score).any():
        remedy = "Check the input for missing numbers; if there are none, report this as a bug."
        return Check(attack.name, CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, "The attack gave no number.", remedy)
    level = policy.level(tests)
    by_auc, auc = _judge_auc(members, non_members, level, policy.max_auc_bound, policy)
    by_tpr = worst(_judge_tpr(sign * members, sign * non_members, level, policy) for sign in (1.0, -1.0))
    doubtful = max(auc.value, 1 - auc.value) > policy.max_auc or len(non_members) < policy.min_non_members
    verdict = worst([by_auc, by_tpr, doubt_if(doubtful)])

    finding = f"AUC {auc.value:.3f} ({auc.low:.3f} to {auc.high:.3f})"
    if by_auc is Verdict.FAIL:
        finding += ": the attack tells members from non-members."
    elif by_tpr is Verdict.FAIL:
        finding += (
            f", but its extreme scores name over {policy.max_tpr:.0%} of members at {LOW_FPR:.0%} false positives."
        )
    elif verdict is Verdict.PASS:
        finding += ": close to guessing."
    else:
        finding += f". {UNSETTLED}"
    remedy = more_needed(*sizes, auc.value) if verdict is Verdict.INCONCLUSIVE else RETRAIN
    figures = {"auc": _rounded(auc), **_rates(members, non_members, level, policy)}
    figures["roc"] = _curve(members, non_members, policy)
    return Check(attack.name, CheckGroup.MEMBERSHIP, verdict, finding, remedy, figures)


def _subgroup_row(name: str, attacks: Sequence[Attack], level: float, policy: Policy) -> dict[str, Any]:
    """Judge every attack within one subgroup, and describe the strongest."""
    least = max(policy.min_subgroup, min_reported_count(policy))
    sides = {attack.name: attack.sides(attack.subgroups[name]) for attack in attacks if name in attack.subgroups}
    judged = {
        attack: _judge_auc(*pair, level, policy.max_subgroup_auc_bound, policy)
        for attack, pair in sides.items()
        if min(map(len, pair)) >= least
    }
    if not judged:
        return {"subgroup": name, "verdict": None, "note": f"too small to judge: under {least} members or non-members"}
    verdict = worst(own for own, _ in judged.values())
    deciding = {attack: auc for attack, (own, auc) in judged.items() if own is verdict}
    strongest = max(deciding, key=lambda attack: abs(deciding[attack].value - 0.5))
    row = {"subgroup": name, "verdict": verdict.value, "attack": strongest, "auc": _rounded(deciding[strongest])}
    return row | _rates(*sides[strongest], level, policy)


def _judge_subgroups(attacks: Sequence[Attack], policy: Policy) -> Check:
    names = dict.fromkeys(name for attack in attacks for name in attack.subgroups)
    level = policy.level(sum(len(attack.subgroups) for attack in attacks))
    rows = [_subgroup_row(name, attacks, level, policy) for name in names]

    def named(verdict: Verdict | None) -> str:
        return "; ".join(row["subgroup"] for row in rows if row["verdict"] == verdict)

    verdict = worst(Verdict(row["verdict"]) for row in rows if row["verdict"])
    remedy = RETRAIN
    if verdict is Verdict.FAIL:
        finding = f"An attack finds the members among: {named(verdict)}."
    elif verdict is Verdict.PASS:
        finding = "No large enough subgroup is exposed."
    else:
        finding = f"The people are too few to rule out a leak among: {named(verdict) or 'any subgroup'}."
        members, non_members = attacks[0].sides()
        remedy = more_needed(len(members), len(non_members), len(attacks), policy)
    if named(None):
        finding += f" Too small to test: {named(None)}."
    return Check("subgroups", CheckGroup.MEMBERSHIP, verdict, finding, remedy, {"subgroups": rows})


def check_attacks(attacks: Sequence[Attack], policy: Policy, aside: Sequence[Attack] = ()) -> list[Check]:
    """Return a check for each attack, and one for all subgroups. The attacks are corrected for as one family.

    Attacks that are `aside` are judged on their subgroups only.
    """
    checks = [_judge(attack, len(attacks), policy) for attack in attacks]
    return [*checks, _judge_subgroups([*attacks, *aside], policy)] if any(a.subgroups for a in attacks) else checks


def detectable_auc(members: int, non_members: int, attacks: int, policy: Policy) -> float:
    """Return the smallest true AUC that would be failed with probability `POWER`."""
    error = chance_error(members, non_members)
    failed_from = max(policy.max_auc, 0.5 + error * stats.norm.isf(policy.level(attacks)))
    return min(float(failed_from + error * stats.norm.ppf(POWER)), 1.0)

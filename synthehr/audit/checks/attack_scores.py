"""Judge membership inference attacks by their scores, whatever they attacked: a cohort, a generator or a classifier.

An attack is judged by its AUC, and by its true-positive rate (TPR) at a low false-positive rate (Carlini et al., 2022).
`level` is always the one-sided significance level of one test.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

from synthehr.audit.checks.power import more_people_remedy
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import (
    TOO_FEW,
    UNSETTLED,
    Check,
    CheckGroup,
    Verdict,
    inconclusive_if,
    min_reported_count,
    verdict_by_limits,
    worst,
)
from synthehr.stats.auc import auc_with_error
from synthehr.stats.interval import Interval
from synthehr.stats.roc import LOW_FPR, UNCORRECTED, tpr_at, true_positives

FALSE_POSITIVE_RATES = {"tpr_at_1_percent": 0.01, "tpr_at_0.1_percent": 0.001}  # by the report's key for the TPR
_ROC_POINTS = 40


@dataclass(frozen=True)
class Attack:
    """The result of a membership inference attack. Every array has an entry for each targeted person."""

    name: str
    score: np.ndarray  # higher means "member"
    is_member: np.ndarray
    subgroups: Mapping[str, np.ndarray] = field(default_factory=dict)  # by name: who is in the subgroup

    def split_scores(self, among: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the members' scores and the non-members', of everyone or of those marked in `among`."""
        return self.score[self.is_member & among], self.score[~self.is_member & among]


def _auc_verdict(
    members: np.ndarray, non_members: np.ndarray, level: float, second_limit: float, policy: Policy
) -> tuple[Verdict, Interval]:
    """Return the verdict on the AUC of these scores, and the AUC.

    An attack that is reliably wrong leaks too, since the attacker can invert it, so the stronger direction is judged.
    The lower bound is corrected for the number of tests. The upper bound needs no correction, since a PASS asks that
    every attack's bound be low.
    """
    auc, error = auc_with_error(members, non_members)
    lower_margin = error * stats.norm.isf(level)
    upper_margin = error * stats.norm.isf(UNCORRECTED)

    def with_bounds(value: float) -> Interval:
        return Interval(value, max(value - lower_margin, 0), min(value + upper_margin, 1))

    stronger = max(with_bounds(auc), with_bounds(1 - auc))
    verdict = verdict_by_limits(stronger, policy.max_auc, second_limit, significant=stronger.low > 0.5)
    return verdict, with_bounds(auc)


def _tpr_verdict(members: np.ndarray, non_members: np.ndarray, level: float, policy: Policy) -> Verdict:
    """Judge the TPR at `LOW_FPR`. A PASS rests on the upper bound that the report shows, which hides small counts."""
    reported = tpr_at(members, non_members, LOW_FPR, level, min_reported_count(policy))
    rate = tpr_at(members, non_members, LOW_FPR, level)._replace(high=reported.high)
    return verdict_by_limits(rate, policy.max_tpr, policy.max_tpr_bound, significant=rate.low > LOW_FPR)


def _interval_as_json(interval: Interval) -> dict[str, Any]:
    return {name: None if np.isnan(number) else round(float(number), 3) for name, number in interval._asdict().items()}


def _tpr_figures(members: np.ndarray, non_members: np.ndarray, level: float, policy: Policy) -> dict[str, Any]:
    """Return the TPR at each of the `FALSE_POSITIVE_RATES`, or a note on why it cannot be shown."""
    least = min_reported_count(policy)
    figures: dict[str, Any] = {}
    for key, fpr in FALSE_POSITIVE_RATES.items():
        if len(non_members) * fpr < 1:
            figures[key] = {"value": None, "low": None, "high": None, "note": "too few non-members"}
            continue
        rate = tpr_at(members, non_members, fpr, level, least)
        note = ""
        if np.isnan(rate.value):
            note = f"all but fewer than {least} people" if rate.low > 0.5 else f"fewer than {least} people"
        figures[key] = _interval_as_json(rate) | {"note": note}
    return figures


def _roc_curve(members: np.ndarray, non_members: np.ndarray, policy: Policy) -> list[list[float]]:
    """Return coarse [FPR, TPR] points of the ROC curve, leaving out those that rest on a few members."""
    least = min_reported_count(policy)
    allowed_errors = np.geomspace(1, len(non_members), _ROC_POINTS).astype(int)
    false_positives = np.unique(true_positives(non_members, non_members, allowed_errors))  # fewer where scores tie
    found = true_positives(members, non_members, false_positives)
    missed = len(members) - found
    is_shown = (false_positives > 0) & (found >= least) & ((missed >= least) | (missed == 0))
    points = np.column_stack([false_positives / len(non_members), found / len(members)])[is_shown]
    return [[float(f"{rate:.2g}") for rate in point] for point in points]


def _attack_finding(auc: Interval, by_auc: Verdict, by_tpr: Verdict, verdict: Verdict, policy: Policy) -> str:
    """Word an attack's AUC, and what decided its verdict."""
    figure = f"AUC {auc.value:.3f} ({auc.low:.3f} to {auc.high:.3f})"
    if by_auc is Verdict.FAIL:
        return f"{figure}: the attack tells members from non-members."
    if by_tpr is Verdict.FAIL:
        rates = f"over {policy.max_tpr:.0%} of members at {LOW_FPR:.0%} false positives"
        return f"{figure}, but its extreme scores name {rates}."
    if verdict is Verdict.PASS:
        return f"{figure}: close to guessing."
    return f"{figure}. {UNSETTLED}"


def _check_attack(attack: Attack, tests: int, policy: Policy) -> Check:
    """Judge one of `tests` attacks on all its targets, by its AUC and its TPR."""
    members, non_members = attack.split_scores()
    if min(len(members), len(non_members)) < min_reported_count(policy):
        remedy = more_people_remedy(len(members), len(non_members), tests, policy)
        return Check(attack.name, CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, TOO_FEW, remedy)
    if np.isnan(attack.score).any():
        remedy = "Check the input for missing numbers; if there are none, report this as a bug."
        return Check(attack.name, CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, "The attack gave no number.", remedy)

    level = policy.level(tests)
    by_auc, auc = _auc_verdict(members, non_members, level, policy.max_auc_bound, policy)
    by_tpr = worst(_tpr_verdict(sign * members, sign * non_members, level, policy) for sign in (1.0, -1.0))
    estimate_over_limit = max(auc.value, 1 - auc.value) > policy.max_auc
    too_few_to_pass = len(non_members) < policy.min_non_members
    verdict = worst([by_auc, by_tpr, inconclusive_if(estimate_over_limit or too_few_to_pass)])

    remedy = RETRAIN
    if verdict is Verdict.INCONCLUSIVE:
        remedy = more_people_remedy(len(members), len(non_members), tests, policy, auc.value)
    figures = {
        "auc": _interval_as_json(auc),
        **_tpr_figures(members, non_members, level, policy),
        "roc": _roc_curve(members, non_members, policy),
    }
    finding = _attack_finding(auc, by_auc, by_tpr, verdict, policy)
    return Check(attack.name, CheckGroup.MEMBERSHIP, verdict, finding, remedy, figures)


def _subgroup_row(subgroup: str, attacks: Sequence[Attack], level: float, policy: Policy) -> dict[str, Any]:
    """Judge every attack within one subgroup by its AUC, and describe the strongest of those with the worst verdict.

    The row's verdict is None if the subgroup is too small for every attack.
    """
    least = max(policy.min_subgroup, min_reported_count(policy))
    scores = {
        attack.name: attack.split_scores(attack.subgroups[subgroup])
        for attack in attacks
        if subgroup in attack.subgroups
    }
    verdicts = {}
    aucs = {}
    for name, (members, non_members) in scores.items():
        if min(len(members), len(non_members)) >= least:
            verdicts[name], aucs[name] = _auc_verdict(
                members, non_members, level, policy.max_subgroup_auc_bound, policy
            )
    if not verdicts:
        note = f"too small to judge: under {least} members or non-members"
        return {"subgroup": subgroup, "verdict": None, "note": note}

    verdict = worst(verdicts.values())
    deciding = [name for name in verdicts if verdicts[name] is verdict]
    strongest = max(deciding, key=lambda name: abs(aucs[name].value - 0.5))
    return {
        "subgroup": subgroup,
        "verdict": verdict.value,
        "attack": strongest,
        "auc": _interval_as_json(aucs[strongest]),
        **_tpr_figures(*scores[strongest], level, policy),
    }


def _check_subgroups(attacks: Sequence[Attack], policy: Policy) -> Check:
    """Return one check with the worst verdict of any attack in any subgroup that is large enough."""
    subgroups = dict.fromkeys(subgroup for attack in attacks for subgroup in attack.subgroups)
    level = policy.level(sum(len(attack.subgroups) for attack in attacks))
    rows = [_subgroup_row(subgroup, attacks, level, policy) for subgroup in subgroups]

    def subgroups_with(verdict: Verdict | None) -> str:
        return "; ".join(row["subgroup"] for row in rows if row["verdict"] == verdict)

    verdict = worst(Verdict(row["verdict"]) for row in rows if row["verdict"])
    remedy = RETRAIN
    if verdict is Verdict.FAIL:
        finding = f"An attack finds the members among: {subgroups_with(verdict)}."
    elif verdict is Verdict.PASS:
        finding = "No large enough subgroup is exposed."
    else:
        finding = f"The people are too few to rule out a leak among: {subgroups_with(verdict) or 'any subgroup'}."
        members, non_members = attacks[0].split_scores()
        remedy = more_people_remedy(len(members), len(non_members), len(attacks), policy)
    too_small = subgroups_with(None)
    if too_small:
        finding += f" Too small to test: {too_small}."
    return Check("subgroups", CheckGroup.MEMBERSHIP, verdict, finding, remedy, {"subgroups": rows})


def check_attacks(attacks: Sequence[Attack], policy: Policy, subgroups_only: Sequence[Attack] = ()) -> list[Check]:
    """Return a check for each attack and, if they have subgroups, one more for all of those.

    The attacks are corrected for as one family. Those in `subgroups_only` are judged on their subgroups alone.
    """
    checks = [_check_attack(attack, len(attacks), policy) for attack in attacks]
    if any(attack.subgroups for attack in attacks):
        checks.append(_check_subgroups([*attacks, *subgroups_only], policy))
    return checks

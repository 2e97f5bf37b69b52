"""Judge membership attacks by their scores, whatever they attacked: a cohort, a generator or a classifier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

from synthehr.audit.policy import Policy
from synthehr.audit.statistics import (
    POWER,
    UNCORRECTED,
    Interval,
    auc_with_error,
    no_leak_error,
    non_members_needed,
    tpr_at,
    true_positives,
)
from synthehr.audit.verdict import TOO_FEW, Check, Group, Verdict, fail_if, round_up, smallest_count
from synthehr.cohort.split import WANTED_HELD_OUT

RETRAIN = "Train a new model (`synthehr train --retrain`): for less time, smaller, or with --epsilon."
ANEW = "Train in a new --run folder"  # a run that has been audited keeps its data and splits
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


def _auc(members: np.ndarray, non_members: np.ndarray, level: float) -> tuple[Interval, float]:
    """Return the AUC and its corrected upper bound.

    The interval's lower bound is corrected for the number of tests. Its upper bound needs no correction, since a PASS
    asks that every attack's bound be low.
    """
    auc, error = auc_with_error(members, non_members)
    corrected, plain = error * stats.norm.isf([level, UNCORRECTED])
    return Interval(auc, max(auc - corrected, 0), min(auc + plain, 1)), auc + corrected


def _leaks(auc: Interval, corrected_high: float, policy: Policy) -> bool:
    """An attack that is reliably wrong leaks too: the attacker only has to turn it round."""
    return (auc.value > policy.max_auc and auc.low > 0.5) or (auc.value < 1 - policy.max_auc and corrected_high < 0.5)


def _rounded(interval: Interval) -> dict[str, Any]:
    return {name: None if np.isnan(x) else round(float(x), 3) for name, x in interval._asdict().items()}


def _rates(members: np.ndarray, non_members: np.ndarray, level: float, policy: Policy) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for key, fpr in FALSE_POSITIVE_RATES.items():
        if len(non_members) * fpr < 1:
            figures[key] = {"value": None, "low": None, "high": None, "note": "too few non-members"}
            continue
        rate = tpr_at(members, non_members, fpr, level, smallest_count(policy))
        few = f"{'all but ' if rate.low > 0.5 else ''}fewer than {smallest_count(policy)} people"
        figures[key] = _rounded(rate) | {"note": few if np.isnan(rate.value) else ""}
    return figures


def _curve(members: np.ndarray, non_members: np.ndarray, policy: Policy) -> list[list[float]]:
    """Return coarse points of the ROC curve, leaving out those that rest on a few members."""
    allowed, least = np.geomspace(1, len(non_members), _CURVE_POINTS).astype(int), smallest_count(policy)
    false = np.unique(true_positives(non_members, non_members, allowed))  # fewer than allowed where scores tie
    true = true_positives(members, non_members, false)
    shown = (false > 0) & (true >= least) & ((true <= len(members) - least) | (true == len(members)))
    points = np.column_stack([false / len(non_members), true / len(members)])[shown]
    return [[float(f"{rate:.2g}") for rate in point] for point in points]


def more_needed(members: int, non_members: int, attacks: int, policy: Policy, auc: float = 0.5) -> str:
    """Say how many non-members would settle the matter, by the power of the test."""
    needed = non_members_needed(max(members, 1), attacks, policy.max_auc, policy.max_auc_bound)
    if auc > policy.max_auc:  # enough to tell an AUC like this one from chance
        error = (auc - 0.5) / (stats.norm.isf(policy.level(attacks)) + stats.norm.ppf(POWER))
        needed = max(needed, 1 / max(12 * error**2 - 1 / members, 6 * error**2))
    total = round_up(max(needed, policy.min_non_members, 1.5 * non_members))
    more = f" ({round_up(total - non_members):,} more)" if non_members >= smallest_count(policy) else ""
    how = "with --resplit" if total <= WANTED_HELD_OUT else "with that many in the data's held_out split"
    return (
        f"A PASS needs at least {policy.min_non_members} non-members, and about {total:,}{more} give the test "
        f"{POWER:.0%} power. That takes a cohort of about {round_up(3 * total):,} patients or more. {ANEW}, {how}."
    )


def _judge(attack: Attack, tests: int, policy: Policy) -> Check:
    members, non_members = attack.sides()
    sizes = (len(members), len(non_members), tests, policy)
    if min(len(members), len(non_members)) < smallest_count(policy):
        return Check(attack.name, Group.MEMBERSHIP, Verdict.INCONCLUSIVE, TOO_FEW, more_needed(*sizes))
    if np.isnan(attack.score).any():
        remedy = "Check the input for missing numbers; if there are none, report this as a bug."
        return Check(attack.name, Group.MEMBERSHIP, Verdict.INCONCLUSIVE, "The attack gave no number.", remedy)
    level = policy.level(tests)
    auc, corrected_high = _auc(members, non_members, level)
    figures = {"auc": _rounded(auc), **_rates(members, non_members, level, policy)}
    figures["roc"] = _curve(members, non_members, policy)
    finding, verdict, remedy = f"AUC {auc.value:.3f} ({auc.low:.3f} to {auc.high:.3f})", Verdict.FAIL, RETRAIN
    if _leaks(auc, corrected_high, policy):
        finding += ": the attack tells members from non-members."
    elif tpr_at(members, non_members, 0.01, level).low > policy.max_tpr:
        finding += f", but the attack names over {policy.max_tpr:.0%} of members at 1% false positives."
    elif auc.value <= policy.max_auc and auc.high <= policy.max_auc_bound and sizes[1] >= policy.min_non_members:
        finding, verdict = finding + ": close to guessing.", Verdict.PASS
    else:
        finding += ": the non-members are too few either to show a leak or to rule one out."
        verdict, remedy = Verdict.INCONCLUSIVE, more_needed(*sizes, auc.value)
    return Check(attack.name, Group.MEMBERSHIP, verdict, finding, remedy, figures)


def _judge_subgroups(attacks: Sequence[Attack], policy: Policy) -> Check:
    names = list(dict.fromkeys(name for attack in attacks for name in attack.subgroups))
    level = policy.level(sum(len(attack.subgroups) for attack in attacks))
    rows: list[dict[str, Any]] = []
    least = max(policy.min_subgroup, smallest_count(policy))
    for name in names:
        sides = {a.name: a.sides(a.subgroups[name]) for a in attacks if name in a.subgroups}
        aucs = {attack: _auc(*pair, level) for attack, pair in sides.items() if min(map(len, pair)) >= least}
        if not aucs:
            rows.append({"subgroup": name, "verdict": None, "note": "too small to judge"})
            continue
        leaks, _, strongest = max((_leaks(*auc, policy), auc[0].value, attack) for attack, auc in aucs.items())
        row = {"subgroup": name, "verdict": fail_if(leaks).value, "attack": strongest}
        rows.append(row | {"auc": _rounded(aucs[strongest][0])} | _rates(*sides[strongest], level, policy))
    exposed = "; ".join(str(row["subgroup"]) for row in rows if row["verdict"] == Verdict.FAIL)
    finding = f"An attack finds the members among: {exposed}." if exposed else "No large enough subgroup is exposed."
    return Check("subgroups", Group.MEMBERSHIP, fail_if(exposed), finding, RETRAIN, {"subgroups": rows})


def judge_attacks(attacks: Sequence[Attack], policy: Policy, aside: Sequence[Attack] = ()) -> list[Check]:
    """Return a check for each attack, and one for all subgroups. The attacks are corrected for as one family.

    Attacks that are `aside` are judged on their subgroups only.
    """
    checks = [_judge(attack, len(attacks), policy) for attack in attacks]
    return [*checks, _judge_subgroups([*attacks, *aside], policy)] if any(a.subgroups for a in attacks) else checks


def detectable_auc(members: int, non_members: int, attacks: int, policy: Policy) -> float:
    """Return the smallest true AUC that would be failed with probability `POWER`."""
    error = no_leak_error(members, non_members)
    failed_from = max(policy.max_auc, 0.5 + error * stats.norm.isf(policy.level(attacks)))
    return min(float(failed_from + error * stats.norm.ppf(POWER)), 1.0)

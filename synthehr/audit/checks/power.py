"""Work out how many people the membership attacks need, and word the advice to hold out more."""

from bisect import bisect_left

import numpy as np
from scipy import stats

from synthehr.audit.policy import Policy
from synthehr.audit.verdict import min_reported_count, round_up
from synthehr.cohort.people.split import WANTED_HELD_OUT
from synthehr.stats.auc import chance_error
from synthehr.stats.roc import LOW_FPR, POWER, UNCORRECTED, WANTED_CHANCE, most_false_positives, tpr_upper_bound

ANEW = "Train in a new --run folder"  # a run that has been audited keeps its data and splits
_MEMBERS_EACH = 1.5  # for each non-member; holding out a third of a cohort leaves more than this
_SIZES = np.geomspace(20, 10**5, 200).astype(int)


def _chance_of_passing(members: int, non_members: int, attacks: int, policy: Policy) -> float:
    """Return the chance that independent attacks all pass when nothing leaks."""
    error = chance_error(members, non_members)
    room = min(policy.max_auc, policy.max_auc_bound - error * stats.norm.isf(UNCORRECTED)) - 0.5
    auc_passes = max(1 - 2 * stats.norm.sf(room / error), 0)

    # The number of members who outscore all but a given number of non-members is beta-binomial.
    counts = np.arange(int(members * policy.max_tpr_bound) + 1)
    passing = counts[tpr_upper_bound(counts, members, min_reported_count(policy)) < policy.max_tpr_bound]
    false = most_false_positives(non_members, LOW_FPR)
    tpr_passes = stats.betabinom.pmf(passing, members, false + 1, non_members - false).sum()
    return float((auc_passes * tpr_passes**2) ** attacks)  # the true-positive rate is judged both ways round


def non_members_needed(members: int, attacks: int, policy: Policy) -> int:
    """Return how many non-members let a cohort with no leak pass every membership attack 19 times in 20."""

    def enough(non_members: int) -> bool:
        # More than 20 members for each non-member add nothing but time.
        counted = int(np.clip(members, _MEMBERS_EACH * non_members, 20 * non_members))
        return _chance_of_passing(counted, non_members, attacks, policy) >= WANTED_CHANCE

    return int(_SIZES[bisect_left(_SIZES, True, hi=len(_SIZES) - 1, key=enough)])


def hold_out(needed: float, non_members: int, policy: Policy) -> str:
    """Word the remedy for a check that takes about `needed` non-members."""
    total = round_up(max(needed, policy.min_non_members, 1.5 * non_members))
    more = f" ({round_up(total - non_members):,} more)" if non_members >= min_reported_count(policy) else ""
    how = "with --resplit" if total <= WANTED_HELD_OUT else "with that many in the data's held_out split"
    return (
        f"A PASS needs at least {policy.min_non_members} non-members, and about {total:,}{more} should settle this. "
        f"That takes a cohort of about {round_up(3 * total):,} patients or more. {ANEW}, {how}."
    )


def more_needed(members: int, non_members: int, attacks: int, policy: Policy, auc: float = 0.5) -> str:
    """Say how many non-members would let the membership attacks pass, or show that an AUC like `auc` is a leak."""
    needed: float = non_members_needed(members, attacks, policy)
    if 0.5 + abs(auc - 0.5) > policy.max_auc:
        error = abs(auc - 0.5) / (stats.norm.isf(policy.level(attacks)) + stats.norm.ppf(POWER))
        needed = max(needed, 1 / max(12 * error**2 - 1 / members, 6 * error**2))
    return hold_out(needed, non_members, policy)

"""Power analysis of the membership attacks: the smallest leak that they find, and how many people they need."""

from bisect import bisect_left

import numpy as np
from scipy import stats

from synthehr.audit.policy import Policy
from synthehr.audit.remedies import NEW_RUN
from synthehr.audit.verdict import min_reported_count, round_up
from synthehr.cohort.people.split import WANTED_HELD_OUT
from synthehr.stats.auc import chance_error
from synthehr.stats.roc import LOW_FPR, POWER, UNCORRECTED, WANTED_CHANCE, most_false_positives, tpr_upper_bound

# The members that the advice reckons with, for each non-member.
_MIN_MEMBER_RATIO = 1.5  # holding out a third of a cohort leaves more than this
_MAX_MEMBER_RATIO = 20  # more add nothing but time
_MIN_GROWTH = 1.5  # the advice is to hold out at least this many times the present non-members
_PATIENTS_PER_NON_MEMBER = 3  # in a cohort of which a third is held out
_SIZES_TRIED = np.geomspace(20, 10**5, 200).astype(int)  # numbers of non-members


def detectable_auc(members: int, non_members: int, attacks: int, policy: Policy) -> float:
    """Return the smallest true AUC that would be failed with probability `POWER`."""
    error = chance_error(members, non_members)
    smallest_failing_estimate = max(policy.max_auc, 0.5 + error * stats.norm.isf(policy.level(attacks)))
    return min(float(smallest_failing_estimate + error * stats.norm.ppf(POWER)), 1.0)


def _chance_of_passing(members: int, non_members: int, attacks: int, policy: Policy) -> float:
    """Return the chance that independent attacks all pass when nothing leaks."""
    error = chance_error(members, non_members)
    largest_passing_auc = min(policy.max_auc, policy.max_auc_bound - error * stats.norm.isf(UNCORRECTED))
    auc_passes = max(1 - 2 * stats.norm.sf((largest_passing_auc - 0.5) / error), 0)

    # The number of members who outscore all but a given number of non-members is beta-binomial.
    counts = np.arange(int(members * policy.max_tpr_bound) + 1)
    passing_counts = counts[tpr_upper_bound(counts, members, min_reported_count(policy)) < policy.max_tpr_bound]
    false_positives = most_false_positives(non_members, LOW_FPR)
    tpr_passes = stats.betabinom.pmf(passing_counts, members, false_positives + 1, non_members - false_positives).sum()
    return float((auc_passes * tpr_passes**2) ** attacks)  # the true-positive rate is judged in both directions


def non_members_needed(members: int, attacks: int, policy: Policy) -> int:
    """Return how many non-members let a cohort with no leak pass every membership attack 19 times in 20."""

    def is_enough(non_members: int) -> bool:
        assumed_members = int(np.clip(members, _MIN_MEMBER_RATIO * non_members, _MAX_MEMBER_RATIO * non_members))
        return _chance_of_passing(assumed_members, non_members, attacks, policy) >= WANTED_CHANCE

    return int(_SIZES_TRIED[bisect_left(_SIZES_TRIED, True, hi=len(_SIZES_TRIED) - 1, key=is_enough)])


def _non_members_to_show(auc: float, members: int, attacks: int, policy: Policy) -> float:
    """Return how many non-members would show, with probability `POWER`, that a true AUC of `auc` is not chance."""
    error = abs(auc - 0.5) / (stats.norm.isf(policy.level(attacks)) + stats.norm.ppf(POWER))
    # Solve `chance_error` for the non-members. If that takes more of them than there are members, both groups grow.
    reciprocal_with_these_members = 12 * error**2 - 1 / members
    reciprocal_with_equal_groups = 6 * error**2
    return float(1 / max(reciprocal_with_these_members, reciprocal_with_equal_groups))


def hold_out_remedy(needed: float, non_members: int, policy: Policy) -> str:
    """Word the advice for a check that has `non_members` and takes about `needed`."""
    total = round_up(max(needed, policy.min_non_members, _MIN_GROWTH * non_members))
    # The difference would give a small count away.
    more = f" ({round_up(total - non_members):,} more)" if non_members >= min_reported_count(policy) else ""
    patients = round_up(_PATIENTS_PER_NON_MEMBER * total)
    how = "with --resplit" if total <= WANTED_HELD_OUT else "with that many in the data's held_out split"
    return (
        f"A PASS needs at least {policy.min_non_members} non-members, and about {total:,}{more} should settle this. "
        f"That takes a cohort of about {patients:,} patients or more. {NEW_RUN}, {how}."
    )


def more_people_remedy(members: int, non_members: int, attacks: int, policy: Policy, auc: float = 0.5) -> str:
    """Advise as many non-members as would let the membership attacks pass, or show an AUC like `auc` to be a leak."""
    needed: float = non_members_needed(members, attacks, policy)
    if 0.5 + abs(auc - 0.5) > policy.max_auc:
        needed = max(needed, _non_members_to_show(auc, members, attacks, policy))
    return hold_out_remedy(needed, non_members, policy)

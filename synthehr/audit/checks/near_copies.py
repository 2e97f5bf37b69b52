"""Find copies of records that are too short to stand out one at a time.

Chance gives some members a close match in the candidate, but it gives non-members one just as often. So this counts the
members whose match is closer than those of all but a few non-members (a precedence test).
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from synthehr.audit.evidence import CANDIDATE, Evidence
from synthehr.audit.overlap.ngrams import RUN_FAMILIES, SET_FAMILIES
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import TOO_FEW, Check, CheckGroup, Verdict, fail_if
from synthehr.stats.roc import POWER
from synthehr.stats.significance import excess_p

NEAR_COPIES = "near copies"  # the name of the check
LEAK_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05)  # of the members: the sizes of leak that the controls try

# A match is close above this share of `copy_floor` and, if it is one of runs, above this score for each event of the
# record. Lower values find heavier edits, but also mere likeness, which is for the membership attacks to judge.
_CLOSE_SHARE_OF_FLOOR = 0.1
_CLOSE_SCORE_PER_EVENT = 1.0
_NON_MEMBERS_OVER_CUTOFF = np.append(0, 2 * 4 ** np.arange(12))  # 0, 2, 8, 32 and so on
_MAX_SHARE_OVER_CUTOFF = 0.1  # of the non-members; where chance matches more, a leak hardly adds to it
_SIMULATED_LEAKS = 200  # of each size, to estimate the power


def _closeness(evidence: Evidence, scores: dict[str, np.ndarray], people: np.ndarray) -> np.ndarray:
    """Return [people, measures]: a match's score in each family of sets, and its best in any family of runs.

    `scores` has, by family, the score of one match for each of `people`, who are rows of `evidence.people`. Runs that
    cover little of the person's record count as 0.
    """
    best_of_runs = np.max([scores[family] for family in RUN_FAMILIES], axis=0)
    covers_record = best_of_runs > _CLOSE_SCORE_PER_EVENT * evidence.people["events"].to_numpy()[people]
    return np.column_stack([*(scores[family] for family in SET_FAMILIES), np.where(covers_record, best_of_runs, 0.0)])


def _failing_count(members: int, matched_non_members: int, non_members: int, level: float, policy: Policy) -> int:
    """Return the fewest matched members whose share is significantly and materially over that of the non-members."""

    def is_too_many(count: int) -> bool:
        is_material = count / members > policy.copy_margin * matched_non_members / non_members
        return is_material and excess_p(count, members, matched_non_members, non_members) < level

    return bisect_left(range(members + 1), True, key=is_too_many)


@dataclass(frozen=True)
class _PrecedenceTests:
    """One test for each measure of closeness and each of several cut-offs."""

    closeness: np.ndarray  # [people, measures]
    cutoffs: np.ndarray  # [cut-offs, measures]
    matched: np.ndarray  # [cut-offs, measures]: the number of members over each cut-off
    expected: np.ndarray  # [cut-offs, 1]: about how many those are at most, if nothing leaks
    failing: np.ndarray  # [cut-offs, 1]: how many fail the test


def _precedence_tests(evidence: Evidence) -> _PrecedenceTests | None:
    """Cut each measure where 0, 2, 8, 32 and so on non-members score more. Return None if there are too few people."""
    policy = evidence.policy
    if evidence.too_few_to_compare(evidence.is_member | evidence.is_non_member):
        return None
    members = int(evidence.is_member.sum())
    non_members = int(evidence.is_non_member.sum())

    scores = {family: matches.in_release[CANDIDATE].score for family, matches in evidence.overlap.matches.items()}
    closeness = _closeness(evidence, scores, np.arange(evidence.people.height))
    over_cutoff = _NON_MEMBERS_OVER_CUTOFF[_NON_MEMBERS_OVER_CUTOFF <= _MAX_SHARE_OVER_CUTOFF * non_members]
    highest_first = np.sort(closeness[evidence.is_non_member], axis=0)[::-1]
    cutoffs = np.maximum(highest_first[over_cutoff], _CLOSE_SHARE_OF_FLOOR * policy.copy_floor)

    level = policy.level(2 * cutoffs.size)  # the check of exact short records has the other half
    return _PrecedenceTests(
        closeness,
        cutoffs,
        matched=(closeness[evidence.is_member, None] > cutoffs).sum(axis=0),
        expected=members * (over_cutoff[:, None] + 1) / (non_members + 1),
        failing=np.array([[_failing_count(members, count, non_members, level, policy)] for count in over_cutoff]),
    )


def check_near_copies(evidence: Evidence) -> Check:
    """Fail if members have a close match in the candidate far more often than non-members do."""
    tests = _precedence_tests(evidence)
    if tests is None:
        return Check(NEAR_COPIES, CheckGroup.COPIES, Verdict.INCONCLUSIVE, TOO_FEW)
    failed = (tests.matched >= tests.failing).any()
    finding = "Close matches in the candidate give no sign of copied short records."
    if failed:
        finding = "Members have a close match in the candidate far more often than non-members do."
    return Check(NEAR_COPIES, CheckGroup.COPIES, fail_if(failed), finding, RETRAIN)


def _smallest_detected_share(evidence: Evidence, tests: _PrecedenceTests, kind: str) -> float | None:
    """Return the least of `LEAK_SHARES` at which copies of one kind fail a test with probability `POWER`, or None.

    A leak of any size is drawn, with replacement, from the canaries of that kind and added to the candidate's matches.
    """
    canaries = np.flatnonzero(evidence.owners["kind"].eq_missing(kind))
    if not len(canaries):
        return None
    targets = evidence.owners["target"].gather(canaries).to_numpy()
    scores = {family: matches.canary_with_target[canaries] for family, matches in evidence.overlap.matches.items()}
    was_under = tests.closeness[targets, None] <= tests.cutoffs
    canary_is_over = _closeness(evidence, scores, targets)[:, None] > tests.cutoffs
    adds_match = was_under & canary_is_over  # [canaries, cut-offs, measures]
    # A leak that the candidate has already must not make the check look keener than it is.
    matches_needed = tests.failing - np.minimum(tests.matched, tests.expected)

    rng = np.random.default_rng(0)
    equal_chances = np.full(len(canaries), 1 / len(canaries))
    for share in LEAK_SHARES:
        copied = int(share * evidence.is_member.sum())
        times_drawn = rng.multinomial(copied, equal_chances, _SIMULATED_LEAKS)  # [leaks, canaries]
        matches_added = np.tensordot(times_drawn, adds_match, 1)  # [leaks, cut-offs, measures]
        is_detected = (matches_added >= matches_needed).any(axis=(1, 2))
        if is_detected.mean() >= POWER:
            return share
    return None


def smallest_detected_shares(evidence: Evidence, kinds: tuple[str, ...]) -> dict[str, float | None]:
    """Return, for each kind of copy, the smallest share of the members whose copying this check finds, or None."""
    tests = _precedence_tests(evidence)
    return {kind: _smallest_detected_share(evidence, tests, kind) if tests else None for kind in kinds}

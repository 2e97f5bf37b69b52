"""Find copies of records that are too short to stand out one at a time.

Chance gives some members a close match in the candidate, but it gives non-members one just as often. So this counts the
members whose match is closer than those of all but a few non-members (a precedence test).
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from synthehr.audit.evidence import CANDIDATE, Evidence
from synthehr.audit.overlap.ngrams import COPY_FAMILIES, RECORDS, SET_FAMILIES
from synthehr.audit.policy import Policy
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import TOO_FEW, Check, CheckGroup, Verdict, fail_if
from synthehr.stats.roc import POWER
from synthehr.stats.significance import excess_p

NEAR_COPIES = "near copies"
SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05)  # of the members: the sizes of leak that the controls try

# A match is close above this share of `copy_floor` and, if it is one of runs, above this score for each event of the
# record. Lower values find heavier edits, but also mere likeness, which is for the membership attacks to judge.
_CLOSE, _CLOSE_PER_EVENT = 0.1, 1.0
_MOST_MATCHED = 0.1  # of the non-members; where chance matches more, a leak hardly adds to it
_DRAWS = 200


def _closeness(evidence: Evidence, scores: dict[str, np.ndarray], people: np.ndarray) -> np.ndarray:
    """Return a row for each of `people`: their score in each family of sets, and their best in any family of runs."""
    runs = np.max([scores[family] for family in COPY_FAMILIES if family != RECORDS], axis=0)
    covers_record = runs > _CLOSE_PER_EVENT * evidence.people["events"].to_numpy()[people]
    return np.column_stack([*(scores[family] for family in SET_FAMILIES), runs * covers_record])


def _limit(members: int, matched: int, non_members: int, level: float, policy: Policy) -> int:
    """Return the fewest matched members that are significantly and materially more than `matched` non-members."""

    def too_many(count: int) -> bool:
        material = count / members > policy.copy_margin * matched / non_members
        return material and excess_p(count, members, matched, non_members) < level

    return bisect_left(range(members + 1), True, key=too_many)


@dataclass(frozen=True)
class _Tests:
    """One test for each column of `closeness` and each of several cut-offs."""

    closeness: np.ndarray  # [people, columns]
    cutoffs: np.ndarray  # [cut-offs, columns]
    matched: np.ndarray  # [cut-offs, columns]: members over each cut-off
    expected: np.ndarray  # [cut-offs, 1]: about how many those are at most, if nothing leaks
    limits: np.ndarray  # [cut-offs, 1]: how many fail the test


def _tests(evidence: Evidence) -> _Tests | None:
    """Cut each column where 0, 2, 8, 32 and so on non-members score more. Return None if there are too few people."""
    policy = evidence.policy
    member = evidence.mask("member")
    non_member = evidence.mask("non_member")
    if evidence.too_few(member | non_member):
        return None
    members = int(member.sum())
    non_members = int(non_member.sum())

    scores = {family: matches.released[CANDIDATE].score for family, matches in evidence.sharing.matches.items()}
    closeness = _closeness(evidence, scores, np.arange(len(member)))
    counts = np.append(0, 2 * 4 ** np.arange(12))
    counts = counts[counts <= _MOST_MATCHED * non_members]
    highest_first = np.sort(closeness[non_member], axis=0)[::-1]
    cutoffs = np.maximum(highest_first[counts], _CLOSE * policy.copy_floor)

    level = policy.level(2 * cutoffs.size)  # the check of exact short records has the other half
    return _Tests(
        closeness,
        cutoffs,
        matched=(closeness[member, None] > cutoffs).sum(axis=0),
        expected=members * (counts[:, None] + 1) / (non_members + 1),
        limits=np.array([[_limit(members, count, non_members, level, policy)] for count in counts]),
    )


def check_near_copies(evidence: Evidence) -> Check:
    """Fail if members have a close match in the candidate far more often than non-members do."""
    tests = _tests(evidence)
    if tests is None:
        return Check(NEAR_COPIES, CheckGroup.COPIES, Verdict.INCONCLUSIVE, TOO_FEW)
    failed = (tests.matched >= tests.limits).any()
    finding = "Close matches in the candidate give no sign of copied short records."
    if failed:
        finding = "Members have a close match in the candidate far more often than non-members do."
    return Check(NEAR_COPIES, CheckGroup.COPIES, fail_if(failed), finding, RETRAIN)


def smallest_shares(evidence: Evidence, kinds: tuple[str, ...]) -> dict[str, float | None]:
    """Return, for each kind of copy, the least of `SHARES` of the members that would fail with probability `POWER`.

    A leak of any size is drawn, with replacement, from the planted copies of that kind and added to the candidate's.
    """
    tests = _tests(evidence)
    return {kind: _smallest_share(evidence, tests, kind) if tests else None for kind in kinds}


def _smallest_share(evidence: Evidence, tests: _Tests, kind: str) -> float | None:
    planted = np.flatnonzero(evidence.owners["kind"].eq_missing(kind))
    if not len(planted):
        return None
    victims = evidence.owners["victim"].gather(planted).to_numpy()
    scores = {family: matches.planted[planted] for family, matches in evidence.sharing.matches.items()}
    was_under = tests.closeness[victims, None] <= tests.cutoffs
    lifted = was_under & (_closeness(evidence, scores, victims)[:, None] > tests.cutoffs)  # [copies, cut-offs, columns]
    # A leak that the candidate has already must not make the check look keener than it is.
    needed = tests.limits - np.minimum(tests.matched, tests.expected)

    rng = np.random.default_rng(0)
    for share in SHARES:
        copied = int(share * evidence.mask("member").sum())
        leaks = rng.multinomial(copied, np.full(len(planted), 1 / len(planted)), _DRAWS)
        if (np.tensordot(leaks, lifted, 1) >= needed).any(axis=(1, 2)).mean() >= POWER:
            return share
    return None

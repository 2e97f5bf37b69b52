"""Find whole, disguised and partial copies of real people, and measure how small a copy would have been found."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from synthehr.audit import canaries
from synthehr.audit.checks.near_copies import SHARES, check_near_copies, smallest_shares
from synthehr.audit.checks.power import ANEW
from synthehr.audit.checks.rare import excess_check
from synthehr.audit.evidence import CANDIDATE, Evidence
from synthehr.audit.overlap.ngrams import RECORDS
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import Check, CheckGroup, Verdict, count_in_words, doubt_if, fail_if, not_tested, round_up
from synthehr.stats.roc import POWER

_SHORTEST_EXACT_COPY = 8  # events
_DUPLICATE = 10  # a match this many times the 90th percentile is a duplicate record, not chance
_VERY_TOP = 20  # people; fewer would show rarer chance matches, but also a few duplicate records
_LARGE_COHORT = 1000 * _VERY_TOP
_MOST_RAISED = 2
_MOST_OVERLAP = 0.02
_CAUGHT = {
    canaries.WHOLE: 0.9,
    canaries.EDITED: 0.5,
    canaries.SHUFFLED: 0.5,
    canaries.UNDATED: 0.5,
}  # of single planted copies
_UNORDERED = (canaries.SHUFFLED, canaries.UNDATED)
# A person's events are distinctive if chance gives them to at most this many people of a cohort as large as the real
# one. Where fewer than that share of members have such events, a copy without order or times points at nobody.
_DISTINCTIVE, _FEWEST_DISTINCTIVE = 0.01, 0.05


def _extended(best: np.ndarray, top: float, tries: float) -> float:
    """Extend the tail of scores, from the `top` share of people and ten times as many, to the highest in `tries`."""
    lower, upper = np.quantile(best, [1 - 10 * top, 1 - top])
    return float(upper + (upper - lower) * np.log10(max(tries * top, 1)))


def _chance_reaches(best: np.ndarray, tries: float, usual: float) -> float:
    """Return the highest of people's best scores that is expected in `tries`. A few outliers do not move it."""
    if not len(best):
        return 0.0
    reached = min(_extended(best, 0.01, tries), max(_DUPLICATE * float(np.quantile(best, 0.9)), usual))
    if len(best) < _LARGE_COHORT:
        return reached
    # Chance matches may be too rare to show in the top hundredth. Duplicates show at the very top too, hence the cap.
    return max(reached, min(_extended(best, _VERY_TOP / len(best), tries), usual))


def thresholds(evidence: Evidence) -> dict[str, float]:
    """Return, for each family, the score above which a match is a copy.

    Chance is what real people score against each other, or what non-members score against the candidate if that is
    more. The second can at most double the threshold, or a generator could hide by copying non-members as well.
    """
    policy, non_member, families = evidence.policy, evidence.mask("non_member"), evidence.sharing.matches
    members, limits = int(evidence.mask("member").sum()), {}
    tries = members * max(len(evidence.synthetic) / len(non_member), 1)
    for family in [family for family in families if family != RECORDS]:
        outsiders = families[family].released[CANDIDATE].score[non_member]
        among_real = policy.copy_margin * _chance_reaches(families[family].real, tries, policy.copy_floor)
        against_candidate = policy.copy_margin * _chance_reaches(outsiders, members, policy.copy_floor)
        least = max(among_real, policy.copy_floor)
        limits[family] = float(np.clip(against_candidate, least, _MOST_RAISED * least))

    # A record that the source holds twice is no chance match, and must not excuse exact copies of shorter ones.
    duplicated = np.any([families[family].real > limit for family, limit in limits.items()], axis=0)
    outsiders = families[RECORDS].released[CANDIDATE].score[non_member].max(initial=0)
    longest = families[RECORDS].real[~duplicated].max(initial=min(outsiders, _MOST_RAISED * _SHORTEST_EXACT_COPY))
    return limits | {RECORDS: float(max(policy.copy_margin * longest, _SHORTEST_EXACT_COPY - 1))}


def _over(evidence: Evidence, scores: dict[str, np.ndarray]) -> np.ndarray:
    """Return the highest of the families' scores, each as a multiple of its threshold."""
    limits = thresholds(evidence)
    return np.max([score / limits[family] for family, score in scores.items()], axis=0)


def copy_scores(evidence: Evidence, release: str = CANDIDATE) -> np.ndarray:
    """Return each real person's closest match in a release. Over 1 is a copy."""
    return _over(evidence, {family: m.released[release].score for family, m in evidence.sharing.matches.items()})


def who_matched_whom(evidence: Evidence) -> pl.DataFrame:
    """List every copy with the ids on both sides. This must stay private."""
    limits, ids = thresholds(evidence), evidence.owners["subject_id"]
    found = (
        evidence.people.select(
            real_subject_id="subject_id",
            member="member",
            synthetic_subject_id=ids.gather(matches.released[CANDIDATE].other),
            matched_on=pl.lit(family),
            score=pl.Series(matches.released[CANDIDATE].score),
            threshold=limits[family],
        )
        for family, matches in evidence.sharing.matches.items()
    )
    return pl.concat(found).filter(pl.col("score") > pl.col("threshold")).sort("real_subject_id", "matched_on")


def check_copies(evidence: Evidence) -> list[Check]:
    copied = int((copy_scores(evidence)[evidence.mask("member")] > 1).sum())
    count = count_in_words(copied, evidence.policy, int(evidence.mask("member").sum()))
    finding = f"Training people whose record the candidate copies, whole or in part: {count}."
    limits = {family: round_up(limit) for family, limit in thresholds(evidence).items() if family != RECORDS}
    exact = evidence.sharing.matches[RECORDS].released[CANDIDATE].score > 0
    return [
        Check(
            "copied records",
            CheckGroup.COPIES,
            fail_if(copied),
            finding if copied else "No synthetic patient shares more with a training person than chance explains.",
            f"{RETRAIN} private/matches.csv says who matched whom.",
            {"copied": count, "thresholds": limits},
        ),
        excess_check(
            evidence, "exact short records", CheckGroup.COPIES, exact, np.ones(len(exact)), CANDIDATE, RETRAIN
        ),
        check_near_copies(evidence),
    ]


def _planted(evidence: Evidence) -> pl.DataFrame:
    scores = _over(evidence, {family: matches.planted for family, matches in evidence.sharing.matches.items()})
    return evidence.owners.with_columns(caught=scores > 1).filter(pl.col("kind").is_not_null())


def _share_caught(planted: pl.DataFrame) -> float:
    return float(planted["caught"].to_numpy().mean()) if planted.height else 0.0


def sensitivity(evidence: Evidence) -> dict[str, Any]:
    """Measure how small a leak of copies would have been found.

    `copies_caught` has the share of single planted copies of each kind that were caught, rounded to tenths so that it
    gives no count of people. `smallest_copy` is the smallest kind caught reliably. `smallest_share` has, for each kind
    of whole record, the smallest share of the members that the check of near copies finds, or None.
    """
    planted = _planted(evidence)
    of_kind = {kind: planted.filter("long", kind=kind) for kind in (*_CAUGHT, *canaries.FRAGMENTS)}
    of_kind[canaries.SHORT] = planted.filter(~pl.col("long"), kind=canaries.WHOLE)
    caught = {kind: _share_caught(rows) for kind, rows in of_kind.items() if rows.height >= canaries.FEWEST_VICTIMS}

    smallest = None
    for kind in (canaries.WHOLE, canaries.EDITED, *canaries.FRAGMENTS):
        if caught.get(kind, 0) >= POWER:
            smallest = kind
        elif kind in caught and kind != canaries.EDITED:
            break
    return {
        "smallest_copy": smallest,
        "copies_caught": {kind: round(share, 1) for kind, share in caught.items()},
        "smallest_share": smallest_shares(evidence, tuple(_CAUGHT)),
    }


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _kinds_in_words(kinds: list[str]) -> str:
    *others, last = (kind.removesuffix(" record") for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last


def smallest_copies(found: Mapping[str, Any]) -> list[str]:
    """Say in plain sentences which leaks of copies the audit could have found, given a report's `sensitivity`."""
    copy = found["smallest_copy"]
    caught = found["copies_caught"]
    shares = found["smallest_share"]
    lines = ["The audit could not show that it would find a single copied record."]
    if copy:
        what = f"copied run of {copy}" if copy in canaries.FRAGMENTS else f"copy of one {copy}"
        lines = [f"A single {what} would have been found at least 4 times in 5. A smaller piece could be missed."]
        if unordered := [kind for kind in _UNORDERED if caught.get(kind, 0) > POWER]:  # the shares are rounded
            lines.append(f"A single {_kinds_in_words(unordered)} copy of a record would have been found as often.")
        if (short := caught.get(canaries.SHORT, 1)) < POWER:
            lines.append(f"That holds for the longer records. Of copies of shorter ones, about {short:.0%} were found.")

    for share in sorted({share for share in shares.values() if share}):
        kinds = _kinds_in_words([kind for kind in shares if shares[kind] == share])
        lines.append(
            f"{kinds.capitalize()} copies of {_percent(share)} of the training people would have been found at least "
            "4 times in 5."
        )
    if missed := [kind for kind, share in shares.items() if not share and caught.get(kind, 0) < _CAUGHT[kind]]:
        lines.append(
            f"{_kinds_in_words(missed).capitalize()} copies of {_percent(SHARES[-1])} of them could have been missed."
        )
    return lines


def _alike_without_order(evidence: Evidence) -> bool:
    """Say whether hardly any member is singled out by their events alone, without order or times."""
    information = evidence.sharing.information[evidence.mask("member")]
    distinctive = information > np.log(evidence.people.height / _DISTINCTIVE)
    return bool(distinctive.mean() < _FEWEST_DISTINCTIVE)


def _control(evidence: Evidence, kind: str, caught: float, share: float | None) -> Check:
    """Confirm that planted copies of one kind are found: one at a time, or else as a small share of the members."""
    name = f"planted copies: {kind}"
    least = _CAUGHT[kind]
    if caught >= least:
        return Check(
            name, CheckGroup.CONTROLS, Verdict.PASS, f"At least {least:.0%} of the planted copies were caught."
        )
    singly = f"Less than {least:.0%} of the planted copies were caught one at a time"
    if share:
        finding = f"{singly}, but copies of {_percent(share)} of the training people were caught together."
        return Check(name, CheckGroup.CONTROLS, Verdict.PASS, finding, figures={"smallest_share": share})
    if kind in _UNORDERED and _alike_without_order(evidence):
        why = "Without their order and times, these records are too alike for a copy to point at anyone."
        return not_tested(name, CheckGroup.CONTROLS, why)
    finding = f"{singly}, and copies of {_percent(SHARES[-1])} of the training people were missed together."
    remedy = (
        "Copies of records this short or alike show only against many non-members. "
        f"{ANEW}, with more people held out. If records repeat, remove the duplicates or give --person-map."
    )
    return Check(name, CheckGroup.CONTROLS, Verdict.INCONCLUSIVE, finding, remedy)


def control_copies(evidence: Evidence) -> list[Check]:
    planted = _planted(evidence).filter("long")
    shares = smallest_shares(evidence, tuple(_CAUGHT))
    return [_control(evidence, kind, _share_caught(planted.filter(kind=kind)), shares[kind]) for kind in _CAUGHT]


def control_non_members(evidence: Evidence) -> list[Check]:
    """Confirm that non-members are strangers both to the members and to the generator."""
    policy, non_member = evidence.policy, evidence.mask("non_member")
    twins = _over(evidence, {family: matches.member for family, matches in evidence.sharing.matches.items()}) > 1
    twins |= evidence.sharing.matches[RECORDS].member >= 4 * _SHORTEST_EXACT_COPY
    # One record entered twice cannot bias an attack; many can hide a leak.
    overlap = twins[non_member].sum() > max(_MOST_OVERLAP * non_member.sum(), 1)
    held_out = int(non_member.sum())
    repeated = count_in_words(int(twins[non_member].sum()), policy, held_out)
    torn = evidence.people.height > evidence.real.people
    seen = int((copy_scores(evidence)[~evidence.mask("member")] > 1).sum())
    return [
        Check(
            "no overlap by id",
            CheckGroup.CONTROLS,
            doubt_if(torn),
            "Some people have subjects in two splits." if torn else "No person is in two splits.",
            f"{ANEW}, split by person: --person-map with --resplit.",
        ),
        Check(
            "no overlap by content",
            CheckGroup.CONTROLS,
            doubt_if(overlap),
            f"Non-members whose record repeats a member's: {repeated}.",
            f"Group each person's records with --person-map, or remove duplicates. {ANEW}, with --resplit.",
        ),
        Check(
            "held-out people unseen",
            CheckGroup.CONTROLS,
            doubt_if(seen),
            f"People outside the training split whom the candidate copies: {count_in_words(seen, policy, held_out)}.",
            "The generator has seen people outside `train`. Correct the splits; private/matches.csv says who.",
        ),
    ]

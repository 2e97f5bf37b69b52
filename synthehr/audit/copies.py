"""Find whole, edited and partial copies of real people, and measure how small a copy would have been found."""

from typing import Any

import numpy as np
import polars as pl

from synthehr.audit import plant
from synthehr.audit.attack import ANEW, RETRAIN
from synthehr.audit.evidence import CANDIDATE, Evidence
from synthehr.audit.grams import RECORDS
from synthehr.audit.rare import excess_check
from synthehr.audit.statistics import POWER
from synthehr.audit.verdict import Check, Group, count_in_words, doubt_if, fail_if, round_up

_SHORTEST_EXACT_COPY = 8  # events
_DUPLICATE = 10  # a match this many times the 90th percentile is a duplicate record, not chance
_MOST_RAISED = 2
_MOST_OVERLAP = 0.02
_CAUGHT = {plant.WHOLE: 0.9, plant.EDITED: 0.5}


def _chance_reaches(best: np.ndarray, tries: float, usual: float) -> float:
    """Extend the tail of people's best scores to the highest expected in `tries`. A few outliers do not move it."""
    if not len(best):
        return 0.0
    tenth, hundredth = np.quantile(best, [0.9, 0.99])
    extended = hundredth + (hundredth - tenth) * np.log10(max(tries / 100, 1))
    return float(min(extended, _DUPLICATE * max(tenth, usual / _DUPLICATE)))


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
            Group.COPIES,
            fail_if(copied),
            finding if copied else "No synthetic patient shares more with a training person than chance explains.",
            f"{RETRAIN} private/matches.csv says who matched whom.",
            {"copied": count, "thresholds": limits},
        ),
        excess_check(evidence, "exact short records", Group.COPIES, exact, np.ones(len(exact)), CANDIDATE, RETRAIN),
    ]


def _planted(evidence: Evidence) -> pl.DataFrame:
    scores = _over(evidence, {family: matches.planted for family, matches in evidence.sharing.matches.items()})
    return evidence.owners.with_columns(caught=scores > 1).filter(pl.col("kind").is_not_null())


def _share_caught(planted: pl.DataFrame) -> float:
    return float(planted["caught"].to_numpy().mean()) if planted.height else 0.0


def sensitivity(evidence: Evidence) -> dict[str, Any]:
    """Return the share of planted copies of each kind that were caught, and the smallest kind caught reliably.

    Shares are rounded to tenths, so that they give no count of people.
    """
    planted, caught, smallest, reliable = _planted(evidence), {}, None, True
    for kind in (plant.WHOLE, plant.EDITED, *plant.FRAGMENTS):
        if (rows := planted.filter("long", kind=kind)).height >= plant.FEWEST_VICTIMS:
            caught[kind] = round(_share_caught(rows), 1)
            reliable &= _share_caught(rows) >= POWER or kind == plant.EDITED
            smallest = kind if reliable and _share_caught(rows) >= POWER else smallest
    short = planted.filter(~pl.col("long"), kind=plant.WHOLE)
    if short.height >= plant.FEWEST_VICTIMS:
        caught[plant.SHORT] = round(_share_caught(short), 1)
    return {"smallest_copy": smallest, "copies_caught": caught}


def control_copies(evidence: Evidence) -> list[Check]:
    planted, checks = _planted(evidence), []
    remedy = "These records are too short or too alike to show a copy. Remove duplicate records, or give --person-map."
    for kind, least in _CAUGHT.items():
        missed = _share_caught(planted.filter("long", kind=kind)) < least
        finding = f"{'Less than' if missed else 'At least'} {least:.0%} of the planted copies were caught."
        checks.append(Check(f"planted copies: {kind}", Group.CONTROLS, doubt_if(missed), finding, remedy))
    return checks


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
            Group.CONTROLS,
            doubt_if(torn),
            "Some people have subjects in two splits." if torn else "No person is in two splits.",
            f"{ANEW}, split by person: --person-map with --resplit.",
        ),
        Check(
            "no overlap by content",
            Group.CONTROLS,
            doubt_if(overlap),
            f"Non-members whose record repeats a member's: {repeated}.",
            f"Group each person's records with --person-map, or remove duplicates. {ANEW}, with --resplit.",
        ),
        Check(
            "held-out people unseen",
            Group.CONTROLS,
            doubt_if(seen),
            f"People outside the training split whom the candidate copies: {count_in_words(seen, policy, held_out)}.",
            "The generator has seen people outside `train`. Correct the splits; private/matches.csv says who.",
        ),
    ]

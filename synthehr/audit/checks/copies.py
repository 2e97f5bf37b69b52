"""Find whole, disguised and partial copies of members: matches that score higher than chance can explain."""

import numpy as np
import polars as pl

from synthehr.audit.checks.near_copies import check_near_copies
from synthehr.audit.checks.rare import check_rare_items
from synthehr.audit.evidence import CANDIDATE, Evidence
from synthehr.audit.overlap.ngrams import WHOLE_RECORD
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import Check, CheckGroup, count_in_words, fail_if, round_up

SHORTEST_EXACT_COPY = 8  # events; a shorter record is no copy just for being equal, though other families may find it
_TAIL_SHARE = 0.01  # of people, whose scores the tail is extrapolated from
_DUPLICATE_FACTOR = 10  # a match this many times the 90th percentile is a duplicate record, not chance
_VERY_TOP = 20  # people; fewer would show rarer chance matches, but also a few duplicate records
_LARGE_COHORT = 1000 * _VERY_TOP
_MAX_RAISE = 2  # the most that non-members' matches in the candidate can multiply a threshold by


def _extrapolate_tail(scores: np.ndarray, top_share: float, tries: float) -> float:
    """Return the highest score to expect among `tries`, if the tail of these scores is exponential.

    The tail's slope is the rise from the quantile of ten times the `top_share` to that of the `top_share` itself.
    """
    lower, upper = np.quantile(scores, [1 - 10 * top_share, 1 - top_share])
    decades_beyond = np.log10(max(tries * top_share, 1))
    return float(upper + (upper - lower) * decades_beyond)


def _highest_by_chance(best_scores: np.ndarray, tries: float, floor: float) -> float:
    """Return the highest score that chance is expected to give in `tries`, from each person's best chance match.

    Duplicate records match far better than chance, so the result is capped at `_DUPLICATE_FACTOR` times the 90th
    percentile of the scores, or at `floor` if that is more.
    """
    if not len(best_scores):
        return 0.0
    cap = max(_DUPLICATE_FACTOR * float(np.quantile(best_scores, 0.9)), floor)
    highest = min(_extrapolate_tail(best_scores, _TAIL_SHARE, tries), cap)
    if len(best_scores) < _LARGE_COHORT:
        return highest
    # Chance matches may be too rare to show in the top hundredth. Duplicates show at the very top too, hence the cap.
    from_very_top = _extrapolate_tail(best_scores, _VERY_TOP / len(best_scores), tries)
    return max(highest, min(from_very_top, floor))


def _family_threshold(evidence: Evidence, family: str) -> float:
    """Return the score above which a match of runs or sets is a copy.

    Chance is what real people score against each other, or what non-members score against the candidate if that is
    more. The second can at most double the threshold, or a generator could hide by copying non-members as well.
    """
    policy = evidence.policy
    matches = evidence.overlap.matches[family]
    members = int(evidence.is_member.sum())
    # A candidate that is larger than the real data gives each member more chances of a match.
    tries = members * max(len(evidence.synthetic) / evidence.people.height, 1)
    non_member_scores = matches.in_release[CANDIDATE].score[evidence.is_non_member]
    among_real = policy.copy_margin * _highest_by_chance(matches.with_real, tries, policy.copy_floor)
    against_candidate = policy.copy_margin * _highest_by_chance(non_member_scores, members, policy.copy_floor)
    least = max(among_real, policy.copy_floor)
    return float(np.clip(against_candidate, least, _MAX_RAISE * least))


def _whole_record_threshold(evidence: Evidence, other_thresholds: dict[str, float]) -> float:
    """Return the length, in events, above which an exact match of a whole record is a copy."""
    matches = evidence.overlap.matches
    # A record that the source holds twice is no chance match, and must not excuse exact copies of shorter ones.
    is_duplicate = np.any([matches[family].with_real > limit for family, limit in other_thresholds.items()], axis=0)
    non_member_lengths = matches[WHOLE_RECORD].in_release[CANDIDATE].score[evidence.is_non_member]
    against_candidate = min(non_member_lengths.max(initial=0), _MAX_RAISE * SHORTEST_EXACT_COPY)
    longest_by_chance = matches[WHOLE_RECORD].with_real[~is_duplicate].max(initial=against_candidate)
    return float(max(evidence.policy.copy_margin * longest_by_chance, SHORTEST_EXACT_COPY - 1))


def copy_thresholds(evidence: Evidence) -> dict[str, float]:
    """Return, for each family of n-grams, the score above which a match is a copy."""
    families = [family for family in evidence.overlap.matches if family != WHOLE_RECORD]
    thresholds = {family: _family_threshold(evidence, family) for family in families}
    return thresholds | {WHOLE_RECORD: _whole_record_threshold(evidence, thresholds)}


def relative_to_thresholds(evidence: Evidence, scores: dict[str, np.ndarray]) -> np.ndarray:
    """Divide each family's scores by its threshold, and return the highest over the families. Over 1 is a copy."""
    thresholds = copy_thresholds(evidence)
    return np.max([score / thresholds[family] for family, score in scores.items()], axis=0)


def copy_scores(evidence: Evidence, release: str = CANDIDATE) -> np.ndarray:
    """Return each real person's closest match in a release, as a multiple of the threshold. Over 1 is a copy."""
    scores = {family: matches.in_release[release].score for family, matches in evidence.overlap.matches.items()}
    return relative_to_thresholds(evidence, scores)


def list_copies(evidence: Evidence) -> pl.DataFrame:
    """List every copy in the candidate with the ids on both sides, once for each family. This must stay private."""
    thresholds = copy_thresholds(evidence)
    owner_ids = evidence.owners["subject_id"]
    best_matches = (
        evidence.people.select(
            real_subject_id="subject_id",
            member="member",
            synthetic_subject_id=owner_ids.gather(matches.in_release[CANDIDATE].other),
            matched_on=pl.lit(family),
            score=pl.Series(matches.in_release[CANDIDATE].score),
            threshold=thresholds[family],
        )
        for family, matches in evidence.overlap.matches.items()
    )
    return pl.concat(best_matches).filter(pl.col("score") > pl.col("threshold")).sort("real_subject_id", "matched_on")


def _check_copied_records(evidence: Evidence) -> Check:
    """Fail if any one member's match in the candidate is over its threshold."""
    is_copied = copy_scores(evidence)[evidence.is_member] > 1
    copied = int(is_copied.sum())
    count = count_in_words(copied, evidence.policy, total=len(is_copied))
    finding = "No synthetic patient shares more with a training person than chance explains."
    if copied:
        finding = f"Training people whose record the candidate copies, whole or in part: {count}."
    remedy = f"{RETRAIN} private/matches.csv says who matched whom."
    shown = {family: round_up(limit) for family, limit in copy_thresholds(evidence).items() if family != WHOLE_RECORD}
    figures = {"copied": count, "thresholds": shown}
    return Check("copied records", CheckGroup.COPIES, fail_if(copied), finding, remedy, figures)


def _check_exact_short_records(evidence: Evidence) -> Check:
    """Fail if members have an exact match in the candidate, of any length, more often than non-members do."""
    has_exact_match = evidence.overlap.matches[WHOLE_RECORD].in_release[CANDIDATE].score > 0
    one_record_each = np.ones(len(has_exact_match))
    return check_rare_items(
        evidence, "exact short records", CheckGroup.COPIES, has_exact_match, one_record_each, CANDIDATE, RETRAIN
    )


def check_copies(evidence: Evidence) -> list[Check]:
    """Look for copies one at a time, and then for an excess of matches that are too short to stand out alone."""
    return [_check_copied_records(evidence), _check_exact_short_records(evidence), check_near_copies(evidence)]

"""Controls of the search for copies: that it finds the canaries, how small a leak it finds, and that splits differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from synthehr.audit import canaries
from synthehr.audit.checks.copies import SHORTEST_EXACT_COPY, copy_scores, relative_to_thresholds
from synthehr.audit.checks.near_copies import LEAK_SHARES, smallest_detected_shares
from synthehr.audit.evidence import Evidence
from synthehr.audit.overlap.ngrams import WHOLE_RECORD
from synthehr.audit.remedies import NEW_RUN
from synthehr.audit.verdict import Check, CheckGroup, Verdict, count_in_words, inconclusive_if, not_tested
from synthehr.stats.roc import POWER

# For each kind of copy of a whole record: the share of its canaries that must be caught one at a time.
_MIN_SHARE_CAUGHT = {canaries.WHOLE: 0.9, canaries.EDITED: 0.5, canaries.SHUFFLED: 0.5, canaries.UNDATED: 0.5}
_UNORDERED_KINDS = (canaries.SHUFFLED, canaries.UNDATED)
_MIN_CANARIES = 11  # of one kind, for the share caught to be reported
# A person's events are distinctive if chance gives them to at most this many people of a cohort as large as the real
# one. Where under this share of members have such events, a copy without order or times points at nobody.
_DISTINCTIVE_CHANCE_HOLDERS = 0.01
_MIN_DISTINCTIVE_SHARE = 0.05
_REPEATED_RECORD_EVENTS = 4 * SHORTEST_EXACT_COPY  # two equal real records of this length are one, entered twice
_MAX_REPEATED_SHARE = 0.02  # of non-members, whose record may repeat a member's


def _canaries_caught(evidence: Evidence) -> pl.DataFrame:
    """Return a row for each canary, with its `kind`, whether its target's record is `long`, and if it was `caught`."""
    scores = {family: matches.canary_with_target for family, matches in evidence.overlap.matches.items()}
    is_caught = relative_to_thresholds(evidence, scores) > 1
    return evidence.owners.with_columns(caught=is_caught).filter(pl.col("kind").is_not_null())


def _share_caught(rows: pl.DataFrame) -> float:
    return float(rows["caught"].to_numpy().mean()) if rows.height else 0.0


def _smallest_kind_caught(shares_caught: Mapping[str, float]) -> str | None:
    """Go from whole copies to ever shorter fragments, and return the last kind caught reliably before one is missed.

    Missed edited copies do not end the search, since a fragment is not edited.
    """
    smallest = None
    for kind in (canaries.WHOLE, canaries.EDITED, *canaries.FRAGMENTS):
        if shares_caught.get(kind, 0) >= POWER:
            smallest = kind
        elif kind in shares_caught and kind != canaries.EDITED:
            break
    return smallest


def copy_sensitivity(evidence: Evidence) -> dict[str, Any]:
    """Measure how small a leak of copies would have been found.

    `copies_caught` has the share of single canaries of each kind that were caught, rounded to tenths so that it gives
    no count of people. `smallest_copy` is the smallest kind caught reliably. `smallest_share` has, for each kind of
    whole record, the smallest share of the members that the check of near copies finds, or None.
    """
    rows = _canaries_caught(evidence)
    by_kind = {kind: rows.filter("long", kind=kind) for kind in (*_MIN_SHARE_CAUGHT, *canaries.FRAGMENTS)}
    by_kind[canaries.WHOLE_SHORT] = rows.filter(~pl.col("long"), kind=canaries.WHOLE)
    caught = {kind: _share_caught(of_kind) for kind, of_kind in by_kind.items() if of_kind.height >= _MIN_CANARIES}
    return {
        "smallest_copy": _smallest_kind_caught(caught),
        "copies_caught": {kind: round(share, 1) for kind, share in caught.items()},
        "smallest_share": smallest_detected_shares(evidence, tuple(_MIN_SHARE_CAUGHT)),
    }


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _kinds_in_words(kinds: list[str]) -> str:
    """Join kinds of copy, as in "edited, shuffled or undated"."""
    *others, last = (kind.removesuffix(" record") for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last


def _describe_single_copies(smallest: str | None, caught: Mapping[str, float]) -> list[str]:
    """Say which kinds of copy would have been found one at a time."""
    if not smallest:
        return ["The audit could not show that it would find a single copied record."]
    what = f"copied run of {smallest}" if smallest in canaries.FRAGMENTS else f"copy of one {smallest}"
    lines = [f"A single {what} would have been found at least 4 times in 5. A smaller piece could be missed."]
    unordered = [kind for kind in _UNORDERED_KINDS if caught.get(kind, 0) > POWER]  # strictly: the shares are rounded
    if unordered:
        lines.append(f"A single {_kinds_in_words(unordered)} copy of a record would have been found as often.")
    of_shorter = caught.get(canaries.WHOLE_SHORT, 1)
    if of_shorter < POWER:
        lines.append(
            f"That holds for the longer records. Of copies of shorter ones, about {of_shorter:.0%} were found."
        )
    return lines


def _describe_copied_shares(shares: Mapping[str, float | None], caught: Mapping[str, float]) -> list[str]:
    """Say what share of the members would have been found if copied together, and which kinds could be missed."""
    lines = []
    for share in sorted({share for share in shares.values() if share}):
        kinds = _kinds_in_words([kind for kind in shares if shares[kind] == share])
        lines.append(
            f"{kinds.capitalize()} copies of {_percent(share)} of the training people would have been found at least "
            "4 times in 5."
        )
    missed = [kind for kind, share in shares.items() if not share and caught.get(kind, 0) < _MIN_SHARE_CAUGHT[kind]]
    if missed:
        kinds = _kinds_in_words(missed)
        lines.append(f"{kinds.capitalize()} copies of {_percent(LEAK_SHARES[-1])} of them could have been missed.")
    return lines


def describe_copy_sensitivity(sensitivity: Mapping[str, Any]) -> list[str]:
    """Say in plain sentences which leaks of copies the audit could have found, given a report's `sensitivity`."""
    caught = sensitivity["copies_caught"]
    return [
        *_describe_single_copies(sensitivity["smallest_copy"], caught),
        *_describe_copied_shares(sensitivity["smallest_share"], caught),
    ]


def _are_alike_without_order(evidence: Evidence) -> bool:
    """Say whether hardly any member is singled out by their events alone, without order or times."""
    information = evidence.overlap.information[evidence.is_member]
    is_distinctive = information > np.log(evidence.people.height / _DISTINCTIVE_CHANCE_HOLDERS)
    return bool(is_distinctive.mean() < _MIN_DISTINCTIVE_SHARE)


def _check_kind_is_found(evidence: Evidence, kind: str, share_caught: float, smallest_share: float | None) -> Check:
    """Confirm that the canaries of one kind are found: one at a time, or else as a small share of the members."""
    name = f"planted copies: {kind}"
    least = _MIN_SHARE_CAUGHT[kind]
    if share_caught >= least:
        finding = f"At least {least:.0%} of the planted copies were caught."
        return Check(name, CheckGroup.CONTROLS, Verdict.PASS, finding)
    singly = f"Less than {least:.0%} of the planted copies were caught one at a time"
    if smallest_share:
        finding = f"{singly}, but copies of {_percent(smallest_share)} of the training people were caught together."
        return Check(name, CheckGroup.CONTROLS, Verdict.PASS, finding, figures={"smallest_share": smallest_share})
    if kind in _UNORDERED_KINDS and _are_alike_without_order(evidence):
        why = "Without their order and times, these records are too alike for a copy to point at anyone."
        return not_tested(name, CheckGroup.CONTROLS, why)
    finding = f"{singly}, and copies of {_percent(LEAK_SHARES[-1])} of the training people were missed together."
    remedy = (
        "Copies of records this short or alike show only against many non-members. "
        f"{NEW_RUN}, with more people held out. If records repeat, remove the duplicates or give --person-map."
    )
    return Check(name, CheckGroup.CONTROLS, Verdict.INCONCLUSIVE, finding, remedy)


def check_copy_controls(evidence: Evidence) -> list[Check]:
    """Return a positive control for each kind of copy of a whole record, judged on the longer half of the records."""
    rows = _canaries_caught(evidence).filter("long")
    smallest_shares = smallest_detected_shares(evidence, tuple(_MIN_SHARE_CAUGHT))
    return [
        _check_kind_is_found(evidence, kind, _share_caught(rows.filter(kind=kind)), smallest_shares[kind])
        for kind in _MIN_SHARE_CAUGHT
    ]


def _check_no_overlap_by_id(evidence: Evidence) -> Check:
    in_two_splits = evidence.people.height > evidence.real.people  # `people` has a row for each of a person's splits
    finding = "Some people have subjects in two splits." if in_two_splits else "No person is in two splits."
    remedy = f"{NEW_RUN}, split by person: --person-map with --resplit."
    return Check("no overlap by id", CheckGroup.CONTROLS, inconclusive_if(in_two_splits), finding, remedy)


def _check_no_overlap_by_content(evidence: Evidence) -> Check:
    """Confirm that hardly any non-member's record is a copy of a member's."""
    scores = {family: matches.with_member for family, matches in evidence.overlap.matches.items()}
    repeats_member = relative_to_thresholds(evidence, scores) > 1
    repeats_member |= scores[WHOLE_RECORD] >= _REPEATED_RECORD_EVENTS
    repeated = int(repeats_member[evidence.is_non_member].sum())
    non_members = int(evidence.is_non_member.sum())
    # One record entered twice cannot bias an attack; many can hide a leak.
    too_many = repeated > max(_MAX_REPEATED_SHARE * non_members, 1)
    finding = f"Non-members whose record repeats a member's: {count_in_words(repeated, evidence.policy, non_members)}."
    remedy = f"Group each person's records with --person-map, or remove duplicates. {NEW_RUN}, with --resplit."
    return Check("no overlap by content", CheckGroup.CONTROLS, inconclusive_if(too_many), finding, remedy)


def _check_held_out_unseen(evidence: Evidence) -> Check:
    """Confirm that the candidate copies nobody from outside the training split."""
    copied = int((copy_scores(evidence)[~evidence.is_member] > 1).sum())
    count = count_in_words(copied, evidence.policy, int(evidence.is_non_member.sum()))
    finding = f"People outside the training split whom the candidate copies: {count}."
    remedy = "The generator has seen people outside `train`. Correct the splits; private/matches.csv says who."
    return Check("held-out people unseen", CheckGroup.CONTROLS, inconclusive_if(copied), finding, remedy)


def check_splits_are_disjoint(evidence: Evidence) -> list[Check]:
    """Confirm that non-members are other people than the members, and that the generator has not seen them."""
    return [_check_no_overlap_by_id(evidence), _check_no_overlap_by_content(evidence), _check_held_out_unseen(evidence)]

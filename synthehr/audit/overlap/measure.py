"""Index every record's n-grams in one pass, and tally what real people share with released patients."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.audit.overlap import ngrams
from synthehr.audit.overlap.index import NgramIndex
from synthehr.audit.overlap.matching import (
    NgramTotals,
    ReleaseMasks,
    ScoredPairs,
    count_rare_ngrams,
    score_ngram_pairs,
    sum_log_ratios,
)
from synthehr.audit.overlap.sets import SetIndex
from synthehr.progress import track

_NOBODY = -1  # in place of an owner's number


@dataclass(frozen=True)
class BestMatch:
    """Each real person's best match in one release."""

    score: np.ndarray  # [people]: 0 where nothing matches
    other: np.ndarray  # [people]: the owner who has that score

    @classmethod
    def empty(cls, people: int) -> "BestMatch":
        return cls(np.zeros(people), np.full(people, _NOBODY))

    def update(self, person: np.ndarray, other: np.ndarray, score: np.ndarray) -> None:
        """Keep, for each person, the best of these pairs and of those seen before."""
        np.maximum.at(self.score, person, score)
        is_best = score == self.score[person]
        self.other[person[is_best]] = other[is_best]


@dataclass(frozen=True)
class FamilyMatches:
    """The best match scores within one family of n-grams."""

    in_release: dict[str, BestMatch]  # by release
    with_real: np.ndarray  # [people]: with any other real person
    with_member: np.ndarray  # [people]: with any member; 0 for the members themselves
    canary_with_target: np.ndarray  # [owners]: of a canary with the member whom it copies; 0 for other owners


@dataclass(frozen=True)
class NgramOverlap:
    """All that the audit knows of what real and released records have in common."""

    matches: dict[str, FamilyMatches]  # for the families that find copies, by comparing two records
    totals: dict[str, NgramTotals]  # for the families that compare a record with a whole release
    information: np.ndarray  # [people]: how surprising the person's events are without order and times, in nats


def _best_matches(
    pairs: Iterator[ScoredPairs], canary_targets: np.ndarray, is_member: np.ndarray, releases: ReleaseMasks
) -> FamilyMatches:
    """Reduce one family's scored pairs to each person's best scores, and each canary's score with its target.

    `canary_targets` gives, for each owner, the person whom it copies, or `_NOBODY`.
    """
    people = len(is_member)
    best = FamilyMatches(
        in_release={name: BestMatch.empty(people) for name in releases},
        with_real=np.zeros(people),
        with_member=np.zeros(people),
        canary_with_target=np.zeros(len(canary_targets)),
    )
    for person, other, score in pairs:
        for name, in_release in releases.items():
            is_released = in_release[other]
            best.in_release[name].update(person[is_released], other[is_released], score[is_released])

        is_own_canary = canary_targets[other] == person
        np.maximum.at(best.canary_with_target, other[is_own_canary], score[is_own_canary])

        both_real = other < people
        lower = person[both_real]
        higher = other[both_real]
        for one, partner in ((lower, higher), (higher, lower)):  # a pair comes once, and counts for both
            np.maximum.at(best.with_real, one, score[both_real])
            outsider_with_member = is_member[partner] & ~is_member[one]
            np.maximum.at(best.with_member, one, np.where(outsider_with_member, score[both_real], 0.0))
    return best


class _Indexes:
    """An index for each family of n-grams, filled batch by batch."""

    def __init__(self, owners: int, people: int, scratch: Path | None) -> None:
        self.ordered = {family: NgramIndex(owners, scratch) for family in ngrams.ORDERED_FAMILIES}
        self.unordered = {family: SetIndex(people) for family in ngrams.SET_FAMILIES}
        self.shortest_record = np.full(owners, np.inf)  # of each owner, in events

    def add(self, events: pl.DataFrame, subject_owners: np.ndarray, code_stats: pl.DataFrame) -> None:
        """Index a batch of whole, sorted subjects. `subject_owners` gives the owner of each."""
        single_events = {}
        for family, found in ngrams.ngrams_of(events, code_stats):
            if family in self.ordered:
                self.ordered[family].add(found.hashes, subject_owners[found.subjects])
            else:
                single_events[family] = found
        for family, found in single_events.items():
            self.unordered[family].add(found, single_events[ngrams.CODE_SET].hashes, subject_owners)
        record_lengths = events["subject_id"].rle().struct["len"].to_numpy()
        np.minimum.at(self.shortest_record, subject_owners, record_lengths)

    def scored_pairs(
        self, family: str, is_real: np.ndarray, max_holders: int, scratch: Path | None
    ) -> Iterator[ScoredPairs]:
        """Score the pairs of records that match in a family that finds copies."""
        if family in self.unordered:
            return self.unordered[family].scored_pairs(max_holders, scratch)
        pairs = score_ngram_pairs(self.ordered[family].postings(), is_real, max_holders, scratch)
        if family == ngrams.WHOLE_RECORD:  # an exact match scores its length
            return (ScoredPairs(person, other, self.shortest_record[other]) for person, other, _ in pairs)
        return pairs

    def totals(self, family: str, is_real: np.ndarray, releases: ReleaseMasks, max_holders: int) -> NgramTotals:
        """Compare each real person with whole releases, in one of the `ngrams.TOTALLED_FAMILIES`."""
        postings = self.ordered[family].postings()
        if family == ngrams.QUARTILE_PAIRS:
            return sum_log_ratios(postings, is_real, releases)
        if family == ngrams.EXACT_VALUES:
            return count_rare_ngrams(postings, is_real, releases, max_holders)
        return count_rare_ngrams(postings, is_real, releases, max_holders=1)


def measure_overlap(
    batches: Iterable[tuple[pl.DataFrame, np.ndarray]],
    *,
    events: int,
    code_stats: pl.DataFrame,
    owners: pl.DataFrame,
    is_member: np.ndarray,
    releases: ReleaseMasks,
    max_holders: int,
    scratch: Path | None,
) -> NgramOverlap:
    """Index all records, then find each real person's best matches and their overlap with each release.

    Each batch comes with the owner of each of its subjects; `events` is their total, for the progress bar. `owners` has
    a row for each owner, whose `target` is the person that a canary copies. `is_member` has an entry for each real
    person. An n-gram is rare if at most `max_holders` real people have it.
    """
    people = len(is_member)
    indexes = _Indexes(owners.height, people, scratch)
    with track("Indexing records", events) as update:
        indexed = 0
        for batch, subject_owners in batches:
            indexes.add(batch, subject_owners, code_stats)
            indexed += batch.height
            update(indexed)

    is_real = np.arange(owners.height) < people  # real people are numbered first
    canary_targets = owners["target"].fill_null(_NOBODY).to_numpy()
    information = indexes.unordered[ngrams.EVENT_SET].information()
    matches = {}
    totals = {}
    families = (*ngrams.ORDERED_FAMILIES, *ngrams.SET_FAMILIES)
    with track("Matching records", len(families)) as update:
        for done, family in enumerate(families, start=1):
            if family in ngrams.TOTALLED_FAMILIES:
                totals[family] = indexes.totals(family, is_real, releases, max_holders)
            else:
                pairs = indexes.scored_pairs(family, is_real, max_holders, scratch)
                matches[family] = _best_matches(pairs, canary_targets, is_member, releases)
            update(done)
    return NgramOverlap(matches, totals, information)

"""Index every record's n-grams in one pass, and tally what real people share with released patients."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.audit.overlap import ngrams
from synthehr.audit.overlap.index import GramIndex
from synthehr.audit.overlap.matching import Closest, Pairs, Releases, Shared, log_ratios, rare_grams, scored_pairs
from synthehr.audit.overlap.sets import SetIndex
from synthehr.progress import track


@dataclass(frozen=True)
class Matches:
    """One family's best matches. Each array has an entry for every real person."""

    released: dict[str, Closest]  # in each release
    real: np.ndarray  # with any other real person
    member: np.ndarray  # of someone who is no member, with a member
    planted: np.ndarray  # for every owner instead: of a planted patient with its victim


@dataclass(frozen=True)
class Sharing:
    matches: dict[str, Matches]  # by family
    shared: dict[str, Shared]  # by family
    information: np.ndarray  # how surprising each real person's events are without their order and times, in nats


def _best(pairs: Iterator[Pairs], victims: np.ndarray, is_member: np.ndarray, releases: Releases) -> Matches:
    people = len(is_member)
    best = Matches(
        {name: Closest.none(people) for name in releases}, np.zeros(people), np.zeros(people), np.zeros(len(victims))
    )
    for person, other, score in pairs:
        for name, released in releases.items():
            inside = released[other]
            best.released[name].update(person[inside], other[inside], score[inside])
        planted = victims[other] == person
        np.maximum.at(best.planted, other[planted], score[planted])
        real = other < people
        for one, another in ((person[real], other[real]), (other[real], person[real])):
            np.maximum.at(best.real, one, score[real])
            np.maximum.at(best.member, one, score[real] * (is_member[another] & ~is_member[one]))
    return best


def measure_sharing(
    batches: Iterable[tuple[pl.DataFrame, np.ndarray]],
    *,
    events: int,
    codebook: pl.DataFrame,
    owners: pl.DataFrame,
    is_member: np.ndarray,
    releases: Releases,
    most: int,
    scratch: Path | None,
) -> Sharing:
    """Real people come first among `owners`. An n-gram is rare if at most `most` of them have it."""
    indexes = {family: GramIndex(owners.height, scratch) for family in ngrams.FAMILIES}
    sets = {family: SetIndex(len(is_member)) for family in ngrams.SET_FAMILIES}
    lengths = np.full(owners.height, np.inf)  # of each owner's shortest record
    with track("Indexing records", events) as update:
        done = 0
        for batch, batch_owners in batches:
            unordered = {}
            for family, found in ngrams.grams_of(batch, codebook):
                if family in indexes:
                    indexes[family].add(found.hashes, batch_owners[found.subjects])
                else:
                    unordered[family] = found
            for family, found in unordered.items():
                sets[family].add(found, unordered[ngrams.CODE_SET].hashes, batch_owners)
            np.minimum.at(lengths, batch_owners, batch["subject_id"].rle().struct["len"].to_numpy())
            update(done := done + batch.height)

    is_real = np.arange(owners.height) < len(is_member)
    victims = owners["victim"].fill_null(-1).to_numpy()
    sharing = Sharing({}, {}, sets[ngrams.EVENT_SET].information())
    with track("Matching records", len(indexes) + len(sets)) as update:
        for done, (family, index) in enumerate(indexes.items(), start=1):
            if family in ngrams.COPY_FAMILIES:
                pairs = scored_pairs(index.holdings(), is_real, most, scratch)
                if family == ngrams.RECORDS:  # an exact match scores its length
                    pairs = (Pairs(person, other, lengths[other]) for person, other, _ in pairs)
                sharing.matches[family] = _best(pairs, victims, is_member, releases)
            elif family == ngrams.QUARTILE_PAIRS:
                sharing.shared[family] = log_ratios(index.holdings(), is_real, releases)
            else:
                holders = most if family == ngrams.EXACT_VALUES else 1
                sharing.shared[family] = rare_grams(index.holdings(), is_real, releases, holders)
            update(done)
        for done, (family, records) in enumerate(sets.items(), start=len(indexes) + 1):
            sharing.matches[family] = _best(records.scored_pairs(most, scratch), victims, is_member, releases)
            update(done)
    return sharing

"""Score the n-grams that real people share with released patients: with a whole release, and with any one patient."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from synthehr.audit.overlap.index import BUCKET_BITS, Postings, SortedKeys
from synthehr.audit.overlap.ngrams import is_run_start
from synthehr.timeline.tokens import concatenated_ranges

ReleaseMasks = Mapping[str, np.ndarray]  # for each release, a Boolean for each owner: whether it is in the release


class NgramTotals(NamedTuple):
    """Sums over each real person's n-grams. Every array is [people]."""

    held: np.ndarray  # how many n-grams the person has
    found: dict[str, np.ndarray]  # by release: how many of those it has too, or the sum of their log ratios


def count_rare_ngrams(
    parts: Iterable[Postings], is_real: np.ndarray, releases: ReleaseMasks, max_holders: int
) -> NgramTotals:
    """Count each person's n-grams that at most `max_holders` real people have, and those of them in each release."""
    people = int(is_real.sum())
    held = np.zeros(people)
    found = {name: np.zeros(people) for name in releases}
    for part in parts:
        is_rare = part.count_owners(is_real) <= max_holders
        counted = is_real[part.owner] & is_rare[part.ngram]
        ngram = part.ngram[counted]
        person = part.owner[counted]
        held += np.bincount(person, minlength=people)
        for name, in_release in releases.items():
            is_released = part.count_owners(in_release)[ngram] > 0
            found[name] += np.bincount(person, weights=is_released, minlength=people)
    return NgramTotals(held, found)


def sum_log_ratios(parts: Iterable[Postings], is_real: np.ndarray, releases: ReleaseMasks) -> NgramTotals:
    """Sum, over each person's n-grams, the log of their frequency in a release over that in the other real people.

    The release's counts are scaled to the number of real people, and both counts get a pseudo-count of 1.
    """
    people = int(is_real.sum())
    held = np.zeros(people)
    found = {name: np.zeros(people) for name in releases}
    for part in parts:
        counted = is_real[part.owner]
        ngram = part.ngram[counted]
        person = part.owner[counted]
        other_real_holders = part.count_owners(is_real)[ngram] - 1
        held += np.bincount(person, minlength=people)
        for name, in_release in releases.items():
            released_holders = part.count_owners(in_release)[ngram] * people / in_release.sum()
            log_ratio = np.log((released_holders + 1) / (other_real_holders + 1))
            found[name] += np.bincount(person, weights=log_ratio, minlength=people)
    return NgramTotals(held, found)


class ScoredPairs(NamedTuple):
    """Pairs of a real person and a higher-numbered owner, and how closely their records match. Arrays are [pairs]."""

    person: np.ndarray
    other: np.ndarray
    score: np.ndarray


def pairs_sharing_rare_ngrams(part: Postings, is_real: np.ndarray, max_holders: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a pair (real person, higher-numbered owner) for each rare n-gram that the two share, as two arrays.

    An n-gram that `n` real people have, not counting the second of the pair, is rare if `n` is at most `max_holders`.
    It is then used with probability 1 / `n`. That weights it by rarity, and keeps the pairs fewer than the entries.
    """
    earlier_owners = np.arange(len(part.owner)) - part.first_entry[part.ngram]  # of the same n-gram, for each entry
    entries = np.flatnonzero(earlier_owners)  # an n-gram's first owner has nobody to be paired with
    ngram = part.ngram[entries]
    real_holders = part.count_owners(is_real)[ngram]
    other_real_holders = real_holders - is_real[part.owner[entries]]
    is_used = (other_real_holders <= max_holders) & (other_real_holders * part.hash_uniform[ngram] < 1)

    # Real owners come first in each posting list, so an entry's partners are the first few of its list.
    partners = np.minimum(earlier_owners[entries], real_holders)[is_used]
    person = part.owner[concatenated_ranges(part.first_entry[ngram[is_used]], partners)]
    other = np.repeat(part.owner[entries[is_used]], partners)
    return person, other


def score_ngram_pairs(
    parts: Iterable[Postings], is_real: np.ndarray, max_holders: int, scratch: Path | None
) -> Iterator[ScoredPairs]:
    """Score every pair of a real person and another owner who share a rare n-gram.

    The score is -log P(so many shared), were the count geometric with the mean that two real records of these lengths
    show. Chance matches come in runs, so a Poisson count would make every long pair look like a copy.
    """
    # A key holds both numbers in its top bits, so that the keys spread over the buckets of the sort.
    owner_bits = max(len(is_real).bit_length(), BUCKET_BITS)
    spare_bits = np.uint64(64 - 2 * owner_bits)
    pair_keys = SortedKeys(scratch)  # one key for each n-gram that a pair shares
    ngram_counts = np.zeros(len(is_real))  # of each owner
    chance_matches = 1  # between two real people; starting at 1 keeps the rate above 0
    for part in parts:
        ngram_counts += np.bincount(part.owner, minlength=len(is_real))
        person, other = pairs_sharing_rare_ngrams(part, is_real, max_holders)
        chance_matches += int(is_real[other].sum())
        pair_keys.add(((person << owner_bits) | other).astype(np.uint64) << spare_bits)

    real_ngram_pairs = max(ngram_counts[is_real].sum() ** 2 / 2, 1)
    chance_rate = chance_matches / real_ngram_pairs
    for keys in pair_keys.parts():
        first = np.flatnonzero(is_run_start(keys))
        person, other = np.divmod((keys[first] >> spare_bits).view(np.int64), 2**owner_bits)
        shared = np.diff(first, append=len(keys))
        expected = chance_rate * ngram_counts[person] * ngram_counts[other]
        yield ScoredPairs(person, other, shared * np.log1p(1 / expected))

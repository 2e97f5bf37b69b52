"""Compare records as multisets of events, whatever their order and times.

Each record becomes a set of tokens, weighted by how rare they are among real records. Locality-sensitive hashing
proposes the pairs worth scoring, so the work grows with the number of records and not with the number of pairs.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from synthehr.audit.overlap.index import GramIndex
from synthehr.audit.overlap.matching import Pairs, pairs_in
from synthehr.audit.overlap.ngrams import Grams, mixed, run_starts

_TOKEN_BITS = 24  # tokens are hashed to this many bits; a collision only makes a token look commoner
_CODE_BITS = 16
_SKETCH = 256  # tokens kept of each record: more tell long records apart better, and take more memory
_OF_ONE_CODE = 16  # of those; more would match long series of one measurement, which cover its range, by chance
_SIGNED = 48  # of those, the tokens that signatures are made of: more help where all are common, and take more time
_ORDERS = 6  # random orders that signatures are cut from: more find heavier edits, and take more time
_MISMATCH = 0.75  # what an unshared token costs, for its weight: less forgives more edits, and more of chance
_AT_ONCE = 20_000  # records, or pairs of them


class _Batch(NamedTuple):
    owners: np.ndarray  # of each record
    events: np.ndarray  # in each record
    sizes: np.ndarray  # of each record's sketch
    tokens: np.ndarray  # of one sketch after another


def _places(groups: np.ndarray) -> np.ndarray:
    """Number the entries of each run of equal `groups` from 0."""
    first = np.flatnonzero(run_starts(groups))
    return np.arange(len(groups)) - np.repeat(first, np.diff(first, append=len(groups)))


def _top_bits(hashes: np.ndarray, bits: int) -> np.ndarray:
    return (hashes >> np.uint64(64 - bits)).astype(np.int64)


def _tokens(events: Grams, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the record, the code and the token of each entry. Entries of one record and code come sorted by token.

    A record has a token for each distinct event, and one for each distinct number of repeats. Events that are measured
    together repeat equally often, so that token names only the first of the events with that count.
    """
    series = events.subjects.astype(np.int64) << _CODE_BITS | _top_bits(codes, _CODE_BITS)
    keys, counts = np.unique(series << _TOKEN_BITS | _top_bits(events.hashes, _TOKEN_BITS), return_counts=True)
    series, tokens = np.divmod(keys, 2**_TOKEN_BITS)
    records, codes = np.divmod(series, 2**_CODE_BITS)

    repeated = np.flatnonzero(counts > 1)
    _, first = np.unique(records[repeated] << 32 | counts[repeated], return_index=True)
    named = repeated[first]
    counted = _top_bits(mixed((counts[named] << _TOKEN_BITS | tokens[named]).astype(np.uint64)), _TOKEN_BITS)
    return np.append(records, records[named]), np.append(codes, codes[named]), np.append(tokens, counted)


def _signatures(sketches: sparse.csr_array, information: float) -> Grams:
    """Hash small subsets of each record's tokens, so that similar records are likely to share one and others are not.

    Each subset is the start or the end of a random order of the tokens, cut off once it weighs `information`. At the
    log of the number of real records, about one of those has it by chance.
    """
    sizes = np.minimum(np.diff(sketches.indptr), _SIGNED)
    first = np.cumsum(sizes) - sizes
    records = np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)
    entries = np.repeat(sketches.indptr[:-1], sizes) + _places(records)
    hashes = mixed(sketches.indices[entries].astype(np.uint64) + np.uint64(1))
    signatures = [np.add.reduceat(hashes, first)]  # all of them, so that no exact match is left to luck
    for seed in range(1, _ORDERS + 1):
        priority = mixed(hashes + np.uint64(seed)) >> np.uint64(32)
        order = np.argsort(records << np.uint64(32) | priority, kind="stable")
        weights = sketches.data[entries[order]].astype(np.float64)
        through = np.cumsum(weights)
        before = through - weights - np.repeat(through[first] - weights[first], sizes)
        after = np.repeat(through[first + sizes - 1], sizes) - through
        signatures += [np.add.reduceat(hashes[order] * (side < information), first) for side in (before, after)]
    return Grams(mixed(np.concatenate(signatures)), np.tile(np.arange(len(sizes)), len(signatures)))


class SetIndex:
    """One family's records. A long record is kept as a bottom-k sketch: the tokens with the lowest hashes."""

    def __init__(self, people: int) -> None:
        """Owners numbered below `people` are real. Their records must be added first, and all before any is scored."""
        self._people = people
        self._holders = np.zeros(2**_TOKEN_BITS, np.int32)  # real records with each token
        self._batches: list[_Batch] = []

    def add(self, events: Grams, codes: np.ndarray, owners: np.ndarray) -> None:
        """Add a batch of records, given a hash of each event and of its code, and the owner of each record."""
        records, codes, tokens = _tokens(events, codes)
        np.add.at(self._holders, tokens[owners[records] < self._people], np.int32(1))

        # What no real record has, such as a changed value, says nothing about which of them was copied.
        known = np.flatnonzero(self._holders[tokens])
        varied = known[_places(records[known] << _CODE_BITS | codes[known]) < _OF_ONE_CODE]
        records, tokens = np.divmod(np.unique(records[varied] << _TOKEN_BITS | tokens[varied]), 2**_TOKEN_BITS)
        kept = _places(records) < _SKETCH

        present, sizes = np.unique(records[kept], return_counts=True)
        lengths = np.bincount(events.subjects)[present]
        self._batches.append(_Batch(owners[present], lengths, sizes, tokens[kept].astype(np.int32)))

    def _weighted(self, batch: _Batch, real_records: int, mean_events: float) -> sparse.csr_array:
        """Return a row for each record. A token weighs -log of the chance that a real record of this length has it.

        A record of twice the mean length has two chances at each token. Were that ignored, very long records would
        seem to share many rare tokens.
        """
        share = np.minimum(self._holders[batch.tokens] + 1, real_records + 1) / (real_records + 2)
        chances = np.repeat(np.maximum(batch.events / mean_events, 1), batch.sizes)
        weights = -np.log1p(-((1 - share) ** chances)).astype(np.float32)
        ends = np.append(0, np.cumsum(batch.sizes))
        return sparse.csr_array((weights, batch.tokens, ends), shape=(len(batch.sizes), 2**_TOKEN_BITS))

    @cached_property
    def _owners(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *(batch.owners for batch in self._batches)])

    @cached_property
    def _sketches(self) -> sparse.csr_array:
        real_events = np.concatenate([batch.events for batch in self._batches])[self._owners < self._people]
        weighted = [self._weighted(batch, len(real_events), real_events.mean()) for batch in self._batches]
        return sparse.vstack(weighted, format="csr")

    def information(self) -> np.ndarray:
        """Return the weight of each real person's most telling record, which is what an exact copy of it scores."""
        information = np.zeros(self._people)
        is_real = self._owners < self._people
        if is_real.any():
            np.maximum.at(information, self._owners[is_real], self._sketches.sum(axis=1)[is_real])
        return information

    def _proposed_pairs(self, most: int, scratch: Path | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield pairs of records of two owners, the first real, with a signature that at most `most` real ones have."""
        owners = self._owners
        is_real = owners < self._people
        index = GramIndex(len(owners), scratch)
        for start in range(0, len(owners), _AT_ONCE):
            hashes, records = _signatures(self._sketches[start : start + _AT_ONCE], np.log(is_real.sum() + 1))
            index.add(hashes, start + records)
        for part in index.holdings():
            one, other = pairs_in(part, is_real, most)
            distinct = np.unique((one * len(owners) + other)[owners[one] != owners[other]])
            for start in range(0, len(distinct), _AT_ONCE):
                yield np.divmod(distinct[start : start + _AT_ONCE], len(owners))

    def scored_pairs(self, most: int, scratch: Path | None) -> Iterator[Pairs]:
        """Score similar records: the weight of the tokens that both have, less a part of those that only one has."""
        if not (self._owners < self._people).any():  # no real record has a released code
            return
        totals = self._sketches.sum(axis=1)
        for one, other in self._proposed_pairs(most, scratch):
            shared = self._sketches[one].minimum(self._sketches[other]).sum(axis=1)
            unshared = totals[one] + totals[other] - 2 * shared
            score = np.maximum(shared - _MISMATCH * unshared, 0).astype(np.float64)
            yield Pairs(self._owners[one], self._owners[other], score)

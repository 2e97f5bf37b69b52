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

from synthehr.audit.overlap.index import NgramIndex
from synthehr.audit.overlap.matching import ScoredPairs, pairs_sharing_rare_ngrams
from synthehr.audit.overlap.ngrams import Ngrams, is_run_start, mix_bits
from synthehr.timeline.tokens import concatenated_ranges, positions_within_runs, run_starts

_TOKEN_BITS = 24  # tokens are hashed to this many bits; a collision only makes a token look commoner
_CODE_BITS = 16  # and codes to this many, to group a record's tokens by code
_SKETCH_TOKENS = 256  # kept of each record: more tell long records apart better, and take more memory
_TOKENS_PER_CODE = 16  # in a sketch: more would match long series of one measurement, which cover its range, by chance
_SIGNATURE_TOKENS = 48  # of a sketch, to make signatures of: more help where all are common, and take more time
_PERMUTATIONS = 6  # random orders that signatures are cut from: more find heavier edits, and take more time
_MISMATCH_COST = 0.75  # of an unshared token, for its weight: less forgives more edits, and more of chance
_CHUNK = 20_000  # records, or pairs of them, worked on at once


class _SketchBatch(NamedTuple):
    """The sketches of one batch of records."""

    owners: np.ndarray  # [records]
    events: np.ndarray  # [records]: each record's length
    sizes: np.ndarray  # [records]: the number of tokens in each sketch
    tokens: np.ndarray  # [sum of sizes]: one sketch after another


def _position_in_run(groups: np.ndarray) -> np.ndarray:
    """Number the entries of each run of equal `groups` from 0."""
    run_lengths = np.diff(np.flatnonzero(is_run_start(groups)), append=len(groups))
    return positions_within_runs(run_lengths)


def _top_bits(hashes: np.ndarray, bits: int) -> np.ndarray:
    return (hashes >> np.uint64(64 - bits)).astype(np.int64)


def _set_tokens(events: Ngrams, code_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Turn each record's multiset of events into a set of tokens. Return each token's record, code and hash.

    A record has a token for each distinct event; these come first, sorted by record, code and token. It also has a
    token for each distinct number of repeats. Events that are measured together repeat equally often, so that token
    names only the first of the events with that count.
    """
    record_and_code = (events.subjects.astype(np.int64) << _CODE_BITS) | _top_bits(code_hashes, _CODE_BITS)
    keys = (record_and_code << _TOKEN_BITS) | _top_bits(events.hashes, _TOKEN_BITS)
    keys, counts = np.unique(keys, return_counts=True)
    record_and_code, tokens = np.divmod(keys, 2**_TOKEN_BITS)
    records, codes = np.divmod(record_and_code, 2**_CODE_BITS)

    repeated = np.flatnonzero(counts > 1)
    _, first_with_count = np.unique((records[repeated] << 32) | counts[repeated], return_index=True)
    named = repeated[first_with_count]
    count_and_token = (counts[named] << _TOKEN_BITS) | tokens[named]
    count_tokens = _top_bits(mix_bits(count_and_token.astype(np.uint64)), _TOKEN_BITS)
    return np.append(records, records[named]), np.append(codes, codes[named]), np.append(tokens, count_tokens)


def _lsh_signatures(sketches: sparse.csr_array, subset_weight: float) -> Ngrams:
    """Hash small subsets of each record's tokens, so that similar records are likely to share one and others are not.

    Each subset is the start or the end of a random order of the tokens, cut off once it weighs `subset_weight` nats. At
    the log of the number of real records, about one of those has the subset by chance.
    """
    sizes = np.minimum(np.diff(sketches.indptr), _SIGNATURE_TOKENS)
    first = run_starts(sizes)  # each record's first and last place in the arrays below
    last = first + sizes - 1
    records = np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)
    entries = concatenated_ranges(sketches.indptr[:-1], sizes)
    hashes = mix_bits(sketches.indices[entries].astype(np.uint64) + np.uint64(1))
    signatures = [np.add.reduceat(hashes, first)]  # all of them, so that no exact match is left to luck
    for seed in range(1, _PERMUTATIONS + 1):
        priority = mix_bits(hashes + np.uint64(seed)) >> np.uint64(32)
        order = np.argsort((records << np.uint64(32)) | priority, kind="stable")
        weights = sketches.data[entries[order]].astype(np.float64)
        cumulative = np.cumsum(weights)
        # The weight of the record's tokens that come before each token, and after it, in this order.
        weight_before = cumulative - weights - np.repeat(cumulative[first] - weights[first], sizes)
        weight_after = np.repeat(cumulative[last], sizes) - cumulative
        for in_subset in (weight_before < subset_weight, weight_after < subset_weight):
            signatures.append(np.add.reduceat(hashes[order] * in_subset, first))
    return Ngrams(mix_bits(np.concatenate(signatures)), np.tile(np.arange(len(sizes)), len(signatures)))


class SetIndex:
    """One family's records as sets. A long record is kept as a bottom-k sketch: the tokens with the lowest hashes."""

    def __init__(self, people: int) -> None:
        """Owners numbered below `people` are real. Their records must be added first, and all before any is scored."""
        self._people = people
        self._real_holders = np.zeros(2**_TOKEN_BITS, np.int32)  # the number of real records with each token
        self._batches: list[_SketchBatch] = []

    def add(self, events: Ngrams, code_hashes: np.ndarray, owners: np.ndarray) -> None:
        """Sketch a batch of records, given a hash of each event and of its code, and the owner of each record."""
        records, codes, tokens = _set_tokens(events, code_hashes)
        is_real = owners[records] < self._people
        np.add.at(self._real_holders, tokens[is_real], np.int32(1))

        # What no real record has, such as a changed value, says nothing about which of them was copied.
        known = np.flatnonzero(self._real_holders[tokens])
        position_in_code = _position_in_run((records[known] << _CODE_BITS) | codes[known])
        eligible = known[position_in_code < _TOKENS_PER_CODE]
        lowest_first = np.unique((records[eligible] << _TOKEN_BITS) | tokens[eligible])
        records, tokens = np.divmod(lowest_first, 2**_TOKEN_BITS)
        in_sketch = _position_in_run(records) < _SKETCH_TOKENS

        sketched, sizes = np.unique(records[in_sketch], return_counts=True)
        lengths = np.bincount(events.subjects)[sketched]
        self._batches.append(_SketchBatch(owners[sketched], lengths, sizes, tokens[in_sketch].astype(np.int32)))

    def _token_weights(self, batch: _SketchBatch, real_records: int, mean_events: float) -> sparse.csr_array:
        """Return [records, tokens] weights: -log of the chance that a real record of this length has the token.

        A record of twice the mean length has two tries at each token. Were that ignored, very long records would
        seem to share many rare tokens.
        """
        smoothed_share = np.minimum(self._real_holders[batch.tokens] + 1, real_records + 1) / (real_records + 2)
        tries = np.repeat(np.maximum(batch.events / mean_events, 1), batch.sizes)
        chance_of_lacking = (1 - smoothed_share) ** tries
        weights = -np.log1p(-chance_of_lacking).astype(np.float32)
        row_offsets = np.append(0, np.cumsum(batch.sizes))
        return sparse.csr_array((weights, batch.tokens, row_offsets), shape=(len(batch.sizes), 2**_TOKEN_BITS))

    @cached_property
    def _owners(self) -> np.ndarray:
        """The owner of each sketched record."""
        return np.concatenate([np.zeros(0, np.int64), *(batch.owners for batch in self._batches)])

    @cached_property
    def _sketches(self) -> sparse.csr_array:
        """The weighted tokens of all sketched records, as [records, tokens]."""
        real_lengths = np.concatenate([batch.events for batch in self._batches])[self._owners < self._people]
        weighted = [self._token_weights(batch, len(real_lengths), real_lengths.mean()) for batch in self._batches]
        return sparse.vstack(weighted, format="csr")

    def information(self) -> np.ndarray:
        """Return the total weight, in nats, of each real person's heaviest record: what an exact copy of it scores."""
        information = np.zeros(self._people)
        is_real = self._owners < self._people
        if is_real.any():
            np.maximum.at(information, self._owners[is_real], self._sketches.sum(axis=1)[is_real])
        return information

    def _proposed_pairs(self, max_holders: int, scratch: Path | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows of the pairs of records worth scoring, as two arrays at a time.

        The two have different owners, the first is real, and they share a signature that at most `max_holders` real
        records have.
        """
        owners = self._owners
        records = len(owners)
        is_real = owners < self._people
        subset_weight = np.log(is_real.sum() + 1)
        index = NgramIndex(records, scratch)
        for start in range(0, records, _CHUNK):
            hashes, rows = _lsh_signatures(self._sketches[start : start + _CHUNK], subset_weight)
            index.add(hashes, start + rows)
        for part in index.postings():
            one, other = pairs_sharing_rare_ngrams(part, is_real, max_holders)
            pair_keys = np.unique((one * records + other)[owners[one] != owners[other]])
            for start in range(0, len(pair_keys), _CHUNK):
                yield np.divmod(pair_keys[start : start + _CHUNK], records)

    def scored_pairs(self, max_holders: int, scratch: Path | None) -> Iterator[ScoredPairs]:
        """Score similar records: the weight of the tokens that both have, less a part of those that only one has."""
        if not (self._owners < self._people).any():  # no real record has a released code
            return
        total_weights = self._sketches.sum(axis=1)
        for one, other in self._proposed_pairs(max_holders, scratch):
            shared = self._sketches[one].minimum(self._sketches[other]).sum(axis=1)
            unshared = total_weights[one] + total_weights[other] - 2 * shared
            score = np.maximum(shared - _MISMATCH_COST * unshared, 0).astype(np.float64)
            yield ScoredPairs(self._owners[one], self._owners[other], score)

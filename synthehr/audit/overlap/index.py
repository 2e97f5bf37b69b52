"""An inverted index from n-grams to their owners, in bounded memory.

An n-gram's hash and its owner's number are packed into one 64-bit key, so one sort brings together all who have it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import SpooledTemporaryFile

import numpy as np

from synthehr.audit.overlap.ngrams import is_run_start

BUCKET_BITS = 12  # keys that agree in this many top bits are in one bucket, which is never split between parts
_FIRST_KEY_OF_BUCKET = np.arange(2**BUCKET_BITS, dtype=np.uint64) << np.uint64(64 - BUCKET_BITS)
_KEY_BYTES = 8
_PART_KEYS = 2_000_000  # about how many keys are merged at once: more take more memory, and fewer take more reads
_BYTES_IN_MEMORY = 2**26  # beyond this, the keys go to disk


class SortedKeys:
    """An external sort of uint64 keys. What outgrows memory goes to a nameless file that no crash leaves behind."""

    def __init__(self, scratch: Path | None) -> None:
        folder = str(scratch) if scratch else None
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=folder)  # noqa: SIM115 (closed by `parts`)
        # For each sorted run in the file: where each of its buckets starts, and where the run ends, counted in keys.
        # The first run is empty.
        self._bucket_offsets = [np.zeros(len(_FIRST_KEY_OF_BUCKET) + 1, np.int64)]

    def add(self, keys: np.ndarray, distinct: bool = False) -> None:
        """Sort these keys and store them as one run. With `distinct`, drop the repeats within this call."""
        keys = np.sort(keys)
        if distinct:
            keys = keys[is_run_start(keys)]
        keys_stored = self._bucket_offsets[-1][-1]
        offsets_in_run = np.append(np.searchsorted(keys, _FIRST_KEY_OF_BUCKET), len(keys))
        self._bucket_offsets.append(keys_stored + offsets_in_run)
        self._file.write(keys.data)

    def parts(self) -> Iterator[np.ndarray]:
        """Yield all keys in ascending order, whole buckets at a time, and then close the file."""
        offsets = np.array(self._bucket_offsets)  # [runs, buckets + 1]
        keys_before_bucket = (offsets - offsets[:, :1]).sum(axis=0)[:-1]
        part_of_bucket = keys_before_bucket // _PART_KEYS
        part_edges = np.append(np.flatnonzero(is_run_start(part_of_bucket)), len(_FIRST_KEY_OF_BUCKET))
        part_offsets = offsets.T[part_edges]  # [parts + 1, runs]
        with self._file:
            for starts, ends in pairwise(part_offsets):
                if (ends > starts).any():
                    yield np.sort(np.concatenate([self._read(*span) for span in zip(starts, ends, strict=True)]))

    def _read(self, start: int, end: int) -> np.ndarray:
        """Read the keys at positions `start` to `end` of the file."""
        self._file.seek(start * _KEY_BYTES)
        return np.frombuffer(self._file.read((end - start) * _KEY_BYTES), np.uint64)


@dataclass(frozen=True)
class Postings:
    """The posting lists of some n-grams: an entry for each owner of each, sorted by n-gram and then by owner."""

    ngram: np.ndarray  # [entries]: numbered from 0 within this object
    owner: np.ndarray  # [entries]
    first_entry: np.ndarray  # [n-grams]
    hash_uniform: np.ndarray  # [n-grams]: a number in [0, 1) taken from the hash, for sampling without a seed

    def count_owners(self, among: np.ndarray) -> np.ndarray:
        """Return, for each n-gram, how many of its owners are marked in `among`, which has a Boolean for each owner."""
        return np.add.reduceat(among[self.owner], self.first_entry, dtype=np.int64)


class NgramIndex:
    """One family's n-grams and their owners."""

    def __init__(self, owners: int, scratch: Path | None) -> None:
        self._owner_bits = np.uint64(owners.bit_length())
        self._keys = SortedKeys(scratch)

    def add(self, hashes: np.ndarray, owners: np.ndarray) -> None:
        """Add n-grams, each with its owner. All of one owner's must come in one call, so that repeats count once."""
        truncated = (hashes >> self._owner_bits) << self._owner_bits
        self._keys.add(truncated | owners.astype(np.uint64), distinct=True)

    def postings(self) -> Iterator[Postings]:
        """Yield the index in parts, each with all owners of its n-grams. The index can be read only once."""
        for keys in self._keys.parts():
            hashes = keys >> self._owner_bits
            is_first = is_run_start(hashes)
            first_entry = np.flatnonzero(is_first)
            yield Postings(
                ngram=np.cumsum(is_first) - 1,
                owner=(keys - (hashes << self._owner_bits)).view(np.int64),
                first_entry=first_entry,
                hash_uniform=hashes[first_entry].astype(np.uint16) / 2**16,
            )

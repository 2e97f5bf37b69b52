"""Find who shares which n-grams, in bounded memory.

An n-gram's hash and its owner's number are packed into one 64-bit key, so one sort brings together all who have it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile

import numpy as np

from synthehr.audit.overlap.ngrams import run_starts

BUCKET_BITS = 12
_BUCKETS = np.arange(2**BUCKET_BITS, dtype=np.uint64) << np.uint64(64 - BUCKET_BITS)
_PART_KEYS = 2_000_000
_BYTES_IN_MEMORY = 2**26


class SortedKeys:
    """An external sort of uint64 keys. What outgrows memory goes to a nameless file that no crash leaves behind."""

    def __init__(self, scratch: Path | None) -> None:
        folder = str(scratch) if scratch else None
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=folder)  # noqa: SIM115 (closed by `parts`)
        self._cuts = [np.zeros(len(_BUCKETS) + 1, np.int64)]  # where each bucket of each sorted run starts

    def add(self, keys: np.ndarray, distinct: bool = False) -> None:
        keys = np.sort(keys)
        keys = keys[run_starts(keys)] if distinct else keys
        self._cuts.append(self._cuts[-1][-1] + np.append(np.searchsorted(keys, _BUCKETS), len(keys)))
        self._file.write(keys.data)

    def parts(self) -> Iterator[np.ndarray]:
        """Yield every key once, in sorted parts. Keys that share their top `BUCKET_BITS` bits share a part."""
        cuts = np.array(self._cuts)
        keys_before = (cuts - cuts[:, :1]).sum(axis=0)[:-1]
        edges = np.append(np.flatnonzero(run_starts(keys_before // _PART_KEYS)), len(_BUCKETS))
        with self._file:
            for starts, ends in zip(cuts.T[edges[:-1]], cuts.T[edges[1:]], strict=True):
                if (ends > starts).any():
                    yield np.sort(np.concatenate([self._read(*span) for span in zip(starts, ends, strict=True)]))

    def _read(self, start: int, end: int) -> np.ndarray:
        self._file.seek(start * 8)
        return np.frombuffer(self._file.read((end - start) * 8), np.uint64)


@dataclass(frozen=True)
class Holdings:
    """Some of a family's n-grams: one entry for each owner of each, sorted by n-gram and then by owner."""

    gram: np.ndarray  # numbered from 0
    owner: np.ndarray
    first: np.ndarray  # each n-gram's first entry
    luck: np.ndarray  # for each n-gram, a number in [0, 1) fixed by its hash

    def count(self, among: np.ndarray) -> np.ndarray:
        """Count each n-gram's owners, given one Boolean for every owner."""
        return np.add.reduceat(among[self.owner], self.first, dtype=np.int64)


class GramIndex:
    """One family's n-grams and their owners. All of one owner's n-grams must be added in one call."""

    def __init__(self, owners: int, scratch: Path | None) -> None:
        self._bits = np.uint64(owners.bit_length())
        self._keys = SortedKeys(scratch)

    def add(self, hashes: np.ndarray, owners: np.ndarray) -> None:
        self._keys.add(hashes >> self._bits << self._bits | owners.astype(np.uint64), distinct=True)

    def holdings(self) -> Iterator[Holdings]:
        for keys in self._keys.parts():
            hashes = keys >> self._bits
            is_first = run_starts(hashes)
            first = np.flatnonzero(is_first)
            owner = (keys - (hashes << self._bits)).view(np.int64)
            yield Holdings(np.cumsum(is_first) - 1, owner, first, hashes[first].astype(np.uint16) / 2**16)

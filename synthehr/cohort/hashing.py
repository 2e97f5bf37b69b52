"""Hashes that are the same on every machine and in every library version, which polars' and Python's are not."""

import hashlib

import numpy as np
import polars as pl


def hash_texts(texts: pl.Series, purpose: str = "") -> np.ndarray:
    """Return a 64-bit hash of each text: the start of its SHA-256. `purpose` is a salt."""
    digests = b"".join(hashlib.sha256(f"{purpose}:{text}".encode()).digest()[:8] for text in texts)
    return np.frombuffer(digests, ">u8").astype(np.uint64)


def mix64(numbers: np.ndarray) -> np.ndarray:
    """Hash 64-bit unsigned integers, with the output function of SplitMix64."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))

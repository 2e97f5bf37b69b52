"""Secure aggregation (Bonawitz et al., 2017): the coordinator learns the sum of the sites' vectors and no more.

The four stages, the key agreement, the secret sharing and the encryption are those of Flower's SecAgg+. Its masks
and rounding are replaced: a mask is ChaCha20's key stream under a 256-bit key, and numbers are fixed-point in 64
bits, so none is ever clipped.
"""

import base64
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

import synthehr.federate.outcome.transport.flower  # noqa: F401

# isort: split
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from flwr.common.secure_aggregation.crypto.shamir import combine_shares, create_shares
from flwr.common.secure_aggregation.crypto.symmetric_encryption import decrypt, encrypt, generate_shared_key
from flwr.common.secure_aggregation.secaggplus_utils import share_keys_plaintext_concat, share_keys_plaintext_separate
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, public_key_to_bytes

from synthehr.errors import InputError
from synthehr.federate.outcome.plan import MAX_SITES

RESOLUTION = 2.0**-24  # each site's numbers are rounded to a multiple of this
LARGEST = 2.0**63 * RESOLUTION / MAX_SITES
_CURVE, _KEY_BYTES = ec.SECP256R1(), 32

Keys = Mapping[int, Sequence[bytes]]  # each site's two public keys: for masks, and for letters to other sites


class RequestRefused(Exception):
    """The coordinator asked for something that could expose a site."""


def fixed_point(vector: np.ndarray) -> np.ndarray:
    if not (np.abs(vector) < LARGEST).all():
        raise InputError("An update is too large to add securely, so training has diverged; lower --learning-rate.")
    return np.rint(vector / RESOLUTION).astype(np.int64).view(np.uint64)


def mask(key: bytes, size: int) -> np.ndarray:
    # Every key makes one mask, so the nonce can be fixed.
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor().update(bytes(8 * size))
    return np.frombuffer(stream, "<u8")


def _pair_masks(site: int, key: ec.EllipticCurvePrivateKey, others: Sequence[int], keys: Keys, size: int) -> np.ndarray:
    """Return the sum of a site's masks with these others. The two masks of a pair cancel."""
    total = np.zeros(size, np.uint64)
    for other in others:
        pair = mask(base64.urlsafe_b64decode(generate_shared_key(key, bytes_to_public_key(keys[other][0]))), size)
        total += pair if site > other else -pair
    return total


@dataclass
class SecureAggregationClient:
    """One site's part in one sum. Its methods are the stages; each works once, in this order."""

    site: int
    threshold: int  # sites that must see it through; more than half, so two disjoint groups cannot both be asked
    _mask_key: ec.EllipticCurvePrivateKey = field(default_factory=lambda: ec.generate_private_key(_CURVE))
    _letter_key: ec.EllipticCurvePrivateKey = field(default_factory=lambda: ec.generate_private_key(_CURVE))
    _seed: bytes = field(default_factory=lambda: os.urandom(_KEY_BYTES), repr=False)
    _keys: Keys = field(default_factory=dict)
    _shares: dict[int, tuple[bytes, bytes]] = field(default_factory=dict, repr=False)  # of each site's seed and key
    _stage: int = 0

    def _enter(self, stage: int, sites: int) -> None:
        expected, self._stage = self._stage + 1, stage
        if stage != expected or not self.threshold <= sites < 2 * self.threshold:
            self._stage = -1
            raise RequestRefused("a stage of secure aggregation is out of turn, or has the wrong number of sites")

    def _letter_secret(self, other: int) -> bytes:
        return generate_shared_key(self._letter_key, bytes_to_public_key(self._keys[other][1]))

    def public_keys(self) -> list[bytes]:
        return [public_key_to_bytes(key.public_key()) for key in (self._mask_key, self._letter_key)]

    def share_keys(self, keys: Keys) -> dict[int, bytes]:
        """Return a letter for each other site, with its share of this site's seed and of its mask key."""
        self._enter(1, len(keys))
        distinct = {key for pair in keys.values() for key in pair}
        if list(keys.get(self.site, ())) != self.public_keys() or len(distinct) != 2 * len(keys):
            raise RequestRefused("the list of public keys was altered")
        self._keys, key = keys, self._mask_key.private_numbers().private_value.to_bytes(_KEY_BYTES)
        seed_shares, key_shares = (create_shares(secret, self.threshold, len(keys)) for secret in (self._seed, key))
        shares = dict(zip(keys, zip(seed_shares, key_shares, strict=True), strict=True))
        self._shares[self.site] = shares.pop(self.site)
        return {
            other: encrypt(self._letter_secret(other), share_keys_plaintext_concat(self.site, other, *share))
            for other, share in shares.items()
        }

    def masked(self, letters: Mapping[int, bytes], vector: np.ndarray) -> np.ndarray:
        """Hide the vector under this site's own mask, and under one for each site that wrote to it."""
        self._enter(2, len({*letters, self.site}))
        for other, letter in letters.items():
            sender, reader, *share = share_keys_plaintext_separate(decrypt(self._letter_secret(other), letter))
            if (sender, reader) != (other, self.site):
                raise RequestRefused("a letter was meant for another site")
            self._shares[other] = (share[0], share[1])
        pairs = _pair_masks(self.site, self._mask_key, list(letters), self._keys, len(vector))
        return fixed_point(vector) + mask(self._seed, len(vector)) + pairs

    def unmask(self, counted: Sequence[int]) -> dict[int, bytes]:
        """Give up one share for each site, never both: of its seed if its vector is in the sum, else of its key."""
        self._enter(3, len(self._shares.keys() & set(counted)))
        return {site: seed if site in counted else key for site, (seed, key) in self._shares.items()}


def unmasked_sum(
    vectors: Mapping[int, np.ndarray], shares: Sequence[Mapping[int, bytes]], keys: Keys, threshold: int
) -> np.ndarray:
    """Add the masked vectors. `shares` are the sites' answers to `unmask`, which also name those that dropped out."""
    total = np.sum(list(vectors.values()), axis=0, dtype=np.uint64)
    for site in shares[0]:
        secret = combine_shares([answer[site] for answer in shares[:threshold]])
        if site in vectors:
            total -= mask(secret, len(total))
        else:
            key = ec.derive_private_key(int.from_bytes(secret), _CURVE)
            total += _pair_masks(site, key, list(vectors), keys, len(total))
    return total.view(np.int64) * RESOLUTION

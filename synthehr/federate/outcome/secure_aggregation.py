"""Secure aggregation (Bonawitz et al., 2017): the coordinator learns the sum of the sites' vectors and no more.

Each site adds two kinds of mask to its vector. Pairwise masks, agreed with each other site, cancel in the sum. A self
mask comes from a seed of its own. The site deals Shamir shares of its mask key and its seed to the others. They later
reveal one of the two: the seed if its vector is in the sum, and the key if it dropped out and left masks uncancelled.

The four stages, the key agreement, the secret sharing and the encryption are those of Flower's SecAgg+. Its masks
and rounding are replaced: a mask is ChaCha20's key stream under a 256-bit key, and numbers are fixed-point in 64
bits, so none is ever clipped. All sums are modulo 2^64.
"""

import os
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from synthehr.errors import InputError
from synthehr.federate.outcome.plan import MAX_SITES
from synthehr.federate.outcome.protocol import RequestRefused
from synthehr.federate.outcome.transport import crypto

RESOLUTION = 2.0**-24  # each site's numbers are rounded to a multiple of this
MAX_MAGNITUDE = 2.0**63 * RESOLUTION / MAX_SITES  # below this, the sum over all sites cannot overflow

PublicKeys = Mapping[int, Sequence[bytes]]  # each site's two public keys, at these indices:
_MASK_KEY = 0  # to agree on pairwise masks
_ENCRYPTION_KEY = 1  # to encrypt the secret shares, which pass through the coordinator


class _Stage(IntEnum):
    """The stage that a site last entered."""

    ABORTED = -1
    SETUP = 0
    SHARE_KEYS = 1
    COLLECT = 2
    UNMASK = 3


class _SecretShares(NamedTuple):
    """One Shamir share of each of a site's two secrets."""

    seed: bytes
    mask_key: bytes


def to_fixed_point(vector: np.ndarray) -> np.ndarray:
    """Round to multiples of RESOLUTION, and return those as uint64 in two's complement."""
    if not (np.abs(vector) < MAX_MAGNITUDE).all():
        raise InputError("An update is too large to add securely, so training has diverged; lower --learning-rate.")
    return np.rint(vector / RESOLUTION).astype(np.int64).view(np.uint64)


def expand_mask(key: bytes, size: int) -> np.ndarray:
    """Expand a 256-bit key into `size` pseudorandom uint64."""
    return np.frombuffer(crypto.key_stream(key, 8 * size), "<u8")


def _sum_of_pairwise_masks(
    site: int, mask_key: crypto.PrivateKey, others: Sequence[int], public_keys: PublicKeys, size: int
) -> np.ndarray:
    """Return the sum of a site's masks with these other sites.

    Both sites of a pair derive the same mask. The one with the higher id adds it and the other subtracts it.
    """
    total = np.zeros(size, np.uint64)
    for other in others:
        mask = expand_mask(crypto.agree_on_key(mask_key, public_keys[other][_MASK_KEY]), size)
        if site > other:
            total += mask
        else:
            total -= mask
    return total


class SecureAggregationClient:
    """One site's part in one secure sum. Its public methods are the stages; each works once, in this order.

    `threshold` sites must see the sum through. It must be over half of them, or else a coordinator could ask two
    disjoint groups, one for a site's seed and the other for its key.
    """

    def __init__(self, site: int, threshold: int) -> None:
        self.site = site
        self.threshold = threshold
        self._mask_key = crypto.generate_private_key()
        self._encryption_key = crypto.generate_private_key()
        self._seed = os.urandom(crypto.KEY_BYTES)
        self._public_keys: PublicKeys = {}
        self._shares_held: dict[int, _SecretShares] = {}  # by the site whose secrets they are, this one included
        self._stage = _Stage.SETUP

    def _enter_stage(self, stage: _Stage, sites: int) -> None:
        """Move on to `stage`. Abort unless it is the next one, and `threshold` is over half of `sites` and no more."""
        is_next = stage == self._stage + 1
        if not is_next or not self.threshold <= sites < 2 * self.threshold:
            self._stage = _Stage.ABORTED
            raise RequestRefused("a stage of secure aggregation is out of turn, or has the wrong number of sites")
        self._stage = stage

    def public_keys(self) -> list[bytes]:
        return [crypto.public_key_bytes(self._mask_key), crypto.public_key_bytes(self._encryption_key)]

    def share_keys(self, public_keys: PublicKeys) -> dict[int, bytes]:
        """Split this site's seed and mask key into shares, and return each other site's shares, encrypted for it."""
        self._enter_stage(_Stage.SHARE_KEYS, len(public_keys))
        has_own_keys = list(public_keys.get(self.site, ())) == self.public_keys()
        distinct_keys = {key for pair in public_keys.values() for key in pair}
        if not has_own_keys or len(distinct_keys) != 2 * len(public_keys):
            raise RequestRefused("the list of public keys was altered")
        self._public_keys = public_keys

        seed_shares = crypto.create_shares(self._seed, self.threshold, len(public_keys))
        key_shares = crypto.create_shares(crypto.private_key_bytes(self._mask_key), self.threshold, len(public_keys))
        encrypted = {}
        for recipient, seed_share, key_share in zip(public_keys, seed_shares, key_shares, strict=True):
            if recipient == self.site:
                self._shares_held[self.site] = _SecretShares(seed_share, key_share)
            else:
                message = crypto.ShareMessage(self.site, recipient, seed_share, key_share)
                recipient_key = public_keys[recipient][_ENCRYPTION_KEY]
                encrypted[recipient] = crypto.encrypt_shares(message, self._encryption_key, recipient_key)
        return encrypted

    def mask_vector(self, encrypted_shares: Mapping[int, bytes], vector: np.ndarray) -> np.ndarray:
        """Keep the shares that other sites sent. Return `vector` under the self mask and one mask for each sender."""
        senders = list(encrypted_shares)
        self._enter_stage(_Stage.COLLECT, len({*senders, self.site}))
        for sender, ciphertext in encrypted_shares.items():
            sender_key = self._public_keys[sender][_ENCRYPTION_KEY]
            message = crypto.decrypt_shares(ciphertext, self._encryption_key, sender_key)
            if message.sender != sender or message.recipient != self.site:
                raise RequestRefused("a secret share was meant for another site")
            self._shares_held[sender] = _SecretShares(message.seed_share, message.key_share)
        pairwise_masks = _sum_of_pairwise_masks(self.site, self._mask_key, senders, self._public_keys, len(vector))
        return to_fixed_point(vector) + expand_mask(self._seed, len(vector)) + pairwise_masks

    def reveal_shares(self, summed_sites: Sequence[int]) -> dict[int, bytes]:
        """Return one share for each site: of its seed if its vector is in the sum, and otherwise of its mask key.

        Both together would unmask that site's vector.
        """
        self._enter_stage(_Stage.UNMASK, len(self._shares_held.keys() & set(summed_sites)))
        return {
            site: shares.seed if site in summed_sites else shares.mask_key for site, shares in self._shares_held.items()
        }


def unmask_sum(
    masked: Mapping[int, np.ndarray], revealed: Sequence[Mapping[int, bytes]], public_keys: PublicKeys, threshold: int
) -> np.ndarray:
    """Add up the sites' masked vectors, remove the masks that did not cancel, and return the sum in float64.

    `revealed` holds the answers of at least `threshold` sites to `reveal_shares`. Each answer has a share for every
    site that dealt shares, so also for those that then dropped out.
    """
    total = np.sum(list(masked.values()), axis=0, dtype=np.uint64)
    for site in revealed[0]:
        secret = crypto.combine_shares([answer[site] for answer in revealed[:threshold]])
        if site in masked:  # the secret is its seed: take its self mask off
            total -= expand_mask(secret, len(total))
        else:  # the secret is a dropout's mask key: add the masks that it would have added
            mask_key = crypto.private_key_from_bytes(secret)
            total += _sum_of_pairwise_masks(site, mask_key, list(masked), public_keys, len(total))
    return total.view(np.int64) * RESOLUTION

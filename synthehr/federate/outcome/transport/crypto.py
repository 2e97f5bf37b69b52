"""The cryptographic primitives of secure aggregation: key agreement, Shamir sharing, encryption and a key stream.

All but the key stream are those of Flower's SecAgg+. Public keys travel as PEM bytes.
"""

import base64
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from flwr.common.secure_aggregation.crypto.shamir import combine_shares, create_shares
from flwr.common.secure_aggregation.crypto.symmetric_encryption import decrypt, encrypt, generate_shared_key
from flwr.common.secure_aggregation.secaggplus_utils import share_keys_plaintext_concat, share_keys_plaintext_separate
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, public_key_to_bytes

__all__ = [
    "KEY_BYTES",
    "PrivateKey",
    "ShareMessage",
    "agree_on_key",
    "combine_shares",
    "create_shares",
    "decrypt_shares",
    "encrypt_shares",
    "generate_private_key",
    "key_stream",
    "private_key_bytes",
    "private_key_from_bytes",
    "public_key_bytes",
]

KEY_BYTES = 32
PrivateKey = ec.EllipticCurvePrivateKey
_CURVE = ec.SECP256R1()


class ShareMessage(NamedTuple):
    """What one site sends another through the coordinator: one Shamir share of its seed, and one of its mask key."""

    sender: int
    recipient: int
    seed_share: bytes
    key_share: bytes


def generate_private_key() -> PrivateKey:
    return ec.generate_private_key(_CURVE)


def public_key_bytes(key: PrivateKey) -> bytes:
    return public_key_to_bytes(key.public_key())


def private_key_bytes(key: PrivateKey) -> bytes:
    """Return the key's secret scalar, which is the form in which it is split into shares."""
    return key.private_numbers().private_value.to_bytes(KEY_BYTES)


def private_key_from_bytes(scalar: bytes) -> PrivateKey:
    return ec.derive_private_key(int.from_bytes(scalar), _CURVE)


def _agree_on_base64_key(own_key: PrivateKey, their_public_key: bytes) -> bytes:
    return generate_shared_key(own_key, bytes_to_public_key(their_public_key))


def agree_on_key(own_key: PrivateKey, their_public_key: bytes) -> bytes:
    """Return the KEY_BYTES bytes that both parties derive, by elliptic-curve Diffie-Hellman."""
    return base64.urlsafe_b64decode(_agree_on_base64_key(own_key, their_public_key))


def encrypt_shares(message: ShareMessage, sender_key: PrivateKey, recipient_public_key: bytes) -> bytes:
    return encrypt(_agree_on_base64_key(sender_key, recipient_public_key), share_keys_plaintext_concat(*message))


def decrypt_shares(ciphertext: bytes, recipient_key: PrivateKey, sender_public_key: bytes) -> ShareMessage:
    plaintext = decrypt(_agree_on_base64_key(recipient_key, sender_public_key), ciphertext)
    return ShareMessage(*share_keys_plaintext_separate(plaintext))


def key_stream(key: bytes, length: int) -> bytes:
    """Return the first `length` bytes of ChaCha20's key stream. A key makes only one mask, so the nonce is fixed."""
    nonce = bytes(16)
    encryptor = Cipher(algorithms.ChaCha20(key, nonce), mode=None).encryptor()
    return encryptor.update(bytes(length))

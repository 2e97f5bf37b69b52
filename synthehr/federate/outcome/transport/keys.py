"""A site's key, the coordinator's TLS certificate, and the private folder that holds them."""

import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import synthehr.federate.outcome.transport.flower  # noqa: F401

# isort: split
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.primitives.asymmetric import generate_key_pairs, private_key_to_bytes

from synthehr.errors import InputError
from synthehr.storage import atomic_file, locked

SITE_KEY, SITE_PUBLIC_KEY = "private/site.key", "site.pub"
_CERTIFICATE_DAYS = 730


def private_folder(folder: Path) -> Path:
    """Return the part of a folder that only its owner may read."""
    private = folder / "private"
    private.mkdir(parents=True, exist_ok=True)
    private.chmod(0o700)
    return private


@contextmanager
def held(folder: Path) -> Iterator[Path]:
    """Yield a folder's private part, which one command at a time may use."""
    private = private_folder(folder)
    with locked(private / "synthehr.lock", f"Another synthehr command is working on {folder}; wait for it to end."):
        yield private


def _write(path: Path, content: bytes, mode: int = 0o600) -> None:
    with atomic_file(path) as partial:
        partial.touch(mode)
        partial.write_bytes(content)


def site_key(site: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key((site / SITE_KEY).read_bytes(), None)
    except (FileNotFoundError, ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{site} holds no site key; make one with `synthehr federate keygen --site-folder {site}`.")
    return key


def make_site_key(site: str | Path) -> Path:
    """Give a site's folder a key, unless it has one. Return the public half, which goes to the coordinator."""
    site = Path(site)
    private_folder(site)
    if not (site / SITE_KEY).exists():
        _write(site / SITE_KEY, private_key_to_bytes(generate_key_pairs()[0]))
    line = site_key(site).public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    _write(site / SITE_PUBLIC_KEY, line + b"\n", 0o644)
    return site / SITE_PUBLIC_KEY


def public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(path.read_text(encoding="utf-8-sig").strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is no site's public key; pass the {SITE_PUBLIC_KEY} that `federate keygen` wrote.")
    return key


def make_certificate(path: Path, host: str) -> str:
    """Write a new TLS key with a self-signed certificate for `host`. Return the certificate, which sites pin."""
    key, now = generate_key_pairs()[0], datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "synthehr coordinator")])
    try:
        address: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        address = x509.DNSName(host)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=_CERTIFICATE_DAYS))
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    _write(path, certificate + private_key_to_bytes(key))
    return certificate.decode()

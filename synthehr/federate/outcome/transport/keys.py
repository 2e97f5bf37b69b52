"""How the parties recognise each other: a key pair for each site, and a TLS certificate for the coordinator."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.primitives.asymmetric import generate_key_pairs, private_key_to_bytes

from synthehr.errors import InputError
from synthehr.storage import atomic_file

# Within a site's folder:
_PRIVATE_KEY_FILE = "private/site.key"
_PUBLIC_KEY_FILE = "site.pub"
_CERTIFICATE_DAYS = 730


def _write_with_mode(path: Path, content: bytes, mode: int) -> None:
    """Write a file that has these permissions before it has any content."""
    with atomic_file(path) as temporary:
        temporary.touch(mode)
        temporary.write_bytes(content)


def ensure_private_key(site_folder: Path) -> None:
    """Generate a site's private key, unless it has one."""
    path = site_folder / _PRIVATE_KEY_FILE
    if not path.exists():
        key, _ = generate_key_pairs()
        _write_with_mode(path, private_key_to_bytes(key), 0o600)


def load_private_key(site_folder: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key((site_folder / _PRIVATE_KEY_FILE).read_bytes(), password=None)
    except (FileNotFoundError, ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(
            f"{site_folder} holds no site key; make one with `synthehr federate keygen --site-folder {site_folder}`."
        )
    return key


def write_public_key(site_folder: Path) -> Path:
    """Write the public half of a site's key in OpenSSH's format, and return the file's path."""
    key = load_private_key(site_folder).public_key()
    line = key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    path = site_folder / _PUBLIC_KEY_FILE
    _write_with_mode(path, line + b"\n", 0o644)
    return path


def load_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        line = path.read_text(encoding="utf-8-sig").strip()  # an editor may have added a byte order mark
        key = serialization.load_ssh_public_key(line.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is no site's public key; pass the {_PUBLIC_KEY_FILE} that `federate keygen` wrote.")
    return key


def load_distinct_public_keys(paths: Sequence[str | Path]) -> dict[str, ec.EllipticCurvePublicKey]:
    """Return each site's key under its path, which serves as the site's name. No two may be the same."""
    keys = {str(path): load_public_key(Path(path)) for path in paths}
    if len({key.public_numbers() for key in keys.values()}) < len(paths):
        raise InputError("Two of the --site-key files hold the same key; every site needs its own.")
    return keys


def make_certificate(path: Path, host: str) -> str:
    """Write a new TLS key with a self-signed certificate for `host`. Return the certificate, which sites pin."""
    key, public_key = generate_key_pairs()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "synthehr coordinator")])
    try:
        host_name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        host_name = x509.DNSName(host)
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, public_key, x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # in case a site's clock is behind
        .not_valid_after(now + timedelta(days=_CERTIFICATE_DAYS))
        .add_extension(x509.SubjectAlternativeName([host_name]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    _write_with_mode(path, certificate + private_key_to_bytes(key), 0o600)
    return certificate.decode()

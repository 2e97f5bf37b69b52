"""The file that tells a site where the coordinator is, how to recognise it, and what the site agrees to."""

import logging
import secrets
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, StringConstraints, TypeAdapter, ValidationError

from synthehr.errors import InputError
from synthehr.federate.outcome.plan import FORMAT_VERSION, FederatedPlan
from synthehr.federate.outcome.transport.address import ADDRESS_PATTERN, parse_address
from synthehr.federate.outcome.transport.keys import make_certificate
from synthehr.storage import read_versioned, write_json

log = logging.getLogger(__name__)


def _validate_certificate(pem: str) -> str:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, TypeError) as error:
        raise ValueError("not a certificate") from error
    return pem


@dataclass(frozen=True)
class Invitation:
    study: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{12}$")]  # a random id; names the site's folder for it
    address: Annotated[str, StringConstraints(pattern=f"^{ADDRESS_PATTERN}$")]
    certificate: Annotated[str, AfterValidator(_validate_certificate)]  # the coordinator's, in PEM
    plan: FederatedPlan

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **_INVITATION_ADAPTER.dump_python(self, mode="json")})


_INVITATION_ADAPTER = TypeAdapter(Invitation)


def load_invitation(path: Path) -> Invitation:
    try:
        return _INVITATION_ADAPTER.validate_python(read_versioned(path, FORMAT_VERSION))
    except ValidationError as error:
        raise InputError(f"{path} is damaged or is no invitation; ask the coordinator for a new copy.") from error


def ensure_invitation(path: Path, tls_file: Path, plan: FederatedPlan, address: str) -> None:
    """Write an invitation and its TLS certificate, unless the one that the sites already hold is still good.

    A replacement keeps the study's id, so that each site finds its ledger of the rounds so far.
    """
    earlier = load_invitation(path) if path.exists() else None
    if earlier and earlier.address == address and tls_file.exists():
        return
    host, _ = parse_address(address)
    certificate = make_certificate(tls_file, host)
    study = earlier.study if earlier else secrets.token_hex(6)
    Invitation(study, address, certificate, plan).save(path)
    log.info("Send %s to every site.", path)

"""The file that tells a site where the coordinator is, how to recognise it, and what the site agrees to."""

import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, StringConstraints, TypeAdapter, ValidationError

from synthehr.errors import InputError
from synthehr.federate.outcome.plan import FORMAT_VERSION, FederatedPlan
from synthehr.storage import read_versioned, write_json

_ADDRESS = r"(?:\[([0-9A-Fa-f:]+)\]|([A-Za-z0-9][A-Za-z0-9.-]*)):([0-9]{1,5})"


def host_and_port(address: str) -> tuple[str, int]:
    match = re.fullmatch(_ADDRESS, address)
    if not match or int(match[3]) > 65535:
        raise InputError(f"`{address}` is no address; write HOST:PORT, with an IPv6 host in brackets.")
    return match[1] or match[2], int(match[3])


def _is_certificate(text: str) -> str:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, TypeError) as error:
        raise ValueError("not a certificate") from error
    return text


@dataclass(frozen=True)
class Invitation:
    study: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{12}$")]  # random; names the site's folder for it
    address: Annotated[str, StringConstraints(pattern=f"^{_ADDRESS}$")]
    certificate: Annotated[str, AfterValidator(_is_certificate)]
    plan: FederatedPlan

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **_JSON.dump_python(self, mode="json")})


_JSON = TypeAdapter(Invitation)


def load_invitation(path: Path) -> Invitation:
    try:
        return _JSON.validate_python(read_versioned(path, FORMAT_VERSION))
    except ValidationError as error:
        raise InputError(f"{path} is damaged or is no invitation; ask the coordinator for a new copy.") from error

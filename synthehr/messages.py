"""The JSON files that travel between sites and the coordinator: versioned, checksummed and never overwritten."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError

from synthehr.errors import InputError
from synthehr.storage import read_versioned, write_json

FORMAT_VERSION = 1
_SITE = re.compile(r"\w[\w .-]{0,63}")


class SiteMessage(Protocol):
    """A dataclass with a `site`, which is written as one JSON file."""

    KIND: ClassVar[str]  # what the file calls its kind


T = TypeVar("T", bound=SiteMessage)


def checksum(content: Any) -> str:
    """Hash what a JSON file says, so that other line endings or indentation change nothing."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def as_json(message: object) -> Any:
    return TypeAdapter(type(message)).dump_python(message, mode="json")


def validate_site_name(name: str) -> str:
    """Return the name, or refuse one that is not safe to show in other sites' reports."""
    if not _SITE.fullmatch(name):
        raise InputError("A site's name is 1 to 64 letters, digits, spaces, dots and hyphens, such as st-marys.")
    return name


def require_vacant(path: str | Path, folder: bool = False) -> Path:
    """Return the path, or refuse it if it exists. With `folder`, an empty folder is accepted."""
    path = Path(path)
    is_empty_folder = folder and path.is_dir() and not any(path.iterdir())
    if path.exists() and not is_empty_folder:
        raise InputError(f"{path} already exists; choose another --out, or remove it.")
    return path


def write_message(path: Path, message: SiteMessage) -> None:
    """Write a message with its format version, its kind and a checksum."""
    content = {"format_version": FORMAT_VERSION, "kind": message.KIND, **as_json(message)}
    write_json(path, content | {"checksum": checksum(content)})


def read_message(path: Path, kind: type[T], what: str) -> T:
    """Read a message of the class `kind`, refusing a damaged one. Errors call the file `what`."""
    try:
        content = read_versioned(path, FORMAT_VERSION)
    except InputError as error:
        if error.__cause__ is None:  # a newer format
            raise
        raise InputError(f"{path} is missing, damaged or no {what}; ask its site to send it again.") from error
    if content.get("kind") != kind.KIND:
        raise InputError(f"{path} is no {what}.")
    site = str(content.get("site", ""))
    sender = f" of site {site}" if _SITE.fullmatch(site) else ""
    damaged = InputError(f"The {what}{sender} ({path}) is damaged; ask for it again.")
    if content.pop("checksum", None) != checksum(content):
        raise damaged
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        raise damaged from error

"""Read the TOML files that configure synthehr, ours and users': profiles, policies, mappings and tasks."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from synthehr.errors import InputError


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}.") from error


def as_input_error(error: ValidationError, source: object) -> InputError:
    """Turn pydantic's complaint about a user's file into one sentence."""
    first = error.errors()[0]
    key = f"`{'.'.join(map(str, first['loc']))}`: " if first["loc"] else ""
    return InputError(f"{source}: {key}{first['msg'].removeprefix('Value error, ')}.")

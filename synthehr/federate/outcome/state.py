"""What a site or the coordinator keeps on disk to resume after a restart: an owner-only folder, and its last round."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from synthehr.errors import InputError
from synthehr.federate.outcome.plan import FORMAT_VERSION
from synthehr.storage import atomic_file, locked


def make_private_folder(folder: Path) -> Path:
    """Create `folder/private` if need be, let only its owner read it, and return it."""
    private = folder / "private"
    private.mkdir(parents=True, exist_ok=True)
    private.chmod(0o700)
    return private


@contextmanager
def locked_private_folder(folder: Path) -> Iterator[Path]:
    """Yield `folder/private` under a lock, so that one command at a time uses it."""
    private = make_private_folder(folder)
    with locked(private / "synthehr.lock", f"Another synthehr command is working on {folder}; wait for it to end."):
        yield private


def save_round_state(path: Path, weights: np.ndarray, state: dict[str, float | str]) -> None:
    """Write weights, and the counters that go with them, as one safetensors file so that the two never disagree."""
    metadata = {"state": json.dumps({"format_version": FORMAT_VERSION, **state})}
    with atomic_file(path) as temporary:
        temporary.write_bytes(save({"weights": weights}, metadata))


def load_round_state(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the weights and the counters that `save_round_state` wrote."""
    try:
        with safe_open(path, "np") as file:
            weights = file.get_tensor("weights")
            state = json.loads(file.metadata()["state"])
        is_newer = state["format_version"] > FORMAT_VERSION
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged; restore it from a copy.") from error
    if is_newer:
        raise InputError(f"{path} has a format newer than ours; upgrade synthehr.")
    return weights, state

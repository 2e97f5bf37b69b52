"""The --real and --synthetic options, with which `audit` and `fidelity` examine any generator's output."""

from pathlib import Path
from typing import NamedTuple

from synthehr.errors import InputError
from synthehr.run.folder import Run


class OutsidePaths(NamedTuple):
    """The MEDS folders that a command examines in place of a run's own data and candidate."""

    real: str | Path
    synthetic: str | Path


def outside_paths(
    real: str | Path | None, synthetic: str | Path | None, **real_data_options: object
) -> OutsidePaths | None:
    """Return the two folders, or None if neither is given and so the run's own candidate is meant.

    `real_data_options` are those that describe --real, such as `profile`. They are refused without it.
    """
    if real is not None and synthetic is not None:
        return OutsidePaths(real, synthetic)
    if real is not None or synthetic is not None:
        raise InputError("Give --real and --synthetic together, or neither to use the run's own candidate.")
    given = ["--" + name.replace("_", "-") for name, value in real_data_options.items() if value]
    if given:
        raise InputError(
            f"A run keeps the options that it was trained with; leave out {' and '.join(given)}, or give --real too."
        )
    return None


def require_no_model(run: Run, *also_absent: Path) -> None:
    """Refuse a run folder that holds a model, a candidate or any of `also_absent`: its reports would be replaced."""
    if any(folder.exists() for folder in (run.model, run.candidate, *also_absent)):
        raise InputError(
            f"{run.path} holds a model, whose report this would replace; pass a new --run with --real and --synthetic."
        )

"""A pack: a generator that may leave its site. A folder of safetensors and JSON, with nothing about any patient."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from synthehr.audit.verdict import Verdict
from synthehr.errors import InputError
from synthehr.generate.checkpoint import CONFIG, TOKENIZER, WEIGHTS, Checkpoint, load_checkpoint
from synthehr.messages import read_message, write_message
from synthehr.storage import atomic_folder, sha256

LABEL_FILE = "pack.json"
CHECKPOINT_FILES = (WEIGHTS, TOKENIZER, CONFIG)
GLOBAL_SITE = "Global Generator"  # stands in for a site's name
_OF_A_CHECK = ("name", "group", "verdict")  # its findings and figures may count patients


@dataclass(frozen=True)
class Contribution:
    """One site's generator, and the audit that let it out."""

    site: str
    model: str
    patients: int  # rounded down in a pack
    verdict: Verdict
    checks: list[dict[str, Any]]


@dataclass(frozen=True)
class PackLabel:
    KIND: ClassVar[str] = "Label"
    site: str
    tokenizer: str  # the id of the shared tokenizer
    contributions: list[Contribution]  # whose real patients are behind the weights
    files: dict[str, str]  # SHA-256 by name


def _rounded_shares(shares: dict[int, float], parts: int) -> dict[int, float]:
    """Round shares to multiples of 1 / `parts` that still add up to 1, by the largest remainders."""
    exact = parts * np.array(list(shares.values()))
    whole = np.floor(exact)
    spare = parts - int(whole.sum())
    whole[np.argsort(whole - exact, kind="stable")[:spare]] += 1
    return {cell: float(count / parts) for cell, count in zip(shares, whole, strict=True) if count}


def write_pack(out: Path, trained: Checkpoint, label: PackLabel) -> None:
    """Write a pack in which, as in a summary, every count of patients is a multiple of the tokenizer's `min_people`.

    That goes for the count that a cell's share stands for too, so no difference of two counts is small.
    """
    step = trained.tokenizer.min_people

    def rounded(patients: int) -> int:
        return max(patients // step, 1) * step

    def cleared(own: Contribution) -> Contribution:
        checks = [{key: check[key] for key in _OF_A_CHECK if key in check} for check in own.checks]
        return replace(own, patients=rounded(own.patients), checks=checks)

    patients = rounded(trained.patients)
    cells = _rounded_shares(trained.cells, patients // step)
    contributions = [cleared(own) for own in label.contributions]
    with atomic_folder(out) as folder:
        Checkpoint(trained.model, replace(trained.tokenizer, descriptions={}), patients, cells).save(folder)
        files = {name: sha256(folder / name) for name in CHECKPOINT_FILES}
        write_message(folder / LABEL_FILE, replace(label, contributions=contributions, files=files))


def read_label(folder: Path) -> PackLabel:
    """Check a whole pack, and return what it says of itself."""
    label = read_message(folder / LABEL_FILE, PackLabel, "pack")
    for name in CHECKPOINT_FILES:
        if not (folder / name).is_file() or sha256(folder / name) != label.files.get(name):
            raise InputError(f"The pack of site {label.site} ({folder}) has a damaged {name}; ask for it again.")
    if not label.contributions or any(part.verdict is not Verdict.PASS for part in label.contributions):
        raise InputError(f"The pack of site {label.site} ({folder}) holds a generator that passed no audit.")
    return label


def read_pack(folder: Path, device: torch.device) -> Checkpoint:
    site = read_label(folder).site
    try:
        return load_checkpoint(folder, device)
    except InputError as error:
        raise InputError(f"The pack of site {site} ({folder}) does not fit this version of synthehr.") from error

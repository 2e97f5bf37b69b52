"""Packs: generators that may leave their site. A pack is a checkpoint with rounded counts, and a label."""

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
_SHARED_CHECK_KEYS = ("name", "group", "verdict")  # the rest of a check, such as its finding, may count patients


@dataclass(frozen=True)
class Contribution:
    """One site's generator, and the audit that cleared it to leave the site."""

    site: str
    model: str  # its id
    patients: int  # rounded down in a pack
    verdict: Verdict
    checks: list[dict[str, Any]]


@dataclass(frozen=True)
class PackLabel:
    """What a pack says of itself: whose it is, which audits stand behind it, and the hashes of its files."""

    KIND: ClassVar[str] = "Label"

    site: str
    tokenizer: str  # the id of the shared tokenizer
    contributions: list[Contribution]  # whose real patients are behind the weights
    files: dict[str, str]  # SHA-256 by name


def _rounded_shares(shares: dict[int, float], parts: int) -> dict[int, float]:
    """Round shares to multiples of 1 / `parts` that still add up to 1, by the largest remainder method.

    A cell whose share rounds to 0 is left out.
    """
    exact = parts * np.array(list(shares.values()))
    rounded = np.floor(exact)
    spare_parts = parts - int(rounded.sum())
    largest_remainder_first = np.argsort(rounded - exact, kind="stable")
    rounded[largest_remainder_first[:spare_parts]] += 1
    return {cell: float(count / parts) for cell, count in zip(shares, rounded, strict=True) if count}


def _round_down(patients: int, step: int) -> int:
    """Round down to a multiple of `step`, but never to 0."""
    return max(patients // step, 1) * step


def _without_exact_counts(contribution: Contribution, step: int) -> Contribution:
    checks = [{key: check[key] for key in _SHARED_CHECK_KEYS if key in check} for check in contribution.checks]
    return replace(contribution, patients=_round_down(contribution.patients, step), checks=checks)


def write_pack(out: Path, checkpoint: Checkpoint, label: PackLabel) -> None:
    """Write a pack in which, as in a site summary, every count of patients is a multiple of `tokenizer.min_people`.

    So is the count that each cell's share stands for, and thus no difference of two counts is small. The codes'
    descriptions are left out, and the label's `files` are filled in.
    """
    step = checkpoint.tokenizer.min_people
    patients = _round_down(checkpoint.patients, step)
    cells = _rounded_shares(checkpoint.cells, patients // step)
    tokenizer = replace(checkpoint.tokenizer, descriptions={})
    contributions = [_without_exact_counts(contribution, step) for contribution in label.contributions]
    with atomic_folder(out) as folder:
        replace(checkpoint, tokenizer=tokenizer, patients=patients, cells=cells).save(folder)
        files = {name: sha256(folder / name) for name in CHECKPOINT_FILES}
        write_message(folder / LABEL_FILE, replace(label, contributions=contributions, files=files))


def read_label(folder: Path) -> PackLabel:
    """Return a pack's label. Refuse the pack if a file differs from its hash, or a contribution did not PASS."""
    label = read_message(folder / LABEL_FILE, PackLabel, "pack")
    for name in CHECKPOINT_FILES:
        if not (folder / name).is_file() or sha256(folder / name) != label.files.get(name):
            raise InputError(f"The pack of site {label.site} ({folder}) has a damaged {name}; ask for it again.")
    if not label.contributions or any(part.verdict is not Verdict.PASS for part in label.contributions):
        raise InputError(f"The pack of site {label.site} ({folder}) holds a generator that passed no audit.")
    return label


def read_pack(folder: Path, device: torch.device) -> Checkpoint:
    """Verify a pack as `read_label` does, and load its generator onto `device`."""
    site = read_label(folder).site
    try:
        return load_checkpoint(folder, device)
    except InputError as error:
        raise InputError(f"The pack of site {site} ({folder}) does not fit this version of synthehr.") from error

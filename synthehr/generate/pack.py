"""A pack: a generator that may leave its site. A folder of safetensors and JSON, with nothing about any patient."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from synthehr.audit.verdict import Verdict
from synthehr.errors import InputError
from synthehr.generate.trained import CONFIG, TOKENIZER, WEIGHTS, Trained, load_trained
from synthehr.messages import read_message, write_message
from synthehr.storage import sha256, whole_folder

LABEL = "pack.json"
FILES = (WEIGHTS, TOKENIZER, CONFIG)
GLOBAL = "Global Generator"  # stands in for a site's name


@dataclass(frozen=True)
class Contribution:
    """One site's generator, and the audit that let it out."""

    site: str
    model: str
    patients: int
    verdict: Verdict
    checks: list[dict[str, Any]]


@dataclass(frozen=True)
class Label:
    site: str
    tokenizer: str  # the id of the shared tokenizer
    contributions: list[Contribution]  # whose real patients are behind the weights
    files: dict[str, str]  # SHA-256 by name


def write_pack(out: Path, trained: Trained, label: Label) -> None:
    with whole_folder(out) as folder:
        replace(trained, tokenizer=replace(trained.tokenizer, descriptions={})).save(folder)
        write_message(folder / LABEL, replace(label, files={name: sha256(folder / name) for name in FILES}))


def read_label(folder: Path) -> Label:
    """Check a whole pack, and return what it says of itself."""
    label = read_message(folder / LABEL, Label, "pack")
    for name in FILES:
        if not (folder / name).is_file() or sha256(folder / name) != label.files.get(name):
            raise InputError(f"The pack of site {label.site} ({folder}) has a damaged {name}; ask for it again.")
    if not label.contributions or any(part.verdict is not Verdict.PASS for part in label.contributions):
        raise InputError(f"The pack of site {label.site} ({folder}) holds a generator that passed no audit.")
    return label


def read_pack(folder: Path, device: torch.device) -> Trained:
    site = read_label(folder).site
    try:
        return load_trained(folder, device)
    except InputError as error:
        raise InputError(f"The pack of site {site} ({folder}) does not fit this version of synthehr.") from error

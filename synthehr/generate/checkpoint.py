"""Save and load a trained generator: a folder with its weights, its tokenizer and its config."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from synthehr.errors import InputError
from synthehr.model.generator import Generator
from synthehr.model.transformer import ModelConfig
from synthehr.storage import read_versioned, sha256, write_json
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 2  # version 1 had no rare codes, and so reads as a model of version 2 that has none
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
CONFIG = "config.json"
_CLUSTERS_KEY = "clusters"  # among the weights: each code's cluster, if any code is rare
_HASHED_FILES = (WEIGHTS, TOKENIZER)  # the config holds their SHA-256


@dataclass(frozen=True)
class Checkpoint:
    """A trained generator, with all that it takes to sample a cohort from it."""

    model: Generator
    tokenizer: Tokenizer
    patients: int  # how many it was trained on; a pack rounds this down, and under DP it is a noisy count
    cells: dict[int, float]  # each cell's share of the training set. A cell is a sex, decade, conditions and outcome.
    cut_short_at: float | None = None  # see `TrainResult`

    def save(self, folder: Path) -> str:
        """Write the three files into `folder`, and return the model's id: the SHA-256 of its weights."""
        weights = self.model.state_dict()
        clusters = self.model.vocab_tensors.clusters
        if clusters.has_rare_codes:
            weights[_CLUSTERS_KEY] = clusters.of_code
        (folder / WEIGHTS).write_bytes(save(weights))
        self.tokenizer.save(folder / TOKENIZER)
        hashes = {name: sha256(folder / name) for name in _HASHED_FILES}
        stored = {
            "format_version": FORMAT_VERSION,
            **asdict(self.model.config),
            "kv_heads": 1,  # this and `vocab_size` only describe the model; loading reads neither
            "vocab_size": self.tokenizer.size,
            "patients": self.patients,
            "cells": self.cells,
            "cut_short_at": self.cut_short_at,
            "sha256": hashes,
        }
        write_json(folder / CONFIG, stored)
        return hashes[WEIGHTS]


def load_checkpoint(folder: Path, device: torch.device) -> Checkpoint:
    """Load a folder that `Checkpoint.save` wrote, ready for sampling. A damaged one raises an InputError."""
    stored = read_versioned(folder / CONFIG, FORMAT_VERSION)
    try:
        return _load_verified(folder, stored, device)
    except (FileNotFoundError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The model in {folder} is damaged; restore it from a copy, or start a new run.") from error


def _load_verified(folder: Path, stored: dict[str, Any], device: torch.device) -> Checkpoint:
    """Compare the files with their hashes in `stored`, the content of config.json, and then load them."""
    for name in _HASHED_FILES:
        if sha256(folder / name) != stored["sha256"][name]:
            raise ValueError(f"{name} does not match its hash")
    tokenizer = load_tokenizer(folder / TOKENIZER)
    config = ModelConfig(**{name: stored[name] for name in ModelConfig.__annotations__ if name in stored})
    weights = load_file(folder / WEIGHTS)
    clusters = weights.pop(_CLUSTERS_KEY).numpy() if _CLUSTERS_KEY in weights else None
    model = Generator(vocab_arrays_of(tokenizer).clustered(clusters), config)
    model.load_state_dict(weights)
    cells = {int(cell): float(share) for cell, share in stored["cells"].items()}
    cut_short_at = None if stored.get("cut_short_at") is None else float(stored["cut_short_at"])
    return Checkpoint(model.to_device(device).eval(), tokenizer, int(stored["patients"]), cells, cut_short_at)

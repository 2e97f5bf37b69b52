"""A trained generator, and its folder."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from synthehr.errors import InputError
from synthehr.model.generator import Generator
from synthehr.model.transformer import ModelConfig
from synthehr.storage import read_versioned, sha256, write_json
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
WEIGHTS, TOKENIZER, CONFIG = "model.safetensors", "tokenizer.json", "config.json"


@dataclass(frozen=True)
class Checkpoint:
    model: Generator
    tokenizer: Tokenizer
    patients: int  # that it was trained on; a pack rounds this down
    cells: dict[int, float]  # the training set's shares of sex, age band and conditions; see headers.cells_of

    def save(self, folder: Path) -> str:
        """Write the folder, and return the model's id."""
        (folder / WEIGHTS).write_bytes(save(self.model.state_dict()))
        self.tokenizer.save(folder / TOKENIZER)
        hashes = {name: sha256(folder / name) for name in (WEIGHTS, TOKENIZER)}
        sizes = {"kv_heads": 1, "vocab_size": self.tokenizer.size, "patients": self.patients, "cells": self.cells}
        write_json(
            folder / CONFIG, {"format_version": FORMAT_VERSION, **asdict(self.model.config), **sizes, "sha256": hashes}
        )
        return hashes[WEIGHTS]


def load_checkpoint(folder: Path, device: torch.device) -> Checkpoint:
    config = read_versioned(folder / CONFIG, FORMAT_VERSION)
    try:
        for name in (WEIGHTS, TOKENIZER):
            if sha256(folder / name) != config["sha256"][name]:
                raise ValueError(name)
        tokenizer = load_tokenizer(folder / TOKENIZER)
        model = Generator(
            vocab_arrays_of(tokenizer), ModelConfig(**{name: config[name] for name in ModelConfig.__annotations__})
        )
        model.load_state_dict(load_file(folder / WEIGHTS))
        cells = {int(cell): float(share) for cell, share in config["cells"].items()}
        return Checkpoint(model.to_device(device).eval(), tokenizer, int(config["patients"]), cells)
    except (FileNotFoundError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The model in {folder} is damaged; restore it from a copy, or start a new run.") from error

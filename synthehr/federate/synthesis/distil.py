"""The coordinator's work: sample every site's generator, and train the Global Generator on all the samples."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from synthehr.errors import InputError
from synthehr.federate.synthesis.summary import check_distinct
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.pack import GLOBAL_SITE, PackLabel, read_label, read_pack, write_pack
from synthehr.generate.sample.events import synthetic_events
from synthehr.generate.settings import DEFAULT_MINUTES, Training
from synthehr.generate.train.corpora import encode_batches
from synthehr.generate.train.model_size import PUBLISHED_CONFIG, config_of_size
from synthehr.generate.train.train_and_calibrate import TrainingData, fit_generator
from synthehr.generate.train.warm_start import resize_embeddings
from synthehr.messages import require_vacant
from synthehr.model.corpus import Corpus, open_corpus, write_corpus
from synthehr.model.device import pick_device
from synthehr.model.generator import Generator
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.shared_vocabulary import tokenizer_id, with_agreed_sex_constraints
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_TUNING = (100, 500)  # more synthetic patients, to choose the checkpoint on: a tenth, within these limits
_MOST_SCALE = 100


def _sampled(sites: Mapping[str, Checkpoint], shared: Tokenizer, scale: float, seed: int, folder: Path) -> Corpus:
    batches = (
        events
        for number, (site, trained) in enumerate(sites.items())
        for events in synthetic_events(trained, max(1, round(scale * trained.patients)), seed + number, site)
    )
    write_corpus(folder, encode_batches(batches, shared), vocab_arrays_of(shared))
    return open_corpus(folder)


def global_generator(
    sites: Mapping[str, Checkpoint],
    shared: Tokenizer,
    minutes: float,
    scratch: Path,
    size: int | str | None = None,
    scale: float = 1.0,
    seed: int = 0,
) -> Checkpoint:
    """Train on `scale` synthetic patients for each real one. With no `size`, start from the largest site's weights."""
    patients, largest = sum(own.patients for own in sites.values()), max(sites.values(), key=lambda own: own.patients)
    shared = with_agreed_sex_constraints(shared, [own.tokenizer for own in sites.values()])
    shared = shared.with_birth(largest.tokenizer.birth)  # summaries of earlier versions did not name it
    train = _sampled(sites, shared, scale, seed, scratch / "train")
    tuning = _sampled(sites, shared, np.clip(patients / 10, *_TUNING) / patients, seed + len(sites), scratch / "tuning")
    torch.manual_seed(seed)
    if size is None:
        model = resize_embeddings(largest, shared)
    else:
        shape = PUBLISHED_CONFIG if size == "published" else config_of_size(int(size))
        model = Generator(vocab_arrays_of(shared), shape).to_device(largest.model.device)
    log.info(f"Training the Global Generator on {len(train):,} synthetic patients, for up to {minutes:g} minutes.")
    material = TrainingData(train, np.arange(len(train)), tuning)
    trained, _, fitted = fit_generator(model, shared, material, minutes, seed, continued=size is None)
    log.info(f"Trained for {fitted.seconds:.0f} s.")
    return replace(trained, patients=patients)


def distil(
    packs: Sequence[str | Path],
    tokenizer: str | Path,
    out: str | Path,
    *,
    train_minutes: float | None = None,
    size: int | str | None = None,
    scale: float = 1.0,
    seed: int = 0,
    device: str = "auto",
) -> Path:
    """Write the Global Generator as a pack. Nothing is read but the packs and the shared tokenizer."""
    minutes = Training(size=size, train_minutes=train_minutes).train_minutes or DEFAULT_MINUTES
    if not 0 < scale <= _MOST_SCALE:
        raise InputError(f"--scale must be a number above 0, and at most {_MOST_SCALE}.")
    if not packs:
        raise InputError("Give at least one site's pack.")
    out, shared, chosen = require_vacant(out, folder=True), load_tokenizer(Path(tokenizer)), pick_device(device)
    labels = sorted(((read_label(Path(path)), Path(path)) for path in packs), key=lambda pair: pair[0].site)
    check_distinct((label.site for label, _ in labels), "packs")
    for label, path in labels:
        if label.site == GLOBAL_SITE:
            raise InputError(f"{path} is a Global Generator; give the sites' own packs.")
        if label.tokenizer != tokenizer_id(shared):
            raise InputError(
                f"The pack of site {label.site} ({path}) was trained with another tokenizer than {tokenizer}; "
                "send the site that file, and have it train again."
            )
    sites = {label.site: read_pack(path, chosen) for label, path in labels}
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".scratch-", dir=out.parent) as scratch:
        trained = global_generator(sites, shared, minutes, Path(scratch), size, scale, seed)
    contributions = [part for label, _ in labels for part in label.contributions]
    write_pack(out, trained, PackLabel(GLOBAL_SITE, tokenizer_id(shared), contributions, {}))
    return out

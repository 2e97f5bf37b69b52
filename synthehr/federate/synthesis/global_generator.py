"""The coordinator's distillation: sample every site's generator, and train the Global Generator on all the samples."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from synthehr.errors import InputError
from synthehr.federate.synthesis.site_summary import require_distinct_sites
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.pack import GLOBAL_SITE, PackLabel, read_label
from synthehr.generate.sample.events import synthetic_events
from synthehr.generate.train.corpora import encode_batches
from synthehr.generate.train.initial_model import continued_generator, new_generator
from synthehr.generate.train.model_size import config_of_size
from synthehr.generate.train.time_cap import TimeCap
from synthehr.generate.train.train_and_calibrate import TrainingData, fit_generator
from synthehr.model.corpus import Corpus, open_corpus, write_corpus
from synthehr.run.shortfall import shortfall_notes
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.shared_vocabulary import tokenizer_id, with_agreed_sex_constraints
from synthehr.timeline.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Further synthetic patients are sampled to choose the checkpoint on: a tenth of the real ones, within these limits.
_MIN_TUNING_PATIENTS = 100
_MAX_TUNING_PATIENTS = 500


def read_site_labels(
    packs: Sequence[str | Path], shared: Tokenizer, tokenizer_file: str | Path
) -> dict[Path, PackLabel]:
    """Return each pack's label by its folder, in the order of the sites' names.

    Refuse a pack that is damaged, a site's second, a Global Generator, or of another tokenizer than `shared`.
    """
    labelled = [(Path(path), read_label(Path(path))) for path in packs]
    labelled.sort(key=lambda pair: pair[1].site)
    require_distinct_sites((label.site for _, label in labelled), "packs")
    for path, label in labelled:
        if label.site == GLOBAL_SITE:
            raise InputError(f"{path} is a Global Generator; give the sites' own packs.")
        if label.tokenizer != tokenizer_id(shared):
            raise InputError(
                f"The pack of site {label.site} ({path}) was trained with another tokenizer than {tokenizer_file}; "
                "send the site that file, and have it train again."
            )
    return dict(labelled)


def _sample_corpus(sites: Mapping[str, Checkpoint], shared: Tokenizer, scale: float, seed: int, folder: Path) -> Corpus:
    """Sample `scale` patients for each real one from every site's generator, and encode them all with `shared`.

    The sites use the seeds from `seed` up, one each.
    """
    batches = (
        events
        for site_seed, (site, checkpoint) in enumerate(sites.items(), start=seed)
        for events in synthetic_events(checkpoint, max(1, round(scale * checkpoint.patients)), site_seed, site)
    )
    write_corpus(folder, encode_batches(batches, shared), vocab_arrays_of(shared))
    return open_corpus(folder)


def train_global_generator(
    sites: Mapping[str, Checkpoint],
    shared: Tokenizer,
    minutes: float | None,
    scratch: Path,
    size: int | str | None = None,
    scale: float = 1.0,
    seed: int = 0,
) -> Checkpoint:
    """Train one generator on samples of the sites' generators, with `scale` synthetic patients for each real one.

    With no `size`, training continues from the largest site's weights; with one, it starts from scratch.
    """
    real_patients = sum(checkpoint.patients for checkpoint in sites.values())
    largest = max(sites.values(), key=lambda checkpoint: checkpoint.patients)
    shared = with_agreed_sex_constraints(shared, [checkpoint.tokenizer for checkpoint in sites.values()])
    shared = shared.with_birth(largest.tokenizer.birth)  # summaries of earlier versions did not name it

    train = _sample_corpus(sites, shared, scale, seed, scratch / "train")
    tuning_patients = np.clip(real_patients / 10, _MIN_TUNING_PATIENTS, _MAX_TUNING_PATIENTS)
    tuning = _sample_corpus(sites, shared, tuning_patients / real_patients, seed + len(sites), scratch / "tuning")

    torch.manual_seed(seed)
    if size is None:
        model = continued_generator(largest, shared, train)
    else:
        model = new_generator(shared, train, config_of_size(size), largest.model.device)
    cap = TimeCap(minutes)
    log.info(f"Training the Global Generator on {len(train):,} synthetic patients, {cap.describe()}.")
    person_of_record = np.arange(len(train))  # every synthetic record is a person of its own
    data = TrainingData(train, person_of_record, tuning)
    fitted = fit_generator(model, shared, data, cap.seconds_to_fit(), seed, continued=size is None)
    log.info(f"Trained for {fitted.result.seconds:.0f} s.")
    for note in shortfall_notes(fitted.result.cut_short_at):
        log.warning(note)
    return replace(fitted.checkpoint, patients=real_patients)

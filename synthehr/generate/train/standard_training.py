"""Train a run's generator: take in the data, fit the tokenizer, encode, fit the model."""

import logging
import shutil
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl
import torch

from synthehr.cohort.read import HELD_OUT, TRAIN
from synthehr.generate.checkpoint import TOKENIZER, Checkpoint
from synthehr.generate.pack import read_pack
from synthehr.generate.prepare.external_inputs import ExternalInputs
from synthehr.generate.prepare.real_data import screen_identifiers
from synthehr.generate.train.corpora import ATTACKED, open_training_data, write_corpora
from synthehr.generate.train.model_size import PUBLISHED_CONFIG, config_of_size, default_dropout, default_size
from synthehr.generate.train.train_and_calibrate import fit_generator
from synthehr.generate.train.warm_start import resize_embeddings
from synthehr.model.corpus import Corpus, open_corpus
from synthehr.model.device import on_rank_zero
from synthehr.model.generator import Generator
from synthehr.model.likelihood import timeline_losses
from synthehr.model.optimise import TrainResult
from synthehr.run.folder import Run
from synthehr.run.manifest import ModelEntry, TrainingEntry
from synthehr.storage import atomic_folder
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.shared_vocabulary import extend_with_site, restrict_to_site
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_ATTACKED_STEPS = 256  # of each patient whose loss the audit gets


def _tokenize(run: Run, entry: TrainingEntry, device: torch.device) -> None:
    """Screen the data, fit or adapt the tokenizer, and encode every split.

    Only real people decide the vocabulary: a synthetic patient's code that it lacks is withheld.
    """
    run.record(screening=screen_identifiers(run))
    options = entry.options
    borrowed = ExternalInputs(run)
    real = run.cohort()
    train = real.split(TRAIN)
    conditions = options.condition_on
    synthetic = borrowed.synthetic_batches(entry.seed, device) if options.synthetic else None
    with atomic_folder(run.training) as work:
        if options.start_from:
            extension = extend_with_site(borrowed.tokenizer(), train, conditions, min_people=options.min_people)
            write_corpora(work, real, extension.tokenizer, extension.own, synthetic)
        elif options.tokenizer:
            tokenizer = restrict_to_site(borrowed.tokenizer(), train, conditions, min_people=options.min_people)
            write_corpora(work, real, tokenizer, synthetic=synthetic)
        else:
            tokenizer = fit_tokenizer(train, run.profile(), conditions, options.bins, min_people=options.min_people)
            write_corpora(work, real, tokenizer, synthetic=synthetic)


def _losses(model: Generator, reference: Generator, corpus: Corpus) -> pl.DataFrame:
    """Return what the audit's attack on the weights needs."""
    chosen = np.sort(np.random.default_rng(0).permutation(len(corpus))[:ATTACKED])
    windows = max(1, _ATTACKED_STEPS // model.config.context)
    (loss, steps), (early, _) = (timeline_losses(scorer, corpus, chosen, windows) for scorer in (model, reference))
    return pl.DataFrame({"subject_id": corpus.records["id"][chosen], "loss": loss, "reference": early, "events": steps})


def _keep(run: Run, trained: Checkpoint, reference: Generator, fitted: TrainResult, **entries: Any) -> None:
    work = run.training
    with atomic_folder(run.model) as folder:
        identity = trained.save(folder)
        losses = (_losses(trained.model, reference, open_corpus(work / name)) for name in (TRAIN, HELD_OUT))
        pl.concat(losses).write_parquet(folder / "losses.parquet")
    run.record(model=ModelEntry(id=identity, **asdict(fitted)), **entries)
    shutil.rmtree(work)


def _adopt(run: Run, device: torch.device) -> None:
    run.record(screening=screen_identifiers(run))
    borrowed = ExternalInputs(run)
    with atomic_folder(run.model) as folder:
        identity = read_pack(borrowed.base, device).save(folder)
    run.record(model=ModelEntry(id=identity), sources=borrowed.sources())


def _first_model(run: Run, entry: TrainingEntry, tokenizer: Tokenizer, steps: int, device: torch.device) -> Generator:
    options = entry.options
    torch.manual_seed(entry.seed)
    if options.start_from:
        return resize_embeddings(read_pack(ExternalInputs(run).base, device), tokenizer)
    size = options.size or entry.size or default_size(steps, options.train_minutes, device)
    on_rank_zero(
        lambda: run.record(training=entry.model_copy(update={"size": size}))
    )  # a resumed run may have another device
    dropout = default_dropout(steps, options.train_minutes, device)
    shape = PUBLISHED_CONFIG if size == "published" else config_of_size(int(size), dropout)
    return Generator(vocab_arrays_of(tokenizer), shape).to_device(device)


def _train(run: Run, entry: TrainingEntry, device: torch.device) -> None:
    work = run.training
    options = entry.options
    on_rank_zero(lambda: None if work.exists() else _tokenize(run, entry, device))
    material = open_training_data(work, run.cohort())
    tokenizer = load_tokenizer(work / TOKENIZER)
    model = _first_model(run, entry, tokenizer, len((material.mixed or material.train).steps), device)
    shape = model.config
    minutes = options.train_minutes
    log.info(f"Training {shape.layers} layers of width {shape.width} on {device.type}, for up to {minutes:g} minutes.")
    kind = {"shared": bool(options.tokenizer), "continued": bool(options.start_from)}
    trained, reference, fitted = fit_generator(model, tokenizer, material, minutes, entry.seed, work=work, **kind)
    on_rank_zero(lambda: _keep(run, trained, reference, fitted, sources=ExternalInputs(run).sources()))
    ending = ", stopping before it memorised patients" if fitted.stopped_early else ""
    log.info(f"Trained for {fitted.seconds:.0f} s{ending}. Loss on tuning patients: {fitted.best_loss:.3f} an event.")

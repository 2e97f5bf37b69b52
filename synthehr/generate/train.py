"""Train a run's generator: take in the data, fit the tokenizer, encode, fit the model."""

import logging
import shutil
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl
import torch

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import HELD_OUT, TRAIN, Cohort, open_cohort
from synthehr.generate.borrowed import Borrowed
from synthehr.generate.carry import carried_over
from synthehr.generate.corpora import ATTACKED, material_in, write_corpora
from synthehr.generate.fitting import fit_generator
from synthehr.generate.pack import read_pack
from synthehr.generate.pretrain import (
    PUBLISHED_SHAPE,
    default_dropout,
    default_size,
    shape_of,
)
from synthehr.generate.private.train import train_privately
from synthehr.generate.settings import Training
from synthehr.generate.settle import settle, work_folder
from synthehr.generate.trained import TOKENIZER, Trained
from synthehr.model.corpus import Corpus, open_corpus
from synthehr.model.device import once
from synthehr.model.fit import Fitted
from synthehr.model.generator import Generator
from synthehr.model.likelihood import timeline_losses
from synthehr.run import Run
from synthehr.storage import whole_folder
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.grammar import lexicon_of
from synthehr.timeline.sharing import extended, restricted
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_ATTACKED_STEPS = 256  # of each patient whose loss the audit gets


def _tokenize(run: Run, real: Cohort, device: torch.device) -> None:
    """Only real people decide the vocabulary: a synthetic patient's code that it lacks is withheld."""
    manifest, borrowed, train = run.manifest(), Borrowed(run), real.split(TRAIN)
    options = manifest["training"]["options"]
    conditions = options["condition_on"]
    synthetic = borrowed.synthetic_batches(manifest["training"]["seed"], device) if "synthetic" in options else None
    with whole_folder(work_folder(run)) as work:
        if "start_from" in options:
            extension = extended(borrowed.tokenizer(), train, conditions)
            write_corpora(work, real, extension.tokenizer, extension.own, synthetic)
        elif "tokenizer" in options:
            write_corpora(work, real, restricted(borrowed.tokenizer(), train, conditions), synthetic=synthetic)
        else:
            tokenizer = fit_tokenizer(train, Profile(**manifest["profile"]), conditions, options["bins"])
            write_corpora(work, real, tokenizer, synthetic=synthetic)


def _losses(model: Generator, reference: Generator, corpus: Corpus) -> pl.DataFrame:
    """Return what the audit's attack on the weights needs."""
    chosen = np.sort(np.random.default_rng(0).permutation(len(corpus))[:ATTACKED])
    windows = max(1, _ATTACKED_STEPS // model.shape.context)
    (loss, steps), (early, _) = (timeline_losses(scorer, corpus, chosen, windows) for scorer in (model, reference))
    return pl.DataFrame({"subject_id": corpus.records["id"][chosen], "loss": loss, "reference": early, "events": steps})


def _keep(run: Run, trained: Trained, reference: Generator, fitted: Fitted, **entries: Any) -> None:
    work = work_folder(run)
    with whole_folder(run.model) as folder:
        identity = trained.save(folder)
        losses = (_losses(trained.model, reference, open_corpus(work / name)) for name in (TRAIN, HELD_OUT))
        pl.concat(losses).write_parquet(folder / "losses.parquet")
    run.record(model={"id": identity, **asdict(fitted)}, **entries)
    shutil.rmtree(work)


def _adopt(run: Run, device: torch.device) -> None:
    borrowed = Borrowed(run)
    with whole_folder(run.model) as folder:
        identity = read_pack(borrowed.base, device).save(folder)
    run.record(model={"id": identity}, sources=borrowed.sources())


def _first_model(run: Run, tokenizer: Tokenizer, steps: int, device: torch.device) -> Generator:
    training = run.manifest()["training"]
    options = training["options"]
    torch.manual_seed(training["seed"])
    if "start_from" in options:
        return carried_over(read_pack(Borrowed(run).base, device), tokenizer)
    size = options.get("size") or training.get("size") or default_size(steps, options["train_minutes"], device)
    once(lambda: run.record(training=training | {"size": size}))  # a resumed run may have another device
    dropout = default_dropout(steps, options["train_minutes"], device)
    shape = PUBLISHED_SHAPE if size == "published" else shape_of(int(size), dropout)
    return Generator(lexicon_of(tokenizer), shape).on(device)


def _train(run: Run, real: Cohort, device: torch.device) -> None:
    work, training = work_folder(run), run.manifest()["training"]
    options = training["options"]
    once(lambda: None if work.exists() else _tokenize(run, real, device))
    material, tokenizer, minutes = material_in(work, real), load_tokenizer(work / TOKENIZER), options["train_minutes"]
    model = _first_model(run, tokenizer, len((material.mixed or material.train).steps), device)
    shape, kind = model.shape, {"shared": "tokenizer" in options, "continued": "start_from" in options}
    log.info(f"Training {shape.layers} layers of width {shape.width} on {device.type}, for up to {minutes:g} minutes.")
    trained, reference, fitted = fit_generator(model, tokenizer, material, minutes, training["seed"], work=work, **kind)
    once(lambda: _keep(run, trained, reference, fitted, sources=Borrowed(run).sources()))
    ending = ", stopping before it memorised patients" if fitted.stopped_early else ""
    log.info(f"Trained for {fitted.seconds:.0f} s{ending}. Loss on tuning patients: {fitted.best_loss:.3f} an event.")


def ensure_model(
    run: Run, training: Training, seed: int, device: torch.device, retrain: bool = False
) -> dict[str, Any]:
    """Train, or finish training, unless the run has its model. Return the manifest."""
    once(lambda: settle(run, training, seed, retrain))
    manifest = run.manifest()
    if manifest["demo"]:
        log.warning("This run uses the built-in simulated hospital, so its output is a demo. Pass --data for your own.")
    if "model" in manifest:
        return manifest
    if work_folder(run).exists():
        log.info("Resuming the unfinished training.")
    options = manifest["training"]["options"]
    if "generator" in options:
        once(lambda: _adopt(run, device))
    elif "epsilon" in options:
        trained, reference, fitted, privacy = train_privately(run, open_cohort(run.real), device)
        _keep(run, trained, reference, fitted, privacy=privacy)
    else:
        _train(run, open_cohort(run.real), device)
    return run.manifest()

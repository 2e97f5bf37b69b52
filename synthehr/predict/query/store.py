"""A run's query model: trained on first use, and kept with the id of the generator that it began as."""

import logging
import math
import shutil
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save

from synthehr.cohort.read import TRAIN, TUNING
from synthehr.errors import InputError
from synthehr.generate.checkpoint import CONFIG, WEIGHTS, Checkpoint
from synthehr.generate.settings import DEFAULT_MINUTES, DEMO_MINUTES
from synthehr.model.corpus import Corpus, open_corpus, write_corpus
from synthehr.predict.query.model import Design, QueryModel
from synthehr.predict.query.pretrain import pretrain
from synthehr.run.folder import Run
from synthehr.storage import atomic_folder, read_versioned, sha256, write_json
from synthehr.timeline.encode import encode

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def corpora(run: Run, trained: Checkpoint, folder: Path) -> tuple[Corpus, Corpus]:
    """Encode the run's train and tuning patients into `folder`, unless they are there."""
    if not folder.exists():
        with atomic_folder(folder) as partial:
            real = run.cohort()
            for name in (TRAIN, TUNING):
                batches = (encode(events, trained.tokenizer) for events in real.split(name).batches())
                write_corpus(partial / name, batches, trained.model.vocab)
    return open_corpus(folder / TRAIN), open_corpus(folder / TUNING)


def _train(run: Run, trained: Checkpoint, folder: Path, minutes: float, seed: int) -> None:
    generator, unfinished = run.manifest().model_id, run.private / "query-training"
    work = unfinished / f"{generator[:16]}-{minutes:g}-{seed}"
    if not work.exists():  # only the same training is resumed
        shutil.rmtree(unfinished, ignore_errors=True)
    log.info(f"Training the query model, for up to {minutes:g} minutes; later queries reuse it.")
    model, fitted = pretrain(trained, *corpora(run, trained, work), minutes, seed, work / "checkpoint.safetensors")
    with atomic_folder(folder) as partial:
        (partial / WEIGHTS).write_bytes(save(model.state_dict()))
        config = {"generator": generator, "train_minutes": minutes, "seed": seed, "fitted": asdict(fitted)}
        config |= {"sha256": sha256(partial / WEIGHTS), "design": asdict(model.design)}
        write_json(partial / CONFIG, {"format_version": FORMAT_VERSION, **config})
    shutil.rmtree(unfinished)
    log.info(f"Trained for {fitted.seconds:.0f} s. Loss on tuning patients: {fitted.best_loss:.4f} a query.")


def ensure_query_model(
    run: Run, trained: Checkpoint, minutes: float | None = None, seed: int = 0, retrain: bool = False
) -> QueryModel:
    """Load the run's query model, training it first if there is none for the present generator."""
    manifest, folder = run.manifest(), run.private / "query"
    if manifest.privacy:
        raise InputError(
            "This run is differentially private, and training a query model on its real data would void that; "
            "use --method futures."
        )
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError("--train-minutes must be above zero.")
    config = read_versioned(folder / CONFIG, FORMAT_VERSION) if folder.exists() and not retrain else {}
    if config.get("generator") != manifest.model_id:
        _train(run, trained, folder, minutes or (DEMO_MINUTES if manifest.demo else DEFAULT_MINUTES), seed)
        config = read_versioned(folder / CONFIG, FORMAT_VERSION)
    try:
        if minutes not in (None, config["train_minutes"]):
            raise InputError(
                f"The query model in {run.path} was trained with --train-minutes {config['train_minutes']:g}; "
                "leave the option out, or add --retrain."
            )
        if sha256(folder / WEIGHTS) != config["sha256"]:
            raise ValueError(WEIGHTS)
        model = QueryModel(trained, Design(**config["design"]))
        model.load_state_dict(load_file(folder / WEIGHTS))
    except (FileNotFoundError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"The query model in {folder} is damaged; train it again with --retrain.") from error
    return model.eval()

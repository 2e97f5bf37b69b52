"""Keep a run's query model in private/query/: train it on first use, and again whenever the generator changes."""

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
from synthehr.generate.settings import DEMO_MINUTES
from synthehr.generate.train.time_cap import TimeCap
from synthehr.model.corpus import Corpus, open_corpus, write_corpus
from synthehr.predict.query.model import QueryModel, QueryModelConfig
from synthehr.predict.query.pretrain import train_query_model
from synthehr.run.folder import Run
from synthehr.run.shortfall import shortfall_notes
from synthehr.storage import atomic_folder, read_versioned, sha256, write_json
from synthehr.timeline.encode import encode

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def ensure_corpora(run: Run, checkpoint: Checkpoint, folder: Path) -> tuple[Corpus, Corpus]:
    """Return the run's train and tuning patients as corpora, encoding them into `folder` unless they are there."""
    if not folder.exists():
        with atomic_folder(folder) as temporary:
            real = run.cohort()
            for split in (TRAIN, TUNING):
                batches = (encode(events, checkpoint.tokenizer) for events in real.split(split).batches())
                write_corpus(temporary / split, batches, checkpoint.model.vocab)
    return open_corpus(folder / TRAIN), open_corpus(folder / TUNING)


def _train_and_save(run: Run, checkpoint: Checkpoint, folder: Path, minutes: float | None, seed: int) -> None:
    """Train a query model into `folder`. An interrupted training resumes if its generator, time and seed are these."""
    generator_id = run.manifest().model_id
    scratch = run.private / "query-training"
    work = scratch / f"{generator_id[:16]}-{minutes or 0:g}-{seed}"
    if not work.exists():
        shutil.rmtree(scratch, ignore_errors=True)

    cap = TimeCap(minutes)
    log.info(f"Training the query model, {cap.describe()}; later queries reuse it.")
    train, tuning = ensure_corpora(run, checkpoint, work)
    resume_file = work / "checkpoint.safetensors"
    model, result = train_query_model(checkpoint, train, tuning, cap.seconds_to_fit(), seed, resume_file)

    with atomic_folder(folder) as temporary:
        (temporary / WEIGHTS).write_bytes(save(model.state_dict()))
        stored = {
            "format_version": FORMAT_VERSION,
            "generator": generator_id,
            "train_minutes": minutes,
            "seed": seed,
            "fitted": asdict(result),
            "sha256": sha256(temporary / WEIGHTS),
            "design": asdict(model.config),
        }
        write_json(temporary / CONFIG, stored)
    shutil.rmtree(scratch)
    log.info(f"Trained for {result.seconds:.0f} s. Loss on tuning patients: {result.best_loss:.4f} a query.")
    for note in shortfall_notes(result.cut_short_at, "query model"):
        log.warning(note)


def _load(run: Run, checkpoint: Checkpoint, folder: Path, minutes: float | None) -> QueryModel:
    """Load the query model in `folder`. Refuse a damaged one, or one trained for other `minutes` than those given."""
    stored = read_versioned(folder / CONFIG, FORMAT_VERSION)
    try:
        if minutes not in (None, stored["train_minutes"]):
            cap = f"--train-minutes {stored['train_minutes']:g}" if stored["train_minutes"] else "no --train-minutes"
            raise InputError(
                f"The query model in {run.path} was trained with {cap}; leave the option out, or add --retrain."
            )
        if sha256(folder / WEIGHTS) != stored["sha256"]:
            raise ValueError(WEIGHTS)
        model = QueryModel(checkpoint, QueryModelConfig(**stored["design"]))
        model.load_state_dict(load_file(folder / WEIGHTS))
        model.cut_short_at = stored["fitted"].get("cut_short_at")
    except (FileNotFoundError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"The query model in {folder} is damaged; train it again with --retrain.") from error
    return model.eval()


def _was_trained_from(folder: Path, generator_id: str) -> bool:
    return folder.exists() and read_versioned(folder / CONFIG, FORMAT_VERSION).get("generator") == generator_id


def ensure_query_model(
    run: Run, checkpoint: Checkpoint, minutes: float | None = None, seed: int = 0, retrain: bool = False
) -> QueryModel:
    """Load the run's query model, training it first if there is none for the present generator."""
    manifest = run.manifest()
    if manifest.privacy:
        raise InputError(
            "This run is differentially private, and training a query model on its real data would void that; "
            "use --method futures."
        )
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError("--train-minutes must be above zero.")
    folder = run.private / "query"
    if retrain or not _was_trained_from(folder, manifest.model_id):
        default_minutes = DEMO_MINUTES if manifest.demo else None
        _train_and_save(run, checkpoint, folder, minutes or default_minutes, seed)
    return _load(run, checkpoint, folder, minutes)

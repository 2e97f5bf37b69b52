"""Train a run's generator without differential privacy."""

import logging

import torch

from synthehr.cohort.read import TRAIN
from synthehr.generate.checkpoint import TOKENIZER
from synthehr.generate.pack import read_pack
from synthehr.generate.prepare.external_inputs import ExternalInputs
from synthehr.generate.prepare.real_data import screen_identifiers
from synthehr.generate.train.corpora import open_training_data, write_corpora
from synthehr.generate.train.initial_model import clustered_vocab, load_vocab, save_clusters
from synthehr.generate.train.model_size import config_of_size, default_dropout, default_size
from synthehr.generate.train.save_model import save_model
from synthehr.generate.train.time_cap import TimeCap
from synthehr.generate.train.train_and_calibrate import fit_generator
from synthehr.generate.train.warm_start import resize_embeddings
from synthehr.model.device import on_rank_zero
from synthehr.model.generator import Generator
from synthehr.run.folder import Run
from synthehr.run.manifest import TrainingEntry
from synthehr.storage import atomic_folder
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.shared_vocabulary import extend_with_site, restrict_to_site
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def train_model(run: Run, entry: TrainingEntry, cap: TimeCap, device: torch.device) -> None:
    """Fit the tokenizer, encode the run's data, train and calibrate a generator, and save it.

    `run.training` holds the work so far, so an interrupted call resumes. Every rank of a distributed job calls this.
    """
    options = entry.options
    on_rank_zero(lambda: None if run.training.exists() else _tokenize(run, entry, device))
    tokenizer = load_tokenizer(run.training / TOKENIZER)
    data = open_training_data(run.training, run.cohort())

    model = _initial_model(run, entry, tokenizer, len(data.all_training.steps), device)
    config = model.config
    log.info(f"Training {config.layers} layers of width {config.width} on {device.type}, {cap.describe()}.")
    fitted = fit_generator(
        model,
        tokenizer,
        data,
        cap.seconds_to_fit(),
        entry.seed,
        shared=bool(options.tokenizer),  # a site takes a shared tokenizer in order to send its weights
        continued=bool(options.start_from),
        work=run.training,
    )

    on_rank_zero(lambda: save_model(run, fitted, sources=ExternalInputs(run).sources()))
    result = fitted.result
    ending = ", stopping before it memorised patients" if result.stopped_early else ""
    log.info(f"Trained for {result.seconds:.0f} s{ending}. Loss on tuning patients: {result.best_loss:.3f} an event.")


def _tokenize(run: Run, entry: TrainingEntry, device: torch.device) -> None:
    """Screen the data for identifiers, and write the tokenizer, the corpora and the clusters into `run.training`.

    Only real people decide the vocabulary. A synthetic patient's code that is not in it is withheld.
    """
    run.record(screening=screen_identifiers(run))
    options = entry.options
    conditions = options.condition_on
    external = ExternalInputs(run)
    real = run.cohort()
    train = real.split(TRAIN)
    synthetic = external.synthetic_batches(entry.seed, device) if options.synthetic else None
    with atomic_folder(run.training) as work:
        if options.start_from:
            extended = extend_with_site(external.tokenizer(), train, conditions, min_people=options.min_people)
            tokenizer = extended.tokenizer
            write_corpora(work, real, tokenizer, extended.withhold_rare, synthetic)
        elif options.tokenizer:
            tokenizer = restrict_to_site(external.tokenizer(), train, conditions, min_people=options.min_people)
            write_corpora(work, real, tokenizer, synthetic=synthetic)
        else:
            tokenizer = fit_tokenizer(train, run.profile(), conditions, options.bins, min_people=options.min_people)
            write_corpora(work, real, tokenizer, synthetic=synthetic)
        start = read_pack(external.base, device) if options.start_from else None
        save_clusters(work, clustered_vocab(tokenizer, open_training_data(work, real).all_training, start))


def _initial_model(
    run: Run, entry: TrainingEntry, tokenizer: Tokenizer, corpus_steps: int, device: torch.device
) -> Generator:
    """Return the model that training starts from: the `--start-from` pack's, or a random one of a suitable size."""
    options = entry.options
    vocab = load_vocab(run.training, tokenizer)
    torch.manual_seed(entry.seed)
    if options.start_from:
        return resize_embeddings(read_pack(ExternalInputs(run).base, device), tokenizer, vocab)
    size = options.size or entry.size or default_size(corpus_steps, options.train_minutes, device)
    # The size is recorded, since a training may resume on another device, whose default differs.
    on_rank_zero(lambda: run.record(training=entry.model_copy(update={"size": size})))
    dropout = default_dropout(corpus_steps, options.train_minutes, device)
    return Generator(vocab, config_of_size(size, dropout)).to_device(device)

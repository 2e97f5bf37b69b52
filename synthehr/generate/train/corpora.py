"""Encode a cohort's splits as corpora in the folder of an unfinished training, and open them again."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.cohort.read import TRAIN, TUNING, Cohort
from synthehr.generate.checkpoint import TOKENIZER
from synthehr.generate.train.train_and_calibrate import TrainingData
from synthehr.model.corpus import Corpus, open_corpus, write_corpus
from synthehr.progress import track
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines

_MIXED = "mixed"  # the corpus of the training split together with synthetic patients

Batches = Iterable[pl.DataFrame]


def encode_batches(batches: Batches, tokenizer: Tokenizer) -> Iterator[Timelines]:
    """Encode each batch of events that is not empty."""
    return (encode(events, tokenizer) for events in batches if events.height)


def write_corpora(
    work: Path,
    real: Cohort,
    tokenizer: Tokenizer,
    filter_real: Callable[[Batches], Batches] = iter,
    synthetic: Batches | None = None,
) -> None:
    """Write the tokenizer and the train and tuning corpora into `work`, and a mixed one for synthetic patients.

    `filter_real` is applied to the real events before encoding. A warm start uses it to withhold the site's rare codes
    and values, which the tokenizer may know from other sites.
    """
    tokenizer.save(work / TOKENIZER)
    vocab = vocab_arrays_of(tokenizer)
    events_done = 0
    with track("Tokenizing", real.split(TRAIN, TUNING).events) as update:
        for name in (TRAIN, TUNING):
            split = real.split(name)
            if not len(split):
                continue
            write_corpus(work / name, encode_batches(filter_real(split.batches()), tokenizer), vocab)
            events_done += split.events
            update(events_done)
    if synthetic is not None:
        mixed = chain(filter_real(real.split(TRAIN).batches()), synthetic)
        write_corpus(work / _MIXED, encode_batches(mixed, tokenizer), vocab)


def open_training_data(work: Path, real: Cohort) -> TrainingData:
    """Open the corpora that `write_corpora` made of `real`."""
    train = open_corpus(work / TRAIN)
    mixed = open_corpus(work / _MIXED) if (work / _MIXED).exists() else None
    return TrainingData(train, person_of_timelines(train, real), open_corpus(work / TUNING), mixed)


def person_of_timelines(corpus: Corpus, real: Cohort) -> np.ndarray:
    """Return the person id of each timeline in a corpus that was encoded from `real`."""
    return real.person_of(corpus.records["id"])

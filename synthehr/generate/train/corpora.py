"""Encode a run's splits into the folder of its training."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.cohort.read import HELD_OUT, SPLITS, TRAIN, TUNING, Cohort
from synthehr.generate.checkpoint import TOKENIZER
from synthehr.generate.train.train_and_calibrate import TrainingData
from synthehr.model.corpus import Corpus, open_corpus, write_corpus
from synthehr.progress import track
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines

ATTACKED = 3_000  # patients of a split whose loss the audit gets
MIXED = "mixed"  # the training split together with synthetic patients

Batches = Iterable[pl.DataFrame]


def encode_batches(batches: Batches, tokenizer: Tokenizer) -> Iterator[Timelines]:
    return (encode(events, tokenizer) for events in batches if events.height)


def write_corpora(
    work: Path,
    real: Cohort,
    tokenizer: Tokenizer,
    own: Callable[[Batches], Batches] = iter,
    synthetic: Batches | None = None,
) -> None:
    """`own` takes from the real events whatever must be withheld although the tokenizer knows it."""
    tokenizer.save(work / TOKENIZER)
    lexicon, done = vocab_arrays_of(tokenizer), 0
    with track("Tokenizing", real.events) as update:
        for name in (name for name in SPLITS if len(real.split(name))):
            cohort = real.split(name).sample(ATTACKED) if name == HELD_OUT else real.split(name)
            write_corpus(work / name, encode_batches(own(cohort.batches()), tokenizer), lexicon)
            update(done := done + cohort.events)
    if synthetic is not None:
        write_corpus(
            work / MIXED, encode_batches(chain(own(real.split(TRAIN).batches()), synthetic), tokenizer), lexicon
        )


def open_training_data(work: Path, real: Cohort) -> TrainingData:
    train, mixed = open_corpus(work / TRAIN), open_corpus(work / MIXED) if (work / MIXED).exists() else None
    return TrainingData(train, person_of_timelines(train, real), open_corpus(work / TUNING), mixed)


def person_of_timelines(corpus: Corpus, real: Cohort) -> np.ndarray:
    """Return the person of each timeline."""
    subjects = pl.DataFrame({"subject_id": corpus.records["id"]})
    return subjects.join(real.subjects, on="subject_id", maintain_order="left")["person"].to_numpy()

"""Make the generator that a training starts from: a random one, or one that continues from a checkpoint."""

from pathlib import Path

import numpy as np
import torch

from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.train.warm_start import inherited_clusters, resize_embeddings
from synthehr.model.corpus import Corpus
from synthehr.model.generator import Generator
from synthehr.model.rare.clusters import choose_clusters
from synthehr.model.transformer import ModelConfig
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.vocab_arrays import VocabArrays

_CLUSTERS_FILE = "clusters.npy"  # in the folder of an unfinished training


def clustered_vocab(tokenizer: Tokenizer, train: Corpus, start: Checkpoint | None = None) -> VocabArrays[np.ndarray]:
    """Return the tokenizer's arrays, with the codes that are rare in `train` in clusters. Those of `start` are kept."""
    vocab = vocab_arrays_of(tokenizer)
    inherited = inherited_clusters(start, tokenizer) if start else None
    return vocab.clustered(choose_clusters(vocab, train.code_counts(vocab.codes), inherited))


def save_clusters(work: Path, vocab: VocabArrays[np.ndarray]) -> None:
    np.save(work / _CLUSTERS_FILE, vocab.clusters.of_code)


def load_vocab(work: Path, tokenizer: Tokenizer) -> VocabArrays[np.ndarray]:
    """Return the tokenizer's arrays with the clusters in `work`. A training begun in format 1 has none."""
    path = work / _CLUSTERS_FILE
    return vocab_arrays_of(tokenizer).clustered(np.load(path) if path.exists() else None)


def new_generator(tokenizer: Tokenizer, train: Corpus, config: ModelConfig, device: torch.device) -> Generator:
    return Generator(clustered_vocab(tokenizer, train), config).to_device(device)


def continued_generator(start: Checkpoint, tokenizer: Tokenizer, train: Corpus) -> Generator:
    return resize_embeddings(start, tokenizer, clustered_vocab(tokenizer, train, start))

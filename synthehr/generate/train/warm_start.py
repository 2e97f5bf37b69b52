"""Warm-start a generator for a new vocabulary from one that was trained on another."""

import numpy as np
import torch

from synthehr.generate.checkpoint import Checkpoint
from synthehr.model.embedding import sum_over_ancestors
from synthehr.model.generator import Generator
from synthehr.model.rare.clusters import NEW
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.vocab_arrays import VocabArrays

# The parameters whose rows depend on the vocabulary.
_BY_CLUSTER = (
    "embedding.code",
    "embedding.score_vector",
    "embedding.summary",
    "code_head.code",
    "code_head.recency",
    "code_head.length_stage_bias",
    "value_head.code",
)
_BY_CODE = ("embedding.short_vectors.own", "rare_head.member_bias", "rare_head.repeat_bias")
# These are numbered anew, so they start from zero, and the old ones are added to the rows of the clusters and codes.
_BY_ANCESTOR = ("embedding.part", "code_head.part", "embedding.short_vectors.parent", "embedding.short_vectors.cluster")


def _shared_codes(new: Tokenizer, old: Tokenizer) -> np.ndarray:
    """Return [2, codes]: the new and the old id of every code that both tokenizers have."""
    return np.array([(code, old.index[key]) for key, code in new.index.items() if key in old.index]).T


def inherited_clusters(checkpoint: Checkpoint, tokenizer: Tokenizer) -> np.ndarray:
    """Return each of the tokenizer's codes' cluster in the checkpoint's model, or NEW for a code that it lacks."""
    new_codes, old_codes = _shared_codes(tokenizer, checkpoint.tokenizer)
    labels = np.full(len(tokenizer.entries), NEW)
    labels[new_codes] = checkpoint.model.vocab.clusters.of_code[old_codes]
    return labels


def _with_ancestors_folded_in(model: Generator) -> dict[str, torch.Tensor]:
    """Return the model's parameters by name, with those of _BY_ANCESTOR added to the rows that they belong to."""
    vocab = model.vocab_tensors
    parameters: dict[str, torch.Tensor] = dict(model.named_parameters())
    for module in ("embedding", "code_head"):
        of_ancestors = sum_over_ancestors(parameters[f"{module}.part"], vocab)
        parameters[f"{module}.code"] = parameters[f"{module}.code"] + of_ancestors
    if model.embedding.short_vectors:
        every_code = torch.arange(vocab.codes, device=model.device)
        parameters["embedding.short_vectors.own"] = model.embedding.short_vectors(every_code, vocab)
    return parameters


@torch.no_grad()
def resize_embeddings(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab: VocabArrays[np.ndarray]) -> Generator:
    """Return a generator for `tokenizer` that treats the codes of both vocabularies as the checkpoint's model does.

    `vocab` is the tokenizer's, with clusters that were chosen from the `inherited_clusters`. Both tokenizers must have
    the same gaps. New codes keep their initial weights, and calibration starts from zero.
    """
    old = checkpoint.model
    new = Generator(vocab, old.config).to_device(old.device)
    new_codes, old_codes = _shared_codes(tokenizer, checkpoint.tokenizer)
    old_parameters = _with_ancestors_folded_in(old)
    for name, parameter in new.named_parameters():
        if name not in old_parameters:  # only the new model has rare codes
            continue
        if name in _BY_ANCESTOR:
            parameter.zero_()
        elif name in _BY_CLUSTER:
            parameter[vocab.clusters.of_code[new_codes]] = old_parameters[name][old.vocab.clusters.of_code[old_codes]]
        elif name in _BY_CODE:
            parameter[new_codes] = old_parameters[name][old_codes]
        else:
            parameter.copy_(old_parameters[name])
    if new.embedding.short_vectors and not old.embedding.short_vectors:
        new.embedding.short_vectors.to_width.weight.zero_()  # or the old codes' embeddings would change
    return new

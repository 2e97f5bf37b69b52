"""Warm-start a generator for a new vocabulary from one that was trained on another."""

from dataclasses import replace

import torch

from synthehr.generate.checkpoint import Checkpoint
from synthehr.model.embedding import sum_over_ancestors
from synthehr.model.generator import Generator
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Entry, Tokenizer

# The embedding and the code head each have these two weights. A code's vector is its row of the first plus its
# ancestors' rows of the second.
_CODE_VECTORS = "code"
_ANCESTOR_VECTORS = "part"


def _per_code_parameters(model: Generator, tokenizer: Tokenizer) -> set[str]:
    """Return the names of the parameters with a row for each code: those that grow if the vocabulary gains a code."""
    one_more_code = replace(tokenizer, entries=[*tokenizer.entries, Entry("event")])
    larger = Generator(vocab_arrays_of(one_more_code), model.config)
    return {name for name, weight in larger.named_parameters() if len(weight) != len(model.get_parameter(name))}


def _common_codes(new: Tokenizer, old: Tokenizer, device: torch.device) -> torch.Tensor:
    """Return [2, codes]: the new and the old id of every code that both tokenizers have."""
    pairs = [(code, old.index[key]) for key, code in new.index.items() if key in old.index]
    return torch.tensor(pairs, device=device).T


def _with_ancestors_folded_in(model: Generator, name: str) -> torch.Tensor:
    """Return a per-code parameter. If its module has vectors for ancestors, each code's row has its own added."""
    parameters = dict(model.named_parameters())
    module, _, attribute = name.rpartition(".")
    ancestor_vectors = parameters.get(f"{module}.{_ANCESTOR_VECTORS}")
    if attribute != _CODE_VECTORS or ancestor_vectors is None:
        return parameters[name]
    return parameters[name] + sum_over_ancestors(ancestor_vectors, model.vocab_tensors)


@torch.no_grad()
def resize_embeddings(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Generator:
    """Return a generator for `tokenizer` that treats the codes of both vocabularies as the checkpoint's model does.

    Both tokenizers must have the same gaps. New codes keep their initial weights, and calibration starts from zero.
    """
    old = checkpoint.model
    new = Generator(vocab_arrays_of(tokenizer), old.config).to_device(old.device)
    new_codes, old_codes = _common_codes(tokenizer, checkpoint.tokenizer, old.device)
    per_code = _per_code_parameters(new, tokenizer)
    for name, parameter in new.named_parameters():
        if name.rpartition(".")[-1] == _ANCESTOR_VECTORS:
            parameter.zero_()  # the ancestors are numbered anew, so their vectors move into the codes' rows
        elif name in per_code:
            parameter[new_codes] = _with_ancestors_folded_in(old, name)[old_codes]
        else:
            parameter.copy_(old.get_parameter(name))
    return new

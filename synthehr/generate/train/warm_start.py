"""Carry a generator's weights over to another vocabulary."""

from dataclasses import replace

import torch

from synthehr.generate.checkpoint import Checkpoint
from synthehr.model.generator import Generator
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Entry, Tokenizer


def _tables_by_code(model: Generator, tokenizer: Tokenizer) -> set[str]:
    """Name the weights that have a row for each code: those that one more code would lengthen."""
    longer = Generator(vocab_arrays_of(replace(tokenizer, entries=[*tokenizer.entries, Entry("event")])), model.config)
    return {name for name, weight in longer.named_parameters() if len(weight) != len(model.get_parameter(name))}


@torch.no_grad()
def resize_embeddings(trained: Checkpoint, tokenizer: Tokenizer) -> Generator:
    """Return a model for another vocabulary with the same gaps, which treats the codes of both as `trained` does."""
    old = trained.model
    new = Generator(vocab_arrays_of(tokenizer), old.config).to_device(old.device)
    shared = [
        (code, trained.tokenizer.index[key]) for key, code in tokenizer.index.items() if key in trained.tokenizer.index
    ]
    to, source = torch.tensor(shared, device=old.device).T
    weights, by_code = dict(old.named_parameters()), _tables_by_code(new, tokenizer)
    for name, parameter in new.named_parameters():
        module, _, own = name.rpartition(".")
        weight = weights[name].data
        if own == "part":  # the ancestors are numbered anew, so their vectors are folded into the codes'
            parameter.zero_()
        elif name not in by_code:
            parameter.copy_(weight)
        else:
            if own == "code" and f"{module}.part" in weights:
                parts = old.vocab_tensors.ancestors
                weight = weight + (weights[f"{module}.part"][parts] * (parts[..., None] > 0)).sum(1)
            parameter[to] = weight[source]
    return new

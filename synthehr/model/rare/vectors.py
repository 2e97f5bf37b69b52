"""Short vectors that tell apart the codes of one cluster, as in adaptive input embeddings (Baevski and Auli, 2019)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.model.transformer import linear
from synthehr.timeline.vocab_arrays import VocabArrays

RANK = 32  # the length of a short vector. Every update and every draw of a rare code takes longer with more.


class ShortVectors(nn.Module):
    """A code's short vector is the sum of its own, its parent's and its cluster's. Input and output share it."""

    parent_of_code: Tensor  # [codes] the nearest of its ancestors, or 0

    def __init__(self, vocab: VocabArrays, width: int) -> None:
        super().__init__()
        depth = (vocab.ancestors > 0).sum(1)
        nearest_ancestor = vocab.ancestors[np.arange(vocab.codes), depth - 1]
        parents, parent_of_code = np.unique(nearest_ancestor, return_inverse=True)
        self.register_buffer("parent_of_code", torch.as_tensor(parent_of_code), persistent=False)

        self.own = nn.Parameter(torch.randn(vocab.codes, RANK) * 0.05)
        self.parent = nn.Parameter(torch.randn(len(parents), RANK) * 0.5)
        self.cluster = nn.Parameter(torch.randn(vocab.clusters.count, RANK) * 0.2)
        self.to_width = linear(RANK, width)

    def forward(self, code: Tensor, vocab: VocabArrays[Tensor]) -> Tensor:
        """Return [..., RANK] for each `code` [...]."""
        return (
            F.embedding(code, self.own)
            + F.embedding(self.parent_of_code[code], self.parent)
            + F.embedding(vocab.clusters.of_code[code], self.cluster)
        )

"""The classifier: an LSTM or a transformer over a history's spans, beside a linear path from its summary."""

import numpy as np
import torch
from torch import Tensor, nn

from synthehr.federate.outcome.examples import SPANS, FeatureLayout, OutcomeExamples
from synthehr.model.generator import Generator
from synthehr.model.transformer import ModelConfig, Transformer, linear, norm, zero_init

SHAPE = ModelConfig(layers=1, width=24, heads=2, context=SPANS)
SUMMARY_NORM = 9.0  # a longer summary is scaled down, so that one learning rate is stable on any vocabulary
_NUMBERS_AT_ONCE = 4_000_000
_BASE_PACE = 3.0  # the base rate has furthest to go from zero, so it learns faster


def rows_at_once(numbers_each: int) -> int:
    """Return how many rows have a dense form that is small, whatever the vocabulary."""
    return max(1, _NUMBERS_AT_ONCE // numbers_each)


def in_chunks(rows: np.ndarray, numbers_each: int) -> list[np.ndarray]:
    size = rows_at_once(numbers_each)
    return [rows[first : first + size] for first in range(0, len(rows), size)]


class Lstm(nn.Module):
    """Written out, because torch.func cannot take per-patient gradients through the fused nn.LSTM."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read, self.recur = nn.Linear(width, 4 * width), linear(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = cell = torch.zeros_like(x[:, 0])
        for step in self.read(x).unbind(1):
            write, forget, new, show = (step + self.recur(hidden)).chunk(4, -1)
            cell = (forget + 1).sigmoid() * cell + write.sigmoid() * new.tanh()
            hidden = show.sigmoid() * cell.tanh()
        return hidden


class Attention(Transformer):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        position = torch.arange(SPANS).expand(len(x), -1)
        return super().forward(x, self.causal_bias(position))[0].mean(1)


class OutcomeClassifier(nn.Module):
    def __init__(self, columns: FeatureLayout, network: str, shape: ModelConfig) -> None:
        super().__init__()
        self.columns = columns
        self.centre = nn.Parameter(torch.zeros(columns.summary), requires_grad=False)  # the mean summary; round 0
        self.direct = zero_init(linear(columns.summary, 1))
        self.embed = linear(columns.span, shape.width)
        self.sequence = Lstm(shape.width) if network == "lstm" else Attention(shape)
        self.head = zero_init(linear(shape.width, 1))
        self.base = nn.Parameter(torch.zeros(1))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outcome's logit for each row of `pooled`."""
        summary, spans = inputs.split([self.columns.summary, SPANS * self.columns.span], -1)
        summary = summary - self.centre
        summary = summary / (summary.norm(dim=-1, keepdim=True) / SUMMARY_NORM).clamp(min=1)
        state = self.sequence(norm(self.embed(spans.unflatten(-1, (SPANS, -1)))))
        return (self.direct(summary) + self.head(state) + _BASE_PACE * self.base)[:, 0]

    def weights(self) -> np.ndarray:
        """Return a copy of every parameter as one vector, which is how they travel."""
        return nn.utils.parameters_to_vector(self.parameters()).detach().numpy()

    def with_weights(self, weights: np.ndarray) -> "OutcomeClassifier":
        nn.utils.vector_to_parameters(torch.tensor(weights, dtype=torch.float32), self.parameters())
        return self

    @torch.no_grad()
    def logits(self, examples: OutcomeExamples) -> np.ndarray:
        parts = in_chunks(np.arange(len(examples)), self.columns.total)
        return np.concatenate([np.empty(0), *(self(examples.inputs(rows)).numpy() for rows in parts)])

    @torch.no_grad()
    def start_from(self, generator: Generator) -> None:
        """Take over a generator's transformer, and its vectors for codes and their values."""
        self.sequence.load_state_dict(generator.transformer.state_dict())
        codes, levels = (
            generator.embedding.codes(generator.vocab_tensors),
            generator.embedding.score_vector[self.columns.valued],
        )
        self.embed.weight[:, :-1] = torch.cat([codes, levels]).T

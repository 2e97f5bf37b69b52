"""The outcome classifier: an LSTM or a transformer over a history's spans, beside a linear path from its summary.

The names of the modules' attributes are the keys of a saved model's tensors, and their order is the order of the flat
weight vector that travels between the sites and the coordinator.
"""

import numpy as np
import torch
from torch import Tensor, nn

from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.features import SPANS, FeatureLayout
from synthehr.model.generator import Generator
from synthehr.model.transformer import ModelConfig, Transformer, linear, norm, zero_init

DEFAULT_MODEL_CONFIG = ModelConfig(layers=1, width=24, heads=2, context=SPANS)
MAX_SUMMARY_NORM = 9.0  # a longer summary is scaled down, so that one learning rate is stable on any vocabulary
_FLOATS_PER_CHUNK = 4_000_000  # more is faster, and needs more memory
_BIAS_GAIN = 3.0  # the base rate's logit has furthest to go from zero, so the bias is scaled up to learn faster


def rows_per_chunk(floats_per_row: int) -> int:
    """Return how many dense rows of this size to hold in memory at once."""
    return max(1, _FLOATS_PER_CHUNK // floats_per_row)


def split_into_chunks(rows: np.ndarray, floats_per_row: int) -> list[np.ndarray]:
    size = rows_per_chunk(floats_per_row)
    return [rows[first : first + size] for first in range(0, len(rows), size)]


class SpanLstm(nn.Module):
    """A one-layer LSTM with a forget bias of 1.

    It is written out because torch.func cannot take per-example gradients through the fused nn.LSTM.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Linear(width, 4 * width)  # from the input to the four gates
        self.recur = linear(width, 4 * width)  # from the hidden state to the four gates

    def forward(self, spans: Tensor) -> Tensor:
        """Map [batch, spans, width] to the last hidden state, [batch, width]."""
        hidden = cell = torch.zeros_like(spans[:, 0])
        for from_input in self.read(spans).unbind(1):
            input_gate, forget_gate, candidate, output_gate = (from_input + self.recur(hidden)).chunk(4, -1)
            cell = (forget_gate + 1).sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
        return hidden


class SpanTransformer(Transformer):
    """The generator's causal transformer, with its outputs averaged over the spans."""

    def forward(self, spans: Tensor) -> Tensor:  # type: ignore[override]
        """Map [batch, spans, width] to [batch, width]."""
        position = torch.arange(SPANS).expand(len(spans), -1)
        hidden = super().forward(spans, self.causal_bias(position))[0]
        return hidden.mean(1)


class OutcomeClassifier(nn.Module):
    """Predicts a yes-or-no outcome from a row of `pool_timelines`. Untrained, it gives every row a logit of 0."""

    def __init__(self, layout: FeatureLayout, network: str, config: ModelConfig) -> None:
        super().__init__()
        self.layout = layout
        # The mean summary. Round 0 sets it, and it is a parameter only so that it travels with the weights.
        self.centre = nn.Parameter(torch.zeros(layout.summary_width), requires_grad=False)
        self.direct = zero_init(linear(layout.summary_width, 1))  # from the summary to the logit
        self.embed = linear(layout.span_width, config.width)
        self.sequence = SpanLstm(config.width) if network == "lstm" else SpanTransformer(config)
        self.head = zero_init(linear(config.width, 1))  # from the sequence model to the logit
        self.base = nn.Parameter(torch.zeros(1))  # the logit's bias

    def forward(self, features: Tensor) -> Tensor:
        """Map [batch, layout.width] to the outcome's logits, [batch]."""
        summary, spans = features.split([self.layout.summary_width, SPANS * self.layout.span_width], -1)
        summary = summary - self.centre
        excess = (summary.norm(dim=-1, keepdim=True) / MAX_SUMMARY_NORM).clamp(min=1)
        summary = summary / excess
        spans = spans.unflatten(-1, (SPANS, -1))  # [batch, SPANS, span_width]
        state = self.sequence(norm(self.embed(spans)))
        logits = self.direct(summary) + self.head(state) + _BIAS_GAIN * self.base
        return logits[:, 0]

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def weights(self) -> np.ndarray:
        """Return a copy of all the parameters as one flat vector, which is how they travel."""
        return nn.utils.parameters_to_vector(self.parameters()).detach().numpy()

    def set_weights(self, weights: np.ndarray) -> None:
        """Overwrite all the parameters from a flat vector."""
        nn.utils.vector_to_parameters(torch.tensor(weights, dtype=torch.float32), self.parameters())

    @torch.no_grad()
    def logits(self, examples: OutcomeExamples) -> np.ndarray:
        """Return the logit of every example, in float64."""
        chunks = split_into_chunks(np.arange(len(examples)), self.layout.width)
        logits = [self(examples.dense_features(rows)).numpy() for rows in chunks]
        return np.concatenate([np.empty(0), *logits])

    @torch.no_grad()
    def warm_start(self, generator: Generator) -> None:
        """Copy a generator's transformer, and its embeddings of codes and of their values."""
        self.sequence.load_state_dict(generator.transformer.state_dict())
        vocab = generator.vocab_tensors
        code_vectors = generator.embedding.code_vectors(torch.arange(vocab.codes), vocab)
        value_vectors = generator.embedding.score_vector[vocab.clusters.of_code[self.layout.valued_codes]]
        # A span's last feature is its time, which has no counterpart in the generator.
        self.embed.weight[:, :-1] = torch.cat([code_vectors, value_vectors]).T

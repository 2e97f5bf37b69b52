"""The loss that a private generator learns from.

Noise drowns the gradient of a token that comes once in hundreds of steps, yet such tokens end a record and tell its
outcome. So a model starts from noisy rates of its tokens, and the rarer ones count for more.
"""

import numpy as np
import torch
from torch import Tensor, nn

from synthehr.generate.train.dp.noisy_statistics import TokenRates
from synthehr.model.device import mixed_precision
from synthehr.model.generator import Generator
from synthehr.model.heads import BANNED, is_banned
from synthehr.model.windows import Windows
from synthehr.timeline.clock import PERIODS
from synthehr.timeline.vocab_arrays import END, SAME_INSTANT, VocabArrays

_MOST_WEIGHT = 25.0
_GAP_WEIGHT, _VALUE_WEIGHT, _OUTCOME_WEIGHT = 2.0, 0.3, 60.0  # beside a code's 1


def _gap_weights(shares: np.ndarray, lexicon: VocabArrays[np.ndarray]) -> np.ndarray:
    """A gap is as rare as all gaps of at least its length are together."""
    seconds = np.median(lexicon.gap_units, axis=1) * np.array(PERIODS)[lexicon.gap_resolution]
    timed = np.arange(lexicon.gaps) > END
    rarity = np.where(timed, (seconds >= seconds[:, None]) @ (shares * timed), shares)
    rarity[SAME_INSTANT] = waits = 1 - shares[SAME_INSTANT]
    return np.sqrt(waits / rarity)


def _weighted(logits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Score by the sum of w(p - y log p) over tokens. Like cross-entropy, this is least at the true probabilities."""
    log_p = logits.log_softmax(-1)
    own = log_p.gather(-1, target[..., None])[..., 0]
    return torch.where(is_banned(logits, target), 0, log_p.exp() @ weights - weights[target] * own)


class PersonLoss(nn.Module):
    def __init__(self, model: Generator, rates: TokenRates, discharges: np.ndarray) -> None:
        """This sets the untrained model's first guess to the rates."""
        super().__init__()
        gaps, codes = np.array(rates.gap), np.array(rates.code)
        gap, code = gaps[0], codes[0]

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, dtype=torch.float32, device=model.device)

        self.model, self.discharges = model.requires_grad_(), torch.as_tensor(discharges, device=model.device)
        self.gap_weights = _GAP_WEIGHT * tensor(_gap_weights(gap, model.vocab)).clamp(max=_MOST_WEIGHT)
        self.code_weights = tensor(np.sqrt(code.max() / code)).clamp(max=_MOST_WEIGHT)
        model.gap_head.length_stage_bias.data += tensor(np.log(gaps / gap.max()))
        model.code_head.length_stage_bias.data += tensor(np.log(codes / code.max())).T

    def forward(self, windows: Windows, weights: Tensor) -> Tensor:
        """Return the loss of one person's windows, each with its weight."""
        with mixed_precision(self.model.device):
            forecast = self.model.forecast(windows)
        gap, code, bin, repeat, scored = (
            tensor[:, 2:]
            for tensor in (windows.gap, windows.step_state.code, windows.bin, windows.repeat, windows.scored)
        )
        value = -forecast.value.log_probability(bin, repeat, self.model.vocab_tensors)
        value = torch.where(forecast.value.is_banned(bin, repeat), 0, value)
        event = _weighted(forecast.code, code, self.code_weights)
        event = event + _VALUE_WEIGHT * self.code_weights[code] * value
        steps = _weighted(forecast.gap, gap, self.gap_weights) + torch.where(gap != END, event, 0)
        # Given that a patient is discharged, where to? That is the outcome most often asked about.
        which = _weighted(torch.where(self.discharges, forecast.code, BANNED), code, _OUTCOME_WEIGHT * self.discharges)
        return torch.where(scored, steps * weights[:, None] + which * self.discharges[code], 0).sum()

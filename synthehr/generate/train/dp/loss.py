"""The loss that DP-SGD minimises.

Noise drowns the gradient of a token that comes once in hundreds of steps, yet such tokens end a record and tell its
outcome. So the model starts from the noisy rates of its tokens, and rarer tokens get more weight.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.generate.train.dp.noisy_statistics import TokenRates
from synthehr.model.device import mixed_precision
from synthehr.model.generator import Generator
from synthehr.model.heads import BANNED, is_banned
from synthehr.model.windows import TARGETS, Windows
from synthehr.timeline.clock import PERIODS
from synthehr.timeline.vocab_arrays import END, SAME_INSTANT, VocabArrays

# Each person's gradient is clipped as a whole, so more weight on one part leaves less signal for the others.
_MAX_RARITY_WEIGHT = 25.0  # of a rare token, beside 1 for the commonest
_GAP_WEIGHT = 2.0  # this and the next three are beside 1 for a code
_REPEAT_WEIGHT = 1.0  # for pointing at a rare code, which all rare codes teach together
_VALUE_WEIGHT = 0.3
_DISCHARGE_WEIGHT = 60.0  # for the kind of discharge, the outcome most often asked about


def _gap_rarity_weights(shares: np.ndarray, vocab: VocabArrays[np.ndarray]) -> np.ndarray:
    """Return a weight for each gap, 1 / sqrt(its frequency), given each gap's share of the steps.

    A timed gap's frequency is that of all gaps at least as long, so that only long waits count as rare, however fine
    the bins. Frequencies are taken among the gaps other than SAME_INSTANT, whose weight is 1.
    """
    seconds = np.median(vocab.gap_units, axis=1) * np.array(PERIODS)[vocab.gap_resolution]
    is_timed = np.arange(vocab.gaps) > END
    at_least_as_long = seconds >= seconds[:, None]  # [gap, other gap]
    frequency = np.where(is_timed, at_least_as_long @ (shares * is_timed), shares)
    share_ending_instant = 1 - shares[SAME_INSTANT]
    frequency[SAME_INSTANT] = share_ending_instant
    return np.sqrt(share_ending_instant / frequency)


def _weighted_log_loss(logits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Return the sum over tokens of w (p - y log p), where y is 1 for the target; 0 if the grammar bans the target.

    Weighting plain cross-entropy would inflate the probabilities of heavy tokens. This is a proper scoring rule: for
    any weights it is least at the true probabilities. `logits` is [..., tokens], and `weights` is [tokens].
    """
    log_p = logits.log_softmax(-1)
    target_log_p = log_p.gather(-1, target[..., None])[..., 0]
    loss = log_p.exp() @ weights - weights[target] * target_log_p
    return torch.where(is_banned(logits, target), 0, loss)


class PersonLoss(nn.Module):
    """One person's loss under `model`, as a module, so that `torch.func` can differentiate it for each person.

    Building it changes the untrained `model`: its length-stage biases are set to the logarithms of `rates`, and
    become trainable. `is_discharge` marks the codes that end a hospital stay.
    """

    def __init__(self, model: Generator, rates: TokenRates, is_discharge: np.ndarray) -> None:
        super().__init__()

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, dtype=torch.float32, device=model.device)

        self.model = model.requires_grad_()
        self.is_discharge = torch.as_tensor(is_discharge[model.vocab.clusters.last_code], device=model.device)

        gap_rates = np.array(rates.gap)  # [stages, gaps]; row 0 is for whole records
        code_rates = rates.by_cluster(model.vocab)
        top_gap_rate = gap_rates[0].max()
        top_code_rate = code_rates[0].max()
        gap_rarity = tensor(_gap_rarity_weights(gap_rates[0], model.vocab))
        code_rarity = tensor(np.sqrt(top_code_rate / code_rates[0]))
        self.gap_weights = _GAP_WEIGHT * gap_rarity.clamp(max=_MAX_RARITY_WEIGHT)
        self.code_weights = code_rarity.clamp(max=_MAX_RARITY_WEIGHT)

        model.gap_head.length_stage_bias.data += tensor(np.log(gap_rates / top_gap_rate))
        model.code_head.length_stage_bias.data += tensor(np.log(code_rates / top_code_rate)).T

    def forward(self, windows: Windows, window_weights: Tensor) -> Tensor:
        """Return the total loss of one person's [windows, steps]."""
        with mixed_precision(self.model.device):
            forecast = self.model.forecast(windows)
        gap = windows.gap[:, TARGETS]
        slot = forecast.code.slot
        logits = forecast.code.logits
        cluster = self.model.vocab_tensors.clusters.of_code[windows.step_state.code[:, TARGETS]]
        value_bin = windows.bin[:, TARGETS]
        repeat = windows.repeat[:, TARGETS]
        scored = windows.scored[:, TARGETS]

        value_loss = -forecast.value.log_probability(value_bin, repeat, self.model.vocab_tensors)
        value_loss = torch.where(forecast.value.is_banned(value_bin, repeat), 0, value_loss)
        memory_slots = logits.shape[-1] - len(self.code_weights)
        slot_loss = _weighted_log_loss(logits, slot, F.pad(self.code_weights, (0, memory_slots), value=_REPEAT_WEIGHT))
        member_loss = torch.where(forecast.code.is_banned, 0, forecast.code.member_loss)
        event_loss = slot_loss + member_loss + _VALUE_WEIGHT * self.code_weights[cluster] * value_loss
        gap_loss = _weighted_log_loss(forecast.gap, gap, self.gap_weights)
        step_loss = gap_loss + torch.where(gap != END, event_loss, 0)

        # At a discharge, the choice among the kinds of discharge is scored again by itself, with no window weight.
        discharge_logits = torch.where(self.is_discharge, logits[..., : len(self.is_discharge)], BANNED)
        discharge_loss = _weighted_log_loss(discharge_logits, cluster, _DISCHARGE_WEIGHT * self.is_discharge)
        total = step_loss * window_weights[:, None] + discharge_loss * self.is_discharge[cluster]
        return torch.where(scored, total, 0).sum()

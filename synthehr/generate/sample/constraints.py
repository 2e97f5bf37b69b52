"""What the sampler adds to the model's logits so that a timeline obeys the grammar, and ends near its stated length.

The header's length token is the one thing that decides a timeline's length. The model reads it, and mostly obeys. The
length bias makes up for the rest, and is 0 at any length that a real record with that token can have.

Past that range it favours closing any open stay, the events that the header still promises, and then the end. It grows
with every step, so a timeline ends at the first point where an end is at all plausible.

Before that range it holds back only the end of a stay within a record's one hospital stay. Holding back the end itself
would add events after a window of observation.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from synthehr.model.embedding import current_age
from synthehr.model.generator import Generator
from synthehr.model.heads import BANNED
from synthehr.model.windows import StepState
from synthehr.timeline.vocab_arrays import AGE_BIT, END, ENDING_BIT, LENGTH_BASE, SAME_INSTANT, SEX_BIT

SLACK_STEPS = 16  # added to a timeline's steps and to its stated length before they are compared
_LOG_TOLERANCE = math.log(LENGTH_BASE) / 2  # a real record may be so much longer or shorter than its token states
_BIAS_SLOPE = 30  # logits for each further factor of e, which makes about 8 at 1.5 times the stated length
_LOWEST_BIAS = -3  # a stronger one would rule out transfers between units


class Constraints:
    """The grammar's rules about state, for a batch. Without `grammar`, it bans nothing, and keeps the length bias."""

    def __init__(self, model: Generator, grammar: bool) -> None:
        vocab = model.vocab
        self.follow_from = model.vocab_tensors.follow_from
        self.end_banned_by = vocab.end_banned_by if grammar else 0
        self.wait_banned_by = vocab.wait_banned_by if grammar else 0
        code_banned_by = vocab.banned_by if grammar else np.zeros_like(vocab.banned_by)
        code_settles = vocab.lowers | (vocab.clears & self.end_banned_by)  # the bits of open stays and promises

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=model.device)

        # Few codes differ in those bits, so codes with the same ones form a class that is tested once.
        traits = np.column_stack([code_banned_by, code_settles])
        classes, class_of_code = np.unique(traits, axis=0, return_inverse=True)
        last_code_of_class = np.zeros(len(classes), np.int64)
        np.maximum.at(last_code_of_class, class_of_code, np.arange(vocab.codes))
        self.class_banned_by, self.class_settles = tensor(classes.T.copy())
        closes_stay = (self.class_settles & ((1 << SEX_BIT) - 1)) != 0
        self.class_closes_inner_stay = closes_stay & ((self.class_settles >> ENDING_BIT) == 0)
        self.class_of_code = tensor(class_of_code)
        self.last_code_of_class = tensor(last_code_of_class)

    def code_bias(self, now: StepState, arrival: Tensor) -> Tensor:
        """Return [rows, classes]: what to add to the logit of each class's codes, for a step at the clock `arrival`."""
        bias = _length_bias(now)[:, None]
        is_one_stay = ((now.state & self.end_banned_by) >> ENDING_BIT) != 0  # only then is a discharge promised
        held_back = self.class_closes_inner_stay & is_one_stay[:, None]
        is_biased = torch.where(bias < 0, held_back, self._settles_a_debt(now))
        return torch.where(self._permitted(now, arrival), bias * is_biased, BANNED)

    def constrain_gaps(self, logits: Tensor, now: StepState) -> Tensor:
        """Add the bans and the length bias to the next gap's `logits` [rows, gaps], in place, and return them."""
        # Codes ascend within an instant, so it can go on only if a permitted code is still to come in that order.
        may_follow = self._permitted(now, now.clock) & (self.last_code_of_class >= self.follow_from[now.code, None])
        owes_an_event = (now.state & self.end_banned_by) != 0
        bias = _length_bias(now).clamp(min=0)
        delays_closing = owes_an_event & ~(may_follow & self._settles_a_debt(now)).any(-1)

        logits[:, SAME_INSTANT] += torch.where(may_follow.any(-1), -bias * delays_closing, BANNED)
        # A forbidden END gets half the penalty, which makes it the last resort when everything is banned.
        logits[:, END] += torch.where(owes_an_event, BANNED / 2, bias)
        if self.wait_banned_by:
            logits[:, END + 1 :] += BANNED * ((now.state & self.wait_banned_by) != 0)[:, None]
        return logits

    def _permitted(self, now: StepState, clock: Tensor) -> Tensor:
        """Return [rows, classes]: which classes the grammar permits, given each row's age at `clock`."""
        age = current_age(now, clock)
        decade = age.nan_to_num(0).long() // 10
        decade_bit = torch.where(age.isnan(), 0, 1 << (AGE_BIT + decade))
        return ((now.state | decade_bit)[:, None] & self.class_banned_by) == 0

    def _settles_a_debt(self, now: StepState) -> Tensor:
        """Return [rows, classes]: which classes close an open stay, or meet a promise of the header."""
        return (now.state[:, None] & self.class_settles) != 0


def _length_bias(now: StepState) -> Tensor:
    """Return [rows] logits: negative while it is too early to end, positive once it is late, and 0 with no length."""
    log_ratio = ((now.position + SLACK_STEPS) / (now.length + SLACK_STEPS)).log().nan_to_num(0)
    return (_BIAS_SLOPE * F.softshrink(log_ratio, _LOG_TOLERANCE)).clamp(min=_LOWEST_BIAS)

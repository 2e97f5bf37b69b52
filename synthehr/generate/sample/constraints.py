"""What the sampler adds to the model's logits so that a timeline obeys the grammar, and ends near its stated length.

The header's length token is the one thing that decides a timeline's length. The model reads it, and mostly obeys. Once
a timeline outruns it, a closing bias favours the events that the header still promises, and then the end. The bias
grows with every step, so a timeline ends at the first point where an end is at all plausible.
"""

import math

import numpy as np
import torch
from torch import Tensor

from synthehr.model.embedding import current_age
from synthehr.model.generator import Generator
from synthehr.model.heads import BANNED
from synthehr.model.windows import StepState
from synthehr.timeline.tokenizer import LENGTH_BASE
from synthehr.timeline.vocab_arrays import AGE_BIT, END, SAME_INSTANT

SLACK_STEPS = 16  # added to a timeline's steps and to its stated length before they are compared
_LOG_TOLERANCE = math.log(LENGTH_BASE) / 2  # a real record may be so much longer than its length token states
_CLOSING_SLOPE = float(
    __import__("os").environ.get("SLOPE", 30)
)  # the bias for each further factor of e: about 8 logits at 1.5 times the stated length


class Constraints:
    """The grammar's rules about state, for a batch. Without `grammar`, it bans nothing and only closes timelines."""

    def __init__(self, model: Generator, grammar: bool) -> None:
        vocab = model.vocab
        self.follow_from = model.vocab_tensors.follow_from
        self.end_banned_by = vocab.end_banned_by if grammar else 0
        wait_banned_by = vocab.wait_banned_by if grammar else 0
        code_banned_by = vocab.banned_by if grammar else np.zeros_like(vocab.banned_by)
        code_settles = (vocab.clears | vocab.lowers) & self.end_banned_by  # the bits of what is owed, that a code meets

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=model.device)

        # Few codes differ in those bits, so codes with the same ones form a class that is tested once.
        classes, class_of_code = np.unique(np.column_stack([code_banned_by, code_settles]), axis=0, return_inverse=True)
        last_code_of_class = np.zeros(len(classes), np.int64)
        np.maximum.at(last_code_of_class, class_of_code, np.arange(vocab.codes))
        self.class_banned_by, self.class_settles = tensor(classes.T.copy())
        self.class_of_code = tensor(class_of_code)
        self.last_code_of_class = tensor(last_code_of_class)
        self.wait_banned_by = wait_banned_by

    def code_bias(self, now: StepState, arrival: Tensor) -> Tensor:
        """Return [rows, classes]: what to add to the logit of each class's codes, for a step at the clock `arrival`."""
        closing = _closing_bias(now)[:, None] * self._settles_a_debt(now)
        return torch.where(self._permitted(now, arrival), closing, BANNED)

    def constrain_gaps(self, logits: Tensor, now: StepState) -> Tensor:
        """Add the bans and the closing bias to the next gap's `logits` [rows, gaps], in place, and return them."""
        # Codes ascend within an instant, so it can go on only if a permitted code is still to come in that order.
        may_follow = self._permitted(now, now.clock) & (self.last_code_of_class >= self.follow_from[now.code, None])
        owes_an_event = (now.state & self.end_banned_by) != 0
        closing = _closing_bias(now)
        delays_closing = owes_an_event & ~(may_follow & self._settles_a_debt(now)).any(-1)

        logits[:, SAME_INSTANT] += torch.where(may_follow.any(-1), -closing * delays_closing, BANNED)
        # A forbidden END gets half the penalty, which makes it the last resort when everything is banned.
        logits[:, END] += torch.where(owes_an_event, BANNED / 2, closing)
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
        """Return [rows, classes]: which classes close a stay or meet a promise that keeps the row from ending."""
        return (now.state[:, None] & self.class_settles) != 0


def _closing_bias(now: StepState) -> Tensor:
    """Return [rows] logits: 0 until a timeline outruns its length token, and always 0 for one that has none."""
    overrun = ((now.position + SLACK_STEPS) / (now.length + SLACK_STEPS)).log() - _LOG_TOLERANCE
    return _CLOSING_SLOPE * overrun.nan_to_num(0).clamp(min=0)

"""Apply `--train-minutes`, which caps everything from reading the data to the saved model."""

import math
import time
from dataclasses import dataclass, field

from synthehr.model.device import all_reduce_max

_SAVING_SHARE = 0.02  # of the cap, kept for writing the model
# Reading and tokenizing cannot be cut short. If they alone use up the cap, fitting still gets this share of it.
_MIN_FITTING_SHARE = 0.25


@dataclass(frozen=True)
class TimeCap:
    minutes: float | None  # None for no cap
    began: float = field(default_factory=time.monotonic)

    def seconds_to_fit(self) -> float:
        """Return the time that is left for training and calibration, which is infinite without a cap."""
        if not self.minutes:
            return math.inf
        seconds = 60 * self.minutes
        spent = all_reduce_max(time.monotonic() - self.began)  # so that every rank plans alike
        left = (1 - _SAVING_SHARE) * seconds - spent
        return max(left, _MIN_FITTING_SHARE * seconds)

    def describe(self) -> str:
        limit = f", for at most {self.minutes:g} minutes" if self.minutes else ""
        return f"until the tuning loss levels off{limit}"

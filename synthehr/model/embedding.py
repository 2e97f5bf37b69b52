"""Turn a step's tokens into the vector that the transformer reads."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.conventions import DAY, HOUR, POOLED_AGE, YEAR
from synthehr.model import value_stats
from synthehr.model.stored_names import store_as
from synthehr.model.transformer import linear
from synthehr.model.windows import CodeHistory, StepState
from synthehr.timeline.vocab_arrays import END, MAX_STAYS, NO_BIN, NO_CONTROL, STAY_BITS, VocabArrays

_HOURS, _LATER = 96, 20  # elapsed time is known by the hour at first, then by half-octaves up to ten years
_AGE_STEP = 3
_OVERDUE = 1.1  # a timeline that outruns its length looks like the latest ones that training saw
_WHEN_FEATURES, _VALUE_FEATURES = 16 + MAX_STAYS, 8


def current_age(moment: StepState, clock: Tensor) -> Tensor:
    """Return years of age, pooled over 89, or NaN."""
    return (moment.age + (clock - moment.start) / YEAR).clamp(max=POOLED_AGE)


def table(rows: int, width: int, scale: float = 0.2) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, width) * scale)


class Embedding(nn.Module):
    """A step is the sum of when it came, what it was, its value, and a summary of the timeline so far."""

    def __init__(self, lexicon: VocabArrays, width: int) -> None:
        super().__init__()
        self.code, self.part = table(lexicon.codes, width, 0.4), table(int(lexicon.ancestors.max()) + 1, width)
        self.gap, self.elapsed = table(lexicon.gaps, width), table(_HOURS + _LATER + 1, width, 0.05)
        self.age = table(POOLED_AGE // _AGE_STEP + 2, width, 0.0)
        self.timing, self.history = linear(_WHEN_FEATURES, width), linear(value_stats.FEATURES, width)
        self.score_vector, self.change = table(lexicon.codes, width), linear(_VALUE_FEATURES, width)
        self.summary = table(lexicon.codes, 2 * width, 0.02)  # having had a code, and its latest level
        store_as(self, score_vector="level")
        # An outcome moves each value only a little. Unless it stands out from the start, training barely finds it.
        nn.init.normal_(self.summary.data[lexicon.first_control : lexicon.first_event, :width], std=0.4)

    def codes(self, lexicon: VocabArrays[Tensor]) -> Tensor:
        """Return [codes, width]. Codes share the vectors of their ancestors, which helps the rare ones."""
        return self.code + F.embedding(lexicon.ancestors, self.part, padding_idx=0).mul(
            lexicon.ancestors[..., None] > 0
        ).sum(1)

    code_vectors = codes

    def embed_time(self, before: StepState, gap: Tensor, clock: Tensor, lexicon: VocabArrays[Tensor]) -> Tensor:
        """Describe the time of the step that follows `before`. Until the first event, only the gap is known."""
        running = (before.code >= lexicon.first_event) & (gap != END)
        elapsed = clock - before.start
        hours = elapsed.clamp(min=0) / HOUR
        later = _HOURS + (2 * (hours / _HOURS).clamp(min=1).log2()).clamp(max=_LATER - 1)
        age = current_age(before, clock)
        day, own_day = (2 * math.pi / DAY * (time % DAY) for time in (clock, elapsed))
        off_beat, count = (clock - before.hourly_phase) % HOUR, before.position + 1.0
        progress = (count / before.length).nan_to_num(0).clamp(max=_OVERDUE)
        features = [
            *(wave(angle) for angle in (day, own_day) for wave in (torch.sin, torch.cos)),
            *(elapsed % DAY == 0, hours.frac(), off_beat == 0, off_beat / HOUR),
            *((clock - before.clock).clamp(min=0).div(60).log1p() / 4, hours.clamp(max=87_660).log1p() / 4),
            *(count.log() / 4, progress, (8 * progress - 8).tanh() * (progress > 0), progress > 0),
            *((age / 30 - 2).nan_to_num(0), clock % DAY == 0),
            *(before.state >> STAY_BITS * stay + 1 & 3 for stay in range(MAX_STAYS)),
        ]
        return (
            F.embedding(gap, self.gap)
            + F.embedding((torch.minimum(hours, later).long() + 1) * running, self.elapsed)
            + F.embedding((age / _AGE_STEP + 1).nan_to_num(0).long() * running, self.age)
            + self.timing(torch.stack([feature.float() for feature in features], -1) * running[..., None])
        )

    def embed_code(self, codes: Tensor, code: Tensor, recalled: Tensor) -> Tensor:
        return F.embedding(code, codes) + self.history(recalled)

    def embed_value(self, code: Tensor, bin: Tensor, recalled: Tensor, lexicon: VocabArrays[Tensor]) -> Tensor:
        level, valued = lexicon.bin_middle[bin], bin != NO_BIN
        change = (level - recalled[..., 0]) * valued
        features = [level, level.abs(), (2 * level).tanh(), change, change.abs(), (4 * change).tanh()]
        features += [valued.float(), (valued & (change == 0)).float()]
        return torch.addcmul(
            self.change(torch.stack(features, -1)), F.embedding(code, self.score_vector), level[..., None]
        )

    def summary_delta(
        self, code: Tensor, bin: Tensor, recalled: Tensor, since: Tensor, lexicon: VocabArrays[Tensor]
    ) -> Tensor:
        """Return what a step adds to the summary."""
        first = (since == torch.inf) & (code > NO_CONTROL)
        change = (lexicon.bin_middle[bin] - recalled[..., 0]) * (bin != NO_BIN)
        had, level = F.embedding(code, self.summary).chunk(2, -1)
        return torch.addcmul(had * first[..., None], level, change[..., None])

    def summarise(self, past: CodeHistory, lexicon: VocabArrays[Tensor]) -> Tensor:
        """Return the sum of all earlier `news`: every code that the timeline has had, and its latest level."""
        seen = (past.seen_at > -torch.inf) & (torch.arange(lexicon.codes, device=past.seen_at.device) > NO_CONTROL)
        latest = lexicon.bin_middle[past.value_stats[..., value_stats.LAST_BIN].long()]
        with torch.autocast(seen.device.type, enabled=False):
            had, level = self.summary.chunk(2, -1)
            return seen.float() @ had + latest @ level

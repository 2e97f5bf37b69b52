"""One step of sampling for every row: grammar, clock and stop rules, with no trip to the host."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from synthehr.generate.sample.draws import draw_categorical, splitmix64
from synthehr.generate.sample.rows import CAPPED, ENDED, PAST_HORIZON, RUNNING, STOPPED, Rows
from synthehr.model.clock import next_hourly_phase, seconds_to_next_boundary
from synthehr.model.device import has_bfloat16
from synthehr.model.embedding import current_age
from synthehr.model.generator import Generator
from synthehr.model.heads import BANNED, NO_VALUE, REPEATED_VALUE, ValueDistribution, allowed_next_codes, length_stage
from synthehr.model.value_stats import LAST_BIN, update_stats, value_features
from synthehr.timeline.clock import MAX_CLOCK, PERIODS
from synthehr.timeline.vocab_arrays import AGE_BIT, END, NO_BIN, SAME_INSTANT

_NOISE = 2**20
_SCORE_RANGE = 64  # wider than any code's logistic scores, so that (code, score) makes one sortable number


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    max_steps: int = 100_000  # new steps a timeline
    grammar: bool = True  # without it the model may break the rules about stays, sex, age and conditions
    stop: np.ndarray | None = None  # [codes] a row ends after one of these
    stop_after_timestamp: np.ndarray | None = None  # [codes] a row ends with the instant in which one of these comes
    avoid: np.ndarray | None = None  # [codes] are never written
    watch: np.ndarray | None = None  # [codes, sets] each step reports each set's chance, before `avoid`
    exact: bool = False  # compute in float32 even where bfloat16 is faster
    keyed: bool = False  # draw from Prompts.keys, so that a row does not depend on the others in its batch


class StepOutput(NamedTuple):
    """One step of every row."""

    live: Tensor
    gap: Tensor
    code: Tensor
    bin: Tensor
    repeat: Tensor
    clock: Tensor
    chances: Tensor  # [rows, sets]


def _gumbels(spare: int) -> Tensor:
    """Return Gumbel noise that is the same every time: its exact quantiles, shuffled, and the first few again."""
    ranks = torch.randperm(_NOISE, generator=torch.Generator().manual_seed(0))
    noise = -((ranks.double() + 0.5) / _NOISE).log().neg().log().float()
    return torch.cat([noise, noise[:spare]])


class Stepper:
    def __init__(self, model: Generator, rules: SamplingParams) -> None:
        device, lexicon = model.device, model.vocab
        self.rules, self.vocab_tensors, self.model = (
            rules,
            model.vocab_tensors,
            copy.deepcopy(model).eval().requires_grad_(False),
        )
        self.codes = self.model.embedding.codes(self.vocab_tensors)
        self.weights = self.model.code_head.weights(self.vocab_tensors)
        if has_bfloat16(device) and not rules.exact:  # cast once what mixed precision would cast at every step
            self.weights = self.weights.bfloat16()
            self.model.transformer.ring_bias = self.model.transformer.ring_bias.bfloat16()
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=device)

        nothing = np.zeros(lexicon.codes, bool)
        self.stop = tensor(nothing if rules.stop is None else rules.stop)
        self.stop_after_timestamp = None if rules.stop_after_timestamp is None else tensor(rules.stop_after_timestamp)
        self.noise = _gumbels(max(lexicon.codes, lexicon.gaps)).to(device) if rules.keyed else None
        self.avoid = None if rules.avoid is None else tensor(rules.avoid)
        self.watch = None if rules.watch is None else tensor(rules.watch).float()
        self.end_banned_by = lexicon.end_banned_by * rules.grammar
        self.wait_banned_by = lexicon.wait_banned_by * rules.grammar
        # Few codes differ in their bans, so bans are tested once for each class of codes.
        bans, ban_class = np.unique(lexicon.banned_by * rules.grammar, return_inverse=True)
        last_of_class = np.zeros(len(bans), np.int64)
        np.maximum.at(last_of_class, ban_class, np.arange(lexicon.codes))
        self.bans, self.ban_class, self.last_of_class = tensor(bans), tensor(ban_class), tensor(last_of_class)
        self.periods = tensor(np.array(PERIODS)[lexicon.gap_resolution])
        self.bin_keys = tensor((lexicon.bin_code * _SCORE_RANGE + lexicon.bin_low.astype(np.float64))[1:])

    def _uniforms(self, rows: Rows, count: int) -> Sequence[Tensor | None]:
        """Take each row's next keyed random numbers, if it has its own."""
        if not self.rules.keyed:
            return [None] * count
        bits = splitmix64(rows.key + torch.arange(count, device=rows.key.device)[:, None])
        rows.key.add_(count)
        return (((bits & 2**23 - 1) + 0.5) / 2**23).unbind()

    def _race(self, logits: Tensor, uniform: Tensor | None) -> Tensor:
        """Draw like `pick`, but so that similar logits with the same keyed number mostly give the same token."""
        if uniform is None or self.noise is None:
            return draw_categorical(logits)
        return (logits + self.noise.unfold(0, logits.shape[1], 1)[(uniform * _NOISE).long()]).argmax(-1)

    def _permitted(self, rows: Rows, clock: Tensor) -> Tensor:
        """Return [rows, classes]: which classes of codes the grammar permits at `clock`."""
        age = current_age(rows.moment, clock)
        decade = torch.where(age.isnan(), 0, 1 << (AGE_BIT + age.nan_to_num(0).long() // 10))
        return (rows.moment.state | decade)[:, None] & self.bans == 0

    def _stage(self, rows: Rows) -> Tensor:
        return length_stage(rows.moment.code, rows.moment.position, rows.moment.length, self.vocab_tensors)

    def gap_logits(self, rows: Rows) -> Tensor:
        moment = rows.moment
        logits = (
            self.model.gap_head(rows.hidden, moment, self._stage(rows), self.vocab_tensors)
            + self.model.gap_calibration[rows.outcome]
        )
        logits[:, SAME_INSTANT] += self.model.code_calibration[rows.outcome, moment.code, -1]
        remaining = self.last_of_class >= self.vocab_tensors.follow_from[moment.code, None]
        stuck = ~(self._permitted(rows, moment.clock) & remaining).any(-1)
        unfinished = moment.state & self.end_banned_by != 0
        must_go_on = moment.state & self.wait_banned_by != 0
        # Ending is the last resort when everything is banned.
        gap = torch.arange(logits.shape[1], device=logits.device)
        banned = torch.where(gap == SAME_INSTANT, stuck[:, None], (gap > END) & must_go_on[:, None])
        return (logits + BANNED * (banned + ((gap == END) & unfinished[:, None]) / 2)) / self.rules.temperature

    def draw_gap(self, rows: Rows, after: Tensor | None = None) -> None:
        """Draw the next step's gap, given that it arrives later than `after`, and stop the rows that are done."""
        moment, ticks, logits = rows.moment, self.vocab_tensors.gap_units, self.gap_logits(rows)
        until, draws = seconds_to_next_boundary(moment.clock, moment.start, moment.hourly_phase), ticks.shape[1]
        for_gap, for_tick = self._uniforms(rows, 2)
        if for_gap is not None and after is not None:
            # The first gap often decides a future, so a prompt's copies spread theirs evenly, by the golden ratio.
            for_gap = (((rows.key >> 32) * 0x9E3779B9 & 2**32 - 1).double() + 0.5) / 2**32
        uniform = torch.rand(len(logits), device=logits.device) if for_tick is None else for_tick
        if after is None:
            gap = self._race(logits, for_gap)
        else:
            too_few = (
                after[:, None] - moment.clock[:, None] - until[:, self.vocab_tensors.gap_resolution]
            ) // self.periods + 1
            passed = torch.searchsorted(ticks, too_few.T.contiguous(), right=True).T / draws
            passed[:, SAME_INSTANT], passed[:, END] = self.vocab_tensors.may_wait[moment.code].float(), 0
            gap = draw_categorical(logits + (1 - passed).log().clamp(min=BANNED / self.rules.temperature), for_gap)
            uniform = torch.lerp(passed.gather(1, gap[:, None])[:, 0], torch.ones_like(uniform), uniform)
        count = ticks[gap, (uniform * draws).long().clamp(max=draws - 1)]
        wait = until.gather(1, self.vocab_tensors.gap_resolution[gap, None])[:, 0] + (count - 1) * self.periods[gap]
        arrival = moment.clock + wait * (gap > END)
        status = torch.where((moment.position >= rows.last_position) | (arrival > MAX_CLOCK), CAPPED, RUNNING)
        status = torch.where(gap == END, ENDED, torch.where(arrival > rows.horizon, PAST_HORIZON, status))
        rows.status.copy_(torch.where(rows.status == RUNNING, status, rows.status))
        if self.rules.keyed:  # each instant starts on a round count, so one more event does not shift all later draws
            rows.key.copy_(torch.where(gap > END, (rows.key | 1023) + 1, rows.key))
        rows.gap.copy_(gap)
        rows.arrival.copy_(arrival.clamp(max=MAX_CLOCK))

    def code_logits(self, rows: Rows, when: Tensor) -> tuple[Tensor, Tensor]:
        x, logits = self.model.code_head(
            rows.hidden + when, self.weights, rows.arrival.float()[:, None] - rows.past.seen_at, self._stage(rows)
        )
        allowed = allowed_next_codes(rows.moment.code, rows.gap, self.vocab_tensors)
        if len(self.bans) > 1:
            allowed &= self._permitted(rows, rows.arrival).index_select(1, self.ban_class)
        return x, torch.where(allowed, logits.add_(rows.lean).div_(self.rules.temperature), BANNED)

    def _draw_value(
        self, values: ValueDistribution, code: Tensor, last_bin: Tensor, uniforms: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        temperature, (for_kind, for_component, for_score) = self.rules.temperature, uniforms
        kind = draw_categorical(values.kinds / temperature, for_kind)
        component = draw_categorical(values.weights / temperature, for_component)[:, None]
        centre, scale = (part.gather(1, component)[:, 0] for part in (values.centres, values.scales))
        score = centre + scale * temperature * (torch.rand_like(scale) if for_score is None else for_score).logit(1e-7)
        fresh = torch.bucketize(code * _SCORE_RANGE + score.clamp(-9, 9).double(), self.bin_keys, right=True)
        return torch.where(
            kind == NO_VALUE, NO_BIN, torch.where(kind == REPEATED_VALUE, last_bin, fresh)
        ), kind == REPEATED_VALUE

    def step(self, rows: Rows) -> StepOutput:
        """Write the step whose gap is drawn, read it, and draw the next gap. Finished rows idle until refilled."""
        model, tables, moment, past = self.model, self.vocab_tensors, rows.moment, rows.past
        live, gap, clock = rows.status == RUNNING, rows.gap.clone(), rows.arrival.clone()
        when = model.embedding.embed_time(moment, gap, clock, tables)
        x, logits = self.code_logits(rows, when)
        chances = logits[:, :0]
        if self.watch is not None:
            with torch.autocast(logits.device.type, enabled=False):
                chances = logits.softmax(-1) @ self.watch
        for_code, *for_value = self._uniforms(rows, 4)
        code = self._race(logits if self.avoid is None else logits + self.avoid * (BANNED / 2), for_code)

        own = torch.arange(len(code), device=code.device), code
        memory, since = past.value_stats[own], clock.float() - past.seen_at[own]
        recalled, last_bin = value_features(memory, since, tables), memory[:, LAST_BIN].long()
        what = model.embedding.embed_code(self.codes, code, recalled)
        values = model.value_head(x + what, rows.summary, code, recalled, last_bin, tables)
        _, rows.lean[own], first, later, _ = model.code_calibration[rows.outcome, code].unbind(-1)
        values.centres.add_(torch.where(last_bin == NO_BIN, first, later)[:, None])
        bin, repeat = self._draw_value(values, code, last_bin, for_value)

        past.value_stats[own], past.seen_at[own] = update_stats(memory, bin, tables), clock.float()
        rows.summary.add_(model.embedding.summary_delta(code, bin, recalled, since, tables))
        moment.hourly_phase.copy_(next_hourly_phase(moment.hourly_phase, moment.clock, clock))
        moment.state.copy_(torch.where(live, tables.next_state(moment.state, code), moment.state))
        moment.clock.copy_(clock)
        moment.code.copy_(code)
        moment.position.add_(1)
        inputs = when + what + model.embedding.embed_value(code, bin, recalled, tables) + rows.summary
        rows.hidden.copy_(model.transformer.step(inputs, moment.position, rows.caches))
        rows.status.copy_(torch.where(live & self.stop[code], STOPPED, rows.status))
        if self.stop_after_timestamp is not None:
            rows.horizon.copy_(torch.where(self.stop_after_timestamp[code], clock, rows.horizon))
        self.draw_gap(rows)
        return StepOutput(live, gap, code, bin, repeat, clock, chances)

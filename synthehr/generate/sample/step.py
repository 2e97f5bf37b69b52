"""One decoding step for every row of a batch, with the constraints, the clock and the stop rules applied on the device.

A step's tokens are drawn in turn: the gap, the code, the value. The gap is drawn at the end of the step before, so that
a row is known to be finished before any work is spent on it.

`Stepper.step` is captured in CUDA graphs and compiled. It must not read a tensor's values on the host, branch on them,
or replace a tensor of `Rows` with a new one.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synthehr.generate.sample.codes import CodeSampler, RareCodeSampler
from synthehr.generate.sample.constraints import Constraints
from synthehr.generate.sample.draws import (
    draw_categorical,
    gumbel_max,
    gumbel_table,
    splitmix64,
    spread_over_copies,
    uniform_from_bits,
)
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.rows import CAPPED, ENDED, PAST_HORIZON, RUNNING, STOPPED, Rows
from synthehr.model.clock import next_hourly_phase, seconds_to_next_boundary
from synthehr.model.device import has_bfloat16
from synthehr.model.generator import Generator
from synthehr.model.heads import BANNED, NO_VALUE, REPEATED_VALUE, ValueDistribution, length_stage
from synthehr.model.history import MEMORY
from synthehr.model.value_stats import LAST_BIN, update_stats, value_features
from synthehr.timeline.clock import MAX_CLOCK, PERIODS
from synthehr.timeline.vocab_arrays import END, NO_BIN, SAME_INSTANT

_MAX_SCORE = 9  # a drawn quantile score is clamped to this size, since the logistic's tails are heavy
_SCORE_RANGE = 64  # wider than any code's quantile scores, so that (code, score) makes one sortable number
_LOGIT_EPSILON = 1e-7  # keeps logistic noise finite
_KEYS_PER_INSTANT = 1024  # a power of two; a keyed row's counter is rounded up to a multiple of it at each new instant
_SAME_INSTANT_BIAS = -1  # the column of `Generator.code_calibration` for going on in the same instant after a code


class StepOutput(NamedTuple):
    """What one step wrote, with one entry a row. The fields from `gap` to `clock` are those of `tokens.STEP`."""

    live: Tensor  # false for a row that had already finished, whose tokens mean nothing
    gap: Tensor
    code: Tensor
    bin: Tensor
    repeat: Tensor
    clock: Tensor
    chances: Tensor  # [rows, sets] the probability that the code is in each set of `SamplingParams.watch`


class Stepper:
    """Draws the steps of `Rows` from its own copy of a generator."""

    def __init__(self, model: Generator, params: SamplingParams) -> None:
        vocab = model.vocab
        self.params = params
        self.vocab_tensors = model.vocab_tensors
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        every_code = torch.arange(vocab.codes, device=model.device)
        self.code_vectors = self.model.embedding.code_vectors(every_code, self.vocab_tensors)
        self.constraints = Constraints(model, params.grammar)
        code_sampler = RareCodeSampler if vocab.clusters.has_rare_codes else CodeSampler
        self.codes = code_sampler(self.model, params, self.constraints)
        if has_bfloat16(model.device) and not params.exact:
            self._cast_to_bfloat16()

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=model.device)

        self.stop = tensor(np.zeros(vocab.codes, bool) if params.stop is None else params.stop)
        self.stop_after_timestamp = None if params.stop_after_timestamp is None else tensor(params.stop_after_timestamp)
        self.gumbel_noise = (
            gumbel_table(max(vocab.codes + MEMORY, vocab.gaps)).to(model.device) if params.keyed else None
        )

        self.unit_seconds = tensor(np.array(PERIODS)[vocab.gap_resolution])  # [gaps]
        # The lower edges of all codes' bins on one ascending axis, without NO_BIN, so that one search finds any bin.
        bin_edges = vocab.bin_code * _SCORE_RANGE + vocab.bin_low.astype(np.float64)
        self.bin_edges = tensor(bin_edges[1:])

    def _cast_to_bfloat16(self) -> None:
        """Cast once the weights that mixed precision would cast at every step."""
        self.codes.output_weights = self.codes.output_weights.bfloat16()
        self.model.transformer.ring_bias = self.model.transformer.ring_bias.bfloat16()
        for layer in self.model.modules():
            if isinstance(layer, nn.Linear):
                layer.bfloat16()

    def _next_uniforms(self, rows: Rows, count: int) -> Sequence[Tensor | None]:
        """Return `count` tensors [rows] of each row's own uniform numbers, and advance its key. None if not keyed."""
        if not self.params.keyed:
            return [None] * count
        counters = rows.key + torch.arange(count, device=rows.key.device)[:, None]
        bits = splitmix64(counters)
        rows.key.add_(count)
        return uniform_from_bits(bits).unbind()

    def _draw_token(self, rows: Rows, logits: Tensor) -> Tensor:
        """Draw a column of each row's logits: by Gumbel-max if rows are keyed, and otherwise from torch's generator."""
        (uniform,) = self._next_uniforms(rows, 1)
        if uniform is None or self.gumbel_noise is None:
            return draw_categorical(logits)
        return gumbel_max(logits, self.gumbel_noise, uniform)

    def length_stage(self, rows: Rows) -> Tensor:
        now = rows.step_state
        return length_stage(now.code, now.position, now.length, self.vocab_tensors)

    def gap_logits(self, rows: Rows) -> Tensor:
        """Return [rows, gaps]: the logits of the next gap, after calibration, the grammar and the temperature."""
        now = rows.step_state
        logits = self.model.gap_head(rows.hidden, now, self.length_stage(rows), self.vocab_tensors)
        logits = logits + self.model.gap_calibration[rows.outcome]
        cluster = self.vocab_tensors.clusters.of_code[now.code]
        logits[:, SAME_INSTANT] += self.model.code_calibration[rows.outcome, cluster, _SAME_INSTANT_BIAS]
        return self.constraints.constrain_gaps(logits.div_(self.params.temperature), now)

    def draw_gap(self, rows: Rows, after: Tensor | None = None) -> None:
        """Draw each row's next gap and the clock at which it arrives, and finish the rows that go no further.

        A gap token names a time resolution and a set of equally likely numbers of its units, of which one is drawn.
        With `after` [rows], both draws are conditional on the arrival being later than that clock.
        """
        now = rows.step_state
        logits = self.gap_logits(rows)
        to_boundary = seconds_to_next_boundary(now.clock, now.start, now.hourly_phase)  # [rows, resolutions]
        (units_uniform,) = self._next_uniforms(rows, 1)
        if units_uniform is None:
            units_uniform = torch.rand(len(logits), device=logits.device)

        if after is None:
            gap = self._draw_token(rows, logits)
        else:
            too_early = self._share_too_early(now.code, after[:, None] - now.clock[:, None], to_boundary)
            log_share_left = (1 - too_early).log().clamp(min=BANNED)
            # The first gap often decides a future, so the copies of a prompt spread theirs evenly.
            gap = draw_categorical(logits + log_share_left, spread_over_copies(rows.key) if self.params.keyed else None)
            # A gap's numbers of units ascend, so those that are late enough are the top share of them.
            lowest = too_early.gather(1, gap[:, None])[:, 0]
            units_uniform = torch.lerp(lowest, torch.ones_like(units_uniform), units_uniform)

        arrival = self._arrival(now.clock, gap, units_uniform, to_boundary)
        self._finish_rows(rows, gap, arrival)
        if self.params.keyed:
            # Each instant starts on a round count, so that one more event in an instant does not shift all later draws.
            rows.key.copy_(torch.where(gap > END, (rows.key | (_KEYS_PER_INSTANT - 1)) + 1, rows.key))
        rows.gap.copy_(gap)
        rows.arrival.copy_(arrival.clamp(max=MAX_CLOCK))

    def _share_too_early(self, code: Tensor, quiet_seconds: Tensor, to_boundary: Tensor) -> Tensor:
        """Return [rows, gaps]: the share of each gap's arrivals that fall within the next `quiet_seconds` [rows, 1].

        END is never too early. SAME_INSTANT always is, unless the latest `code` forbids time to pass.
        """
        vocab = self.vocab_tensors
        units_that_fit = (quiet_seconds - to_boundary[:, vocab.gap_resolution]) // self.unit_seconds + 1
        choices_too_early = torch.searchsorted(vocab.gap_units, units_that_fit.T.contiguous(), right=True).T
        share = choices_too_early / vocab.gap_units.shape[1]
        share[:, SAME_INSTANT] = vocab.may_wait[code].float()
        share[:, END] = 0
        return share

    def _arrival(self, clock: Tensor, gap: Tensor, uniform: Tensor, to_boundary: Tensor) -> Tensor:
        """Return the clock after each row's `gap`. `uniform` picks one of the gap's equally likely numbers of units."""
        vocab = self.vocab_tensors
        choices = vocab.gap_units.shape[1]
        units = vocab.gap_units[gap, (uniform * choices).long().clamp(max=choices - 1)]
        # The first unit only reaches the resolution's next boundary, such as the next midnight.
        first_unit = to_boundary.gather(1, vocab.gap_resolution[gap, None])[:, 0]
        wait = first_unit + (units - 1) * self.unit_seconds[gap]
        return clock + wait * (gap > END)  # SAME_INSTANT and END take no time

    def _finish_rows(self, rows: Rows, gap: Tensor, arrival: Tensor) -> None:
        """Set the status of the running rows whose next step, with this `gap` and `arrival`, must not be written."""
        at_limit = (rows.step_state.position >= rows.last_position) | (arrival > MAX_CLOCK)
        status = torch.where(at_limit, CAPPED, RUNNING)
        status = torch.where(gap == END, ENDED, torch.where(arrival > rows.horizon, PAST_HORIZON, status))
        rows.status.copy_(torch.where(rows.status == RUNNING, status, rows.status))

    def _draw_value(
        self, distribution: ValueDistribution, code: Tensor, last_bin: Tensor, uniforms: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        """Draw each row's value. Return its bin, and whether it repeats the code's last value.

        First comes the kind: none, repeated or new. A new value is the bin that holds a quantile score, which is drawn
        from a mixture of logistics.
        """
        temperature = self.params.temperature
        kind_uniform, component_uniform, score_uniform = uniforms
        kind = draw_categorical(distribution.kinds / temperature, kind_uniform)
        component = draw_categorical(distribution.weights / temperature, component_uniform)[:, None]
        centre = distribution.centres.gather(1, component)[:, 0]
        scale = distribution.scales.gather(1, component)[:, 0] * temperature
        if score_uniform is None:
            score_uniform = torch.rand_like(scale)
        score = centre + scale * score_uniform.logit(_LOGIT_EPSILON)

        on_bin_axis = code * _SCORE_RANGE + score.clamp(-_MAX_SCORE, _MAX_SCORE).double()
        new_bin = torch.bucketize(on_bin_axis, self.bin_edges, right=True)
        repeat = kind == REPEATED_VALUE
        return torch.where(kind == NO_VALUE, NO_BIN, torch.where(repeat, last_bin, new_bin)), repeat

    def _advance_state(self, rows: Rows, code: Tensor, clock: Tensor, live: Tensor) -> None:
        """Move each row's `step_state` past the step just drawn. A finished row keeps its final grammar state."""
        now = rows.step_state
        now.hourly_phase.copy_(next_hourly_phase(now.hourly_phase, now.clock, clock))
        now.state.copy_(torch.where(live, self.vocab_tensors.next_state(now.state, code), now.state))
        now.clock.copy_(clock)
        now.code.copy_(code)
        now.position.add_(1)

    def _apply_stop_codes(self, rows: Rows, code: Tensor, clock: Tensor, live: Tensor) -> None:
        rows.status.copy_(torch.where(live & self.stop[code], STOPPED, rows.status))
        if self.stop_after_timestamp is not None:
            rows.horizon.copy_(torch.where(self.stop_after_timestamp[code], clock, rows.horizon))

    def step(self, rows: Rows) -> StepOutput:
        """Complete the step whose gap is already drawn, feed it to the model, and draw the next gap.

        Finished rows go through the same operations until they are refilled, and their output is marked as not live.
        """
        model = self.model
        vocab = self.vocab_tensors
        history = rows.history
        live = rows.status == RUNNING
        gap = rows.gap.clone()
        clock = rows.arrival.clone()

        # Draw the code.
        time_embedding = model.embedding.embed_time(rows.step_state, gap, clock, vocab)
        choices = self.codes.choices(rows, time_embedding, self.length_stage(rows))
        chances = self.codes.chances(rows, choices)
        code = self.codes.draw(rows, choices, lambda logits: self._draw_token(rows, logits))

        # Draw its value, given the code's earlier values.
        row = torch.arange(len(code), device=code.device)
        cluster = vocab.clusters.of_code[code]
        slot = self.codes.slot_for(rows, code)
        stats = history.value_stats[row, slot]
        features = value_features(stats, clock.float() - history.seen_at[row, slot], vocab)
        last_bin = stats[:, LAST_BIN].long()
        code_embedding = model.embedding.embed_code(F.embedding(code, self.code_vectors), features)
        distribution = model.value_head(choices.state + code_embedding, rows.summary, code, features, last_bin, vocab)
        calibration = model.code_calibration[rows.outcome, cluster]
        _, bias_after_first_event, first_value_shift, later_value_shift, _ = calibration.unbind(-1)
        distribution.centres.add_(torch.where(last_bin == NO_BIN, first_value_shift, later_value_shift)[:, None])
        bin, repeat = self._draw_value(distribution, code, last_bin, self._next_uniforms(rows, 3))

        # Record the step, and run the transformer on it.
        opens_cluster = history.seen_at[row, cluster] == -torch.inf
        history.value_stats[row, slot] = update_stats(stats, bin, vocab)
        history.seen_at[row, slot] = history.seen_at[row, cluster] = clock.float()
        rows.logit_bias[row, cluster] = bias_after_first_event
        rows.summary.add_(model.embedding.summary_delta(code, bin, features, opens_cluster, vocab))
        self._advance_state(rows, code, clock, live)
        inputs = (
            time_embedding + code_embedding + model.embedding.embed_value(code, bin, features, vocab) + rows.summary
        )
        rows.hidden.copy_(model.transformer.step(inputs, rows.step_state.position, rows.caches))

        self._apply_stop_codes(rows, code, clock, live)
        self.draw_gap(rows)
        return StepOutput(live, gap, code, bin, repeat, clock, chances)

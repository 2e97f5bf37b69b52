"""The noisy queries that come before DP-SGD: the tokenizer, the cells' shares, the tokens' rates and the moments.

In each, one person's contribution has an L2 norm of at most 1, and `mechanism` adds the noise.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import torch

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import BATCH_EVENTS, Cohort
from synthehr.generate.sample.cells import POOLED_CELL
from synthehr.generate.train.moments import MomentLayout, TargetMoments, max_measured_length, statistics_by_person
from synthehr.model.heads import LENGTH_STAGES, length_stage
from synthehr.privacy.counts import GaussianMechanism
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import summarise
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines, concatenated_ranges, take_rows
from synthehr.timeline.vocab_arrays import LENGTH_BASE, LOGISTIC_SPREAD, VocabArrays

log = logging.getLogger(__name__)

# Each person's token counts are scaled to a norm of 1, which would inflate the few tokens of a short record. So every
# person also counts a made-up token, once for each so many steps of a typical record. More of it would weight people
# more nearly by their length, and leave less of the norm to real tokens.
_PSEUDO_TOKEN = -1
_STEPS_PER_PSEUDO_COUNT = 4
# A count under the mechanism's floor comes back as 0, and is raised to the floor over this. A smaller count would give
# a rare token a lower starting logit, and a higher weight in the loss.
_FLOOR_OVER_MIN_COUNT = 6

# Weights of the statistics in the moments query, beside 1 for having a code. A statistic with a higher weight gets less
# noise, and takes more of each person's norm from the others.
_LATER_EVENTS_WEIGHT = 0.7
_CONTINUES_WEIGHT = 0.6
_GAP_WEIGHT = 0.4
_FIRST_SCORE_WEIGHT = 0.8
_DENOMINATOR_WEIGHT = 2  # for the counts of records and of steps, by which the other sums are divided
_MIN_EVENTS_PER_CODE = 1.5  # assumed of a record that has the code, however rare the code is
# What each code and each gap of a record adds to its squared norm, roughly, under those weights.
_SQUARED_NORM_PER_CODE = 3
_SQUARED_NORM_PER_GAP = 0.3
_NORM_HEADROOM = 1.2  # more would clip fewer people, which lessens the bias, and add noise


def fit_dp_tokenizer(
    train: Cohort, profile: Profile, conditions: Sequence[str], mechanism: GaussianMechanism, scratch: Path
) -> tuple[Tokenizer, int]:
    """Fit a tokenizer to a noisy summary of `train`. Return it, and the summary's noisy count of people."""
    summary = summarise(train, profile, mechanism, scratch)
    tokenizer = tokenizer_from_summaries([summary], conditions)
    descriptions = {code: text for code, text in train.descriptions().items() if code in tokenizer.codes}
    log.info(f"Vocabulary: {len(summary.codes):,} codes are common enough to be named within the privacy budget.")
    return replace(tokenizer, descriptions=descriptions), summary.people


def typical_length(tokenizer: Tokenizer) -> float:
    """Return the geometric mean of a record's steps, from the tokenizer's bins of length. It costs no budget."""
    bins = tokenizer.entries[tokenizer.index["length", ""]].bins
    assert bins  # a tokenizer that was fitted to a summary has them
    mean_log_length = np.average(bins.common or bins.edges, weights=bins.shares or None)
    return float(LENGTH_BASE**mean_log_length)


def noisy_cell_shares(
    cells: np.ndarray, start_times: np.ndarray, person: np.ndarray, people: int, mechanism: GaussianMechanism
) -> dict[int, float]:
    """Return each cell's noisy share of the people. The arrays have one entry a timeline; `people` is a noisy count.

    A person counts once, in the cell of their earliest timeline. Those in no named cell make up POOLED_CELL.
    """
    table = pl.DataFrame({"person": person, "family": 0, "cell": cells, "amount": 1, "start": start_times})
    # The choice goes by time and not by id, since an id may be a rank that depends on who else is in the data.
    earliest = table.sort("start", "cell").unique("person", keep="first").drop("start")
    counts = dict(mechanism.select("strata", [earliest]).select("cell", "count").iter_rows())
    counts[POOLED_CELL] = max(people - sum(counts.values()), 1)
    total = sum(counts.values())
    return {cell: count / total for cell, count in counts.items()}


@dataclass(frozen=True)
class TokenRates:
    """Each gap's share of all gaps and each code's share of all codes, as [length stages, tokens].

    Row 0 is for whole records, and the others for the stages of `length_stage`. A DP model starts from these rates.
    """

    gap: list[list[float]]
    code: list[list[float]]

    def by_cluster(self, vocab: VocabArrays[np.ndarray]) -> np.ndarray:
        """Return the codes' rates added up within each cluster, as [length stages, clusters]."""
        return np.array([np.bincount(vocab.clusters.of_code, weights=rates) for rates in self.code])


def _timeline_batches(train: Timelines, person: np.ndarray) -> list[pl.DataFrame]:
    """Divide the timelines into tables of about BATCH_EVENTS steps, with all of a person's in one table."""
    table = pl.DataFrame(
        {
            "person": person,
            "start": train.offsets[:-1],
            "steps": train.records["steps"],
            "length": train.records["length"],
        }
    )
    table = table.sort("person").with_columns(batch=pl.col("steps").cum_sum() // BATCH_EVENTS)
    return table.with_columns(pl.col("batch").first().over("person")).partition_by("batch")


def _next_tokens(train: Timelines, batch: pl.DataFrame, vocab: VocabArrays[np.ndarray]) -> pl.DataFrame:
    """Return a row for each step of the batch's timelines: the next gap and code, the person, and the length stage."""
    starts = batch["start"].to_numpy()
    steps = batch["steps"].to_numpy()
    index = concatenated_ranges(starts, steps)
    code = torch.tensor(take_rows(train.steps, index)["code"].copy())
    position = torch.tensor(index - starts.repeat(steps))
    length = torch.tensor(batch["length"].to_numpy().repeat(steps))
    stage = length_stage(code, position, length, vocab).clamp(min=1)  # a header's steps count as early ones
    following = take_rows(train.steps, index + 1)
    return pl.DataFrame(
        {
            "gap": following["gap"].astype(int),
            "code": following["code"].astype(int),
            "person": batch["person"].to_numpy().repeat(steps),
            "stage": stage.numpy(),
        }
    )


def _token_counts(
    train: Timelines, person: np.ndarray, vocab: VocabArrays[np.ndarray], pseudo_count: int
) -> Iterator[pl.DataFrame]:
    """Yield the rows of the rates query: how often each person has each gap and code at each stage.

    Each person also gets `pseudo_count` of _PSEUDO_TOKEN, once among gaps and once among codes.
    """
    for batch in _timeline_batches(train, person):
        tokens = _next_tokens(train, batch, vocab)
        tokens = tokens.unpivot(index=["person", "stage"], variable_name="family", value_name="token")
        counts = tokens.group_by(tokens.columns).agg(amount=pl.len())
        pseudo = counts.select("person", stage=1, family="family", token=_PSEUDO_TOKEN, amount=pseudo_count).unique()
        yield pl.concat([counts, pseudo], how="vertical_relaxed")


def noisy_token_rates(
    train: Timelines,
    person: np.ndarray,
    vocab: VocabArrays[np.ndarray],
    typical_steps: float,
    mechanism: GaussianMechanism,
) -> TokenRates:
    """Measure with noise how often each gap and code comes at each stage. `typical_steps` must be public."""
    keys = [
        (stage, family, token)
        for stage in range(1, LENGTH_STAGES)
        for family, size in (("gap", vocab.gaps), ("code", vocab.codes))
        for token in (_PSEUDO_TOKEN, *range(size))
    ]
    rows = _token_counts(train, person, vocab, math.ceil(typical_steps / _STEPS_PER_PSEUDO_COUNT))
    answer = mechanism.count("rates", rows, pl.DataFrame(keys, ["stage", "family", "token"], orient="row"))

    real_tokens = answer.filter(pl.col("token") != _PSEUDO_TOKEN)
    by_stage = real_tokens["count"].to_numpy().reshape(LENGTH_STAGES - 1, vocab.gaps + vocab.codes)
    counts = np.vstack([by_stage.sum(0), by_stage]).clip(min=mechanism.floor("rates") / _FLOOR_OVER_MIN_COUNT)
    gap_counts, code_counts = np.split(counts, [vocab.gaps], axis=1)
    return TokenRates(
        gap=(gap_counts / gap_counts.sum(1, keepdims=True)).tolist(),
        code=(code_counts / code_counts.sum(1, keepdims=True)).tolist(),
    )


def _statistic_scales(vocab: VocabArrays[np.ndarray], rates: TokenRates, typical_steps: float) -> np.ndarray:
    """Return [columns] factors for a person's statistics, which are applied before clipping and undone after the noise.

    Each statistic is divided by its typical size, so that all get a similar share of the budget. Then all are divided
    by a typical person's norm, with some headroom, so that clipping to 1 leaves most people unchanged.
    """
    layout = MomentLayout.of(vocab)
    events_per_code = typical_steps * rates.by_cluster(vocab)[0]  # expected in a typical record
    events_per_gap = typical_steps * np.array(rates.gap[0])

    scales = np.empty(len(layout))
    scales[layout.has_code] = 1
    scales[layout.later_events] = _LATER_EVENTS_WEIGHT / events_per_code.clip(min=_MIN_EVENTS_PER_CODE)
    scales[layout.first_score] = _FIRST_SCORE_WEIGHT / LOGISTIC_SPREAD
    scales[layout.mean_score] = 1 / LOGISTIC_SPREAD
    scales[layout.instant_continues] = _CONTINUES_WEIGHT / events_per_code.clip(min=_MIN_EVENTS_PER_CODE)
    scales[layout.gap] = _GAP_WEIGHT / events_per_gap.clip(min=1)
    scales[layout.records] = _DENOMINATOR_WEIGHT
    scales[layout.steps] = _DENOMINATOR_WEIGHT / typical_steps

    distinct_codes = events_per_code[vocab.first_event :].clip(max=1).sum()
    distinct_gaps = events_per_gap.clip(max=1).sum()
    squared_norm = (
        _SQUARED_NORM_PER_CODE * distinct_codes + _SQUARED_NORM_PER_GAP * distinct_gaps + 2 * _DENOMINATOR_WEIGHT**2
    )
    return scales / _NORM_HEADROOM / math.sqrt(squared_norm)


def noisy_moments(
    train: Timelines,
    person: np.ndarray,
    vocab: VocabArrays[np.ndarray],
    rates: TokenRates,
    typical_steps: float,
    mechanism: GaussianMechanism,
) -> TargetMoments:
    """Measure calibration's targets with noise: scale each person's statistics, clip them, add them up, add noise.

    Every moment is marked usable, since the noise protects the rare ones, and calibration allows for it.
    """
    max_length = max_measured_length(typical_steps)
    scales = _statistic_scales(vocab, rates, typical_steps)
    scaled = statistics_by_person(train, person, vocab, max_length) * np.tile(scales, vocab.outcomes)
    norms = np.sqrt(scaled.power(2).sum(1))
    clip_factors = 1 / norms.clip(min=1)
    sums = (clip_factors @ scaled).reshape(vocab.outcomes, -1)
    return TargetMoments(
        sums=mechanism.noised("moments", sums) / scales,
        usable=np.ones(sums.shape, bool),
        longest=max_length,
        noise=mechanism.noise["moments"] / scales,
    )

"""Tilt a trained generator until its samples have the training set's moments. No real record is read.

Training scores one step at a time, given a real past. In a sample small errors feed on themselves, and an outcome,
which moves each step only a little, ends up showing too faintly.
"""

import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse

from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.patients import sample_from_headers
from synthehr.generate.sample.quotas import CohortPlan, plan_cohort
from synthehr.generate.sample.step import SamplingParams
from synthehr.generate.settings import Request
from synthehr.generate.train.corrections import estimate_corrections
from synthehr.generate.train.moments import MomentLayout, TargetMoments, amounts_of
from synthehr.model.generator import Generator
from synthehr.progress import track
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import concatenate
from synthehr.timeline.vocab_arrays import BIASES_PER_CODE

SHARE = 0.12  # of the training's time. A short training needs a minute all the same, or a third of what it has.
_FEWEST_MINUTES = 0.3  # in less, samples are too small to correct anything by
_ROUNDS, _SECONDS_A_ROUND = (4, 16), 8
_FIRST_STEPS, _MOST_PATIENTS = 150_000, 20_000
_STRIDE, _LONGEST_STRIDE = 0.7, 1.2


def tilting_minutes(minutes: float, share: float = SHARE) -> float:
    tilting = max(share * minutes, min(1, minutes / 3))
    return tilting if tilting >= _FEWEST_MINUTES else 0.0


def _evened(trained: Checkpoint, longest: float) -> CohortPlan:
    """Plan a sample in which rare outcomes are less rare, since each is measured by itself."""
    plan = plan_cohort(trained, Request(), 1)
    outcome = plan.headers.outcomes(trained.model.vocab)
    weights = plan.weights * (plan.headers.records["length"] <= longest)
    return replace(plan, weights=weights / np.sqrt(np.bincount(outcome, weights)[outcome] + 1e-12))


def _movable(tokenizer: Tokenizer, at: MomentLayout, outcomes: int) -> np.ndarray:
    """Return [outcomes, columns]. Prediction has no hindsight, and keeps the model as it was trained."""
    movable, profile = np.ones((outcomes, len(at)), bool), tokenizer.profile
    # These codes make the outcome. A tilt would change when they come, and not whether.
    closing = tokenizer.with_role(profile.death) | tokenizer.with_role(profile.stays["hospital"].end)
    movable[0] = movable[:, at.has[closing]] = movable[:, at.again[closing]] = False
    return movable


def _carried_back(change: np.ndarray, counts: np.ndarray, at: MomentLayout) -> np.ndarray:
    """Codes ascend within an instant, so its last ones have no rivals. They come less only if it goes on less."""
    weights = counts[at.again] + 1e-9
    later, among = (np.cumsum(part[..., ::-1], -1)[..., ::-1] for part in (weights * change[:, at.again], weights))
    means = later / among
    change[:, at.goes_on[:-1]] += means[:, 1:] - means[:, :1]
    return change


def _lean(model: Generator, tilts: np.ndarray, at: MomentLayout) -> None:
    model.code_calibration.copy_(torch.as_tensor(tilts[:, : at.gap[0]]).unflatten(1, (BIASES_PER_CODE, -1)).mT)
    model.gap_calibration.copy_(torch.as_tensor(tilts[:, at.gap]))


def _sampled(
    model: Generator, plan: CohortPlan, patients: int, rng: np.random.Generator, end: float
) -> sparse.csr_array:
    """Return a sample's amounts. A cohort would redraw its failed timelines, so others of their length stand in."""

    def in_time(finished: int) -> None:
        if time.monotonic() > end:
            raise TimeoutError

    chosen = plan.draw_headers(np.array([patients]), rng)
    sample = concatenate(
        [
            tried.kept
            for tried in sample_from_headers(model, plan.headers, [chosen], SamplingParams(), rng, on_progress=in_time)
        ]
    )
    lengths, asked = np.unique(plan.headers.records["length"][chosen], return_counts=True)
    own = np.searchsorted(lengths, sample.records["length"])
    weights = (asked[own] / np.bincount(own)[own]).clip(max=5)
    return sparse.csr_array(amounts_of(sample, np.arange(len(sample)), model.vocab, np.inf) * weights[:, None])


def tilt(trained: Checkpoint, wanted: TargetMoments, end: float) -> None:
    """Sample, compare, and lean towards what came too seldom or too low, in rounds, until the monotonic `end`."""
    if not wanted.usable.any():
        return
    model, rng = trained.model, np.random.default_rng(0)
    at, plan = MomentLayout.of(model.vocab), _evened(trained, wanted.longest)
    if not plan.weights.any():
        return
    stride, before = np.full(len(at), _STRIDE), np.zeros(wanted.sums.shape)
    tilts, movable = [before], _movable(trained.tokenizer, at, len(before))
    patients = _FIRST_STEPS / np.average(plan.headers.records["length"].clip(max=wanted.longest), weights=plan.weights)
    rounds = int(np.clip((end - time.monotonic()) / _SECONDS_A_ROUND, *_ROUNDS))
    with track("Matching the data's averages", rounds) as update, suppress(TimeoutError):
        for done in range(1, rounds + 1):
            began, patients = time.monotonic(), np.clip(patients, 50, min(50 + trained.patients / 2, _MOST_PATIENTS))
            amounts = _sampled(model, plan, int(patients), rng, end)
            error, precision = estimate_corrections(amounts, wanted, at)
            # How strongly a mean answers to its tilt varies, so each finds its own stride.
            agreement, before = (error * before * precision).sum(0), error
            stride = (stride * np.select([agreement > 0, agreement < 0], [1.25, 0.6], 1)).clip(max=_LONGEST_STRIDE)
            counts = amounts.sum(0).reshape(error.shape).sum(0)
            tilts.append(tilts[-1] + _carried_back(stride * error * movable, counts, at))
            _lean(model, tilts[-1], at)
            update(done)
            took, left = time.monotonic() - began, end - time.monotonic()
            if took > left:
                break
            patients *= np.clip(left / max(rounds - done, 1) / took * 0.95, 1, 4)
    _lean(model, np.mean(tilts[int(0.6 * len(tilts)) :], axis=0), at)  # each round has its sample's noise in it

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
from synthehr.generate.sample.patients import attempt
from synthehr.generate.sample.quotas import CohortPlan, plan_cohort
from synthehr.generate.sample.step import SamplingParams
from synthehr.generate.settings import Request
from synthehr.generate.train.moments import Columns, TargetMoments, amounts_of
from synthehr.model.generator import Generator
from synthehr.progress import track
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import concatenate
from synthehr.timeline.vocab_arrays import SAME_INSTANT, TILTS

SHARE = 0.12  # of the training's time. A short training needs a minute all the same, or a third of what it has.
_FEWEST_MINUTES = 0.3  # in less, samples are too small to correct anything by
_ROUNDS, _SECONDS_A_ROUND = (4, 16), 8
_FIRST_STEPS, _MOST_PATIENTS = 150_000, 20_000
_SLACK = 0.025
_STRIDE, _LONGEST_STRIDE = 0.7, 1.2


def tilting_minutes(minutes: float, share: float = SHARE) -> float:
    tilting = max(share * minutes, min(1, minutes / 3))
    return tilting if tilting >= _FEWEST_MINUTES else 0.0


def _evened(trained: Checkpoint, longest: float) -> CohortPlan:
    """Plan a sample in which rare outcomes are less rare, since each is measured by itself."""
    plan = plan_cohort(trained, Request(), 1)
    outcome = plan.headers.outcomes(trained.model.lexicon)
    weights = plan.weights * (plan.headers.records["length"] <= longest)
    return replace(plan, weights=weights / np.sqrt(np.bincount(outcome, weights)[outcome] + 1e-12))


def _beyond_doubt(error: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Shrink errors, and drop those within one standard error (the non-negative garrote)."""
    return np.nan_to_num(error * (1 - variance / error**2).clip(min=0))


@np.errstate(all="ignore")
def errors(sample: sparse.csr_array, wanted: TargetMoments, at: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return [outcomes, columns] twice: roughly the tilt that would close each gap, and how well it is known."""
    sums, squares = (amounts.sum(0).reshape(wanted.sums.shape) for amounts in (sample, sample.power(2)))
    (base, records), (real_base, _), (base_noise, _) = map(at.bases, (sums, wanted.sums, wanted.noise))
    got, aim = sums / base, wanted.sums / np.where(real_base > 3 * base_noise, real_base, np.nan)
    variance = (squares - sums**2 / records + 1) / base**2 * (1 + base / real_base) + (wanted.noise / real_base) ** 2

    # The few records that lack what nearly all have are nearly empty. Holding a code back in all would not make those.
    variance[:, at.has] += (_SLACK * got[:, at.has]) ** 2

    # How far a mean moves for a tilt of 1. A first event is a hazard, and a level carries over to later values.
    slope = (got + aim.clip(min=0)) / 2
    lacking = (1 - slope[:, at.has]).clip(min=0.05)
    slope[:, at.has] = -lacking * np.log(lacking)
    slope[:, at.goes_on] = (slope[:, at.goes_on] * (1 - slope[:, at.goes_on])).clip(min=0.02)
    slope[:, at.first], slope[:, at.level] = 1, 1.2 * np.sqrt(1 + sums[:, at.again] / sums[:, at.has])
    error, precision = ((aim - got) / slope).clip(-1, 1), slope**2 / variance
    known = wanted.usable & np.isfinite(error) & np.isfinite(precision) & (records >= 5)
    known[:, at.gap[SAME_INSTANT]] = False  # `goes_on` sets that
    error, precision = np.where(known, error, 0), np.where(known, precision, 0)
    shared = _beyond_doubt((error * precision).sum(0) / precision.sum(0), 1 / precision.sum(0))
    return shared + _beyond_doubt(error - shared, 1 / precision), precision


def _movable(tokenizer: Tokenizer, at: Columns, outcomes: int) -> np.ndarray:
    """Return [outcomes, columns]. Prediction has no hindsight, and keeps the model as it was trained."""
    movable, profile = np.ones((outcomes, len(at)), bool), tokenizer.profile
    # These codes make the outcome. A tilt would change when they come, and not whether.
    closing = tokenizer.with_role(profile.death) | tokenizer.with_role(profile.stays["hospital"].end)
    movable[0] = movable[:, at.has[closing]] = movable[:, at.again[closing]] = False
    return movable


def _carried_back(change: np.ndarray, counts: np.ndarray, at: Columns) -> np.ndarray:
    """Codes ascend within an instant, so its last ones have no rivals. They come less only if it goes on less."""
    weights = counts[at.again] + 1e-9
    later, among = (np.cumsum(part[..., ::-1], -1)[..., ::-1] for part in (weights * change[:, at.again], weights))
    means = later / among
    change[:, at.goes_on[:-1]] += means[:, 1:] - means[:, :1]
    return change


def _lean(model: Generator, tilts: np.ndarray, at: Columns) -> None:
    model.tilt.copy_(torch.as_tensor(tilts[:, : at.gap[0]]).unflatten(1, (TILTS, -1)).mT)
    model.gap_tilt.copy_(torch.as_tensor(tilts[:, at.gap]))


def _sampled(
    model: Generator, plan: CohortPlan, patients: int, rng: np.random.Generator, end: float
) -> sparse.csr_array:
    """Return a sample's amounts. A cohort would redraw its failed timelines, so others of their length stand in."""

    def in_time(finished: int) -> None:
        if time.monotonic() > end:
            raise TimeoutError

    chosen = plan.choose(np.array([patients]), rng)
    sample = concatenate(
        [tried.kept for tried in attempt(model, plan.headers, [chosen], SamplingParams(), rng, tick=in_time)]
    )
    lengths, asked = np.unique(plan.headers.records["length"][chosen], return_counts=True)
    own = np.searchsorted(lengths, sample.records["length"])
    weights = (asked[own] / np.bincount(own)[own]).clip(max=5)
    return sparse.csr_array(amounts_of(sample, np.arange(len(sample)), model.lexicon, np.inf) * weights[:, None])


def tilt(trained: Checkpoint, wanted: TargetMoments, end: float) -> None:
    """Sample, compare, and lean towards what came too seldom or too low, in rounds, until the monotonic `end`."""
    if not wanted.usable.any():
        return
    model, rng = trained.model, np.random.default_rng(0)
    at, plan = Columns.of(model.lexicon), _evened(trained, wanted.longest)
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
            error, precision = errors(amounts, wanted, at)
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

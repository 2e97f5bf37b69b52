"""Tilt a trained generator until its samples have the training set's moments. No real record is read.

Training scores one step at a time, given a real past. In a sample small errors feed on themselves, and an outcome,
which moves each step only a little, ends up showing too faintly.
"""

import time
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse

from synthehr.generate.moments import Columns, Moments, amounts_of
from synthehr.generate.patients import attempt
from synthehr.generate.quotas import Plan, plan_cohort
from synthehr.generate.settings import Request
from synthehr.generate.step import Rules
from synthehr.generate.trained import Trained
from synthehr.model.generator import Generator
from synthehr.model.tokens import Timelines, concatenate
from synthehr.progress import track

SHARE, _FEWEST_SECONDS = 0.12, 12  # of the training's time; in less, a sample is too small to correct anything by
_ROUNDS, _FIRST_STEPS, _MOST_PATIENTS = 8, 50_000, 20_000
_STRIDE, _LONGEST_STRIDE = 0.8, 2.0


def tilting_minutes(minutes: float, share: float = SHARE) -> float:
    return share * minutes if 60 * share * minutes >= _FEWEST_SECONDS else 0.0


def _evened(trained: Trained, longest: float) -> Plan:
    """Plan a sample in which rare outcomes are less rare, since each is measured by itself."""
    plan = plan_cohort(trained, Request(), 1)
    outcome = plan.headers.outcomes(trained.model.lexicon)
    weights = plan.weights * (plan.headers.records["length"] <= longest)
    return replace(plan, weights=weights / np.sqrt(np.bincount(outcome, weights)[outcome] + 1e-12))


def _beyond_doubt(error: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Shrink errors, and drop those within one standard error (the non-negative garrote)."""
    return np.nan_to_num(error * (1 - variance / error**2).clip(min=0))


@np.errstate(all="ignore")
def errors(sample: sparse.csr_array, wanted: Moments, at: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return [outcomes, columns] twice: roughly the tilt that would close each gap, and how well it is known."""
    sums, squares = (amounts.sum(0).reshape(wanted.sums.shape) for amounts in (sample, sample.power(2)))
    base, real_base = sums[:, at.bases], wanted.sums[:, at.bases]
    got, aim = sums / base, wanted.sums / np.where(real_base > 3 * wanted.noise[at.bases], real_base, np.nan)
    records = sums[:, np.where(at.bases == at.steps, at.records, at.bases)]
    variance = (squares - sums**2 / records + 1) / base**2 * (1 + base / real_base) + (wanted.noise / real_base) ** 2

    # How far a mean moves for a tilt of 1. A first event is a hazard, and a level carries over to later values.
    slope = (got + aim.clip(min=0)) / 2
    lacking = (1 - slope[:, at.has]).clip(min=0.005)
    slope[:, at.has] = -lacking * np.log(lacking)
    slope[:, at.first], slope[:, at.level] = 1, 1.2 * np.sqrt(1 + sums[:, at.again] / sums[:, at.has])
    error, precision = ((aim - got) / slope).clip(-1, 1), slope**2 / variance
    known = np.isfinite(error) & np.isfinite(precision) & (records >= 5)
    error, precision = np.where(known, error, 0), np.where(known, precision, 0)
    shared = _beyond_doubt((error * precision).sum(0) / precision.sum(0), 1 / precision.sum(0))
    return shared + _beyond_doubt(error - shared, 1 / precision), precision


def _lean(model: Generator, tilts: np.ndarray, at: Columns) -> None:
    by_code = np.stack([tilts[:, part] for part in (at.has, at.again, at.first, at.level)], -1)
    model.tilt.copy_(torch.as_tensor(by_code))
    model.gap_tilt.copy_(torch.as_tensor(tilts[:, at.gap]))


def _sample(trained: Trained, plan: Plan, patients: int, rng: np.random.Generator) -> Timelines:
    tries = attempt(trained.model, plan.headers, [plan.choose(np.array([patients]), rng)], Rules(), rng)
    return concatenate([tried.kept for tried in tries])


def tilt(trained: Trained, wanted: Moments, end: float) -> None:
    """Sample, compare, and lean towards what came too seldom or too low, in rounds, until the monotonic `end`."""
    model, rng = trained.model, np.random.default_rng(0)
    at, plan = Columns.of(model.lexicon), _evened(trained, wanted.longest)
    if not plan.weights.any():
        return
    stride, before = np.full(len(at), _STRIDE), np.zeros(wanted.sums.shape)
    tilts = [before]
    patients = _FIRST_STEPS / np.average(plan.headers.records["length"].clip(max=wanted.longest), weights=plan.weights)
    with track("Matching the data's averages", _ROUNDS) as update:
        for done in range(1, _ROUNDS + 1):
            began, patients = time.monotonic(), np.clip(patients, 50, min(2 * trained.patients, _MOST_PATIENTS))
            sample = _sample(trained, plan, int(patients), rng)
            amounts = amounts_of(sample, np.arange(len(sample)), model.lexicon, wanted.longest, wanted.scale)
            error, precision = errors(amounts, wanted, at)
            # How strongly a mean answers to its tilt varies, so each finds its own stride.
            agreement, before = (error * before * precision).sum(0), error
            stride = (stride * np.select([agreement > 0, agreement < 0], [1.25, 0.6], 1)).clip(max=_LONGEST_STRIDE)
            tilts.append(tilts[-1] + stride * error)
            _lean(model, tilts[-1], at)
            update(done)
            took, left = time.monotonic() - began, end - time.monotonic()
            if took > left:
                break
            patients *= np.clip(left / max(_ROUNDS - done, 1) / took, 1, 4)
    _lean(model, np.mean(tilts[len(tilts) // 2 :], axis=0), at)  # each round has its sample's noise in it

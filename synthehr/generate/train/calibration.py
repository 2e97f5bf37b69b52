"""Calibrate a trained generator: adjust biases on its outputs until its samples have the training set's moments.

Training scores one step at a time, given a real past. In a sample, small errors compound (exposure bias), and an
outcome, which moves each step only a little, shows too faintly. Calibration corrects both by moment matching through
exponential tilting: each outcome gets biases on the logits of codes and gaps and on the centres of values. It reads
only `TargetMoments`, and no real record.
"""

import math
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse

from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.sample.params import SamplingParams
from synthehr.generate.sample.patients import sample_from_headers
from synthehr.generate.sample.quotas import CohortPlan, plan_cohort
from synthehr.generate.settings import Request
from synthehr.generate.train.corrections import BiasOptimiser
from synthehr.generate.train.moments import MomentLayout, TargetMoments, statistics_by_person
from synthehr.model.generator import Generator
from synthehr.progress import track
from synthehr.timeline.tokens import concatenate
from synthehr.timeline.vocab_arrays import BIASES_PER_CODE

# Under a cap, time for calibration is taken from training. A short training gives it half a minute, or else a third.
DEFAULT_TIME_SHARE = 0.12
_WANTED_SECONDS = 30
_MIN_SECONDS = 18  # in less, the samples would be too small to correct anything

# More rounds converge further. Under a cap there may be fewer, since a smaller sample is noisier.
_ROUNDS_RANGE = (4, 12)
_SECONDS_PER_ROUND = 6

# The first sample is small, since its corrections are large, and the speed of sampling is not yet known. Later ones
# grow as far as the time allows.
_FIRST_SAMPLE_STEPS = 150_000
_MAX_SAMPLE_STEPS = 450_000
_MIN_SAMPLE_PATIENTS = 50
_MAX_SAMPLE_PATIENTS = 20_000
_TIME_MARGIN = 0.95  # a round that overruns the deadline is lost


def calibration_seconds(seconds: float, share: float = DEFAULT_TIME_SHARE) -> float:
    """Return how many of a training's `seconds` to keep for calibration: 0 if they would be too few to be of use."""
    reserved = max(share * seconds, min(_WANTED_SECONDS, seconds / 3))
    return reserved if reserved >= _MIN_SECONDS else 0.0


def _outcome_balanced_plan(checkpoint: Checkpoint, max_length: float) -> CohortPlan:
    """Plan samples of timelines up to `max_length`, with each outcome drawn by the square root of its true share.

    Each outcome's moments are measured separately, so a rare one needs more than its share of a sample.
    """
    plan = plan_cohort(checkpoint, Request(), 1)
    outcome = plan.headers.outcomes(checkpoint.model.vocab)
    weights = plan.weights * (plan.headers.records["length"] <= max_length)
    outcome_shares = np.bincount(outcome, weights)
    return replace(plan, weights=weights / np.sqrt(outcome_shares[outcome] + 1e-12))


def _adjustable_biases(checkpoint: Checkpoint, layout: MomentLayout, outcomes: int) -> np.ndarray:
    """Return an [outcomes, columns] mask of the biases that calibration may change."""
    adjustable = np.ones((outcomes, len(layout)), bool)
    # Outcome 0 is a timeline without control tokens. Prediction reads those, and keeps the model as it was trained.
    adjustable[0] = False
    # Deaths and discharges define the outcome, so a bias would change only when they come, and not whether.
    tokenizer = checkpoint.tokenizer
    profile = tokenizer.profile
    defines_outcome = tokenizer.with_role(profile.death) | tokenizer.with_role(profile.stays["hospital"].end)
    clusters = checkpoint.model.vocab.clusters.of_code[defines_outcome]
    adjustable[:, layout.has_code[clusters]] = False
    adjustable[:, layout.later_events[clusters]] = False
    return adjustable


def _set_biases(model: Generator, biases: np.ndarray, layout: MomentLayout) -> None:
    """Copy [outcomes, columns] biases into the model's calibration buffers, which the sampler reads."""
    code_columns = torch.as_tensor(biases[:, : layout.gap[0]])
    by_kind = code_columns.unflatten(1, (BIASES_PER_CODE, -1))  # [outcomes, BIASES_PER_CODE, clusters]
    model.code_calibration.copy_(by_kind.mT)
    model.gap_calibration.copy_(torch.as_tensor(biases[:, layout.gap]))


def _sample_statistics(
    model: Generator, plan: CohortPlan, patients: int, rng: np.random.Generator, deadline: float
) -> sparse.csr_array:
    """Sample `patients` timelines, and return [kept timelines, outcomes * columns] of their statistics.

    Raises TimeoutError once `time.monotonic()` passes `deadline`.
    """

    def raise_if_late(_finished: int) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    headers = plan.draw_headers(np.array([patients]), rng)
    shards = sample_from_headers(model, plan.headers, [headers], SamplingParams(), rng, on_progress=raise_if_late)
    sample = concatenate([shard.kept for shard in shards])
    return statistics_by_person(sample, np.arange(len(sample)), model.vocab, max_length=np.inf)


def _sample_growth(seconds_taken: float, seconds_left: float, rounds_left: int) -> float:
    """Return the factor by which the next sample may exceed the last, so that the rounds left fill the time left."""
    seconds_per_round = seconds_left / max(rounds_left, 1)
    return max(seconds_per_round / seconds_taken * _TIME_MARGIN, 1)


def calibrate(checkpoint: Checkpoint, target: TargetMoments, deadline: float = math.inf) -> None:
    """Set the model's calibration biases, in rounds: sample, compare the sample's moments with `target`, and correct.

    The rounds end by `deadline`, a time on the clock of `time.monotonic`.
    """
    if not target.usable.any():
        return
    plan = _outcome_balanced_plan(checkpoint, target.longest)
    if not plan.weights.any():
        return
    model = checkpoint.model
    layout = MomentLayout.of(model.vocab)
    optimiser = BiasOptimiser(target, layout, _adjustable_biases(checkpoint, layout, len(target.sums)))
    rng = np.random.default_rng(0)

    mean_length = np.average(plan.headers.records["length"].clip(max=target.longest), weights=plan.weights)
    patients = _FIRST_SAMPLE_STEPS / mean_length
    # The targets have the training set's own sampling error, so far larger samples would gain little.
    max_patients = min(_MIN_SAMPLE_PATIENTS + checkpoint.patients / 2, _MAX_SAMPLE_PATIENTS)
    max_patients = np.clip(_MAX_SAMPLE_STEPS / mean_length, _MIN_SAMPLE_PATIENTS, max_patients)
    rounds = int(np.clip((deadline - time.monotonic()) / _SECONDS_PER_ROUND, *_ROUNDS_RANGE))

    with track("Matching the data's averages", rounds) as update, suppress(TimeoutError):
        for round_number in range(1, rounds + 1):
            began = time.monotonic()
            patients = np.clip(patients, _MIN_SAMPLE_PATIENTS, max_patients)
            sample = _sample_statistics(model, plan, int(patients), rng, deadline)
            _set_biases(model, optimiser.step(sample), layout)
            update(round_number)

            seconds_taken = time.monotonic() - began
            seconds_left = deadline - time.monotonic()
            if seconds_taken > seconds_left:
                break
            patients *= _sample_growth(seconds_taken, seconds_left, rounds - round_number)
    _set_biases(model, optimiser.averaged_biases(), layout)

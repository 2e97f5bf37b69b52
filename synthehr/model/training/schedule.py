"""When a training checks its tuning loss, when it ends, and its learning rate on the way.

The data decides. A training runs until its tuning loss levels off, and then cools down for a while, but it never takes
more than its limit of steps. Only a cap on time makes any of this depend on the machine.
"""

import math
from dataclasses import dataclass, field

# The learning rate rises over the first share of the budget and falls over the last.
_WARM_UP_SHARE = 0.02
_MAX_WARM_UP_STEPS = 100
_COOL_DOWN_SHARE = 0.7
_FIRST_RATE_FACTOR = 0.02
_LAST_RATE_FACTOR = 0.01

# The loss has levelled off once twice the steps would lower it by less than this share, at its recent pace.
_MIN_GAIN_PER_DOUBLING = 0.01
_RECENT_SHARE = 1 / 3  # of the steps so far, over which that pace is measured
_STEPS_AFTER_PLATEAU = 0.5  # for the cool-down, as a share of those before it

# However high the limit of steps, checks are no further apart than the larger of these.
_STEPS_BETWEEN_CHECKS = 400
_SHARE_BETWEEN_CHECKS = 0.25  # of the steps so far

LossCurve = list[tuple[int, float | None]]  # the step of each check, and its tuning loss if that was finite


@dataclass(frozen=True)
class TrainConfig:
    """The limits and the hyperparameters of a training."""

    steps: int  # at most
    seconds: float = math.inf  # at most
    until_plateau: bool = False  # end sooner if the tuning loss levels off
    batch: int = 1  # examples in a step, which is only reported
    checks: int = 12  # validations, evenly spread over `steps`
    learning_rate: float = 0.008  # Muon's peak; AdamW's rates are derived from it
    weight_decay: float = 0.1  # of the hidden matrices; the layers' other parameters get a tenth of it
    embedding_weight_decay: float = 0.01  # of the parameters outside linear layers, which are mostly look-up tables
    seed: int = 0


@dataclass
class TrainResult:
    """How far a training has come. The field names are stored in checkpoints and in the run's files."""

    steps: int = 0
    examples: int = 0  # read in those steps; for a generator, events
    seconds: float = 0.0
    checks: int = 0
    check_seconds: float = 0.0  # of `seconds`
    best_check: int = 0  # counted from 1
    best_loss: float | None = None
    stopped_early: bool = False  # by memorisation, or by a tuning loss that got worse
    plateau_step: int | None = None  # at which the tuning loss levelled off
    cut_short_at: float | None = None  # the share of its planned steps that it had taken when its time ran out
    curve: LossCurve = field(default_factory=list)


def planned_steps(config: TrainConfig, result: TrainResult) -> int:
    """Return the step at which the training will end, as far as is known by now."""
    if result.plateau_step is None:
        return config.steps
    return min(config.steps, math.ceil(result.plateau_step * (1 + _STEPS_AFTER_PLATEAU)))


def budget_used(config: TrainConfig, result: TrainResult, seconds: float) -> float:
    """Return the larger of the shares of the planned steps and of the time that are spent, at most 1."""
    return min(max(result.steps / planned_steps(config, result), seconds / config.seconds), 1)


def learning_rate_factor(config: TrainConfig, result: TrainResult, progress: float) -> float:
    """Return the share of the peak learning rate at this `budget_used`: a rise, a plateau, then a fall."""
    warming_up = max(progress / _WARM_UP_SHARE, result.steps / _MAX_WARM_UP_STEPS) + _FIRST_RATE_FACTOR
    cooling_down = (1 - progress) / _COOL_DOWN_SHARE + _LAST_RATE_FACTOR
    return min(warming_up, 1, cooling_down)


def is_check_due(config: TrainConfig, result: TrainResult, progress: float) -> bool:
    """Say whether to validate now. A training that the clock will cut short still has its first check early."""
    if not result.checks and progress * config.checks >= 1:
        return True
    last_check = result.curve[-1][0] if result.curve else 0
    if result.steps * config.checks // config.steps > last_check * config.checks // config.steps:
        return True
    interval = max(_STEPS_BETWEEN_CHECKS, _SHARE_BETWEEN_CHECKS * last_check)
    return config.until_plateau and result.steps - last_check >= interval


def has_levelled_off(curve: LossCurve) -> bool:
    """Say whether the tuning loss has all but stopped falling."""
    step, loss = curve[-1]
    earlier = [(at, score) for at, score in curve if at <= (1 - _RECENT_SHARE) * step and score is not None]
    if not earlier or loss is None or step < _STEPS_BETWEEN_CHECKS:
        return False
    earlier_step, earlier_loss = earlier[-1]
    gain_per_doubling = (earlier_loss - loss) / math.log2(step / earlier_step)
    return gain_per_doubling < _MIN_GAIN_PER_DOUBLING * loss

"""Measure how a risk changes when past events are removed from the history (occlusion).

An event's effect is the change in risk when it is taken out of the history and the futures are sampled again with the
same random numbers. That is an association which the model has learnt, not what acting on the event would do.
"""

from collections.abc import Sequence

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME, histories
from synthehr.cohort.profile import has_role
from synthehr.cohort.read import CODE, ID, TIME, VALUE
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint
from synthehr.predict.context import PredictionContext
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import mean_and_error
from synthehr.predict.futures import MAX_FUTURES, SimulationConfig, random_keys, simulate
from synthehr.predict.history import encode_histories
from synthehr.predict.labels import START
from synthehr.predict.task import Task, event_selector
from synthehr.timeline.tokenizer import Tokenizer

_MAX_CANDIDATES = 48  # codes to try removing; each costs one more set of futures
_SHORTLIST = 8  # codes that are measured again, and listed
_SHORTLIST_FUTURES_FACTOR = 4  # that second measurement samples this many times the futures
_MIN_EFFECT = 0.0005  # a smaller change in risk would be shown as 0.0 points


def require_risk_tasks(tasks: Sequence[Task]) -> None:
    """Refuse any task whose answer is a class or a number."""
    for task in tasks:
        if task.answer != "probability":
            raise InputError(f"Task `{task.name}` asks for a {task.answer}; only a risk can be explained.")


def removal_effects(
    checkpoint: Checkpoint,
    encoded: EncodedTask,
    events: pl.DataFrame,
    case: pl.DataFrame,
    removals: Sequence[pl.Expr],
    simulation: SimulationConfig,
) -> pl.DataFrame:
    """Compare one case's risk with what it is without the past events that each of `removals` selects.

    Return a row for each removal: the number of `events` removed, the `risk_without` them, the `effect` (risk minus
    risk_without) with the `low` and `high` ends of its 95% interval, and the `risk` with the whole history.
    """
    tokenizer = checkpoint.tokenizer
    whole = histories(events, case, tokenizer.profile)
    reduced = [whole.filter(~removal.fill_null(False)) for removal in removals]
    variants = [
        variant.with_columns(subject_id=pl.lit(number, pl.Int64)) for number, variant in enumerate([whole, *reduced])
    ]
    at = pl.concat([case.select(ID, PREDICTION_TIME, START.alias(encoded.start_column))] * len(variants))
    prompts = encode_histories(pl.concat(variants), at, tokenizer)
    keys = random_keys(simulation.seed, at["subject_id"].to_numpy())  # all the same, so that the futures are paired
    (estimates,) = simulate(checkpoint, [encoded], prompts, keys, simulation, "reach")

    risks = estimates.values.mean(1).clip(0, 1)
    effect, error, t = mean_and_error(estimates.values[0] - estimates.values[1:])
    effects = pl.DataFrame(
        {
            "events": [whole.height - history.height for history in reduced],
            "risk_without": risks[1:],
            "effect": effect,
            "low": effect - t * error,
            "high": effect + t * error,
        }
    )
    return effects.with_columns(risk=pl.lit(risks[0]))


def _candidate_codes(events: pl.DataFrame, case: pl.DataFrame, task: Task, tokenizer: Tokenizer) -> pl.DataFrame:
    """Choose the codes of a case's history to try removing. Return each `code` with its `latest` time and `value`.

    The birth, the task's start and the ends of stays are never removed, as they give the record its structure. With too
    many codes, the most recent are taken in turn from those that came once, such as diagnoses, and those that recur.
    """
    profile = tokenizer.profile
    stay_ends = [f"@{name}.end" for name in profile.stays]
    is_structural = has_role(profile.birth) | event_selector([*task.start, *stay_ends], profile)
    past = events.filter(TIME <= case["prediction_time"][0], ~is_structural, CODE.is_in(tokenizer.names))
    codes = past.group_by(CODE).agg(latest=TIME.last(), value=VALUE.last(), repeats=pl.len())
    recency_rank = pl.col("latest").rank("ordinal", descending=True).over(pl.col("repeats") == 1)
    return codes.sort(CODE).sort(recency_rank, CODE).head(_MAX_CANDIDATES).drop("repeats")


def influential_codes(
    context: PredictionContext,
    encoded: EncodedTask,
    events: pl.DataFrame,
    case: pl.DataFrame,
    simulation: SimulationConfig,
) -> pl.DataFrame:
    """Return the past codes whose removal changes one case's risk most, largest effect first.

    All the events of a code are removed together, since one of many repeats seldom matters.
    """

    def rank_by_effect(codes: pl.DataFrame, config: SimulationConfig) -> pl.DataFrame:
        removals = [CODE == code for code in codes["code"]]
        effects = removal_effects(context.checkpoint, encoded, events, case, removals, config)
        size = pl.col("effect").abs()
        return codes.hstack(effects).filter(size >= _MIN_EFFECT).sort(size, descending=True, maintain_order=True)

    candidates = _candidate_codes(events, case, encoded.task, context.tokenizer)
    shortlist = rank_by_effect(candidates, simulation).head(_SHORTLIST).select(candidates.columns)

    # The largest of many noisy effects are too large, so the shortlist is measured again with new random numbers.
    futures = min(_SHORTLIST_FUTURES_FACTOR * simulation.futures, MAX_FUTURES)
    influences = rank_by_effect(shortlist, SimulationConfig(futures, seed=simulation.seed + 1))
    description = CODE.replace_strict(context.cohort.descriptions(), default=None, return_dtype=pl.String)
    return influences.with_columns(description=description)

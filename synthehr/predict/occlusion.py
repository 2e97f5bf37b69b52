"""How a risk differs without some past events.

An event's effect is the change in risk when it is taken out of the history and the futures are sampled again with the
same random numbers. That is an association which the model has learnt, not what acting on the event would do.
"""

from collections.abc import Sequence

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME, histories
from synthehr.cohort.profile import has_role
from synthehr.cohort.read import CODE, ID, TIME, VALUE
from synthehr.errors import InputError
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import mean_and_error
from synthehr.predict.futures import MOST_FUTURES, SimulationConfig, keys_of, simulate, start_column
from synthehr.predict.history import encode_histories
from synthehr.predict.labels import START
from synthehr.predict.task import Task, selector
from synthehr.predict.task_selection import Setting

_REMOVED, _LISTED = 48, 8
_CLOSER_LOOK = 4  # times the futures
_LEAST_EFFECT = 0.0005


def record_of(setting: Setting, subject: int) -> pl.DataFrame:
    if not -(2**63) <= subject < 2**63 or not len(cohort := setting.cohort.only([subject])):
        raise InputError("The data has no such subject_id.")
    return cohort.frame()


def only_risks(tasks: Sequence[Task]) -> Sequence[Task]:
    for task in tasks:
        if task.answer != "probability":
            raise InputError(f"Task `{task.name}` asks for a {task.answer}; only a risk can be explained.")
    return tasks


def _effects(
    setting: Setting,
    question: EncodedTask,
    events: pl.DataFrame,
    case: pl.DataFrame,
    removals: Sequence[pl.Expr],
    simulation: SimulationConfig,
) -> pl.DataFrame:
    """Return the risk at one case's time with the whole history, and without what each expression selects."""
    whole = histories(events, case, setting.tokenizer.profile)
    variants = [whole, *(whole.filter(~removal.fill_null(False)) for removal in removals)]
    known = pl.concat(variant.with_columns(subject_id=pl.lit(n, pl.Int64)) for n, variant in enumerate(variants))
    at = pl.concat([case.select(ID, PREDICTION_TIME, START.alias(start_column(question)))] * len(variants))
    keys = keys_of(simulation.seed, at["subject_id"].to_numpy())
    prompts = encode_histories(known, at, setting.tokenizer)
    (drawn,) = simulate(setting.trained, [question], prompts, keys, simulation, "reach")
    risks, (effect, error, z) = drawn.values.mean(1).clip(0, 1), mean_and_error(drawn.values[0] - drawn.values[1:])
    columns = {"risk_without": risks[1:], "effect": effect}
    removed = [whole.height - variant.height for variant in variants[1:]]
    return pl.DataFrame(
        {"events": removed, **columns, "low": effect - z * error, "high": effect + z * error}
    ).with_columns(pl.lit(risks[0]).alias("risk"))


def influences_on(
    setting: Setting, question: EncodedTask, events: pl.DataFrame, case: pl.DataFrame, simulation: SimulationConfig
) -> pl.DataFrame:
    """Take out each code in turn. One of many repeats seldom matters, so a code's events go together."""
    tokenizer, profile = setting.tokenizer, setting.tokenizer.profile
    ends = [f"@{name}.end" for name in profile.stays]
    frame = has_role(profile.birth) | selector([*question.task.start, *ends], profile)
    past = events.filter(TIME <= case["prediction_time"][0], ~frame, CODE.is_in(tokenizer.names))
    codes = past.group_by(CODE).agg(latest=TIME.last(), value=VALUE.last(), repeats=pl.len())
    # With too many to try, keep the most recent and those that came once, such as diagnoses.
    turn = pl.col("latest").rank("ordinal", descending=True).over(pl.col("repeats") == 1)
    codes = codes.sort(CODE).sort(turn, CODE).head(_REMOVED).drop("repeats")

    def ranked(codes: pl.DataFrame, simulation: SimulationConfig) -> pl.DataFrame:
        effects = _effects(setting, question, events, case, [CODE == code for code in codes["code"]], simulation)
        table = codes.hstack(effects).filter(pl.col("effect").abs() >= _LEAST_EFFECT)
        return table.sort(pl.col("effect").abs(), descending=True, maintain_order=True)

    # The largest of many noisy effects are too large, so the shortlist is measured again with new random numbers.
    shortlist = ranked(codes, simulation).head(_LISTED).select(codes.columns)
    again = SimulationConfig(min(_CLOSER_LOOK * simulation.futures, MOST_FUTURES), seed=simulation.seed + 1)
    described = CODE.replace_strict(setting.cohort.descriptions(), default=None, return_dtype=pl.String)
    return ranked(shortlist, again).with_columns(description=described)

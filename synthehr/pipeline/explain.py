"""`synthehr explain`: one patient's risks over a stay, and the past events behind them (ARES; Renc et al., 2025)."""

from datetime import datetime
from pathlib import Path

import polars as pl

from synthehr.cohort.histories import PREDICTION_TIME
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.predict.context import PredictionContext, open_context
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.estimates import RISK
from synthehr.predict.explanation import Explanation, RiskTrajectory, cases_while_at_risk, times_over_stay
from synthehr.predict.futures import SimulationConfig
from synthehr.predict.occlusion import influential_codes, require_risk_tasks
from synthehr.predict.output import validate_destination
from synthehr.predict.predictors import futures_predictor, predict_cases
from synthehr.predict.task_selection import CodeOption, DurationOption, TaskOption, choose_tasks, encode_tasks
from synthehr.progress import track
from synthehr.report.risk import write_risk_page
from synthehr.run.shortfall import shortfall_notes

_DEFAULT_TASKS = ("hospital-mortality", "icu-admission", "prolonged-stay", "composite")


def _risk_trajectory(
    context: PredictionContext,
    encoded: EncodedTask,
    events: pl.DataFrame,
    predictions: pl.DataFrame,
    stay_end: datetime,
    simulation: SimulationConfig,
) -> RiskTrajectory:
    """Summarise one task's predictions over the stay, and find the codes behind its highest risk."""
    peak = predictions.sort(RISK, descending=True, maintain_order=True).head(1)
    happened = predictions["outcome_time"][-1]
    if encoded.task.recurring and happened != stay_end:
        happened = None  # an outcome that can come again retires its risk only by ending the stay
    return RiskTrajectory(
        task=encoded.task,
        risks=predictions.select(PREDICTION_TIME, RISK, "low", "high", "expected_hours", "futures", "unfinished"),
        happened=happened,
        peak=peak["prediction_time"][0],
        influences=influential_codes(context, encoded, events, peak, simulation),
    )


def explain(
    run: str | Path = DEFAULT_RUN,
    *,
    subject: int,
    task: TaskOption = None,
    code: CodeOption = None,
    within: DurationOption = None,
    stay: int | None = None,
    data: str | Path | None = None,
    out: str | Path | None = None,
    futures: int = 100,
    seed: int = 0,
    device: str = "auto",
) -> Explanation:
    """Follow one patient's risks over a stay (from 1; by default the last), and write them as a page to `out`.

    The first task says when stays begin and end. With no `task` or `code`, the risks are those of a hospital stay.
    """
    simulation = SimulationConfig(futures, seed=seed)
    use_defaults = not (task or code)
    chosen = choose_tasks(_DEFAULT_TASKS if use_defaults else task, code, None, within)
    require_risk_tasks(chosen)
    if futures < 2 or (stay is not None and stay < 1):
        raise InputError("--futures must be at least 2, to give a band, and --stay counts from 1.")
    notes: list[str] = []

    with open_context(run, data, device) as context:
        if out:
            validate_destination(Path(out), context.run, data, [], "page")
        tokenizer = context.tokenizer
        events = context.events_of(subject)
        tasks = encode_tasks(chosen, tokenizer, notes, skip_unanswerable=use_defaults)

        times = times_over_stay(events, tasks[0].task, tokenizer.profile, stay)
        began, ended = times["prediction_time"][[0, -1]]
        cases = {encoded.name: cases_while_at_risk(events, times, encoded.task, tokenizer.profile) for encoded in tasks}
        notes += [f"Task `{name}` is never open during this stay." for name in cases if cases[name].is_empty()]
        tasks = [encoded for encoded in tasks if not cases[encoded.name].is_empty()]
        if not tasks:
            raise InputError(notes[-1])

        estimator = simulation.estimator_for(tasks)
        predictor = futures_predictor(context.checkpoint, simulation, estimator, common_random_numbers=True)
        tables = predict_cases(context.cohort, tasks, cases, tokenizer, predictor)

        trajectories = []
        with track("Removing events", len(tasks)) as update:
            for encoded in tasks:
                trajectories.append(_risk_trajectory(context, encoded, events, tables[encoded.name], ended, simulation))
                update(len(trajectories))
        notes += shortfall_notes(context.run.manifest().cut_short_at)
        explanation = Explanation(subject, began, ended, trajectories, notes, context.demo)

    if out:
        write_risk_page(Path(out), explanation)
    return explanation

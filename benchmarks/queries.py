"""Repeat EveryQuery's evaluation (Chandak et al., 2026) on held-out patients: queries against simulated futures.

python -m benchmarks.queries RUN
python -m benchmarks.queries RUN --withhold 0.2 --train-minutes 2

A task is a random code and one of eight horizons. With --withhold, a second query model is trained without ever being
asked about that share of the codes.
"""

import argparse
import tempfile
import timeit
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
from scipy.stats import spearmanr, wilcoxon

from synthehr.cohort.histories import PREDICTION_TIME, histories
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import HELD_OUT, ID, SCHEMA, TIME
from synthehr.conventions import HOUR
from synthehr.predict.context import PredictionContext, open_context
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.futures import SimulationConfig, random_keys, simulate
from synthehr.predict.history import Histories, encode_histories
from synthehr.predict.labels import is_at_risk, true_labels
from synthehr.predict.query.inference import QueryRisks, answer_queries
from synthehr.predict.query.model import QueryModel
from synthehr.predict.query.pretrain import train_query_model
from synthehr.predict.query.store import ensure_corpora, ensure_query_model
from synthehr.predict.task import code_task
from synthehr.stats.auc import auc
from synthehr.timeline.tokenizer import Tokenizer

HORIZONS = 8
FUTURES = 20
MIN_CASES_PER_ANSWER = 5


def random_times(events: pl.DataFrame, profile: Profile, min_events: int) -> pl.DataFrame:
    """Draw one prediction time for each living patient, with at least this many events by then."""
    late = events.filter(TIME.is_not_null(), pl.int_range(pl.len()).over(ID) >= min_events)
    at = late.select(ID, prediction_time=TIME, start_time=TIME).sample(fraction=1, shuffle=True, seed=0)
    at = at.unique("subject_id", keep="first").sort(ID).cast({"prediction_time": SCHEMA["time"]})
    return at.filter(is_at_risk(events, at, code_task("@death"), profile))


def task_grid(codes: np.ndarray, horizons: np.ndarray, tokenizer: Tokenizer) -> list[EncodedTask]:
    """Return a task for each code at each horizon, code by code. Each is named by its number."""
    tasks = []
    for code in codes:
        for seconds in horizons:
            task = code_task(tokenizer.names[code], within=timedelta(seconds=seconds))
            tasks.append(EncodedTask.of(task.model_copy(update={"name": str(len(tasks))}), tokenizer))
    return tasks


def risks_by_futures(context: PredictionContext, tasks: list[EncodedTask], patients: Histories) -> np.ndarray:
    """Return [histories, tasks], from futures that all the tasks share."""
    at = patients.at.with_columns(PREDICTION_TIME.alias(encoded.start_column) for encoded in tasks)
    keys = random_keys(0, at["subject_id"].to_numpy())
    results = simulate(context.checkpoint, tasks, replace(patients, at=at), keys, SimulationConfig(FUTURES), "scope")
    return np.column_stack([estimates.values.mean(1) for estimates in results])


def risks_by_query(
    model: QueryModel, tasks: list[EncodedTask], patients: Histories, horizons: np.ndarray
) -> QueryRisks:
    """Return [histories, tasks] arrays for the tasks of a `task_grid`."""
    code_sets = [np.flatnonzero(encoded.outcome) for encoded in tasks[::HORIZONS]]
    risks = answer_queries(model, patients, code_sets, horizons)[..., :HORIZONS]
    return QueryRisks(risks.recorded.reshape(len(patients), -1), risks.censored.reshape(len(patients), -1))


def task_aucs(truth: np.ndarray, risks: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Return each task's AUC among its included cases, or NaN if too few have either answer.

    All three arrays are [histories, tasks].
    """
    aucs = np.full(truth.shape[1], np.nan)
    for task, rows in enumerate(included.T):
        labels = truth[rows, task]
        if min(labels.sum(), (~labels).sum()) >= MIN_CASES_PER_ANSWER:
            aucs[task] = auc(labels, risks[rows, task])
    return aucs


def print_comparison(title: str, query_aucs: np.ndarray, futures_aucs: np.ndarray, prevalence: np.ndarray) -> None:
    """Print how the two methods' AUCs compare over the tasks, and whether the gain depends on a task's prevalence."""
    scored = ~np.isnan(query_aucs)
    gain = (query_aucs - futures_aucs)[scored]
    trend = spearmanr(prevalence[scored], gain)
    print(
        f"{title}: {len(gain)} tasks, "
        f"mean AUC {query_aucs[scored].mean():.3f} against {futures_aucs[scored].mean():.3f}; "
        f"win rate {(gain > 0).mean():.0%}, signed-rank p {wilcoxon(gain).pvalue:.1e}; "
        f"gain against prevalence: rho {trend.statistic:+.2f} (p {trend.pvalue:.1e})"
    )


def print_speeds(
    context: PredictionContext, model: QueryModel, patients: Histories, task: EncodedTask, codes: np.ndarray
) -> None:
    """Time both methods from encoded histories to answers, at the horizon of `task`."""
    horizon = np.array([task.task.within.total_seconds()])
    twenty_codes = [np.array([code]) for code in np.resize(codes, 20)]
    five_horizons = horizon * np.geomspace(0.01, 1, 5)

    def query_seconds(some: Histories, code_sets: list[np.ndarray], horizons: np.ndarray) -> float:
        """Return the fastest of seven timings, for one history."""
        timings = timeit.repeat(lambda: answer_queries(model, some, code_sets, horizons), number=1, repeat=7)
        return min(timings) / len(some)

    first_hundred = patients[np.arange(min(100, len(patients)))]
    sampling = timeit.timeit(lambda: risks_by_futures(context, [task], first_hundred), number=1) / len(first_hundred)
    for name, some in (("a history in a batch", patients), ("one history alone", patients[np.arange(1)])):
        one = query_seconds(some, twenty_codes[:1], horizon)
        hundred = query_seconds(some, twenty_codes, five_horizons)
        print(f"{name}: one query {one * 1e6:,.0f} µs; 100 queries cost {hundred / one:.2f} times that")
        if some is patients:
            print(f"{FUTURES} futures: {sampling * 1e6:,.0f} µs a history, {sampling / one:,.0f} times one query")


def train_without_asking(context: PredictionContext, codes: np.ndarray, minutes: float) -> QueryModel:
    """Train a second query model, which is never asked about these codes and is not kept."""
    withheld = np.isin(np.arange(len(context.tokenizer.entries)), codes)
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=context.run.private) as scratch:
        train, tuning = ensure_corpora(context.run, context.checkpoint, Path(scratch) / "corpora")
        model, _ = train_query_model(context.checkpoint, train, tuning, 60 * minutes, withheld=withheld)
    return model.eval()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--patients", type=int, default=400)
    parser.add_argument("--codes", type=int, default=100)
    parser.add_argument("--least-events", type=int, default=50)
    parser.add_argument("--withhold", type=float, default=0)
    parser.add_argument("--train-minutes", type=float, default=2, help="for the model with withheld codes")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with open_context(options.run, None, "auto") as context:
        tokenizer = context.tokenizer
        model = ensure_query_model(context.run, context.checkpoint)
        events = context.real.split(HELD_OUT).sample(options.patients).frame()
        at = random_times(events, tokenizer.profile, options.least_events)
        patients = encode_histories(histories(events, at, tokenizer.profile), at, tokenizer)

        codes = np.random.default_rng(0).permutation(np.flatnonzero(tokenizer.of_kind("event")))[: options.codes]
        horizons = np.geomspace(model.config.knots[0], model.config.knots[-1], HORIZONS).round()
        tasks = task_grid(codes, horizons, tokenizer)
        labels = [true_labels(events, at, encoded.task, tokenizer.profile) for encoded in tasks]
        truth = np.column_stack([table["boolean_value"] for table in labels])
        uncensored = ~np.column_stack([table["censored"] for table in labels])
        everyone = np.ones_like(truth)
        prevalence = truth.mean(0)

        by_query = risks_by_query(model, tasks, patients, horizons)
        by_futures = risks_by_futures(context, tasks, patients)
        futures_aucs = task_aucs(truth, by_futures, everyone)
        print(f"{len(patients)} histories, {len(codes)} codes, horizons of {(horizons / HOUR).round().tolist()} hours")
        query_aucs = task_aucs(truth, by_query.recorded, everyone)
        print_comparison("Recorded within the horizon", query_aucs, futures_aucs, prevalence)
        print_comparison(
            "Uncensored cases only",
            task_aucs(truth, by_query.given_follow_up, uncensored),
            task_aucs(truth, by_futures, uncensored),
            prevalence,
        )
        rising = np.diff(by_query.recorded.reshape(len(patients), -1, HORIZONS)) >= 0
        print(f"Risk does not fall with the horizon in {rising.mean():.1%} of steps")
        print_speeds(context, model, patients, tasks[-1], codes)

        if options.withhold:
            is_withheld = np.arange(len(codes)) < options.withhold * len(codes)
            second_model = train_without_asking(context, codes[is_withheld], options.train_minutes)
            aucs = task_aucs(truth, risks_by_query(second_model, tasks, patients, horizons).recorded, everyone)
            for title, chosen in (("Withheld codes", is_withheld), ("The same model's other codes", ~is_withheld)):
                print_comparison(title, np.where(chosen.repeat(HORIZONS), aucs, np.nan), futures_aucs, prevalence)


if __name__ == "__main__":
    main()

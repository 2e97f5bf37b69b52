"""Repeat EveryQuery's evaluation (Chandak et al., 2026) on held-out patients: queries against simulated futures.

python -m benchmarks.queries RUN
python -m benchmarks.queries RUN --withhold 0.2 --train-minutes 2

A task is a random code and one of eight horizons. With --withhold, a second query model is trained without ever being
asked about that share of the codes.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
from scipy.stats import spearmanr, wilcoxon

from synthehr.cohort.histories import PREDICTION_TIME, histories
from synthehr.cohort.read import HELD_OUT, ID, SCHEMA, TIME
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.futures import SimulationConfig, keys_of, simulate, start_column
from synthehr.predict.history import Histories, encode_histories
from synthehr.predict.labels import is_open, true_labels
from synthehr.predict.query.inference import Answers, ask
from synthehr.predict.query.model import QueryModel
from synthehr.predict.query.pretrain import pretrain
from synthehr.predict.query.store import corpora, ensure_query_model
from synthehr.predict.task import code_task
from synthehr.predict.task_selection import Setting, open_setting
from synthehr.stats.auc import auc

HORIZONS, FUTURES, FEWEST_A_SIDE = 8, 20, 5


def random_times(events: pl.DataFrame, setting: Setting, least: int) -> pl.DataFrame:
    """Draw one instant a living patient, with at least this many events by then."""
    late = events.filter(TIME.is_not_null(), pl.int_range(pl.len()).over(ID) >= least)
    at = late.select(ID, prediction_time=TIME, start_time=TIME).sample(fraction=1, shuffle=True, seed=0)
    at = at.unique("subject_id", keep="first").sort(ID).cast({"prediction_time": SCHEMA["time"]})
    return at.filter(is_open(events, at, code_task("@death"), setting.tokenizer.profile))


def by_futures(setting: Setting, questions: list[EncodedTask], known: Histories) -> np.ndarray:
    at = known.at.with_columns(PREDICTION_TIME.alias(start_column(question)) for question in questions)
    prompts, keys = Histories(at, known.timelines, known.now), keys_of(0, at["subject_id"].to_numpy())
    results = simulate(setting.trained, questions, prompts, keys, SimulationConfig(FUTURES), "scope")
    return np.column_stack([drawn.values.mean(1) for drawn in results])


def aucs(truth: np.ndarray, risks: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Return each task's AUC among the counted cases, or NaN if too few have either answer."""
    columns = [(y[rows], risk[rows]) for y, risk, rows in zip(truth.T, risks.T, counted.T, strict=True)]
    return np.array([auc(y, risk) if min(y.sum(), (~y).sum()) >= FEWEST_A_SIDE else np.nan for y, risk in columns])


def compare(title: str, ours: np.ndarray, theirs: np.ndarray, prevalence: np.ndarray) -> None:
    scored = ~np.isnan(ours)
    gain = (ours - theirs)[scored]
    trend = spearmanr(prevalence[scored], gain)
    print(
        f"{title}: {len(gain)} tasks, mean AUC {ours[scored].mean():.3f} against {theirs[scored].mean():.3f}; "
        f"win rate {(gain > 0).mean():.0%}, signed-rank p {wilcoxon(gain).pvalue:.1e}; "
        f"gain against prevalence: rho {trend.statistic:+.2f} (p {trend.pvalue:.1e})"
    )


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def speeds(
    setting: Setting, model: QueryModel, known: Histories, questions: list[EncodedTask], codes: np.ndarray
) -> None:
    """Time both methods from encoded histories to answers."""
    longest, some = np.array([questions[-1].task.within.total_seconds()]), known[np.arange(min(100, len(known)))]
    sampling = seconds(lambda: by_futures(setting, questions[-1:], some), 1) / len(some)
    many, horizons = [np.array([code]) for code in np.resize(codes, 20)], longest * np.geomspace(0.01, 1, 5)
    for name, asked in (("a history in a batch", known), ("one history alone", known[np.arange(1)])):
        one = seconds(lambda asked=asked: ask(model, asked, many[:1], longest), 7) / len(asked)
        hundred = seconds(lambda asked=asked: ask(model, asked, many, horizons), 7) / len(asked)
        print(f"{name}: one query {one * 1e6:,.0f} µs; 100 queries cost {hundred / one:.2f} times that")
        if asked is known:
            print(f"{FUTURES} futures: {sampling * 1e6:,.0f} µs a history, {sampling / one:,.0f} times one query")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--patients", type=int, default=400)
    parser.add_argument("--codes", type=int, default=100)
    parser.add_argument("--least-events", type=int, default=50)
    parser.add_argument("--withhold", type=float, default=0)
    parser.add_argument("--train-minutes", type=float, default=2, help="for the model with withheld codes")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    with open_setting(options.run, None, "auto") as setting:
        tokenizer, model = setting.tokenizer, ensure_query_model(setting.run, setting.trained)
        events = setting.real.split(HELD_OUT).sample(options.patients).frame()
        at = random_times(events, setting, options.least_events)
        known = encode_histories(histories(events, at, tokenizer.profile), at, tokenizer)
        codes = rng.permutation(np.flatnonzero(tokenizer.of_kind("event")))[: options.codes]
        horizons = np.geomspace(model.design.knots[0], model.design.knots[-1], HORIZONS).round()
        tasks = [
            code_task(tokenizer.names[code], within=timedelta(seconds=span)) for code in codes for span in horizons
        ]
        tasks = [task.model_copy(update={"name": str(number)}) for number, task in enumerate(tasks)]
        questions = [EncodedTask.of(task, tokenizer) for task in tasks]
        labels = [true_labels(events, at, task, tokenizer.profile) for task in tasks]
        truth, censored = (np.column_stack([own[name] for own in labels]) for name in ("boolean_value", "censored"))

        def by_query(model: QueryModel) -> Answers:
            found = ask(model, known, [np.flatnonzero(q.outcome) for q in questions[::HORIZONS]], horizons)
            return Answers(*(array[..., :HORIZONS].reshape(len(known), -1) for array in found))

        found, sampled, everyone = by_query(model), by_futures(setting, questions, known), np.ones_like(truth)
        futures, prevalence = aucs(truth, sampled, everyone), truth.mean(0)
        print(f"{len(known)} histories, {len(codes)} codes, horizons of {(horizons / 3600).round().tolist()} hours")
        compare("Recorded within the horizon", aucs(truth, found.recorded, everyone), futures, prevalence)
        followed = (aucs(truth, risks, ~censored) for risks in (found.given_follow_up, sampled))
        compare("Uncensored cases only", *followed, prevalence)
        rising = np.diff(found.recorded.reshape(len(known), -1, HORIZONS)) >= 0
        print(f"Risk does not fall with the horizon in {rising.mean():.1%} of steps")
        speeds(setting, model, known, questions, codes)

        if options.withhold:
            unasked = np.arange(len(codes)) < options.withhold * len(codes)
            withheld = np.isin(np.arange(len(tokenizer.entries)), codes[unasked])
            with tempfile.TemporaryDirectory(prefix=".scratch-", dir=setting.run.private) as scratch:
                data = corpora(setting.run, setting.trained, Path(scratch) / "corpora")
                other, _ = pretrain(setting.trained, *data, options.train_minutes, withheld=withheld)
            scores = aucs(truth, by_query(other.eval()).recorded, everyone)
            for title, side in (("Withheld codes", unasked), ("The same model's other codes", ~unasked)):
                compare(title, np.where(side.repeat(HORIZONS), scores, np.nan), futures, prevalence)


if __name__ == "__main__":
    main()

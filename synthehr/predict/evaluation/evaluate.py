"""Score predictions against what happened. No figure here rests on, or reveals a count of, too few people."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

import numpy as np
import polars as pl

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.result import TOO_FEW, rounded_count
from synthehr.predict.estimates import NUMBER, RISK
from synthehr.predict.task import Task
from synthehr.stats.bootstrap import Estimate, bootstrap_interval, has_enough_of_each_label
from synthehr.stats.metrics import TOP_K, class_metrics, number_metrics, probability_metrics, risk_quantiles

FORMAT_VERSION = 1
ZERO_SHOT = "zero_shot"
Scores = dict[str, Estimate | str]  # words, where the figure would reveal a small count


@dataclass(frozen=True)
class Subgroup:
    name: str
    cases: int  # blurred, since one task's cases are often another's but for a few
    observed: float | None  # the outcome's rate, or a number's mean
    scores: dict[str, Scores]  # of each model


@dataclass(frozen=True)
class CalibrationBin:
    cases: int  # blurred
    predicted: float
    observed: Estimate


@dataclass(frozen=True)
class Evaluation:
    task: str
    description: str
    answer: str
    everyone: Subgroup | None  # None if there are too few people
    groups: list[Subgroup] = field(default_factory=list)  # by sex and race
    calibration: list[CalibrationBin] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PredictionReport:
    method: str
    estimator: str | None
    model: str
    unit: str
    demo: bool
    seconds: float  # from reading the histories to the last answer
    futures: float | None  # a prediction, on average
    unfinished_futures: int | None
    tasks: list[Evaluation]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def _rough(mean: float) -> float:
    """Keep two digits. An exact rate is a fraction, which gives away the counts above and below its line."""
    return float(f"{mean:.2g}")


def _three_places(estimate: Estimate) -> Estimate:
    return Estimate(*(round(number, 3) for number in astuple(estimate)))


def _enough(cases: pl.DataFrame, task: Task) -> bool:
    if task.answer == "probability":
        return has_enough_of_each_label(cases[task.column].to_numpy(), cases["person"].to_numpy())
    return cases["person"].n_unique() >= MIN_PEOPLE


def scorable_cases(cases: pl.DataFrame, task: Task) -> pl.DataFrame | None:
    """Return the cases whose answer is known, if enough people have each answer."""
    known = cases.drop_nulls(task.column)
    return known if _enough(known, task) else None


def _class_scores(truth: pl.Series, ranked: pl.Series, people: np.ndarray) -> Scores:
    matches = [(ranked.list.get(k, null_on_oob=True) == truth).fill_null(False) for k in range(max(TOP_K))]
    ranks = np.select([match.to_numpy() for match in matches], range(len(matches)), np.inf)
    scores: Scores = {}
    for k, (name, estimate) in zip(TOP_K, class_metrics(ranks, people).items(), strict=True):
        right, wrong = (0 < len(np.unique(people[side])) < MIN_PEOPLE for side in (ranks < k, ranks >= k))
        scores[name] = (
            f"{TOO_FEW} people" if right else f"all but {TOO_FEW} people" if wrong else _three_places(estimate)
        )
    return scores


def _group(name: str, cases: pl.DataFrame, task: Task, models: Sequence[str], brief: bool = False) -> Subgroup:
    truth, people, scores = cases[task.column], cases["person"].to_numpy(), {}
    for model in models:
        if task.answer == "class":
            scores[model] = _class_scores(truth, cases[model], people)
        elif task.answer == "number":
            scores[model] = {**number_metrics(truth.to_numpy(), cases[model].to_numpy(), people)}
        else:
            only = {"names": ["auroc"]} if brief and model != ZERO_SHOT else {}
            scores[model] = {**probability_metrics(truth.to_numpy(), cases[model].to_numpy(), people, **only)}
    observed = None if task.answer == "class" else _rough(truth.to_numpy().mean(dtype=float))
    return Subgroup(name, rounded_count(cases.height), observed, scores)


def _shown(cases: pl.DataFrame, column: str, names: Collection[str], task: Task) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield the large groups, then the rest. Subtraction would show a small rest, so groups join it until it is not."""
    parts = {str(name): part for (name,), part in cases.sort(column).partition_by(column, as_dict=True).items()}
    shown = [name for name, part in parts.items() if name in names and _enough(part, task)]
    shown.sort(key=lambda name: -parts[name].height)
    while shown:
        rest = cases.filter(~pl.col(column).is_in(shown).fill_null(False))
        if rest.is_empty() or _enough(rest, task):
            yield from ((name, parts[name]) for name in shown)
            if rest.height:
                yield f"other or unknown {column}", rest
            return
        shown.pop()


def calibration(cases: pl.DataFrame, task: Task) -> list[CalibrationBin]:
    """Compare predicted and observed rates by decile of risk, merging deciles until each has enough people."""
    deciles = risk_quantiles(cases[ZERO_SHOT].to_numpy())
    bins, first = [], 0
    for last in np.unique(deciles):
        inside, above = cases.filter((first <= deciles) & (deciles <= last)), cases.filter(deciles > last)
        if _enough(inside, task) and (above.is_empty() or _enough(above, task)):
            observed = bootstrap_interval(np.mean, inside[task.column].to_numpy(), people=inside["person"].to_numpy())
            rate = Estimate(*map(_rough, astuple(observed)))
            bins.append(CalibrationBin(rounded_count(inside.height), _rough(inside[ZERO_SHOT].to_numpy().mean()), rate))
            first = last + 1
    return bins


def evaluate(
    task: Task, cases: pl.DataFrame | None, baselines: dict[str, pl.Series], races: Collection[str]
) -> Evaluation:
    """Score `scorable` cases that carry their predictions. `races` are the codes that a report may name."""
    about = task.name, task.description, task.answer
    if cases is None:
        short = "have, or lack, the outcome" if task.answer == "probability" else "have a known answer"
        return Evaluation(*about, None, notes=[f"Not scored: {TOO_FEW} of the evaluated people {short}."])
    ours = pl.col({"probability": RISK, "class": "classes", "number": NUMBER}[task.answer])
    notes = [] if baselines else ["No baselines: too few training patients have a prediction time and each answer."]
    if task.answer == "number" and cases[NUMBER].has_nulls():
        ours = ours.fill_null(ours.mean()).fill_null(0)
        notes.append("Where no future gave a number, the mean of the other predictions was scored.")
    cases, models = cases.with_columns(ours.alias(ZERO_SHOT), **baselines), [ZERO_SHOT, *baselines]
    shown = [*_shown(cases, "sex", ("female", "male"), task), *_shown(cases, "race", races, task)]
    return Evaluation(
        *about,
        _group("everyone", cases, task, models),
        [_group(name, part, task, models, brief=True) for name, part in shown],
        calibration(cases, task) if task.answer == "probability" else [],
        notes,
    )

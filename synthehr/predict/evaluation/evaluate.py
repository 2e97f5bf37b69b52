"""Score predictions against what happened. No figure here rests on, or reveals a count of, too few people."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

import numpy as np
import polars as pl

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.result import TOO_FEW, rounded_count
from synthehr.predict.estimates import NUMBER, SCORED_COLUMN
from synthehr.predict.task import Task
from synthehr.stats.bootstrap import Estimate, bootstrap_interval, has_enough_of_each_label
from synthehr.stats.metrics import TOP_K, class_metrics, number_metrics, probability_metrics, risk_quantiles

FORMAT_VERSION = 1
ZERO_SHOT = "zero_shot"  # the name of our own predictions, beside those of the baselines
Scores = dict[str, Estimate | str]  # by metric; words, where the figure would reveal a small count


@dataclass(frozen=True)
class Subgroup:
    """Every model's scores on one group of cases."""

    name: str
    cases: int  # rounded, since one task's cases are often another's but for a few
    observed: float | None  # the outcome's rate, or a number's mean
    scores: dict[str, Scores]  # by model


@dataclass(frozen=True)
class CalibrationBin:
    """The mean predicted risk and the observed rate in one or more neighbouring deciles of risk."""

    cases: int  # rounded
    predicted: float
    observed: Estimate


@dataclass(frozen=True)
class Evaluation:
    """The scores of one task."""

    task: str
    description: str
    answer: str
    everyone: Subgroup | None  # None if there are too few people
    groups: list[Subgroup] = field(default_factory=list)  # by sex and race
    calibration: list[CalibrationBin] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PredictionReport:
    """The content of report/prediction.json."""

    method: str
    estimator: str | None  # None for queries, as are the counts of futures
    model: str  # the generator's id
    unit: str  # what counts as one person
    demo: bool
    seconds: float  # from reading the histories to the last answer
    futures: float | None  # for one prediction, on average
    unfinished_futures: int | None
    tasks: list[Evaluation]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def _two_digits(rate: float) -> float:
    """Round to two significant digits. An exact rate is a fraction, which gives away the two counts behind it."""
    return float(f"{rate:.2g}")


def _three_decimals(estimate: Estimate) -> Estimate:
    return Estimate(*(round(number, 3) for number in astuple(estimate)))


def _has_enough_people(cases: pl.DataFrame, task: Task) -> bool:
    """Say whether the cases are of `MIN_PEOPLE` people; for a probability, that many with the outcome and without."""
    if task.answer == "probability":
        return has_enough_of_each_label(cases[task.column].to_numpy(), cases["person"].to_numpy())
    return cases["person"].n_unique() >= MIN_PEOPLE


def scorable_cases(cases: pl.DataFrame, task: Task) -> pl.DataFrame | None:
    """Return the cases whose answer is known, or None if they are of too few people to be scored."""
    labelled = cases.drop_nulls(task.column)
    return labelled if _has_enough_people(labelled, task) else None


def _is_small_count(people: np.ndarray) -> bool:
    return 0 < len(np.unique(people)) < MIN_PEOPLE


def _top_k_scores(truth: pl.Series, ranked: pl.Series, people: np.ndarray) -> Scores:
    """Return each top-k accuracy of the `ranked` lists of classes, in words if only a few people are right or wrong."""
    matches = [(ranked.list.get(k, null_on_oob=True) == truth).fill_null(False).to_numpy() for k in range(max(TOP_K))]
    rank_of_truth = np.select(matches, range(len(matches)), np.inf)  # from 0; inf if it is not listed
    scores: Scores = {}
    for k, (name, estimate) in zip(TOP_K, class_metrics(rank_of_truth, people).items(), strict=True):
        is_right = rank_of_truth < k
        if _is_small_count(people[is_right]):
            scores[name] = f"{TOO_FEW} people"
        elif _is_small_count(people[~is_right]):
            scores[name] = f"all but {TOO_FEW} people"
        else:
            scores[name] = _three_decimals(estimate)
    return scores


def _model_scores(cases: pl.DataFrame, task: Task, model: str, auroc_only: bool) -> Scores:
    """Score the predictions in the column `model`. `auroc_only` spares a probability its other metrics."""
    truth = cases[task.column]
    people = cases["person"].to_numpy()
    if task.answer == "class":
        return _top_k_scores(truth, cases[model], people)
    if task.answer == "number":
        return dict(number_metrics(truth.to_numpy(), cases[model].to_numpy(), people))
    if auroc_only:
        return dict(probability_metrics(truth.to_numpy(), cases[model].to_numpy(), people, ["auroc"]))
    return dict(probability_metrics(truth.to_numpy(), cases[model].to_numpy(), people))


def _score_subgroup(
    name: str, cases: pl.DataFrame, task: Task, models: Sequence[str], *, brief_baselines: bool
) -> Subgroup:
    """Score every model on one group of cases. With `brief_baselines`, a baseline's risks get only their AUROC."""
    scores = {model: _model_scores(cases, task, model, brief_baselines and model != ZERO_SHOT) for model in models}
    observed = None if task.answer == "class" else _two_digits(cases[task.column].to_numpy().mean(dtype=float))
    return Subgroup(name, rounded_count(cases.height), observed, scores)


def _reportable_groups(
    cases: pl.DataFrame, column: str, allowed_names: Collection[str], task: Task
) -> list[tuple[str, pl.DataFrame]]:
    """Split the cases by a column into named groups of enough people, largest first, and then all the rest as one.

    A small rest could be worked out by subtraction from the total. So the smallest groups join it until it is large
    enough (complementary suppression).
    """
    groups = {str(name): part for (name,), part in cases.sort(column).partition_by(column, as_dict=True).items()}
    shown = [name for name, part in groups.items() if name in allowed_names and _has_enough_people(part, task)]
    shown.sort(key=lambda name: -groups[name].height)
    while shown:
        named = [(name, groups[name]) for name in shown]
        rest = cases.filter(~pl.col(column).is_in(shown).fill_null(False))
        if rest.is_empty():
            return named
        if _has_enough_people(rest, task):
            return [*named, (f"other or unknown {column}", rest)]
        shown.pop()
    return []


def _calibration_bin(cases: pl.DataFrame, task: Task) -> CalibrationBin:
    observed = bootstrap_interval(np.mean, cases[task.column].to_numpy(), people=cases["person"].to_numpy())
    return CalibrationBin(
        cases=rounded_count(cases.height),
        predicted=_two_digits(cases[ZERO_SHOT].to_numpy().mean()),
        observed=Estimate(*map(_two_digits, astuple(observed))),
    )


def calibration_bins(cases: pl.DataFrame, task: Task) -> list[CalibrationBin]:
    """Compare predicted and observed rates by decile of risk, merging deciles until each bin has enough people."""
    deciles = risk_quantiles(cases[ZERO_SHOT].to_numpy())
    bins = []
    first = 0  # the lowest decile that is in no bin yet
    for last in np.unique(deciles):
        inside = cases.filter((first <= deciles) & (deciles <= last))
        above = cases.filter(deciles > last)
        if _has_enough_people(inside, task) and (above.is_empty() or _has_enough_people(above, task)):
            bins.append(_calibration_bin(inside, task))
            first = last + 1
    return bins


def evaluate(
    task: Task, cases: pl.DataFrame | None, baselines: dict[str, pl.Series], races: Collection[str]
) -> Evaluation:
    """Score one task's predictions beside the baselines', for everyone and by sex and race.

    `cases` come from `scorable_cases`, and carry their predictions. `races` are the codes that a report may name.
    """
    if cases is None:
        too_few = "have, or lack, the outcome" if task.answer == "probability" else "have a known answer"
        note = f"Not scored: {TOO_FEW} of the evaluated people {too_few}."
        return Evaluation(task.name, task.description, task.answer, everyone=None, notes=[note])

    notes = [] if baselines else ["No baselines: too few training patients have a prediction time and each answer."]
    zero_shot = pl.col(SCORED_COLUMN[task.answer])
    if task.answer == "number" and cases[NUMBER].has_nulls():
        zero_shot = zero_shot.fill_null(zero_shot.mean()).fill_null(0)
        notes.append("Where no future gave a number, the mean of the other predictions was scored.")
    cases = cases.with_columns(zero_shot.alias(ZERO_SHOT), **baselines)

    models = [ZERO_SHOT, *baselines]
    groups = _reportable_groups(cases, "sex", ("female", "male"), task) + _reportable_groups(cases, "race", races, task)
    return Evaluation(
        task.name,
        task.description,
        task.answer,
        everyone=_score_subgroup("everyone", cases, task, models, brief_baselines=False),
        groups=[_score_subgroup(name, part, task, models, brief_baselines=True) for name, part in groups],
        calibration=calibration_bins(cases, task) if task.answer == "probability" else [],
        notes=notes,
    )

"""Score every arm of a study on the same held-out patients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from synthehr.cohort.read import Cohort
from synthehr.errors import InputError
from synthehr.federate.synthesis.study_score import DownstreamScores, TaskMetric, overall_scores
from synthehr.generate.checkpoint import Checkpoint
from synthehr.predict.cases import find_cases
from synthehr.predict.encoded_task import EncodedTask, unanswerable_reason
from synthehr.predict.estimates import NUMBER, RISK
from synthehr.predict.evaluation.baselines import BOOSTING, Baselines
from synthehr.predict.evaluation.evaluate import scorable_cases
from synthehr.predict.futures import SimulationConfig
from synthehr.predict.predictors import futures_predictor, predict_cases
from synthehr.predict.task import Task
from synthehr.stats.auc import auc
from synthehr.stats.bootstrap import Estimate, bootstrap_interval
from synthehr.stats.metrics import number_metrics, probability_metrics
from synthehr.timeline.tokenizer import Tokenizer

Answers = dict[str, pl.Series]  # by task; one that an arm cannot learn is absent
_METRICS = {"probability": "auroc", "class": "top_1", "number": "mae"}
_COLUMNS = {"probability": RISK, "class": "classes", "number": NUMBER}


@dataclass(frozen=True)
class HeldOutTasks:
    cohort: Cohort
    tasks: list[Task]
    cases: dict[str, pl.DataFrame]

    @classmethod
    def of(cls, cohort: Cohort, tasks: Sequence[Task], shared: Tokenizer, notes: list[str]) -> "HeldOutTasks":
        """Keep the tasks that the data has the codes and enough held-out cases for, and note the others."""
        reasons = {task.name: unanswerable_reason(task, shared) for task in tasks}
        possible = [task for task in tasks if not reasons[task.name]]
        found = find_cases(cohort, possible, shared.profile) if possible else {}
        cases = {task.name: own for task in possible if (own := scorable_cases(found[task.name], task)) is not None}
        for task in possible:
            if task.name not in cases:
                reasons[task.name] = f"Too few held-out people have each answer to task `{task.name}`."
        notes.extend(filter(None, reasons.values()))
        if not cases:
            raise InputError(f"{notes[0]} Name an outcome with --code and --after.")
        return cls(cohort, [task for task in tasks if task.name in cases], cases)

    def by_futures(self, trained: Checkpoint, simulation: SimulationConfig) -> Answers:
        tokenizer = trained.tokenizer
        if not (
            questions := [
                EncodedTask.of(task, tokenizer) for task in self.tasks if not unanswerable_reason(task, tokenizer)
            ]
        ):
            return {}
        method = futures_predictor(trained, simulation, simulation.estimator_for(questions))
        tables = predict_cases(self.cohort, questions, self.cases, tokenizer, method)
        return {q.task.name: tables[q.task.name][_COLUMNS[q.task.answer]] for q in questions}

    def by_boosting(self, training: Cohort, shared: Tokenizer) -> Answers:
        baselines = Baselines(training, shared.profile)
        answers = {task.name: baselines.predict(task, self.cohort, self.cases[task.name]) for task in self.tasks}
        return {name: own[BOOSTING] for name, own in answers.items() if own}

    def _score(self, task: Task, answers: pl.Series) -> Estimate:
        cases = self.cases[task.name]
        truth, people = cases[task.column], cases["person"].to_numpy()
        if task.answer == "class":
            return bootstrap_interval(np.mean, answers.list.first().eq_missing(truth).to_numpy(), people=people)
        if task.answer == "number":
            return number_metrics(truth.to_numpy(), _numbers(answers), people)["mae"]
        return probability_metrics(truth.to_numpy(), _numbers(answers), people, ["auroc"])["auroc"]

    def _recovered(self, task: Task, risks: list[pl.Series]) -> Estimate | None:
        """Return where the second of three arms lies between the others, if the last is the better of those."""

        def share(truth: np.ndarray, *scores: np.ndarray) -> float:
            alone, helped, best = (auc(truth, own) for own in scores)
            return (helped - alone) / (best - alone) if best > alone else np.nan

        cases = self.cases[task.name]
        columns = cases[task.column].to_numpy(), *map(_numbers, risks)
        if np.isnan(share(*columns)):
            return None
        return bootstrap_interval(share, *columns, people=cases["person"].to_numpy())

    def mark(self, answers: Mapping[str, Answers], gap: tuple[str, str, str]) -> DownstreamScores:
        """`gap` names the arm that lags, that arm with help, and the one that it lags behind."""
        metrics = []
        for task in self.tasks:
            given = {arm: own[task.name] for arm, own in answers.items() if task.name in own}
            comparable = task.answer == "probability" and given.keys() >= set(gap)
            recovered = self._recovered(task, [given[arm] for arm in gap]) if comparable else None
            scores = {arm: self._score(task, own) for arm, own in given.items()}
            metrics.append(TaskMetric(task.name, _METRICS[task.answer], scores, recovered))
        return DownstreamScores(
            metrics, overall_scores([metric for metric in metrics if len(metric.arms) == len(answers)])
        )


def _numbers(answers: pl.Series) -> np.ndarray:
    """Where no future gave a number, take the mean of the other predictions."""
    return answers.fill_null(strategy="mean").fill_null(0).to_numpy()

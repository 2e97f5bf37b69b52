"""Have every arm of a synthesis study predict the same tasks for the same held-out patients, and score them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.cohort.read import Cohort
from synthehr.errors import InputError
from synthehr.federate.synthesis.study_score import DownstreamScores, TaskMetric, overall_scores
from synthehr.generate.checkpoint import Checkpoint
from synthehr.predict.cases import find_cases
from synthehr.predict.encoded_task import EncodedTask, unanswerable_reason
from synthehr.predict.estimates import SCORED_COLUMN
from synthehr.predict.evaluation.baselines import BOOSTING, Baselines
from synthehr.predict.evaluation.evaluate import scorable_cases
from synthehr.predict.futures import SimulationConfig
from synthehr.predict.predictors import futures_predictor, predict_cases
from synthehr.predict.task import Task, code_task
from synthehr.predict.task_selection import ALL_TASKS, choose_tasks
from synthehr.stats.auc import auc
from synthehr.stats.bootstrap import Estimate, bootstrap_interval
from synthehr.stats.metrics import number_metrics, probability_metrics
from synthehr.timeline.tokenizer import Tokenizer

PredictionsByTask = dict[str, pl.Series]  # one arm's, with a row for each case; a task that it cannot learn is absent
_METRIC_NAMES = {"probability": "auroc", "class": "top_1", "number": "mae"}  # by a task's kind of answer


def choose_study_tasks(
    task: Sequence[str | Path], code: Sequence[str], after: str | None, within: str | None
) -> list[Task]:
    """Return the named tasks and one task for each code. If there are neither, return every shipped task."""
    if code and after is not None:
        named = choose_tasks(list(task), None, None, None) if task else []
        return [*named, *(code_task(outcome, after, within) for outcome in dict.fromkeys(code))]
    if code or after is not None or within is not None:
        raise InputError("--code and --after go together, and --within goes with them.")
    return choose_tasks(list(task) or ALL_TASKS, None, None, None)


@dataclass(frozen=True)
class HeldOutTasks:
    """The study's test set: the held-out patients, and the cases of each task that can be scored on them."""

    cohort: Cohort
    tasks: list[Task]
    cases: dict[str, pl.DataFrame]  # by task: the prediction times, with their true answers
    skipped: list[str]  # why each of the other tasks was left out

    @classmethod
    def from_cohort(cls, cohort: Cohort, tasks: Sequence[Task], shared: Tokenizer) -> "HeldOutTasks":
        """Keep the tasks for which the tokenizer has the codes, and the cohort has enough cases."""
        reasons = {task.name: unanswerable_reason(task, shared) for task in tasks}
        answerable = [task for task in tasks if not reasons[task.name]]
        all_cases = find_cases(cohort, answerable, shared.profile) if answerable else {}
        cases = {}
        for task in answerable:
            scorable = scorable_cases(all_cases[task.name], task)
            if scorable is None:
                reasons[task.name] = f"Too few held-out people have each answer to task `{task.name}`."
            else:
                cases[task.name] = scorable
        skipped = [reason for reason in reasons.values() if reason]
        if not cases:
            raise InputError(f"{skipped[0]} Name an outcome with --code and --after.")
        return cls(cohort, [task for task in tasks if task.name in cases], cases, skipped)

    def predict_by_futures(self, checkpoint: Checkpoint, simulation: SimulationConfig) -> PredictionsByTask:
        """Predict zero-shot, by simulating each patient's futures with this generator."""
        tokenizer = checkpoint.tokenizer
        tasks = [task for task in self.tasks if not unanswerable_reason(task, tokenizer)]
        if not tasks:
            return {}
        encoded_tasks = [EncodedTask.of(task, tokenizer) for task in tasks]
        predictor = futures_predictor(checkpoint, simulation, simulation.estimator_for(encoded_tasks))
        tables = predict_cases(self.cohort, encoded_tasks, self.cases, tokenizer, predictor)
        return {task.name: tables[task.name][SCORED_COLUMN[task.answer]] for task in tasks}

    def predict_by_boosting(self, training: Cohort, shared: Tokenizer) -> PredictionsByTask:
        """Predict by gradient boosting, fitted to `training` for each task."""
        baselines = Baselines(training, shared.profile)
        predictions = {}
        for task in self.tasks:
            by_baseline = baselines.predict(task, self.cohort, self.cases[task.name])
            if by_baseline:
                predictions[task.name] = by_baseline[BOOSTING]
        return predictions

    def score_arms(
        self, predictions: Mapping[str, PredictionsByTask], gap_arms: tuple[str, str, str]
    ) -> DownstreamScores:
        """Score each arm's predictions on each task, and overall on the tasks that every arm has answered.

        `gap_arms` names the arm that lags, that arm with help, and the one that it lags behind.
        """
        metrics = []
        for task in self.tasks:
            by_arm = {arm: by_task[task.name] for arm, by_task in predictions.items() if task.name in by_task}
            recovered = None
            if task.answer == "probability" and all(arm in by_arm for arm in gap_arms):
                recovered = self._share_of_gap_closed(task, [by_arm[arm] for arm in gap_arms])
            scores = {arm: self._score_task(task, predicted) for arm, predicted in by_arm.items()}
            metrics.append(TaskMetric(task.name, _METRIC_NAMES[task.answer], scores, recovered))
        answered_by_all = [metric for metric in metrics if len(metric.arms) == len(predictions)]
        return DownstreamScores(metrics, overall_scores(answered_by_all))

    def _score_task(self, task: Task, predicted: pl.Series) -> Estimate:
        """Return the top-1 accuracy, mean absolute error or AUC, as suits the task, with a bootstrap interval."""
        cases = self.cases[task.name]
        truth = cases[task.column]
        people = cases["person"].to_numpy()
        if task.answer == "class":
            is_correct = predicted.list.first().eq_missing(truth).to_numpy()
            return bootstrap_interval(np.mean, is_correct, people=people)
        if task.answer == "number":
            return number_metrics(truth.to_numpy(), _fill_missing(predicted), people)["mae"]
        return probability_metrics(truth.to_numpy(), _fill_missing(predicted), people, ["auroc"])["auroc"]

    def _share_of_gap_closed(self, task: Task, risks: list[pl.Series]) -> Estimate | None:
        """Return (helped - lagging) / (leading - lagging) in AUC, given the risks of those three arms.

        `risks` is in the order lagging, helped, leading. Return None if the leading arm is not ahead.
        """

        def share_closed(truth: np.ndarray, *risks_by_arm: np.ndarray) -> float:
            lagging, helped, leading = (auc(truth, arm_risks) for arm_risks in risks_by_arm)
            return (helped - lagging) / (leading - lagging) if leading > lagging else np.nan

        cases = self.cases[task.name]
        truth = cases[task.column].to_numpy()
        filled_risks = [_fill_missing(arm_risks) for arm_risks in risks]
        if np.isnan(share_closed(truth, *filled_risks)):
            return None
        return bootstrap_interval(share_closed, truth, *filled_risks, people=cases["person"].to_numpy())


def _fill_missing(predicted: pl.Series) -> np.ndarray:
    """Where no simulated future gave a number, take the mean of the other predictions, or 0 if there are none."""
    return predicted.fill_null(strategy="mean").fill_null(0).to_numpy()

"""Logistic regression and gradient boosting, trained for one task, to set a zero-shot answer beside."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import ID, Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.features import history_features
from synthehr.fidelity.metrics.classifier import BOOSTING_PARAMS, fit_boosting
from synthehr.fidelity.patient_arrays import CommonCodes, bounded_sample, common_codes
from synthehr.predict.cases import cases_in
from synthehr.predict.task import Task
from synthehr.stats.bootstrap import random_groups
from synthehr.stats.metrics import TOP_K

LINEAR, BOOSTING = "linear", "boosting"
_MOST_CASES = 50_000
_STRENGTHS = (0.003, 0.01, 0.03, 0.1, 0.3)  # scikit-learn's C
_CLASS_TREES = 1500  # for all classes together


def _standardised(train: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
    """Tame outliers, centre and scale, and mark what is missing."""
    missing = np.isnan(train).mean(0)
    known, patchy = missing < 1, (missing > 0) & (missing < 1)
    low, high = np.nanquantile(train[:, known], [0.01, 0.99], axis=0)
    tamed = [side[:, known].clip(low, high).astype(float) for side in (train, test)]
    centre, scale = np.nanmean(tamed[0], 0), np.nanstd(tamed[0], 0)
    scaled = (np.nan_to_num((side - centre) / np.where(scale > 0, scale, 1)) for side in tamed)
    return [
        np.hstack([z, np.isnan(x[:, patchy])]).astype(np.float32) for z, x in zip(scaled, (train, test), strict=True)
    ]


def _logistic(features: np.ndarray, labels: np.ndarray, people: np.ndarray) -> LogisticRegression:
    """Weaken the penalty for as long as that helps a quarter of the people, then fit everyone."""
    inside = random_groups(people, 4) > 0
    model, best, scored = LogisticRegression(max_iter=200, warm_start=True), -np.inf, _STRENGTHS[0]
    for strength in _STRENGTHS if len(np.unique(labels[inside])) > 1 else ():
        chances = model.set_params(C=strength).fit(features[inside], labels[inside]).predict_proba(features[~inside])
        score = np.log((chances * (model.classes_ == labels[~inside, None])).sum(1) + 1e-9).mean()
        if score < best:
            break
        best, scored = score, strength
    return LogisticRegression(C=scored, max_iter=200).fit(features, labels)


def _top(model: LogisticRegression | HistGradientBoostingClassifier, features: np.ndarray) -> pl.Series:
    ranked = model.classes_[np.argsort(-model.predict_proba(features), axis=1)[:, : max(TOP_K)]]
    return pl.Series(ranked.tolist(), dtype=pl.List(pl.String))


def _fit_and_predict(
    task: Task, train: np.ndarray, labels: np.ndarray, people: np.ndarray, test: np.ndarray
) -> dict[str, pl.Series]:
    scaled, scaled_test = _standardised(train, test)
    if task.answer == "probability":
        linear = _logistic(scaled, labels, people).predict_proba(scaled_test)[:, 1]
        return {LINEAR: pl.Series(linear), BOOSTING: pl.Series(expit(fit_boosting(train, labels)(test)))}
    known = ~np.isnan(train).all(0)
    if task.answer == "number":
        trees = HistGradientBoostingRegressor(loss="absolute_error", **BOOSTING_PARAMS)
        linear = RidgeCV(np.logspace(0, 5, 11)).fit(scaled, labels).predict(scaled_test)
        return {
            LINEAR: pl.Series(linear),
            BOOSTING: pl.Series(trees.fit(train[:, known], labels).predict(test[:, known])),
        }
    rounds = int(np.clip(_CLASS_TREES // len(np.unique(labels)), 10, 100))
    trees = HistGradientBoostingClassifier(max_iter=rounds, l2_regularization=1, **BOOSTING_PARAMS)
    return {
        LINEAR: _top(_logistic(scaled, labels, people), scaled_test),
        BOOSTING: _top(trees.fit(train[:, known], labels), test[:, known]),
    }


@dataclass(frozen=True)
class Baselines:
    training: Cohort
    profile: Profile
    labels: pl.DataFrame | None = None  # the times to train on, where a task's own are not used

    @cached_property
    def _events(self) -> pl.DataFrame:
        return bounded_sample(self.training).frame()

    @cached_property
    def _codes(self) -> CommonCodes:
        return common_codes(self._events, self.training.subjects)

    def _features(self, cohort: Cohort, cases: pl.DataFrame) -> np.ndarray:
        numbered, rows, parts = cases.with_row_index("place"), [], []
        for events in cohort.only(cases["subject_id"]).batches():
            at = numbered.filter(ID.is_in(events["subject_id"].unique().implode()))
            rows.append(at["place"].to_numpy())
            parts.append(history_features(events, at, self._codes, self.profile).to_numpy())
        return np.concatenate(parts)[np.argsort(np.concatenate(rows))]

    def predict(self, task: Task, cohort: Cohort, cases: pl.DataFrame) -> dict[str, pl.Series]:
        """Return each baseline's answers for the cases, or nothing if there are too few training cases."""
        if self.training.people < MIN_PEOPLE:
            return {}
        lessons = cases_in(self._events, task, self.profile, self.labels).drop_nulls(task.column)
        lessons = lessons.sample(min(lessons.height, _MOST_CASES), seed=0)
        lessons = lessons.join(self.training.subjects, on="subject_id", maintain_order="left")
        if task.answer == "number":
            enough = lessons["person"].n_unique() >= MIN_PEOPLE
        else:
            enough = (lessons.group_by(task.column).agg(pl.col("person").n_unique())["person"] >= MIN_PEOPLE).sum() > 1
        if not enough:
            return {}
        train = history_features(self._events, lessons, self._codes, self.profile).to_numpy()
        labels, people = lessons[task.column].to_numpy(), lessons["person"].to_numpy()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return _fit_and_predict(task, train, labels, people, self._features(cohort, cases))

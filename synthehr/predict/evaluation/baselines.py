"""Supervised baselines for a zero-shot answer: a linear model and gradient boosting, trained for the task."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import ID, Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.features import history_features
from synthehr.fidelity.metrics.classifier import BOOSTING_PARAMS, fit_boosting
from synthehr.fidelity.patient_arrays import CommonCodes, bounded_sample, common_codes
from synthehr.predict.cases import cases_in_batch
from synthehr.predict.task import Task
from synthehr.stats.bootstrap import random_groups
from synthehr.stats.metrics import TOP_K

LINEAR = "linear"
BOOSTING = "boosting"
_MAX_TRAINING_CASES = 50_000  # more would strengthen the baselines, and slow them down
_INVERSE_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3)  # scikit-learn's C, from the strongest penalty to the weakest
_RIDGE_PENALTIES = np.logspace(0, 5, 11)
_CLASS_TREES = 1500  # for all classes together, as boosting grows one tree for each class in each round


def _linear_preprocessing(train: np.ndarray) -> Pipeline:
    """Return the steps that prepare features for a linear model, still to be fitted.

    They clip each feature to its 1st and 99th percentiles in `train`, standardise it, and replace a missing value by
    the mean and an indicator.
    """
    low, high = np.nanquantile(train, [0.01, 0.99], axis=0)
    return make_pipeline(
        FunctionTransformer(lambda features: features.clip(low, high).astype(np.float64)),
        StandardScaler(),
        SimpleImputer(strategy="constant", fill_value=0, add_indicator=True),
        FunctionTransformer(lambda features: np.ascontiguousarray(features, np.float32)),
    )


def _choose_inverse_penalty(features: np.ndarray, labels: np.ndarray, people: np.ndarray) -> float:
    """Choose logistic regression's C: weaken the penalty for as long as a held-out quarter of the people gain by it.

    Stopping there spares the weakest penalties, which converge most slowly; `LogisticRegressionCV` fits them all.
    """
    is_train = random_groups(people, 4) > 0
    best_c = _INVERSE_PENALTIES[0]
    if len(np.unique(labels[is_train])) < 2:
        return best_c
    best_log_likelihood = -np.inf
    model = LogisticRegression(max_iter=200, warm_start=True)
    for c in _INVERSE_PENALTIES:
        model.set_params(C=c).fit(features[is_train], labels[is_train])
        is_true_class = model.classes_ == labels[~is_train, None]
        likelihoods = (model.predict_proba(features[~is_train]) * is_true_class).sum(1)  # 0 for an unseen class
        log_likelihood = np.log(likelihoods + 1e-9).mean()
        if log_likelihood < best_log_likelihood:
            break
        best_c = c
        best_log_likelihood = log_likelihood
    return best_c


def _top_classes(model: LogisticRegression | HistGradientBoostingClassifier, features: np.ndarray) -> pl.Series:
    """Return each row's likeliest classes as a list, the likeliest first."""
    ranked = np.argsort(-model.predict_proba(features), axis=1)[:, : max(TOP_K)]
    return pl.Series(model.classes_[ranked].tolist(), dtype=pl.List(pl.String))


def _linear_predictions(
    answer: str, train: np.ndarray, labels: np.ndarray, people: np.ndarray, test: np.ndarray
) -> pl.Series:
    """Fit ridge regression for a number, or else logistic regression, and predict for the features `test`."""
    preprocessing = _linear_preprocessing(train)
    train = preprocessing.fit_transform(train)
    test = preprocessing.transform(test)
    if answer == "number":
        return pl.Series(RidgeCV(_RIDGE_PENALTIES).fit(train, labels).predict(test))
    model = LogisticRegression(C=_choose_inverse_penalty(train, labels, people), max_iter=200).fit(train, labels)
    return _top_classes(model, test) if answer == "class" else pl.Series(model.predict_proba(test)[:, 1])


def _boosting_predictions(answer: str, train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> pl.Series:
    """Fit gradient-boosted trees, and predict for the features `test`."""
    if answer == "probability":
        log_odds = fit_boosting(train, labels)
        return pl.Series(expit(log_odds(test)))
    if answer == "number":
        regressor = HistGradientBoostingRegressor(loss="absolute_error", **BOOSTING_PARAMS)
        return pl.Series(regressor.fit(train, labels).predict(test))
    rounds = int(np.clip(_CLASS_TREES // len(np.unique(labels)), 10, 100))
    classifier = HistGradientBoostingClassifier(max_iter=rounds, l2_regularization=1, **BOOSTING_PARAMS)
    return _top_classes(classifier.fit(train, labels), test)


def _is_learnable(cases: pl.DataFrame, task: Task) -> bool:
    """Say whether `MIN_PEOPLE` people have a number, or that many have each of at least two other answers."""
    if task.answer == "number":
        return cases["person"].n_unique() >= MIN_PEOPLE
    people_per_answer = cases.group_by(task.column).agg(pl.col("person").n_unique())["person"]
    return (people_per_answer >= MIN_PEOPLE).sum() >= 2


@dataclass(frozen=True)
class Baselines:
    """Trains both baselines for any task on one cohort, from counts of codes and summaries of their values."""

    training: Cohort
    profile: Profile
    labels: pl.DataFrame | None = None  # a label file's times to train on, in place of a task's own

    @cached_property
    def _events(self) -> pl.DataFrame:
        return bounded_sample(self.training).frame()

    @cached_property
    def _codes(self) -> CommonCodes:
        return common_codes(self._events, self.training.subjects)

    def _training_cases(self, task: Task) -> pl.DataFrame:
        """Return a sample of the training cases whose answer is known, with their `person`."""
        cases = cases_in_batch(self._events, task, self.profile, self.labels).drop_nulls(task.column)
        cases = cases.sample(min(cases.height, _MAX_TRAINING_CASES), seed=0)
        return cases.join(self.training.subjects, on="subject_id", maintain_order="left")

    def _features(self, cohort: Cohort, cases: pl.DataFrame) -> np.ndarray:
        """Return [cases, features] for cases of another cohort, in their order, reading it a batch at a time."""
        numbered = cases.with_row_index("position")
        positions = []
        features = []
        for events in cohort.only(cases["subject_id"]).batches():
            at = numbered.filter(ID.is_in(events["subject_id"].unique().implode()))
            positions.append(at["position"].to_numpy())
            features.append(history_features(events, at, self._codes, self.profile).to_numpy())
        return np.concatenate(features)[np.argsort(np.concatenate(positions))]

    def predict(self, task: Task, cohort: Cohort, cases: pl.DataFrame) -> dict[str, pl.Series]:
        """Train each baseline and return its answers for the cases, or nothing if there are too few training cases."""
        if self.training.people < MIN_PEOPLE:
            return {}
        training_cases = self._training_cases(task)
        if not _is_learnable(training_cases, task):
            return {}
        labels = training_cases[task.column].to_numpy()
        people = training_cases["person"].to_numpy()

        train = history_features(self._events, training_cases, self._codes, self.profile).to_numpy()
        ever_observed = ~np.isnan(train).all(0)
        train = train[:, ever_observed]
        test = self._features(cohort, cases)[:, ever_observed]
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return {
                LINEAR: _linear_predictions(task.answer, train, labels, people, test),
                BOOSTING: _boosting_predictions(task.answer, train, labels, test),
            }

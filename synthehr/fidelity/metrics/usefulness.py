"""Train on synthetic, test on real: predict an outcome from the first hours of a record."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import ID, TIME
from synthehr.conventions import HOUR
from synthehr.fidelity.features import history_features
from synthehr.fidelity.metrics.classifier import fit_boosting
from synthehr.fidelity.patient_arrays import PatientArrays
from synthehr.stats.bootstrap import Estimate, auc_gap, has_enough_of_each_label


@dataclass(frozen=True)
class OutcomeCases:
    """The patients whose record goes on past the prediction time, with the outcome not yet seen."""

    rows: np.ndarray  # in their cohort
    people: np.ndarray
    features: np.ndarray  # from their history up to the prediction time
    labels: np.ndarray  # whether the outcome comes at any later time

    @property
    def has_enough_people(self) -> bool:
        """Whether enough people have the outcome, and enough lack it, to train or test on."""
        return has_enough_of_each_label(self.labels, self.people)


def find_cases(
    events: pl.DataFrame,
    arrays: PatientArrays,
    people: np.ndarray,
    outcome: pl.Expr,
    after: timedelta,
    profile: Profile,
) -> OutcomeCases:
    """Return the cases for predicting the events that `outcome` selects, at `after` from each record's start."""
    outcomes = events.filter(outcome).group_by(ID).agg(first_time=TIME.min(), is_static=TIME.has_nulls())
    patients = arrays.patients.select(ID, prediction_time=pl.col("start") + after)
    patients = patients.join(outcomes, on="subject_id", how="left", maintain_order="left")

    # An outcome with no time counts as known from the start.
    known_by_then = pl.col("is_static") | (pl.col("first_time") <= pl.col("prediction_time"))
    already_seen = patients.select(known_by_then.fill_null(False)).to_series().to_numpy()
    still_followed = arrays.span_hours > after.total_seconds() / HOUR
    rows = np.flatnonzero(still_followed & ~already_seen)

    features = history_features(events, patients[rows], arrays.codes, profile).to_numpy()
    has_outcome = patients["first_time"].is_not_null().to_numpy()
    return OutcomeCases(rows, people[rows], features, has_outcome[rows])


def fit_and_score(training: OutcomeCases, test: OutcomeCases) -> np.ndarray | None:
    """Return the test cases' log-odds from a model of `training`, or None if that has too few people to learn from."""
    if not training.has_enough_people:
        return None
    scorer = fit_boosting(training.features, training.labels)
    return scorer(test.features)


def auc_loss(
    test: OutcomeCases, real_risks: np.ndarray, synthetic_risks: np.ndarray, in_stratum: np.ndarray
) -> Estimate | None:
    """Return the AUC of the real-trained model less that of the synthetic-trained one, with a paired interval.

    `in_stratum` is a mask over the test cases' whole cohort. None if it leaves too few people of either label.
    """
    chosen = in_stratum[test.rows]
    labels = test.labels[chosen]
    people = test.people[chosen]
    if not has_enough_of_each_label(labels, people):
        return None
    return auc_gap(labels, real_risks[chosen], synthetic_risks[chosen], people)

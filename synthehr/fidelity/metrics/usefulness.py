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
    features: np.ndarray
    labels: np.ndarray

    @property
    def enough(self) -> bool:
        return has_enough_of_each_label(self.labels, self.people)


def find_cases(
    events: pl.DataFrame,
    records: PatientArrays,
    people: np.ndarray,
    outcome: pl.Expr,
    after: timedelta,
    profile: Profile,
) -> OutcomeCases:
    # An outcome with no time counts as known from the start.
    firsts = events.filter(outcome).group_by(ID).agg(first=TIME.min(), static=TIME.has_nulls())
    at = records.patients.select(ID, prediction_time=pl.col("start") + after)
    at = at.join(firsts, on="subject_id", how="left", maintain_order="left")
    seen = (pl.col("static") | (pl.col("first") <= pl.col("prediction_time"))).fill_null(False)
    rows = np.flatnonzero(~at.select(seen).to_series().to_numpy() & (records.span > after.total_seconds() / HOUR))
    features = history_features(events, at[rows], records.codes, profile).to_numpy()
    return OutcomeCases(rows, people[rows], features, at["first"].is_not_null().to_numpy()[rows])


def trained_scores(training: OutcomeCases, test: OutcomeCases) -> np.ndarray | None:
    """Return the test patients' scores from a model of `training`, or None if it has too few cases to learn from."""
    return fit_boosting(training.features, training.labels)(test.features) if training.enough else None


def auc_loss(test: OutcomeCases, real: np.ndarray, synthetic: np.ndarray, chosen: np.ndarray) -> Estimate | None:
    """Return the AUC lost among the test patients that a mask over their cohort chooses. The interval is paired."""
    chosen = chosen[test.rows]
    labels, people = test.labels[chosen], test.people[chosen]
    return (
        auc_gap(labels, real[chosen], synthetic[chosen], people) if has_enough_of_each_label(labels, people) else None
    )

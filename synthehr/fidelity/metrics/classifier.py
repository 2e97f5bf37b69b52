"""A classifier two-sample test: train a model to tell two cohorts apart, and rank the features that let it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from synthehr.fidelity.result import FeatureImportance
from synthehr.stats.auc import auc
from synthehr.stats.bootstrap import Estimate, bootstrap_interval, has_enough_of_each_label, random_groups

FOLDS = 3
MIN_PEOPLE_A_SIDE = 30
MAX_PATIENTS_A_SIDE = 2000
# A report lists at most this many families of features, and none with less than this share of the importance.
_MAX_LISTED = 8
_MIN_LISTED_SHARE = 0.02
BOOSTING_PARAMS = {
    "max_leaf_nodes": 15,
    "max_bins": 63,
    "max_features": 0.3,
    "early_stopping": False,  # scikit-learn would split the rows at random, and so test on people it trains on
    "random_state": 0,
}

Scorer = Callable[[np.ndarray], np.ndarray]  # from features to log-odds


def fit_boosting(features: np.ndarray, labels: np.ndarray) -> Scorer:
    """Fit gradient-boosted trees, and return the function that gives their log-odds. Columns of all NaN are ignored."""
    usable = ~np.isnan(features).all(0)
    trees = HistGradientBoostingClassifier(**BOOSTING_PARAMS).fit(features[:, usable], labels)
    return lambda unseen: trees.decision_function(unseen[:, usable])


@dataclass(frozen=True)
class TwoSampleTest:
    """A cross-validated classifier of two cohorts. Each array has one entry a patient, the first cohort's first."""

    features: np.ndarray
    is_second: np.ndarray  # the label: whether the patient is of the second cohort
    rows: np.ndarray  # the patient's row in their own cohort
    people: np.ndarray  # numbered so that the cohorts share none
    folds: np.ndarray
    scores: np.ndarray  # from the model that did not train on the patient's fold
    scorers: list[Scorer]  # those models, by fold

    def auc(self, in_first: np.ndarray, in_second: np.ndarray) -> Estimate | None:
        """Return the AUC among the patients that a mask over each cohort chooses; None if they are too few."""
        chosen = np.concatenate([in_first[self.rows[~self.is_second]], in_second[self.rows[self.is_second]]])
        labels = self.is_second[chosen]
        people = self.people[chosen]
        if not has_enough_of_each_label(labels, people, MIN_PEOPLE_A_SIDE):
            return None
        resampled = bootstrap_interval(auc, labels, self.scores[chosen], people=people)
        # Each patient both trains and is tested, which doubles the variance that resampling the scores shows.
        margins = np.array([resampled.low, resampled.high]) - resampled.value
        low, high = (resampled.value + 2**0.5 * margins).clip(0, 1).round(6)
        return Estimate(resampled.value, float(low), float(high))


def two_sample_test(features: Sequence[np.ndarray], people: Sequence[np.ndarray]) -> TwoSampleTest | None:
    """Cross-validate a classifier of two cohorts, with each person in one fold. None if a cohort has too few people.

    For each cohort, `features` has a (patients, features) matrix, and `people` the person of each of its rows.
    """
    rng = np.random.default_rng(0)
    rows = [np.sort(rng.permutation(len(side))[:MAX_PATIENTS_A_SIDE]) for side in features]
    person_numbers = [np.unique(side[taken], return_inverse=True)[1] for side, taken in zip(people, rows, strict=True)]
    if min(len(np.unique(side)) for side in person_numbers) < MIN_PEOPLE_A_SIDE:
        return None
    table = np.concatenate([side[taken] for side, taken in zip(features, rows, strict=True)])
    is_second = np.repeat([False, True], [len(taken) for taken in rows])
    folds = np.concatenate([random_groups(side, FOLDS) for side in person_numbers])

    scorers = [fit_boosting(table[folds != fold], is_second[folds != fold]) for fold in range(FOLDS)]
    scores = np.zeros(len(table))
    for fold, scorer in enumerate(scorers):
        scores[folds == fold] = scorer(table[folds == fold])

    people_of_both = 2 * np.concatenate(person_numbers) + is_second  # even in the first cohort, odd in the second
    return TwoSampleTest(table, is_second, np.concatenate(rows), people_of_both, folds, scores, scorers)


def _permutation_importances(test: TwoSampleTest, families: Sequence[str]) -> dict[str, float]:
    """Return, for each family, how much the first fold's log loss rises when its columns are shuffled together."""
    in_fold = test.folds == 0
    table = test.features[in_fold]
    sign = np.where(test.is_second[in_fold], -1, 1)
    shuffled = np.random.default_rng(0).permutation(table)

    def log_loss(features: np.ndarray) -> float:
        return float(np.logaddexp(0, sign * test.scorers[0](features)).mean())

    baseline = log_loss(table)
    family_of_column = np.array(families)
    return {
        family: log_loss(np.where(family_of_column == family, shuffled, table)) - baseline
        for family in dict.fromkeys(families)
    }


def _single_feature_auc(is_second: np.ndarray, feature: np.ndarray) -> float:
    """Return the AUC of one feature among the patients who have it; 0.5 if either cohort has too few of those."""
    known = ~np.isnan(feature)
    smaller_side = min((is_second & known).sum(), (~is_second & known).sum())
    return auc(is_second[known], feature[known]) if smaller_side >= MIN_PEOPLE_A_SIDE else 0.5


def feature_importances(test: TwoSampleTest, names: Sequence[str], families: Sequence[str]) -> list[FeatureImportance]:
    """Rank families of features by permutation importance, each with its feature that separates best by itself.

    `names` and `families` have one entry for each column of the features. The second cohort is the synthetic one.
    """
    rises = {family: rise for family, rise in _permutation_importances(test, families).items() if rise > 0}
    total_rise = sum(rises.values())
    importances = []
    for family in sorted(rises, key=lambda family: rises[family], reverse=True)[:_MAX_LISTED]:
        columns = np.flatnonzero(np.array(families) == family)
        aucs = np.array([_single_feature_auc(test.is_second, test.features[:, column]) for column in columns])
        best = np.abs(aucs - 0.5).argmax()
        importances.append(
            FeatureImportance(
                name=family,
                share=round(rises[family] / total_rise, 3),
                feature=names[columns[best]],
                auc_alone=round(float(max(aucs[best], 1 - aucs[best])), 2),
                synthetic_is="higher" if aucs[best] > 0.5 else "lower",
            )
        )
    return [importance for importance in importances if importance.share >= _MIN_LISTED_SHARE]

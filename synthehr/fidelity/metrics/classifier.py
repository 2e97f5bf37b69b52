"""Train a classifier to tell synthetic patients from real ones, and ask what gave them away."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from synthehr.fidelity.result import FeatureImportance
from synthehr.stats.auc import auc
from synthehr.stats.bootstrap import Estimate, bootstrap_interval, has_enough_of_each_label, random_groups

FOLDS = 3
FEWEST_A_SIDE, MOST_A_SIDE = 30, 2000
_LISTED, _LEAST_SHARE = 8, 0.02
# Early stopping is off, as scikit-learn would split its rows at random and so test on people it trains on.
BOOSTING_PARAMS = {
    "max_leaf_nodes": 15,
    "max_bins": 63,
    "max_features": 0.3,
    "early_stopping": False,
    "random_state": 0,
}

Scorer = Callable[[np.ndarray], np.ndarray]


def fit_boosting(features: np.ndarray, labels: np.ndarray) -> Scorer:
    """Fit gradient-boosted trees, and return the function that gives their log-odds."""
    known = ~np.isnan(features).all(0)
    trees = HistGradientBoostingClassifier(**BOOSTING_PARAMS).fit(features[:, known], labels)
    return lambda unseen: trees.decision_function(unseen[:, known])


@dataclass(frozen=True)
class Contest:
    """Each patient's score, from a classifier that did not train on that person."""

    features: np.ndarray
    second: np.ndarray  # whether a row is of the second cohort
    rows: np.ndarray  # in its own cohort
    people: np.ndarray
    folds: np.ndarray
    scores: np.ndarray
    scorers: list[Scorer]

    def auc(self, first: np.ndarray, second: np.ndarray) -> Estimate | None:
        """Return the AUC among the patients that two masks choose, one mask a cohort."""
        chosen = np.concatenate([first[self.rows[~self.second]], second[self.rows[self.second]]])
        labels, people = self.second[chosen], self.people[chosen]
        if not has_enough_of_each_label(labels, people, FEWEST_A_SIDE):
            return None
        plain = bootstrap_interval(auc, labels, self.scores[chosen], people=people)
        # Each patient both trains and is tested, which doubles the variance that resampling the scores shows.
        low, high = (plain.value + 2**0.5 * (np.array([plain.low, plain.high]) - plain.value)).clip(0, 1).round(6)
        return Estimate(plain.value, float(low), float(high))


def contest(features: Sequence[np.ndarray], people: Sequence[np.ndarray]) -> Contest | None:
    """Cross-validate on two cohorts, each given as a feature matrix and the person of each row."""
    rng = np.random.default_rng(0)
    rows = [np.sort(rng.permutation(len(side))[:MOST_A_SIDE]) for side in features]
    persons = [np.unique(side[taken], return_inverse=True)[1] for side, taken in zip(people, rows, strict=True)]
    if min(len(np.unique(side)) for side in persons) < FEWEST_A_SIDE:
        return None
    table = np.concatenate([side[taken] for side, taken in zip(features, rows, strict=True)])
    second = np.repeat([False, True], [len(taken) for taken in rows])
    folds = np.concatenate([random_groups(side, FOLDS) for side in persons])
    scorers = [fit_boosting(table[folds != fold], second[folds != fold]) for fold in range(FOLDS)]
    scores = np.zeros(len(table))
    for fold, score in enumerate(scorers):
        scores[folds == fold] = score(table[folds == fold])
    return Contest(table, second, np.concatenate(rows), 2 * np.concatenate(persons) + second, folds, scores, scorers)


def reliance(played: Contest, names: Sequence[str], families: Sequence[str]) -> list[FeatureImportance]:
    """Rank families of features by how much the log loss rises on one fold when a family is shuffled."""
    table, second = played.features[played.folds == 0], played.second[played.folds == 0]
    shuffled = np.random.default_rng(0).permutation(table)

    def loss(features: np.ndarray) -> float:
        return float(np.logaddexp(0, np.where(second, -1, 1) * played.scorers[0](features)).mean())

    base, family = loss(table), np.array(families)
    rises = {name: loss(np.where(family == name, shuffled, table)) - base for name in dict.fromkeys(families)}
    rises = {name: rise for name, rise in rises.items() if rise > 0}
    ranked = []
    for name in sorted(rises, key=rises.__getitem__, reverse=True)[:_LISTED]:
        columns = np.flatnonzero(family == name)
        alone = np.array([_auc_alone(played.second, played.features[:, column]) for column in columns])
        best = np.abs(alone - 0.5).argmax()
        share, strength = rises[name] / sum(rises.values()), float(max(alone[best], 1 - alone[best]))
        direction = "higher" if alone[best] > 0.5 else "lower"
        ranked.append(FeatureImportance(name, round(share, 3), names[columns[best]], round(strength, 2), direction))
    return [row for row in ranked if row.share >= _LEAST_SHARE]


def _auc_alone(second: np.ndarray, feature: np.ndarray) -> float:
    known = ~np.isnan(feature)
    enough = min((second & known).sum(), (~second & known).sum()) >= FEWEST_A_SIDE
    return auc(second[known], feature[known]) if enough else 0.5

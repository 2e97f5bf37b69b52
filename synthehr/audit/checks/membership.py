"""Membership inference: can someone who holds a real record and the release tell if the record was trained on?"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

from synthehr.audit.checks.attack_scores import Attack, check_attacks
from synthehr.audit.checks.copies import copy_scores
from synthehr.audit.checks.power import more_people_remedy
from synthehr.audit.evidence import CANDIDATE, WITH_CANARIES, WITH_EARLIER, Evidence
from synthehr.audit.features import rank_features
from synthehr.audit.overlap import ngrams
from synthehr.audit.remedies import NEW_RUN
from synthehr.audit.verdict import (
    ENOUGH_NON_MEMBERS,
    TOO_FEW,
    Check,
    CheckGroup,
    Verdict,
    count_in_words,
    inconclusive_if,
    positive_control,
)
from synthehr.cohort.read import HELD_OUT
from synthehr.stats.auc import auc_with_error

ATTACKS_PER_RELEASE = 5  # the number that `_run_attacks` returns
_AGE_BAND_STARTS = (0, 18, 45, 65, 80)
_OUTSIDE_STRATA = "outside the cohort's strata"  # the name of a subgroup
_MAX_SEARCHED = 5000  # members, and non-members, whose nearest record is searched for; more would be quadratic
_DISTANCE_OFFSET = 0.01  # added to both distances of a ratio, so that an exact match has a finite score


def _subgroups(features: pl.DataFrame) -> dict[str, np.ndarray]:
    """Mark the people of each sex, age band and third of record length."""
    age = pl.col("age")
    length = pl.col("events")
    is_short = length <= length.quantile(1 / 3)
    is_long = length > length.quantile(2 / 3)
    subgroups = {
        "female": pl.col("female"),
        "male": pl.col("male"),
        **{f"age {low}-{high - 1}": age.is_between(low, high, "left") for low, high in pairwise(_AGE_BAND_STARTS)},
        f"age {_AGE_BAND_STARTS[-1]}+": age >= _AGE_BAND_STARTS[-1],
        "shortest third of records": is_short,
        "middle third": ~is_short & ~is_long,
        "longest third": is_long,
    }
    return {column.name: column.to_numpy() for column in features.select(**subgroups).fill_null(False)}


def _subsample(evidence: Evidence, targets: np.ndarray) -> np.ndarray:
    """Narrow a mask over people to at most `_MAX_SEARCHED` members and as many non-members, drawn at random."""
    rng = np.random.default_rng(0)
    is_kept = np.zeros(len(targets), bool)
    for on_side in (evidence.is_member, ~evidence.is_member):
        is_kept[rng.permutation(np.flatnonzero(targets & on_side))[:_MAX_SEARCHED]] = True
    return is_kept


def _nearest_record_scores(evidence: Evidence, release: str, targets: np.ndarray) -> np.ndarray:
    """Return each target's distance to the nearest other real record over that to the nearest released one.

    The result has an entry for every person; those who are no targets score 0.
    """
    real = evidence.person_ranks
    released = evidence.release_ranks(release)
    scores = np.zeros(len(real))
    if targets.any() and len(real) > 1:
        to_released, _ = NearestNeighbors(algorithm="brute").fit(released).kneighbors(real[targets], 1)
        to_real, _ = NearestNeighbors(algorithm="brute").fit(real).kneighbors(real[targets], 2)
        to_other_real = to_real[:, 1]  # the nearest of all is the target's own record
        scores[targets] = (to_other_real + _DISTANCE_OFFSET) / (to_released[:, 0] + _DISTANCE_OFFSET)
    return scores


def _ngram_scores(evidence: Evidence, release: str, family: str) -> np.ndarray:
    """Return each person's mean, over their n-grams, of whether a release has the n-gram, or of its log ratio.

    Everyone gets one more n-gram of the overall mean, so someone with none scores the average.
    """
    held, found = evidence.overlap.totals[family]
    overall_mean = found[release].sum() / max(held.sum(), 1)
    return np.asarray((found[release] + overall_mean) / (held + 1))


def _run_attacks(evidence: Evidence, release: str, targets: np.ndarray) -> list[Attack]:
    """Score the marked people by every attack on a release: four on n-grams, and last the nearest record.

    Rarity is counted over all real people, so it does not itself tell who is a member.
    """
    suffix = "" if release == CANDIDATE else f", {release}"

    def attack(name: str, scores: np.ndarray, among: np.ndarray) -> Attack:
        subgroups = _subgroups(evidence.person_features.filter(among))
        return Attack(name + suffix, scores[among], evidence.is_member[among], subgroups)

    searched = _subsample(evidence, targets)
    return [
        attack("rare pairs with values", _ngram_scores(evidence, release, ngrams.VALUE_PAIRS), targets),
        attack("rare code triples", _ngram_scores(evidence, release, ngrams.CODE_TRIPLES), targets),
        attack("likelihood ratio", _ngram_scores(evidence, release, ngrams.QUARTILE_PAIRS), targets),
        attack("closest shared run", copy_scores(evidence, release), targets),
        attack("nearest record", _nearest_record_scores(evidence, release, searched), searched),
    ]


def _attacks_outside_strata(evidence: Evidence) -> list[Attack]:
    """Attack, as one subgroup, the people whom a steered cohort is not meant to resemble.

    The model learned from everyone, so the cohort can expose them too.
    """
    is_outside = evidence.targets(WITH_EARLIER) & ~evidence.targets(CANDIDATE)
    if not is_outside.any():
        return []
    attacks = _run_attacks(evidence, CANDIDATE, is_outside)
    return [replace(attack, subgroups={_OUTSIDE_STRATA: np.ones_like(attack.is_member)}) for attack in attacks]


def check_membership(evidence: Evidence) -> list[Check]:
    """Return a check for each attack on the candidate, alone and with earlier releases, and one for all subgroups."""
    attacks = []
    for release in evidence.releases:
        attacks += _run_attacks(evidence, release, evidence.targets(release))
    return check_attacks(attacks, evidence.policy, subgroups_only=_attacks_outside_strata(evidence))


def _auc_without_release(evidence: Evidence, targets: np.ndarray) -> tuple[float, float]:
    """Return the AUC, and its standard error, of a logistic regression that guesses membership from a record alone.

    It is fitted to half of the marked people and tested on the other half.
    """
    people = evidence.person_features.filter(targets)
    is_member = evidence.is_member[targets]
    unique_triples_per_event = evidence.overlap.totals[ngrams.CODE_TRIPLES].held[targets] / people["events"].to_numpy()
    unusualness = pl.Series(unique_triples_per_event).rank().to_numpy() / people.height
    centred_ranks = np.column_stack([rank_features(people, people), unusualness]) - 0.5
    inputs = np.column_stack([centred_ranks, 2 * np.abs(centred_ranks)])  # the second half shows a wider spread

    # Shuffle within members and within non-members, and take every other person, so that both halves have both.
    order = np.lexsort([np.random.default_rng(0).random(people.height), is_member])
    fitted = order[::2]
    tested = order[1::2]
    model = LogisticRegression(C=0.1, class_weight="balanced", max_iter=500).fit(inputs[fitted], is_member[fitted])
    scores = model.decision_function(inputs[tested])
    return auc_with_error(scores[is_member[tested]], scores[~is_member[tested]])


def _check_splits_alike(evidence: Evidence) -> Check:
    """Try to tell members from non-members with no release at all. If that works, the attacks' AUCs are biased."""
    name = "members and non-members alike"
    policy = evidence.policy
    targets = _subsample(evidence, evidence.targets(CANDIDATE))
    if evidence.too_few_to_compare(targets):
        return Check(name, CheckGroup.CONTROLS, Verdict.INCONCLUSIVE, TOO_FEW)
    auc, error = _auc_without_release(evidence, targets)
    is_significant = error > 0 and norm.sf((auc - 0.5) / error) < policy.level(1)
    verdict = inconclusive_if(auc > policy.max_auc and is_significant)
    finding = f"Without the release, a classifier tells them apart with AUC {auc:.2f}."
    remedy = f"The held-out people differ from the training people. {NEW_RUN}, with --resplit to split at random."
    return Check(name, CheckGroup.CONTROLS, verdict, finding, remedy, {"auc": round(auc, 2)})


def _check_enough_non_members(evidence: Evidence) -> Check:
    """Confirm that the candidate is compared with at least the policy's `min_non_members`."""
    policy = evidence.policy
    is_member = evidence.is_member[evidence.targets(CANDIDATE)]
    members = int(is_member.sum())
    non_members = int((~is_member).sum())
    count = count_in_words(non_members, policy, evidence.real.split(HELD_OUT).people)
    finding = f"Non-members: {count}. A PASS needs {policy.min_non_members}."
    remedy = more_people_remedy(members, non_members, ATTACKS_PER_RELEASE * len(evidence.releases), policy)
    if evidence.steered:
        remedy += " Only people in the cohort's strata count, so wider strata would help too."
    verdict = inconclusive_if(non_members < policy.min_non_members)
    return Check(ENOUGH_NON_MEMBERS, CheckGroup.CONTROLS, verdict, finding, remedy)


def check_membership_controls(evidence: Evidence) -> list[Check]:
    """Confirm that non-members are enough and like the members, and that each kind of attack finds the canaries."""
    attacks = _run_attacks(evidence, WITH_CANARIES, evidence.targets(WITH_CANARIES))
    *on_ngrams, on_nearest = check_attacks([replace(attack, subgroups={}) for attack in attacks], evidence.policy)
    return [
        _check_enough_non_members(evidence),
        _check_splits_alike(evidence),
        positive_control("planted members: n-gram attacks", *on_ngrams),
        positive_control("planted members: nearest", on_nearest),
    ]

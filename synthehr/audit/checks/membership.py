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
from synthehr.audit.checks.power import ANEW, more_needed
from synthehr.audit.evidence import CANDIDATE, PLANTED, TOGETHER, Evidence
from synthehr.audit.overlap import ngrams
from synthehr.audit.table import ranked
from synthehr.audit.verdict import ENOUGH, TOO_FEW, Check, CheckGroup, Verdict, control, count_in_words, doubt_if
from synthehr.cohort.read import HELD_OUT
from synthehr.stats.auc import auc_with_error

ATTACKS = 5  # on each release
_AGES = (0, 18, 45, 65, 80)
_REST = "outside the cohort's strata"
_SEARCHED = 5000  # members, and non-members, whose nearest record is searched for; more would be quadratic


def _subgroups(people: pl.DataFrame) -> dict[str, np.ndarray]:
    age, length = pl.col("age"), pl.col("events")
    short, long = length <= length.quantile(1 / 3), length > length.quantile(2 / 3)
    groups = {"female": pl.col("female"), "male": pl.col("male")}
    groups |= {f"age {low}-{high - 1}": age.is_between(low, high, closed="left") for low, high in pairwise(_AGES)}
    groups |= {f"age {_AGES[-1]}+": age >= _AGES[-1]}
    groups |= {"shortest third of records": short, "middle third": ~short & ~long, "longest third": long}
    return {column.name: column.to_numpy() for column in people.select(**groups).fill_null(False)}


def _some(evidence: Evidence, targets: np.ndarray) -> np.ndarray:
    """Keep at most `_SEARCHED` members and as many non-members."""
    rng, member = np.random.default_rng(0), evidence.mask("member")
    kept = [rng.permutation(np.flatnonzero(targets & side))[:_SEARCHED] for side in (member, ~member)]
    return np.isin(np.arange(len(targets)), np.concatenate(kept))


def _nearness(evidence: Evidence, release: str, targets: np.ndarray) -> np.ndarray:
    """Compare the distance to the nearest released record with that to the nearest other real one."""
    real, released = evidence.person_ranks, evidence.release_ranks(release)
    score = np.zeros(len(real))
    if targets.any() and len(real) > 1:
        to_released = NearestNeighbors(algorithm="brute").fit(released).kneighbors(real[targets], 1)[0][:, 0]
        to_real = NearestNeighbors(algorithm="brute").fit(real).kneighbors(real[targets], 2)[0][:, 1]
        score[targets] = (to_real + 0.01) / (to_released + 0.01)
    return score


def attacks_on(evidence: Evidence, release: str, targets: np.ndarray) -> list[Attack]:
    """Run every attack. Rarity is counted over all real people, so it does not itself tell who is a member."""
    shared, searched = evidence.sharing.shared, _some(evidence, targets)

    def mean_found(family: str) -> np.ndarray:
        held, found = shared[family].held, shared[family].found[release]
        return (found + found.sum() / max(held.sum(), 1)) / (held + 1)  # someone with no n-gram scores the average

    scored = {
        "rare pairs with values": (mean_found(ngrams.VALUE_PAIRS), targets),
        "rare code triples": (mean_found(ngrams.CODE_TRIPLES), targets),
        "likelihood ratio": (mean_found(ngrams.QUARTILE_PAIRS), targets),
        "closest shared run": (copy_scores(evidence, release), targets),
        "nearest record": (_nearness(evidence, release, searched), searched),
    }
    suffix, member = "" if release == CANDIDATE else f", {release}", evidence.mask("member")
    return [
        Attack(name + suffix, score[among], member[among], _subgroups(evidence.person_table.filter(among)))
        for name, (score, among) in scored.items()
    ]


def check_membership(evidence: Evidence) -> list[Check]:
    attacks = [a for release in evidence.releases for a in attacks_on(evidence, release, evidence.targets(release))]
    # The model learned from everyone, so a steered cohort can expose people whom it is not meant to resemble.
    rest = evidence.targets(TOGETHER) & ~evidence.targets(CANDIDATE)
    on_rest = attacks_on(evidence, CANDIDATE, rest) if rest.any() else []
    aside = [replace(attack, subgroups={_REST: np.ones_like(attack.is_member)}) for attack in on_rest]
    return check_attacks(attacks, evidence.policy, aside)


def _alike(evidence: Evidence) -> Check:
    """Try to tell members from non-members with no release at all. If that works, the attacks' AUCs are biased."""
    name, policy = "members and non-members alike", evidence.policy
    targets = _some(evidence, evidence.targets(CANDIDATE))
    if evidence.too_few(targets):
        return Check(name, CheckGroup.CONTROLS, Verdict.INCONCLUSIVE, TOO_FEW)
    people, member = evidence.person_table.filter(targets), evidence.mask("member")[targets]
    unusual = evidence.sharing.shared[ngrams.CODE_TRIPLES].held[targets] / people["events"].to_numpy()
    ranks = np.column_stack([ranked(people, people), pl.Series(unusual).rank().to_numpy() / len(unusual)]) - 0.5
    features = np.column_stack([ranks, 2 * np.abs(ranks)])
    order = np.lexsort([np.random.default_rng(0).random(len(member)), member])
    fitted, tested = order[::2], order[1::2]
    model = LogisticRegression(C=0.1, class_weight="balanced", max_iter=500).fit(features[fitted], member[fitted])
    score = model.decision_function(features[tested])
    auc, error = auc_with_error(score[member[tested]], score[~member[tested]])
    unlike = auc > policy.max_auc and norm.sf((auc - 0.5) / error) < policy.level(1) if error else False
    finding = f"Without the release, a classifier tells them apart with AUC {auc:.2f}."
    remedy = f"The held-out people differ from the training people. {ANEW}, with --resplit to split at random."
    return Check(name, CheckGroup.CONTROLS, doubt_if(unlike), finding, remedy, {"auc": round(auc, 2)})


def _enough(evidence: Evidence) -> Check:
    policy, member = evidence.policy, evidence.mask("member")[evidence.targets(CANDIDATE)]
    members, non_members = int(member.sum()), int((~member).sum())
    count = count_in_words(non_members, policy, evidence.real.split(HELD_OUT).people)
    finding = f"Non-members: {count}. A PASS needs {policy.min_non_members}."
    remedy = more_needed(members, non_members, ATTACKS * len(evidence.releases), policy)
    if evidence.steered:
        remedy += " Only people in the cohort's strata count, so wider strata would help too."
    return Check(ENOUGH, CheckGroup.CONTROLS, doubt_if(non_members < policy.min_non_members), finding, remedy)


def control_membership(evidence: Evidence) -> list[Check]:
    """Release some members' records beside the candidate. Each kind of attack is judged on its own."""
    attacks = [Attack(a.name, a.score, a.is_member) for a in attacks_on(evidence, PLANTED, evidence.targets(PLANTED))]
    on_grams, on_tables = (checks := check_attacks(attacks, evidence.policy))[:-1], checks[-1]
    planted = [control("planted members: n-gram attacks", *on_grams), control("planted members: nearest", on_tables)]
    return [_enough(evidence), _alike(evidence), *planted]

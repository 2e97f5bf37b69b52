"""Rare content: codes that too few people have, and exact values that point at members."""

import numpy as np
import polars as pl

from synthehr.audit import plant
from synthehr.audit.attack import RETRAIN
from synthehr.audit.evidence import CANDIDATE, PLANTED, Evidence
from synthehr.audit.grams import EXACT_VALUES
from synthehr.audit.statistics import ratio_excess_p
from synthehr.audit.verdict import TOO_FEW, Check, Group, Verdict, control, fail_if, share_in_words
from synthehr.cohort.read import CODE

RARE_VALUES = "rare values"
_FEWEST_TO_PLANT = 50


def _code_check(codes: pl.Series, evidence: Evidence) -> Check:
    found = not codes.is_in(evidence.common_codes.implode()).all()
    finding = f"codes that fewer than {evidence.policy.min_people} training people have."
    return Check(
        "rare codes",
        Group.RARE,
        fail_if(found),
        f"The candidate holds {finding}" if found else f"The candidate holds no {finding}",
        "Withhold those codes and sample again; private/rare_codes.txt lists them.",
    )


def excess_check(
    evidence: Evidence, name: str, group: Group, found: np.ndarray, held: np.ndarray, release: str, remedy: str
) -> Check:
    """Fail if, of the rare items that people hold, members' are released significantly and materially more often."""
    policy, targets = evidence.policy, evidence.targets(release)
    if evidence.too_few(targets):
        return Check(name, group, Verdict.INCONCLUSIVE, TOO_FEW)
    found, held, is_member = found[targets].astype(float), held[targets], evidence.mask("member")[targets]
    sides = {"members": is_member, "non_members": ~is_member}
    (hit, missed), (chance_hit, chance_missed) = ((found[s].sum(), (held - found)[s].sum()) for s in sides.values())
    material = hit * chance_missed > policy.max_value_odds * missed * chance_hit
    failed = material and ratio_excess_p(found, held, is_member) < policy.level(2 * len(evidence.releases))
    shares = {
        side: share_in_words(
            int(found[s].sum()), int(held[s].sum()), policy, (int((found[s] > 0).sum()), int((found < held)[s].sum()))
        )
        for side, s in sides.items()
    }
    finding = f"Released: {shares['members']} of members' and, by chance, {shares['non_members']} of non-members'."
    return Check(name, group, fail_if(failed), finding, remedy, shares)


def _value_check(evidence: Evidence, release: str) -> Check:
    held, found = evidence.sharing.shared[EXACT_VALUES]
    name = RARE_VALUES if release == CANDIDATE else f"{RARE_VALUES}, {release}"
    remedy = "The generator repeats values that it was trained on. It should draw rare ones from a smooth density."
    return excess_check(evidence, name, Group.RARE, found[release], held, release, f"{remedy} {RETRAIN}")


def check_rare(evidence: Evidence) -> list[Check]:
    values = (_value_check(evidence, release) for release in evidence.releases)
    return [_code_check(evidence.synthetic_codes, evidence), *values]


def control_rare(evidence: Evidence) -> list[Check]:
    rarest = evidence.codebook.sort("people", CODE).filter(~CODE.is_in(evidence.common_codes.implode()))["code"]
    spoiled = plant.with_event(evidence.hosts, rarest[-1] if len(rarest) else "A CODE THAT NOBODY HAS")
    checks = [control("planted rare code", _code_check(spoiled["code"], evidence))]

    held, found = evidence.sharing.shared[EXACT_VALUES]
    members, non_members = (evidence.targets(PLANTED) & evidence.mask(side) for side in ("member", "non_member"))
    # Where chance leaves hardly anyone with an unreleased rare value, there is no such leak to plant.
    withheld = (found[PLANTED] < held)[non_members]
    if withheld.sum() * min(members.sum() / max(len(withheld), 1), 1) >= _FEWEST_TO_PLANT:
        checks.append(control("planted rare values", _value_check(evidence, PLANTED)))
    return checks

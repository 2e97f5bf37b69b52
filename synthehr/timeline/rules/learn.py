"""Decide from counts which constraints the grammar enforces. Nothing here sees a record.

Every constraint forbids something, such as a code in men, and a breach is a person who has it all the same. A
constraint is enforced if breaches are rare, and the data is large enough for that to be no accident.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from synthehr.cohort.profile import Profile
from synthehr.timeline.rules.breaches import SEX_GROUP, static_group
from synthehr.timeline.tokenizer import StayRules, Tokenizer
from synthehr.timeline.vocab_arrays import AGE_BANDS

# Raising these two gives fewer constraints by mistake, but lets the sampler write more that no real record has.
_MIN_EXPECTED = 8  # people, where counts are exact
_MIN_EXPECTED_FLOORS = 4  # multiples of the smallest count that summaries show


@dataclass(frozen=True)
class BreachCounts:
    """The evidence for or against some constraints, in people. The fields broadcast to one shape."""

    observed: np.ndarray | float  # who break the constraint
    at_risk: np.ndarray | float  # who could have broken it
    expected: np.ndarray | float = 0.0  # who would break it if the code were spread like the whole cohort


@dataclass(frozen=True)
class ConstraintCounts:
    """The evidence on every constraint of a tokenizer. `codes` stands for all its entries, in order."""

    in_sex: BreachCounts  # [codes, 2] having the code, by sex
    in_decade: BreachCounts  # [codes, AGE_BANDS] having the code, by decade of age
    without_condition: Mapping[str, BreachCounts]  # [codes] having the code in a record that lacks the condition
    twice: BreachCounts  # [codes] having the code twice in one instant
    stays: Mapping[str, BreachCounts]  # [4] for each kind of stay, having each irregularity of StayRules
    discharged_again: BreachCounts  # having several hospital discharges in one record


@dataclass(frozen=True)
class ConstraintThresholds:
    """How much evidence makes a constraint."""

    # Breaches are common, and so allowed, if this many people have one, or more than this share of those at risk.
    common_people: int
    common_share: float
    # A code is kept out of a decade, or implies a condition, only if this many breaches were expected.
    min_expected: float
    min_expected_in_sex: float  # likewise for a sex
    # A constraint on stays or discharges needs this many people at risk.
    min_at_risk: float
    # A code is also kept out of decades more than this many beyond those that it is seen in. None turns that off.
    decade_margin: int | None

    def is_common(self, breaches: BreachCounts) -> np.ndarray:
        by_number = np.greater_equal(breaches.observed, self.common_people)
        by_share = np.greater(breaches.observed, self.common_share * breaches.at_risk)
        return np.asarray(by_number | by_share)


def exact_thresholds(min_people: int) -> ConstraintThresholds:
    """Return the thresholds for counts taken from the records, which tolerate a few breaches as errors in the data."""
    return ConstraintThresholds(
        common_people=min_people,
        common_share=0.02,
        min_expected=_MIN_EXPECTED,
        min_expected_in_sex=_MIN_EXPECTED / 2,
        min_at_risk=0,
        decade_margin=1,
    )


def summary_thresholds(min_people: int, floor: float) -> ConstraintThresholds:
    """Return the thresholds for counts from summaries, where any count under `floor` may read as zero.

    A breach that shows at all is therefore common, and one that does not show means something only if several times
    `floor` were expected.
    """
    convincing = _MIN_EXPECTED_FLOORS * floor
    return ConstraintThresholds(
        common_people=min_people,
        common_share=0.0,
        min_expected=convincing,
        min_expected_in_sex=convincing,
        min_at_risk=convincing,
        decade_margin=None,
    )


def learn_constraints(draft: Tokenizer, counts: ConstraintCounts, thresholds: ConstraintThresholds) -> Tokenizer:
    """Return the tokenizer with every constraint that the counts support.

    Only `exclusive_group` is decided earlier, because it affects the order of the entries.
    """
    sexes = sex_constraints(draft, counts.in_sex, thresholds)
    decades = _age_constraints(draft, counts.in_decade, thresholds)
    implied = _implied_conditions(draft, counts.without_condition, thresholds)
    twice = thresholds.is_common(counts.twice).tolist()
    entries = [
        replace(
            entry, never_in_sexes=sexes[code], never_at_ages=decades[code], implies=implied[code], twice=twice[code]
        )
        for code, entry in enumerate(draft.entries)
    ]
    stays = {name: StayRules(*_is_allowed(breaches, thresholds).tolist()) for name, breaches in counts.stays.items()}
    one_discharge = not _is_allowed(counts.discharged_again, thresholds)
    return replace(draft, entries=entries, stays=stays, one_discharge=one_discharge)


def exclusive_group(
    name: str, profile: Profile, with_several: Mapping[str, float], people: int, thresholds: ConstraintThresholds
) -> str | None:
    """Return the group of a static code if a patient may have only one code of that group, and otherwise None.

    `with_several` counts, for each group, those of all `people` who have more than one. Sex is always exclusive.
    """
    group = static_group(name, profile)
    breaches = BreachCounts(observed=with_several.get(group, 0), at_risk=people)
    return group if group == SEX_GROUP or not thresholds.is_common(breaches) else None


def sex_constraints(
    tokenizer: Tokenizer, in_sex: BreachCounts, thresholds: ConstraintThresholds
) -> list[tuple[int, ...]]:
    """Return, for each entry, the sexes that it must not come in."""
    never = ~thresholds.is_common(in_sex) & (in_sex.expected >= thresholds.min_expected_in_sex)
    return _marked_columns(never & _may_depend_on_patient(tokenizer)[:, None])


def _age_constraints(
    tokenizer: Tokenizer, in_decade: BreachCounts, thresholds: ConstraintThresholds
) -> list[tuple[int, ...]]:
    """Return, for each entry, the decades of age that it must not come in. One breach is enough to allow a decade."""
    seen = np.greater(in_decade.observed, 0)
    never = ~seen & (in_decade.expected >= thresholds.min_expected)
    if thresholds.decade_margin is not None:
        decades = np.arange(AGE_BANDS)
        youngest = np.where(seen, decades, AGE_BANDS).min(axis=1, keepdims=True)
        oldest = np.where(seen, decades, -1).max(axis=1, keepdims=True)
        is_far = (decades < youngest - thresholds.decade_margin) | (decades > oldest + thresholds.decade_margin)
        never |= is_far & seen.any(axis=1, keepdims=True)
    return _marked_columns(never & _may_depend_on_patient(tokenizer)[:, None])


def _implied_conditions(
    tokenizer: Tokenizer, without_condition: Mapping[str, BreachCounts], thresholds: ConstraintThresholds
) -> list[tuple[str, ...]]:
    """Return, for each event and ending, the conditions that it comes only with: a fatal discharge, with death."""
    may_imply = tokenizer.of_kind("event", "ending")
    implies = {
        name: may_imply & ~thresholds.is_common(breaches) & (breaches.expected >= thresholds.min_expected)
        for name, breaches in without_condition.items()
    }
    return [tuple(name for name in implies if implies[name][code]) for code in range(len(tokenizer.entries))]


def _is_allowed(breaches: BreachCounts, thresholds: ConstraintThresholds) -> np.ndarray:
    """Say which irregularities of stays are allowed: the common ones, or all if too few were at risk to tell."""
    return np.asarray(thresholds.is_common(breaches) | (breaches.at_risk < thresholds.min_at_risk))


def _may_depend_on_patient(tokenizer: Tokenizer) -> np.ndarray:
    """Mark the entries that may be limited to a sex or an age: all events but those that close a stay or a record.

    Anyone's record must be able to close, or the sampler could reach a dead end.
    """
    profile = tokenizer.profile
    marked = tokenizer.of_kind("event")
    for pattern in (profile.death, profile.drg, *(stay.end for stay in profile.stays.values())):
        if pattern:
            marked &= ~tokenizer.with_role(pattern)
    return marked


def _marked_columns(mask: np.ndarray) -> list[tuple[int, ...]]:
    """Return, for each row of a mask, the columns that are true."""
    return [tuple(np.flatnonzero(row).tolist()) for row in mask]

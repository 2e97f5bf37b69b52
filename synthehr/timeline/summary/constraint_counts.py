"""The counts that a summary holds about the grammar's constraints: how to take them, and how to read them back.

A summary calls each such count a fact. It is the number of people with a key of three parts, which are stored:

    family    name                   detail
    sex       a timed code           0 female, 1 male
    decade    a timed code           the decade of age at the event
    twice     a timed code           0; the code comes twice in one instant
    ending    a discharge's code     0; it is the record's last hospital discharge
    death     a discharge's code     0 in a record without a death, 1 in a record with one
    several   a static group         0; the record has two or more codes of the group
    stay      a kind of stay         0 having one, 1 to 4 the irregularities of StayRules, 5 several discharges

In the families `sex`, `decade` and `death`, the name "" counts the people with any such code.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import product

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.timeline.records import TidyEvents, matches
from synthehr.timeline.rules.breaches import (
    decades_of_age,
    last_discharges,
    several_of_a_group,
    static_group,
    stay_irregularities,
    subjects_by_sex,
)
from synthehr.timeline.rules.learn import BreachCounts, ConstraintCounts
from synthehr.timeline.tokenizer import DEATH, StayRules, Tokenizer
from synthehr.timeline.vocab_arrays import AGE_BANDS

Fact = tuple[str, str, int, float]  # family, name, detail and count

_KEY = pl.Schema({"family": pl.String(), "name": pl.String(), "detail": pl.Int64()})
_ANY_CODE = ""
_SURVIVED = 0
_DIED = 1
_HAS_STAY = 0
_STAY_IRREGULARITIES = range(1, 1 + len(fields(StayRules)))
_DISCHARGED_AGAIN = 5


def possible_facts(codes: Sequence[tuple[str, str]], profile: Profile) -> pl.DataFrame:
    """Return every key that a summary with these codes, each a kind and a name, may count.

    The keys follow from the codes and the profile alone, so asking for them reveals nothing more.
    """
    events = [name for kind, name in codes if kind == "event"]
    discharges = np.array(events, dtype=object)[matches(profile.stays["hospital"].end, events)]
    groups = {static_group(name, profile) for kind, name in codes if kind == "static"}
    keys = {
        *product(["sex"], [_ANY_CODE, *events], range(2)),
        *product(["decade"], [_ANY_CODE, *events], range(AGE_BANDS)),
        *product(["twice"], events, [0]),
        *product(["ending"], discharges, [0]),
        *product(["death"], [_ANY_CODE, *discharges], [_SURVIVED, _DIED]),
        *product(["several"], groups, [0]),
        *product(["stay"], profile.stays, [_HAS_STAY, *_STAY_IRREGULARITIES]),
        ("stay", "hospital", _DISCHARGED_AGAIN),
    }
    return pl.DataFrame(sorted(keys), _KEY, orient="row")


def facts_by_person(events: TidyEvents, person: np.ndarray, profile: Profile) -> pl.DataFrame:
    """Return a count mechanism's rows for one batch: one for each person and each key that holds for that person."""
    tables = [
        *_sex_and_age_rows(events, profile),
        *_discharge_rows(events, profile),
        _twice_rows(events),
        _rows("several", *several_of_a_group(events, profile)),
    ]
    for name, stay in profile.stays.items():
        for detail, subjects in enumerate(stay_irregularities(events, stay)):
            tables.append(_rows("stay", subjects, name, detail))
    by_person = (table.select(*_KEY, person=person[table["owner"].to_numpy()]) for table in tables)
    return pl.concat(by_person).unique().with_columns(amount=1)


def _rows(
    family: str, subjects: np.ndarray | pl.Series, name: str | pl.Series, detail: int | pl.Series = 0
) -> pl.DataFrame:
    """Return a table of `owner` and the key. `name` and `detail` have one value for all subjects, or one for each."""
    table = pl.DataFrame({"owner": subjects})
    return table.with_columns(family=pl.lit(family), name=pl.lit(name, pl.String), detail=detail).cast(_KEY)


def _sex_and_age_rows(events: TidyEvents, profile: Profile) -> Iterator[pl.DataFrame]:
    timed = pl.DataFrame({"owner": events.owner, "code": events.code, "decade": decades_of_age(events)})
    timed = timed.filter(~events.static).unique()
    named = timed.with_columns(name=events.names_of(timed["code"]))
    named = pl.concat([named, timed.with_columns(name=pl.lit(_ANY_CODE))])

    with_age = named.drop_nans()
    yield _rows("decade", with_age["owner"], with_age["name"], with_age["decade"])
    for sex, has_sex in enumerate(subjects_by_sex(events, profile)):
        of_sex = named.filter(has_sex[named["owner"].to_numpy()])
        yield _rows("sex", of_sex["owner"], of_sex["name"], sex)


def _discharge_rows(events: TidyEvents, profile: Profile) -> Iterator[pl.DataFrame]:
    is_discharge = events.with_role(profile.stays["hospital"].end)
    with_several = np.flatnonzero(np.bincount(events.owner[is_discharge]) > 1)
    yield _rows("stay", with_several, "hospital", _DISCHARGED_AGAIN)
    yield _rows("ending", *last_discharges(events, profile))

    record_has_death = events.subjects_with(events.with_role(profile.death))[events.owner]
    for detail, rows in ((_SURVIVED, is_discharge & ~record_has_death), (_DIED, is_discharge & record_has_death)):
        yield _rows("death", events.owner[rows], events.names_of(events.code[rows]), detail)
        yield _rows("death", events.owner[rows], _ANY_CODE, detail)


def _twice_rows(events: TidyEvents) -> pl.DataFrame:
    timed = pl.DataFrame({"owner": events.owner, "code": events.code, "time": events.time}).filter(~events.static)
    repeated = timed.filter(timed.is_duplicated())
    return _rows("twice", repeated["owner"], events.names_of(repeated["code"]))


class PooledFacts:
    """The facts of some summaries, added up. A fact that none of them gives counts as zero."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        self._counts: dict[tuple[str, str, int], float] = {}
        for family, name, detail, count in facts:
            self._counts[family, name, detail] = self._count(family, name, detail) + count

    def _count(self, family: str, name: str, detail: int) -> float:
        return self._counts.get((family, name, detail), 0)

    def by_name(self, family: str) -> dict[str, float]:
        """Return the counts of `ending`, `several` or `twice`, which are the families that have no details."""
        return {name: count for (own_family, name, _), count in self._counts.items() if own_family == family}

    def constraint_counts(self, draft: Tokenizer) -> ConstraintCounts:
        """Arrange the facts as evidence on the constraints of this tokenizer. They cover no condition but death."""
        by_death = self._spread("death", draft.names, details=2)
        without_death = BreachCounts(
            observed=np.asarray(by_death.observed)[:, _SURVIVED],
            at_risk=np.asarray(by_death.at_risk)[:, 0],
            expected=np.asarray(by_death.expected)[:, _SURVIVED],
        )
        twice = self._table("twice", draft.names, [0])[:, 0]
        stays = {
            name: BreachCounts(
                observed=self._table("stay", [name], _STAY_IRREGULARITIES)[0],
                at_risk=self._count("stay", name, _HAS_STAY),
            )
            for name in draft.profile.stays
        }
        return ConstraintCounts(
            in_sex=self._spread("sex", draft.names, details=2),
            in_decade=self._spread("decade", draft.names, details=AGE_BANDS),
            without_condition={DEATH: without_death},
            twice=BreachCounts(observed=twice, at_risk=0),  # unknown, and of no account where every breach is common
            stays=stays,
            discharged_again=BreachCounts(
                observed=self._count("stay", "hospital", _DISCHARGED_AGAIN),
                at_risk=self._count("death", _ANY_CODE, _SURVIVED),  # people discharged alive
            ),
        )

    def _table(self, family: str, names: Sequence[str], details: Sequence[int]) -> np.ndarray:
        """Return [names, details]: the counts of one family."""
        return np.array([[self._count(family, name, detail) for detail in details] for name in names], np.float64)

    def _spread(self, family: str, names: Sequence[str], details: int) -> BreachCounts:
        """Return [names, details]: how each code's people are spread over a family's details, such as the two sexes.

        The expected counts spread the code's total in the proportions of all codes together.
        """
        observed = self._table(family, names, range(details))
        overall = self._table(family, [_ANY_CODE], range(details))[0]
        total = observed.sum(axis=1, keepdims=True)
        return BreachCounts(observed=observed, at_risk=total, expected=total * overall / max(overall.sum(), 1))

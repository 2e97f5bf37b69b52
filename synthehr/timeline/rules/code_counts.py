"""Count exactly how many training people have each code, and who they are. This needs no vocabulary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import polars as pl

from synthehr.cohort.people.count import count_people
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.timeline.records import TidyEvents, tidy_batches
from synthehr.timeline.rules.breaches import (
    decades_of_age,
    last_discharges,
    several_of_a_group,
    stay_irregularities,
    subjects_by_sex,
)
from synthehr.timeline.rules.learn import BreachCounts
from synthehr.timeline.tokenizer import StayRules
from synthehr.timeline.vocab_arrays import AGE_BANDS
from synthehr.timeline.vocabulary import validate_code_count

# A band is a sex or a decade of age. Each has a column of counts, and a bit while it is being counted.
_SEXES = ["female", "male"]
_DECADES = [f"decade {decade}" for decade in range(AGE_BANDS)]
_BANDS = [*_SEXES, *_DECADES]


@dataclass(frozen=True)
class CodeCounts:
    """Counts over the training split. All are of people, except the column `values`."""

    # A row for each `kind` (static or event) and `name`, with its `people`, `people_with_value`,
    # `people_without_value`, `values` (events that have one), and a column for each band.
    codes: pl.DataFrame
    people: int
    people_in_band: dict[str, int]
    last_discharges: dict[str, int]  # by code
    with_several: dict[str, int]  # by group of static codes: people who have two or more of it
    stays: dict[str, BreachCounts]  # by kind of stay: the irregularities of StayRules
    births: dict[str, int]  # by the code that gives the date of birth
    min_people: int  # what this many people have is common

    def common_codes(self) -> pl.DataFrame:
        """Return the rows of `codes` that may enter a vocabulary, and refuse data that has too many."""
        common = self.codes.filter(pl.col("people") >= self.min_people)
        validate_code_count(common.height)
        return common

    def common_endings(self) -> list[str]:
        """Return the codes that are the last discharge of enough people."""
        return [name for name, people in self.last_discharges.items() if people >= self.min_people]

    def birth_code(self) -> str | None:
        """Return the commonest code for birth, if enough people have it."""
        people, code = max(((people, code) for code, people in self.births.items()), default=(0, ""))
        return code if people >= self.min_people else None

    def in_sex(self, names: Sequence[str]) -> BreachCounts:
        """Return [names, 2]: the people of each sex who have each of these timed codes."""
        return self._in_bands(names, _SEXES)

    def in_decade(self, names: Sequence[str]) -> BreachCounts:
        """Return [names, AGE_BANDS]: the people who have each of these timed codes in each decade of age."""
        return self._in_bands(names, _DECADES)

    def _in_bands(self, names: Sequence[str], bands: list[str]) -> BreachCounts:
        timed = self.codes.filter(kind="event")
        rows = pl.DataFrame({"name": names}).join(timed, on="name", how="left", maintain_order="left").fill_null(0)
        people_with_code = rows.select("people").to_numpy()  # [names, 1]
        band_shares = np.array([self.people_in_band[band] for band in bands]) / self.people
        return BreachCounts(
            observed=rows.select(bands).to_numpy(), at_risk=people_with_code, expected=people_with_code * band_shares
        )


def count_codes(train: Cohort, profile: Profile, min_people: int = MIN_PEOPLE) -> CodeCounts:
    """Read `train` once and count. `min_people` can raise the threshold above MIN_PEOPLE, but not lower it.

    All of a person's subjects are in one batch, so the batches' counts of people add up.
    """
    codes = pl.DataFrame()
    people_in_band: Counter[str] = Counter()
    endings: Counter[str] = Counter()
    with_several: Counter[str] = Counter()
    births: Counter[str] = Counter()
    stays = {name: np.zeros(1 + len(fields(StayRules))) for name in profile.stays}  # at risk, then each irregularity
    for events, person in tidy_batches(train, profile):
        batch_codes, batch_bands = _count_batch(events, person, profile)
        codes = pl.concat([codes, batch_codes], how="diagonal").group_by("kind", "name").sum()
        people_in_band.update(batch_bands)
        endings.update(_people_by_name(*last_discharges(events, profile), person))
        with_several.update(_people_by_name(*several_of_a_group(events, profile), person))
        births.update(dict(count_people(events.birth_codes(person), "name").iter_rows()))
        for name, stay in profile.stays.items():
            stays[name] += [len(np.unique(person[subjects])) for subjects in stay_irregularities(events, stay)]
    return CodeCounts(
        codes=codes,
        people=train.people,
        people_in_band=people_in_band,
        last_discharges=endings,
        with_several=with_several,
        stays={name: BreachCounts(observed=counts[1:], at_risk=counts[0]) for name, counts in stays.items()},
        births=births,
        min_people=max(min_people, MIN_PEOPLE),
    )


def _people_by_name(subjects: np.ndarray, names: pl.Series, person: np.ndarray) -> dict[str, int]:
    """Count the distinct people for each name, given pairs of a subject and a name, and each subject's person."""
    return dict(count_people(pl.DataFrame({"person": person[subjects], "name": names}), "name").iter_rows())


def _band_bits(events: TidyEvents, profile: Profile) -> np.ndarray:
    """Return for each event an integer with a bit set for its subject's sex, and one for the decade of age."""
    is_female, is_male = subjects_by_sex(events, profile)
    sex_bits = np.where(is_female, 0b01, 0) | np.where(is_male, 0b10, 0)
    decade = decades_of_age(events)
    decade_bits = np.where(np.isnan(decade), 0, 1 << (len(_SEXES) + np.nan_to_num(decade).astype(np.int64)))
    return np.asarray(sex_bits[events.owner] | decade_bits)


def _count_batch(events: TidyEvents, person: np.ndarray, profile: Profile) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return one batch's `codes` and `people_in_band`, as CodeCounts describes them."""
    rows = pl.DataFrame(
        {
            "code": events.code,
            "static": events.static,
            "person": person[events.owner],
            "has_value": ~np.isnan(events.value),
            "bands": _band_bits(events, profile),
        }
    )
    by_person = rows.group_by("code", "static", "person").agg(
        pl.col("bands").bitwise_or(), values=pl.col("has_value").sum(), events=pl.len()
    )
    in_each_band = [((pl.col("bands") & (1 << bit)) > 0).sum().alias(band) for bit, band in enumerate(_BANDS)]
    by_code = by_person.group_by("code", "static").agg(
        pl.col("values").sum(),
        *in_each_band,
        people=pl.len(),
        people_with_value=(pl.col("values") > 0).sum(),
        people_without_value=(pl.col("values") < pl.col("events")).sum(),
    )
    kind = pl.when("static").then(pl.lit("static")).otherwise(pl.lit("event"))
    codes = by_code.with_columns(kind=kind, name=events.names_of(by_code["code"])).drop("code", "static")
    people_in_band = by_person.group_by("person").agg(pl.col("bands").bitwise_or()).select(in_each_band)
    return codes, people_in_band.row(0, named=True)

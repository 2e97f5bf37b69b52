"""Identifiers in a synthetic cohort's codes, values and descriptions, whichever generator made it.

Nothing stored by training is trusted. The real training split is judged afresh, as training judges it, so the two
agree. The verdicts are then applied to the synthetic files' own codes, so a record number that the generator made
up or learned badly counts like a real one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from synthehr.audit.verdict import Check, CheckGroup, control, fail_if
from synthehr.cohort.identifiers import classify
from synthehr.cohort.identifiers.actions import actions_per_code
from synthehr.cohort.identifiers.find import read_cohort_spelling
from synthehr.cohort.identifiers.screening import IN_DESCRIPTION, POOLED_CODES, POOLED_VALUES, Reason
from synthehr.cohort.identifiers.spelling import read_spelling
from synthehr.cohort.identifiers.summaries import SAMPLE_PEOPLE, batches_with_people, sample_summaries
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import CODE, ID, SCHEMA, TRAIN, VALUE, Cohort

IDENTIFIERS, OLD_AGES = "identifiers", "ages over 89"  # the names of the checks
_REMEDY = (
    "Train again with `synthehr train --retrain`, which withholds or pools them; for another generator, remove them. "
    "private/identifying_codes.txt lists the codes. --allow-code keeps one that identifies nobody, and in a new "
    "--run folder --exclude-code leaves one out."
)
_AGE_KINDS = [POOLED_VALUES, POOLED_CODES]
_PLANTED_NUMBER, _PLANTED_AGE = "PLANTED//VALUE", "PLANTED//AGE"
_KIND, _HIGHEST = pl.col("kind"), pl.col("highest")


@dataclass(frozen=True)
class Identifiers:
    """What a synthetic cohort holds that it should not."""

    codes: pl.DataFrame  # code and kind. These are identifiers themselves, so keep them private.

    def checks(self) -> list[Check]:
        is_age = _KIND.is_in(_AGE_KINDS)
        return [
            _check(IDENTIFIERS, self.codes.filter(~is_age), "names, contact details, dates or record numbers"),
            _check(OLD_AGES, self.codes.filter(is_age), "unpooled ages over 89, as values or in codes"),
        ]

    def lines(self) -> list[str]:
        """Return each offending code with its kind, for a private file."""
        return [f"{code}\t{kind}" for code, kind in self.codes.iter_rows()]


def _check(name: str, found: pl.DataFrame, sought: str) -> Check:
    kinds = found["kind"].unique().sort().to_list()
    finding = f"The files hold {'; '.join(kinds)}." if kinds else f"The files hold no {sought}."
    return Check(name, CheckGroup.RARE, fail_if(kinds), finding, _REMEDY, {"kinds": kinds})


def _highest_values(events: pl.DataFrame) -> pl.DataFrame:
    return events.group_by(CODE).agg(highest=VALUE.max())


def _offences(decided: pl.DataFrame, present: pl.DataFrame) -> Identifiers:
    """`present` has each code's highest value. A code that is withheld for its values may occur without them."""
    table = decided.join(present, on="code", how="left")
    reason = pl.col("reason")
    for_values = reason.is_in([kind.value for kind in Reason if kind.in_values])
    kinds = [
        pl.when(~for_values | _HIGHEST.is_not_null()).then(reason),
        pl.when(_HIGHEST > pl.col("cap")).then(pl.lit(POOLED_VALUES)),
        pl.when("over_cap").then(pl.lit(POOLED_CODES)),
        pl.when("in_description").then(pl.lit(IN_DESCRIPTION)),
    ]
    return Identifiers(pl.concat(table.select(CODE, kind=kind) for kind in kinds).drop_nulls().sort(CODE, _KIND))


def identifiers_in(real: Cohort, synthetic: Cohort, profile: Profile, allowed: Sequence[str] = ()) -> Identifiers:
    """Find the synthetic cohort's identifiers. `real` is unscreened; with no training split, all of it is judged."""
    members = real.split(TRAIN) if len(real.split(TRAIN)) else real
    verdicts = classify.classify_series(
        sample_summaries(batches_with_people(members), read_cohort_spelling(members, profile, allowed))
    )
    present = pl.concat(_highest_values(events) for events, _ in batches_with_people(synthetic)).group_by(CODE).max()
    descriptions = synthetic.descriptions()  # the metadata may describe codes that no event has
    codes = pl.concat([present["code"], pl.Series(list(descriptions), dtype=pl.String)]).unique()
    return _offences(actions_per_code(read_spelling(codes, descriptions, profile), verdicts, allowed), present)


def control_identifiers(real: Cohort, profile: Profile) -> list[Check]:
    """Give real people a record number under a name that hides it, and an age over 89, and look for both."""
    hosts = real.subjects.unique("person", maintain_order=True).head(SAMPLE_PEOPLE)
    place = pl.int_range(pl.len())
    numbers = hosts.select(ID, time=None, code=pl.lit(_PLANTED_NUMBER), numeric_value=7_300_001 + 13 * place)
    ages = hosts.select(ID, time=None, code=pl.lit(_PLANTED_AGE), numeric_value=97 - place % 60)
    events = pl.concat([numbers.cast(SCHEMA), ages.cast(SCHEMA)]).sort(ID)
    spelling = read_spelling(events["code"].unique(), {}, profile)
    verdicts = classify.classify_series(sample_summaries([(events, hosts)], spelling))
    number_check, age_check = _offences(actions_per_code(spelling, verdicts, ()), _highest_values(events)).checks()
    return [control("planted record number", number_check), control("planted age over 89", age_check)]


def check_identifying_codes(
    real: Cohort, synthetic: Cohort, profile: Profile, allowed: Sequence[str] = ()
) -> list[Check]:
    """Fail a cohort that holds an identifier that is not allowed, or an age over 89. The controls come last."""
    return [*identifiers_in(real, synthetic, profile, allowed).checks(), *control_identifiers(real, profile)]

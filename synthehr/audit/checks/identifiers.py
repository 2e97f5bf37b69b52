"""Find identifiers in a synthetic cohort's codes, values and descriptions, whichever generator made it.

Nothing stored by training is trusted. The real training split is screened afresh, as training screens it, so the two
agree. What that finds is then applied to the synthetic files' own codes, so a record number that the generator made
up or learned badly counts like a real one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from synthehr.audit.verdict import Check, CheckGroup, fail_if, positive_control
from synthehr.cohort.identifiers import classify
from synthehr.cohort.identifiers.actions import actions_per_code
from synthehr.cohort.identifiers.find import read_cohort_spelling
from synthehr.cohort.identifiers.screening import IN_DESCRIPTION, POOLED_CODES, POOLED_VALUES, Reason
from synthehr.cohort.identifiers.spelling import read_spelling
from synthehr.cohort.identifiers.summaries import SAMPLE_PEOPLE, batches_with_people, sample_summaries
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import CODE, ID, SCHEMA, TRAIN, VALUE, Cohort

# The names of the two checks.
IDENTIFIERS = "identifiers"
OLD_AGES = "ages over 89"

_REMEDY = (
    "Train again with `synthehr train --retrain`, which withholds or pools them; for another generator, remove them. "
    "private/identifying_codes.txt lists the codes. --allow-code keeps one that identifies nobody, and in a new "
    "--run folder --exclude-code leaves one out."
)
_AGE_KINDS = [POOLED_VALUES, POOLED_CODES]


@dataclass(frozen=True)
class IdentifiersFound:
    """The identifiers that a synthetic cohort holds."""

    codes: pl.DataFrame  # code and kind. These are identifiers themselves, so keep them private.

    def checks(self) -> list[Check]:
        """Return the check of identifiers, and that of ages over 89. They name the kinds found, and no code."""
        is_age = pl.col("kind").is_in(_AGE_KINDS)
        return [
            _check_none_found(
                IDENTIFIERS, self.codes.filter(~is_age), "names, contact details, dates or record numbers"
            ),
            _check_none_found(OLD_AGES, self.codes.filter(is_age), "unpooled ages over 89, as values or in codes"),
        ]

    def lines(self) -> list[str]:
        """Return each offending code with its kind, for a private file."""
        return [f"{code}\t{kind}" for code, kind in self.codes.iter_rows()]


def _check_none_found(name: str, found: pl.DataFrame, sought: str) -> Check:
    kinds = found["kind"].unique().sort().to_list()
    finding = f"The files hold {'; '.join(kinds)}." if kinds else f"The files hold no {sought}."
    return Check(name, CheckGroup.RARE, fail_if(kinds), finding, _REMEDY, {"kinds": kinds})


def _highest_values(events: pl.DataFrame) -> pl.DataFrame:
    return events.group_by(CODE).agg(highest=VALUE.max())


def _violations(actions: pl.DataFrame, highest_values: pl.DataFrame) -> IdentifiersFound:
    """Find where a cohort holds what screening would withhold or pool.

    `actions` says what screening would do with each of the cohort's codes. A code that is withheld only for its values
    may occur without them.
    """
    table = actions.join(highest_values, on="code", how="left")
    reason = pl.col("reason")
    highest = pl.col("highest")
    is_withheld_for_values = reason.is_in([kind.value for kind in Reason if kind.in_values])
    kinds = [  # each is null where a code does not offend in that way
        pl.when(~is_withheld_for_values | highest.is_not_null()).then(reason),
        pl.when(highest > pl.col("cap")).then(pl.lit(POOLED_VALUES)),
        pl.when("over_cap").then(pl.lit(POOLED_CODES)),
        pl.when("in_description").then(pl.lit(IN_DESCRIPTION)),
    ]
    found = pl.concat(table.select(CODE, kind=kind) for kind in kinds)
    return IdentifiersFound(found.drop_nulls().sort(CODE, "kind"))


def identifiers_in(real: Cohort, synthetic: Cohort, profile: Profile, allowed: Sequence[str] = ()) -> IdentifiersFound:
    """Find the synthetic cohort's identifiers. `real` is unscreened; with no training split, all of it is used."""
    members = real.split(TRAIN) if len(real.split(TRAIN)) else real
    real_spelling = read_cohort_spelling(members, profile, allowed)
    findings = classify.classify_series(sample_summaries(batches_with_people(members), real_spelling))

    highest_values = (
        pl.concat(_highest_values(events) for events, _ in batches_with_people(synthetic)).group_by(CODE).max()
    )
    descriptions = synthetic.descriptions()  # the metadata may describe codes that no event has
    codes = pl.concat([highest_values["code"], pl.Series(list(descriptions), dtype=pl.String)]).unique()
    actions = actions_per_code(read_spelling(codes, descriptions, profile), findings, allowed)
    return _violations(actions, highest_values)


def check_identifier_controls(real: Cohort, profile: Profile) -> list[Check]:
    """Give real people a record number under a name that hides it, and an age over 89, and look for both."""
    carriers = real.subjects.unique("person", maintain_order=True).head(SAMPLE_PEOPLE)
    row = pl.int_range(pl.len())
    serial_number = 7_300_001 + 13 * row  # different for each person
    age = 97 - (row % 60)  # from 38 to 97
    numbers = carriers.select(ID, time=None, code=pl.lit("PLANTED//VALUE"), numeric_value=serial_number)
    ages = carriers.select(ID, time=None, code=pl.lit("PLANTED//AGE"), numeric_value=age)
    events = pl.concat([numbers.cast(SCHEMA), ages.cast(SCHEMA)]).sort(ID)

    spelling = read_spelling(events["code"].unique(), {}, profile)
    findings = classify.classify_series(sample_summaries([(events, carriers)], spelling))
    on_numbers, on_ages = _violations(actions_per_code(spelling, findings, ()), _highest_values(events)).checks()
    return [positive_control("planted record number", on_numbers), positive_control("planted age over 89", on_ages)]


def check_identifying_codes(
    real: Cohort, synthetic: Cohort, profile: Profile, allowed: Sequence[str] = ()
) -> list[Check]:
    """Fail a cohort that holds an identifier that is not allowed, or an age over 89. The controls come last."""
    return [*identifiers_in(real, synthetic, profile, allowed).checks(), *check_identifier_controls(real, profile)]

"""Decide what to do with each code, from its spelling and the findings on its series, and build the screening."""

from collections.abc import Sequence

import polars as pl

from synthehr.cohort.identifiers.screening import Reason, Screening
from synthehr.cohort.identifiers.spelling import safe_prefixes
from synthehr.cohort.identifiers.summaries import MAX_AGE
from synthehr.cohort.profile import is_code
from synthehr.cohort.read import CODE
from synthehr.conventions import POOLED_AGE, YEAR

# The reason for withholding a code, by the kind of identifier and where it was found.
_REASON_IN_CODE = {
    "name": Reason.NAME,
    "contact": Reason.CONTACT,
    "place": Reason.PLACE,
    "date": Reason.DATE,
    "number": Reason.NUMBER,
    "age": Reason.AGE,
    "suspect": Reason.SUSPECT,
}
_REASON_IN_VALUES = {
    "date": Reason.DATE_VALUES,
    "number": Reason.NUMBER_VALUES,
    "age": Reason.AGE_VALUES,
    "suspect": Reason.SUSPECT_VALUES,
}
_UNIT = pl.col("unit")
_NUMBER = pl.col("number")


def _pooled_age(unit: pl.Expr) -> pl.Expr:
    """Return 90 years, rounded up, in a unit that is given in seconds."""
    return (POOLED_AGE * YEAR / unit).ceil()


def _with_findings(spelling: pl.DataFrame, findings: pl.DataFrame) -> pl.DataFrame:
    """Join to each code the findings on its values (value_kind, value_unit) and on the number inside it (number_*)."""
    inside = pl.col("inside")
    on_values = findings.filter(~inside).select(code="name", value_kind="kind", value_unit=_UNIT)
    on_numbers = findings.filter(inside).select(head="name", number_kind="kind", number_unit=_UNIT)
    codes = spelling.join(on_values, on="code", how="left", maintain_order="left")
    return codes.join(on_numbers, on="head", how="left", maintain_order="left")


def actions_per_code(spelling: pl.DataFrame, findings: pl.DataFrame, allowed: Sequence[str]) -> pl.DataFrame:
    """Return a row for each code that is not allowed, which says what to do with it. A null means nothing to do.

    `spelling` is from `read_spelling`, and `findings` from `classify_series` or `classify_series_dp`.

    reason               why it is withheld
    cap                  the value that pools its ages over 89
    pooled, over_cap     the code that pools the age inside it, and whether that age is above the pooled one
    in_description       whether its description must go
    by_number            whether the data showed the number inside it to be an identifier
    is_essential, head   as in `spelling`
    """
    codes = _with_findings(spelling, findings).filter(~is_code(*allowed))
    in_code = pl.coalesce("in_code", "number_kind").replace_strict(_REASON_IN_CODE, return_dtype=pl.String)
    in_values = pl.col("value_kind").replace_strict(_REASON_IN_VALUES, return_dtype=pl.String)
    codes = codes.with_columns(reason=pl.coalesce(in_code, in_values))
    is_kept = pl.col("reason").is_null()

    # The unit of an age is the one that the data shows, or else the one that its name gives, or else years.
    named_unit = _UNIT.fill_null(YEAR)
    value_unit = pl.coalesce("value_unit", pl.when("is_age").then(named_unit))
    number_is_named_age = pl.col("head_is_age") & (_NUMBER * named_unit <= MAX_AGE)
    number_unit = pl.coalesce("number_unit", pl.when(number_is_named_age).then(named_unit))
    pooled_number = _pooled_age(number_unit)
    pooled_code = pl.format("{}{}{}", "head", pooled_number.cast(pl.Int64), "tail")
    return codes.select(
        CODE,
        "reason",
        "is_essential",
        "head",
        in_description=pl.col("in_description") & is_kept,
        by_number=pl.col("number_kind").is_not_null(),
        cap=pl.when(is_kept).then(_pooled_age(value_unit)),
        pooled=pl.when(is_kept & (_NUMBER >= pooled_number)).then(pooled_code),
        over_cap=is_kept & (_NUMBER > pooled_number),
    )


def _replacement_codes(withheld: pl.DataFrame) -> dict[str, str]:
    """Map each of these withheld codes to its parts before the identifier, under which its events can stay.

    `withheld` is rows of `actions_per_code`. A code whose first part is the identifier has no replacement.
    """
    parts_before_number = pl.col("head").str.replace(r"//[^/]*$", "").str.strip_chars_end(" _-:=#")
    shortened = withheld.select(pl.when("by_number").then(parts_before_number).otherwise(CODE)).to_series()
    pairs = zip(withheld["code"], safe_prefixes(shortened), strict=True)
    return {code: prefix for code, prefix in pairs if prefix}


def build_screening(actions: pl.DataFrame, allowed: Sequence[str]) -> Screening:
    """Collect the rows of `actions_per_code` into a screening."""

    def by_code(column: str) -> dict:
        return dict(actions.select(CODE, column).drop_nulls().iter_rows())

    pooled = {code: new for code, new in by_code("pooled").items() if new != code}
    withheld_but_essential = actions.filter("is_essential").drop_nulls("reason")
    return Screening(
        withheld=by_code("reason"),
        capped=by_code("cap"),
        renamed=pooled | _replacement_codes(withheld_but_essential),
        dropped_descriptions=tuple(actions.filter("in_description")["code"]),
        allowed=tuple(sorted(set(allowed))),
    )

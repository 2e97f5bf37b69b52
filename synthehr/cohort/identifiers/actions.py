"""Turn what the spelling and the data show into a screening."""

from collections.abc import Sequence

import polars as pl

from synthehr.cohort.identifiers.screening import Reason, Screening
from synthehr.cohort.identifiers.spelling import clean_beginnings
from synthehr.cohort.identifiers.summaries import OLDEST
from synthehr.cohort.profile import is_code
from synthehr.cohort.read import CODE
from synthehr.conventions import POOLED_AGE, YEAR

_IN_CODE = {
    "name": Reason.NAME,
    "contact": Reason.CONTACT,
    "place": Reason.PLACE,
    "date": Reason.DATE,
    "number": Reason.NUMBER,
    "age": Reason.AGE,
    "suspect": Reason.SUSPECT,
}
_IN_VALUES = {
    "date": Reason.DATE_VALUES,
    "number": Reason.NUMBER_VALUES,
    "age": Reason.AGE_VALUES,
    "suspect": Reason.SUSPECT_VALUES,
}
_UNIT, _NUMBER = pl.col("unit"), pl.col("number")


def _pooled_age(unit: pl.Expr) -> pl.Expr:
    return (POOLED_AGE * YEAR / unit).ceil()


def _with_verdicts(spelling: pl.DataFrame, verdicts: pl.DataFrame) -> pl.DataFrame:
    """Add the verdicts on each code's two series: its values, and the number inside it."""
    inside = pl.col("inside")
    of_values = verdicts.filter(~inside).select(code="name", value_kind="kind", value_unit=_UNIT)
    of_numbers = verdicts.filter(inside).select(head="name", number_kind="kind", number_unit=_UNIT)
    table = spelling.join(of_values, on="code", how="left", maintain_order="left")
    return table.join(of_numbers, on="head", how="left", maintain_order="left")


def actions_per_code(spelling: pl.DataFrame, verdicts: pl.DataFrame, allowed: Sequence[str]) -> pl.DataFrame:
    """Return, for each code that is not allowed, what to do with it. A column is null where it does not apply.

    reason            why it is withheld
    cap               the value that pools its ages over 89
    pooled, over_cap  the code that pools the age inside it, and whether that age is above the pooled one
    in_description    whether its description must go
    """
    table = _with_verdicts(spelling, verdicts).filter(~is_code(*allowed))
    in_code = pl.coalesce("in_code", "number_kind").replace_strict(_IN_CODE, return_dtype=pl.String)
    in_values = pl.col("value_kind").replace_strict(_IN_VALUES, return_dtype=pl.String)
    named_unit = _UNIT.fill_null(YEAR)
    value_unit = pl.coalesce("value_unit", pl.when("is_age").then(named_unit))
    is_possible_age = _NUMBER * named_unit <= OLDEST
    number_unit = pl.coalesce("number_unit", pl.when(pl.col("head_is_age") & is_possible_age).then(named_unit))
    oldest = _pooled_age(number_unit)
    is_kept = pl.col("reason").is_null()
    table = table.with_columns(reason=pl.coalesce(in_code, in_values))
    return table.select(
        CODE,
        "reason",
        "is_essential",
        "head",
        in_description=pl.col("in_description") & is_kept,
        by_number=pl.col("number_kind").is_not_null(),
        cap=pl.when(is_kept).then(_pooled_age(value_unit)),
        pooled=pl.when(is_kept & (_NUMBER >= oldest)).then(pl.format("{}{}{}", "head", oldest.cast(pl.Int64), "tail")),
        over_cap=is_kept & (_NUMBER > oldest),
    )


def _stand_ins(essential: pl.DataFrame) -> dict[str, str]:
    """Return the code under which each withheld code's events stay: its parts before the identifier."""
    head = pl.col("head").str.replace(r"//[^/]*$", "").str.strip_chars_end(" _-:=#")
    without_number = essential.select(pl.when("by_number").then(head).otherwise(CODE)).to_series()
    beginnings = zip(essential["code"], clean_beginnings(without_number), strict=True)
    return {code: beginning for code, beginning in beginnings if beginning}


def build_screening(decided: pl.DataFrame, allowed: Sequence[str]) -> Screening:
    def by_code(column: str) -> dict:
        return dict(decided.select(CODE, column).drop_nulls().iter_rows())

    pooled = {code: new for code, new in by_code("pooled").items() if new != code}
    return Screening(
        withheld=by_code("reason"),
        capped=by_code("cap"),
        renamed=pooled | _stand_ins(decided.filter("is_essential").drop_nulls("reason")),
        dropped_descriptions=tuple(decided.filter("in_description")["code"]),
        allowed=tuple(sorted(set(allowed))),
    )

"""Mappings: TOML files that say how the rows of tables become events."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from synthehr.cohort.table_files import check_encoding, column_name
from synthehr.configuration import as_input_error, read_toml
from synthehr.errors import InputError

FORMATS = ("events", "omop", "synthea")
_FIELD = re.compile(r"\{([^{}:]+)(?::([^{}:]+))?\}")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _template(text: str) -> str:
    if not text.strip() or re.search("[{}]", _FIELD.sub("", text)):
        raise ValueError("write text with column names in braces, such as LAB//{test}")
    return _FIELD.sub(
        lambda field: "{" + column_name(field[1]) + (f":{field[2]}" if field[2] else "") + "}", text.strip()
    )


def _column_or_template(text: str) -> str:
    return _template(text if "{" in text else f"{{{text}}}")


Column = Annotated[str, AfterValidator(column_name)]
Template = Annotated[str, AfterValidator(_template)]
Cell = Annotated[str, AfterValidator(_column_or_template)]
Columns = Annotated[tuple[Column, ...], BeforeValidator(_listed)]
Templates = Annotated[tuple[Template, ...], BeforeValidator(_listed)]
Cells = Annotated[tuple[Cell, ...], BeforeValidator(_listed)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]


def fields(templates: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (column, lookup) pairs that templates mention; the lookup is empty for a plain column."""
    return list(dict.fromkeys(field for template in templates for field in _FIELD.findall(template)))


def columns_of(templates: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(column for column, _ in fields(templates)))


def fill(templates: Sequence[str], cell: Callable[[str, str], pl.Expr]) -> pl.Expr:
    """Return the first template whose every field has a value, or else null."""
    choices = []
    for template in templates:
        pieces = _FIELD.split(template)  # text, column, lookup, text, ...
        parts = [pl.lit(pieces[0])]
        for column, lookup, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            parts += [cell(column, lookup or ""), pl.lit(after)]
        choices.append(pl.concat_str(parts))
    return pl.coalesce(*choices, pl.lit(None, pl.String))


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Lookup(_Strict):
    table: str
    key: Column
    text: Cells


class Rule(_Strict):
    """One event for each row of a table. In a list, the first choice that a row can fill is used."""

    table: str = "*"
    subject: Columns = ()
    time: Cells = ()  # none: the event is static
    code: Templates = ()
    value: Column | None = None
    values: dict[Column, Templates] = {}  # one column per measurement: each column's code
    description: Cells = ()
    split: Column | None = None
    where: dict[Column, Texts] = {}
    unless: dict[Column, Texts] = {}
    optional: bool = False  # a row with no time or code has no such event, and is not reported
    static_if_untimed: bool = False
    needs_value: bool = False

    @model_validator(mode="after")
    def _gives_something(self) -> Self:
        if bool(self.code or self.value) == bool(self.values) and (self.values or not self.split):
            raise ValueError("give either `code` (and perhaps `value`) or `values`")
        if self.value and not self.code:
            raise ValueError("`value` needs a `code`")
        return self

    @property
    def columns(self) -> list[str]:
        named = [*self.subject, *columns_of(self.time + self.code + self.description), self.value, self.split]
        return list(dict.fromkeys(filter(None, [*named, *self.where, *self.unless])))

    def fitted(self, present: Collection[str], label: str, lenient: bool) -> "Rule | None":
        """Return the rule as it applies to a table with these columns; None if it is optional and does not."""
        kept: dict[str, Any] = {"subject": tuple(name for name in self.subject if name in present)[:1]}
        for key in ("time", "code", "description"):
            kept[key] = tuple(t for t in getattr(self, key) if set(columns_of([t])) <= set(present))
        kept |= {key: name if (name := getattr(self, key)) in present else None for key in ("value", "split")}
        needed = [*self.where, *self.unless, *(() if kept["subject"] else self.subject[:1])]
        for key in ("time", "code"):
            needed += [] if kept[key] else columns_of(getattr(self, key)[-1:])
        if not lenient:
            needed += [name for name in self.columns if name not in self.subject]
        if not (missing := [name for name in needed if name not in present]):
            return self.model_copy(update=kept)
        if lenient and self.optional and kept["subject"]:
            return None
        advice = "name it so, or describe the table with --mapping" if lenient else "check the mapping"
        raise InputError(f"{label} has no `{missing[0]}` column; {advice}.")


class Mapping(_Strict):
    format_version: Literal[1] = 1
    subject: Columns = ("subject_id", "patient_id")
    encoding: str = "utf-8"
    date_order: Literal["day-first", "month-first"] | None = None
    date_format: str | None = None
    decimal: Literal["point", "comma"] | None = None
    numbered: Columns = ()  # patterns for columns of whole numbers in which 0 means none
    lenient: bool = False  # tables other than the roster may be absent, and so may columns that a rule can do without
    roster: str | None = None  # the table that lists every patient; rows about anyone else are skipped
    lookups: dict[str, Lookup] = {}
    events: Annotated[tuple[Rule, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        if self.roster and self.roster not in {rule.table for rule in self.events}:
            raise ValueError("the roster must be the `table` of some [[events]]")
        for rule in self.rules():
            if unknown := [
                name for _, name in fields(rule.code + rule.description) if name and name not in self.lookups
            ]:
                raise ValueError(f"there is no [lookups.{unknown[0]}]")
            if any(name for _, name in fields(rule.time)):
                raise ValueError("a `time` cannot use a lookup")
        return self

    def rules(self) -> list[Rule]:
        """Return one rule for each kind of event, in the order that events of one instant take."""
        rules = []
        for rule in self.events:
            wide = [{"code": code, "value": name, "needs_value": True} for name, code in rule.values.items()]
            rules += [
                rule.model_copy(update={"subject": rule.subject or self.subject, **each}) for each in wide or [{}]
            ]
        return rules


def load_mapping(source: str | Path, **overrides: str | None) -> Mapping:
    """Load a shipped mapping by name, or a user's by path. Overrides that are not None replace its settings."""
    settings = read_toml(source if isinstance(source, Path) else Path(__file__).with_name(f"{source}.toml"))
    try:
        mapping = Mapping.model_validate(settings | {key: value for key, value in overrides.items() if value})
    except ValidationError as error:
        raise as_input_error(error, source if isinstance(source, Path) else "The options") from error
    check_encoding(mapping.encoding)
    return mapping

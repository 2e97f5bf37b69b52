"""Mappings: TOML files that say how the rows of tables become events. The fields of these models are their keys."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from synthehr.cohort.table_files import cell_text, column_name
from synthehr.cohort.unpack import validate_encoding
from synthehr.configuration import as_input_error, read_toml
from synthehr.errors import InputError
from synthehr.tables.templates import (
    fill_templates,
    normalise_template,
    template_columns,
    template_fields,
    template_of_column,
)

FORMATS = ("events", "omop", "synthea")  # the mappings that ship beside this file


def _as_list(value: Any) -> Any:
    """Let a user write one item where a list is expected."""
    return value if isinstance(value, list | tuple) else [value]


def _column_or_template(text: str) -> str:
    """Read text with braces as a template, and any other as the name of a column."""
    return normalise_template(text if "{" in text else template_of_column(text))


Column = Annotated[str, AfterValidator(column_name)]
Template = Annotated[str, AfterValidator(normalise_template)]
ColumnOrTemplate = Annotated[str, AfterValidator(_column_or_template)]
Columns = Annotated[tuple[Column, ...], BeforeValidator(_as_list)]
Templates = Annotated[tuple[Template, ...], BeforeValidator(_as_list)]
ColumnsOrTemplates = Annotated[tuple[ColumnOrTemplate, ...], BeforeValidator(_as_list)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


class _MappingModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Lookup(_MappingModel):
    """A table that translates a cell: the `text` of the first row whose `key` column equals it."""

    table: str
    key: Column
    text: ColumnsOrTemplates


class EventRule(_MappingModel):
    """An `[[events]]` block: one event for each row of a table.

    Where a key has a list, the first choice that a row can fill is used.
    """

    table: str = "*"
    subject: Columns = ()
    time: ColumnsOrTemplates = ()  # none: the event is static
    code: Templates = ()
    value: Column | None = None
    values: dict[Column, Templates] = {}  # one column per measurement: each column's code
    description: ColumnsOrTemplates = ()
    split: Column | None = None
    where: dict[Column, Texts] = {}
    unless: dict[Column, Texts] = {}
    optional: bool = False  # a row with no time or code has no such event, and is not reported
    static_if_untimed: bool = False
    needs_value: bool = False  # a row with a blank value has no such event, as under `values`

    @model_validator(mode="after")
    def _validate_outputs(self) -> Self:
        """Require that the block gives one code, or a code for each of several columns, or else only a split."""
        is_long = bool(self.code or self.value)
        is_wide = bool(self.values)
        gives_nothing = not (is_long or is_wide or self.split)
        if (is_long and is_wide) or gives_nothing:
            raise ValueError("give either `code` (and perhaps `value`) or `values`")
        if self.value and not self.code:
            raise ValueError("`value` needs a `code`")
        return self

    @property
    def columns(self) -> list[str]:
        """The distinct columns that the rule reads, apart from those under `values`."""
        in_templates = template_columns(self.time + self.code + self.description)
        names = [*self.subject, *in_templates, self.value, self.split, *self.where, *self.unless]
        return list(dict.fromkeys(name for name in names if name))

    def restrict_to(self, present: Collection[str], label: str, lenient: bool) -> "EventRule | None":
        """Return the rule without the choices that a table with the `present` columns cannot fill.

        A column that the rule needs and the table lacks is an error, which names the table by `label`. But in a
        `lenient` mapping, an optional rule then gives None, provided that the table has an id column.
        """
        restricted = self.model_copy(
            update={
                "subject": tuple(name for name in self.subject if name in present)[:1],
                "time": _fillable(self.time, present),
                "code": _fillable(self.code, present),
                "description": _fillable(self.description, present),
                "value": self.value if self.value in present else None,
                "split": self.split if self.split in present else None,
            }
        )
        missing = [name for name in self._needed_columns(restricted, lenient) if name not in present]
        if not missing:
            return restricted
        if lenient and self.optional and restricted.subject:
            return None
        advice = "name it so, or describe the table with --mapping" if lenient else "check the mapping"
        raise InputError(f"{label} has no `{missing[0]}` column; {advice}.")

    def _needed_columns(self, restricted: "EventRule", lenient: bool) -> list[str]:
        """List the columns whose absence is an error, given what is left of the rule for a table.

        Those are the columns of its filters, and one choice for an id, a time or a code that has none left. A mapping
        that is not lenient needs every column, apart from the other choices of id.
        """
        needed = [*self.where, *self.unless]
        if not restricted.subject:
            needed += self.subject[:1]
        if not restricted.time:
            needed += template_columns(self.time[-1:])
        if not restricted.code:
            needed += template_columns(self.code[-1:])
        if not lenient:
            needed += [name for name in self.columns if name not in self.subject]
        return needed


def _fillable(templates: Sequence[str], present: Collection[str]) -> tuple[str, ...]:
    """Keep the templates that mention only `present` columns."""
    return tuple(template for template in templates if set(template_columns([template])).issubset(present))


class TableMapping(_MappingModel):
    """A whole mapping file."""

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
    events: Annotated[tuple[EventRule, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        """Require that the roster, and every lookup that a template names, exist."""
        if self.roster and self.roster not in {rule.table for rule in self.events}:
            raise ValueError("the roster must be the `table` of some [[events]]")
        for rule in self.rules():
            for _, lookup in template_fields(rule.code + rule.description):
                if lookup and lookup not in self.lookups:
                    raise ValueError(f"there is no [lookups.{lookup}]")
            if any(lookup for _, lookup in template_fields(rule.time)):
                raise ValueError("a `time` cannot use a lookup")
        return self

    def rules(self) -> list[EventRule]:
        """Return one rule for each kind of event, in the order that events of one instant take.

        A block with `values` gives a rule for each of those columns. A block with no `subject` gets the mapping's.
        """
        rules = []
        for block in self.events:
            rule = block.model_copy(update={"subject": block.subject or self.subject})
            if not block.values:
                rules.append(rule)
            for column, code in block.values.items():
                rules.append(rule.model_copy(update={"code": code, "value": column, "needs_value": True}))
        return rules

    def cell(self, column: str) -> pl.Expr:
        """Read a column as text. In a `numbered` one, `12.0` is `12` and 0 is null."""
        if any(fnmatchcase(column, pattern) for pattern in self.numbered):
            return cell_text(column).str.replace(r"\.0+$", "").replace(["0", "NA"], None)
        return cell_text(column)

    def fill_without_lookups(self, templates: Sequence[str]) -> pl.Expr:
        """Fill in the first template that a row can, from the row's own cells."""
        return fill_templates(templates, lambda column, _lookup: self.cell(column))


def load_mapping(source: str | Path, **overrides: str | None) -> TableMapping:
    """Load a shipped mapping by name, or a user's by path. Overrides that are not None replace its settings."""
    is_users = isinstance(source, Path)
    settings = read_toml(source if is_users else Path(__file__).with_name(f"{source}.toml"))
    settings |= {key: value for key, value in overrides.items() if value}
    try:
        mapping = TableMapping.model_validate(settings)
    except ValidationError as error:
        raise as_input_error(error, source if is_users else "The options") from error
    validate_encoding(mapping.encoding)
    return mapping

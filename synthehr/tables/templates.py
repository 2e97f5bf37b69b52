"""A mapping's templates, such as `LAB//{item}//{unit:label}`.

A field in braces stands for a row's cell in that column. `{column:name}` is that cell looked up in `lookups.name`.
"""

import re
from collections.abc import Callable, Sequence

import polars as pl

from synthehr.cohort.table_files import column_name

_FIELD = re.compile(r"\{([^{}:]+)(?::([^{}:]+))?\}")  # its groups are the column, and the lookup if there is one


def normalise_template(text: str) -> str:
    """Validate a template, and spell its columns as `column_name` does."""
    has_stray_brace = re.search("[{}]", _FIELD.sub("", text))
    if not text.strip() or has_stray_brace:
        raise ValueError("write text with column names in braces, such as LAB//{test}")

    def normalise_field(field: re.Match[str]) -> str:
        column, lookup = field.groups()
        return "{" + column_name(column) + (f":{lookup}" if lookup else "") + "}"

    return _FIELD.sub(normalise_field, text.strip())


def template_of_column(column: str) -> str:
    """Return the template that is just this column's cell."""
    return "{" + column + "}"


def template_fields(templates: Sequence[str]) -> list[tuple[str, str]]:
    """Return the distinct (column, lookup) pairs that templates mention. The lookup is empty for a plain column."""
    return list(dict.fromkeys(field for template in templates for field in _FIELD.findall(template)))


def template_columns(templates: Sequence[str]) -> list[str]:
    """Return the distinct columns that templates mention, in order."""
    return list(dict.fromkeys(column for column, _ in template_fields(templates)))


def fill_templates(templates: Sequence[str], read_field: Callable[[str, str], pl.Expr]) -> pl.Expr:
    """Fill in, for each row, the first template whose every field has a value. The result is null if none has.

    `read_field(column, lookup)` gives a field's text.
    """
    choices = []
    for template in templates:
        pieces = _FIELD.split(template)  # text, column, lookup, text, column, lookup, ..., text
        parts = [pl.lit(pieces[0])]
        for column, lookup, text_after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            parts += [read_field(column, lookup or ""), pl.lit(text_after)]
        choices.append(pl.concat_str(parts))  # null if any part is
    return pl.coalesce(*choices, pl.lit(None, pl.String))

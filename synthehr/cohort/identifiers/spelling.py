"""Read what the spelling of codes and descriptions says. The patterns are in `spelling.toml`.

Each code is read by itself, by fixed rules, so the result owes nothing to any patient's record.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from synthehr.cohort.profile import Profile, has_role
from synthehr.cohort.read import CODE
from synthehr.configuration import read_toml
from synthehr.conventions import DAY, HOUR, MINUTE, YEAR

UNITS = {  # in seconds
    "years": float(YEAR),
    "months": YEAR / 12,
    "weeks": 7.0 * DAY,
    "days": float(DAY),
    "hours": float(HOUR),
    "minutes": float(MINUTE),
    "seconds": 1.0,
}
# The last number of a code, or its last band of numbers such as [90-100) or 95+, and the text on both sides.
# A single digit that ends a word, as in `WARD7` or `m2`, is passed over.
_NUMBER = (
    r"(?s)^(?<head>.*?)(?:\[|\(|[<>]=?|[≤≥]|\bG[ET])?(?<number>[0-9]+)(?:\.[0-9]+)?"
    r"(?:(?: ?[-–] ?| to |_|, ?)[0-9]{2,3})?[\])+]?(?<tail>(?:[^0-9]|\pL[0-9])*)$"
)
_OLD_IN_WORDS = r"(?i)\b(9\d|1[01]\d)[ -]?(y/?o|(years?|yrs?)[ -]old)\b|\baged?[:= ]+(9[1-9]|1[01]\d)\b"
_DESCRIPTION = pl.col("description")


@cache
def _rules() -> dict[str, Any]:
    return read_toml(Path(__file__).with_name("spelling.toml"))


def _any_of(patterns: Iterable[str]) -> str:
    """Join patterns into one, and fill in the lists of words that they name in braces."""
    joined = "|".join(f"(?:{pattern})" for pattern in patterns)
    return re.sub(r"(?<!\\p)\{([a-z_]+)\}", lambda name: _any_of(_rules()["words"][name[1]]), joined)


def _has(words: pl.Expr, pattern: str) -> pl.Expr:
    return words.str.contains(_any_of([pattern])).fill_null(False)


def _words(text: pl.Expr) -> pl.Expr:
    """Turn `Patient//ageAt_Admission` into `patient/age at admission`."""
    spaced = text.str.replace_all(r"(\p{Ll})(\p{Lu})", "$1 $2").str.to_lowercase()
    parts = spaced.str.replace_all(r"[^\pL\d/|:=]+", " ").str.replace_all(r" ?[/|:=][/|:= ]*", "/")
    return parts.str.strip_chars(" ")


def _kind_in_text(text: pl.Expr) -> pl.Expr:
    """Return the kind of identifier that a text spells out, such as `name` or `date`, or null."""
    cleaned = text.str.replace_all("_", " ").str.replace_all(_any_of(_rules()["harmless"]), "~")
    kinds = _rules()["text"].items()
    return pl.coalesce(pl.when(cleaned.str.contains(_any_of(found))).then(pl.lit(kind)) for kind, found in kinds)


def _kind_of_label(words: pl.Expr) -> pl.Expr:
    """Return the kind of identifier that a part of a code announces, as `ZIP` and `ATTENDING` do, or null."""
    kinds = []
    for kind, labels in _rules()["labels"].items():
        label = f"(^|/)({_any_of(labels)})"
        if kind == "name":  # a role is an ordinary code unless something other than a service follows it
            ordinary = r"/(\w+ )?({entry})\b|/({no_name})$|(/(\w+ )?({service})\b[^/]*)+$"
            found = _has(words, f"{label}/.") & ~_has(words, f"{label}({ordinary})")
        elif kind == "place":
            found = _has(words, rf"{label}(/.| \d{{3}})")
        elif kind == "contact":  # `VISIT//TELEPHONE//99441` and `PHONE//11-20 min` are visits
            found = _has(words, rf"{label}[/ ][^/]*(\d ?){{6}}")
        else:  # `ADMISSION_DATE` is an ordinary event
            found = _has(words, rf"{label}[/ ][^/]*\d")
        kinds.append(pl.when(found).then(pl.lit(kind)))
    return pl.coalesce(kinds)


def _kind_of_values(words: pl.Expr) -> pl.Expr:
    """Return `date` or `number` if the words say that a value would be one, or null."""
    labels = _rules()["labels"]
    dates = _any_of([*labels["date"], r"(\w+ )*date(time)?", "date of [^/]+"])
    numbers = _any_of([*labels["contact"], *labels["place"], *labels["number"], "({role}) (id|number|no|npi)"])
    is_date = _has(words, f"(^|/)({dates})$") & ~_has(words, r"\b(to|from|since|until|before|after)\b")
    is_date |= _has(words, "(^|/)days (to|from) birth$")  # an age counted backwards, which no cap would pool
    return pl.when(is_date).then(pl.lit("date")).when(_has(words, f"(^|/)({numbers})$")).then(pl.lit("number"))


def _unit(words: pl.Expr) -> pl.Expr:
    """Return the unit of time that the words give an age, in seconds, or null."""
    units = []
    for unit, seconds in UNITS.items():
        spelled = _any_of(_rules()["units"][unit])
        named = _has(words, rf"\b({{age}})(.*[ /\d])?({spelled})\b|\b({spelled}) (of age|old)\b")
        units.append(pl.when(named).then(seconds))
    return pl.coalesce(units)


def _names_age(words: pl.Expr) -> pl.Expr:
    """Tell whether the last part of a code names an age, as `admit age` and `age at entry/days` do."""
    unit = _any_of(spelling for spellings in _rules()["units"].values() for spelling in spellings)
    detail = rf"( ([^/\d]|\pL\d\b|\d(st|nd|rd|th)\b)+|{unit})?"  # as in `age at 1st visit` and `age dx2`
    age = rf"(^|/)(\pL\w* ){{0,3}}({{age}}|({unit}) old){detail}(/({unit}|a|unk))?/?$"
    return _has(words, age) & ~_has(words, r"\b({other_age})\b")


def _kind_in_code(code: pl.Expr, words: pl.Expr) -> pl.Expr:
    return pl.coalesce(_kind_in_text(code), _kind_of_label(words))


def clean_beginnings(codes: pl.Series) -> pl.Series:
    """Cut each code after as many of its parts as spell no identifier. It is null if the first part does."""
    table = pl.DataFrame({"code": codes})
    while True:
        is_clean = table.select(_kind_in_code(CODE, _words(CODE)).is_null()).to_series()
        if is_clean.all():
            return table["code"]
        table = table.select(pl.when(is_clean).then(CODE).otherwise(CODE.str.extract(r"(?s)^(.+)//")))


def families(codes: list[str]) -> list[str | None]:
    """Return each code's first part, or None where that could be an identifier itself."""
    first = CODE.str.extract(r"^([^/|:=]*)")
    table = pl.DataFrame({"code": codes}, {"code": pl.String}).select(code=first.str.replace(r"[ _-]*\d{4,}.*", ""))
    is_one_word = CODE.str.contains(r"^\w+$")
    return table.select(pl.when(is_one_word & _kind_in_text(CODE).is_null()).then(CODE))["code"].to_list()


def read_spelling(codes: pl.Series, descriptions: Mapping[str, str], profile: Profile) -> pl.DataFrame:
    """Return one row a code, in the given order, with these columns.

    in_code, in_values    the kind of identifier that the code spells, and that its name says its values are
    in_description        whether its description spells one
    is_age, unit          whether its name says that its values are ages, and their unit in seconds if it is named
    is_birth_year         whether its name says that its values are years of birth
    is_measure            whether its name or description gives a unit or a quantity
    is_clinical           whether its name says that it is a clinical item
    is_essential          whether its events must stay, even if the code or its values cannot
    is_birth, is_demographic
    head, number, tail    its last number and the text around it, unless a terminology's name comes before it
    head_is_age           whether that number is named as an age
    """
    table = pl.DataFrame({"code": codes}).with_columns(
        CODE.str.extract_groups(_NUMBER).struct.unnest(),
        description=CODE.replace_strict(descriptions, default=None, return_dtype=pl.String),
    )
    table = table.with_columns(words=_words(CODE), described=_words(_DESCRIPTION), lead=_words(pl.col("head")))
    words, described, lead = pl.col("words"), pl.col("described"), pl.col("lead")
    demographic = has_role(profile.birth) | has_role(profile.sex) | has_role(profile.race)
    stays = [has_role(pattern) for stay in profile.stays.values() for pattern in (stay.start, stay.end)]
    is_concept = _has(lead, r"\b({terminology})\b")
    years_old = _has(words, r"\d ?(y/?o|(years?|yrs?) old)\b")
    return table.select(
        CODE,
        in_code=_kind_in_code(CODE, words),
        in_values=pl.coalesce(_kind_of_values(words), _kind_of_values(described)),
        in_description=(_kind_in_text(_DESCRIPTION).is_not_null() | _has(_DESCRIPTION, _OLD_IN_WORDS)),
        is_age=has_role(profile.age) | _names_age(words) | _names_age(described),
        unit=pl.coalesce(_unit(words), _unit(described)),
        is_birth_year=_has(words, "(^|/)({birth_year})$"),
        is_measure=_has(words, r"(\b|\d)({measure})\b") | _has(described, r"\b({measure})\b"),
        is_clinical=_has(words, r"\b({clinical})\b"),
        is_essential=pl.any_horizontal(demographic, has_role(profile.death), *stays, _has(words, "^({event})(/|$)")),
        is_birth=has_role(profile.birth),
        is_demographic=demographic,
        head=pl.when(~is_concept).then("head"),
        number=pl.when(~is_concept).then(pl.col("number").cast(pl.Float64)),
        tail="tail",
        head_is_age=_names_age(lead) | years_old,
    )

"""Read what the spelling of codes and descriptions says. The patterns are in `spelling.toml`.

Each code is read by itself, by fixed rules, so the result owes nothing to any patient's record.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from synthehr.cohort.profile import Profile, has_role, is_demographic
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
_LAST_NUMBER = (
    r"(?s)^(?<head>.*?)(?:\[|\(|[<>]=?|[≤≥]|\bG[ET])?(?<number>[0-9]+)(?:\.[0-9]+)?"
    r"(?:(?: ?[-–] ?| to |_|, ?)[0-9]{2,3})?[\])+]?(?<tail>(?:[^0-9]|\pL[0-9])*)$"
)
# An age over 89 in a description, as in `97-year-old` or `aged 93`.
_OLD_AGE_IN_TEXT = r"(?i)\b(9\d|1[01]\d)[ -]?(y/?o|(years?|yrs?)[ -]old)\b|\baged?[:= ]+(9[1-9]|1[01]\d)\b"
_WORD_LIST = r"(?<!\\p)\{([a-z_]+)\}"  # {role}, but not a Unicode class such as \p{l}
_DESCRIPTION = pl.col("description")
# What must follow a label for a code to hold an identifier of that kind. Names have a rule of their own.
_AFTER_LABEL = {
    "contact": r"[/ ][^/]*(\d ?){6}",  # six digits, since `VISIT//TELEPHONE//99441` and `PHONE//11-20 min` are visits
    "place": r"(/.| \d{3})",
    "date": r"[/ ][^/]*\d",  # a digit, since `ADMISSION_DATE` is an ordinary event
    "number": r"[/ ][^/]*\d",
}


@cache
def _rules() -> dict[str, Any]:
    """Return the content of `spelling.toml`."""
    return read_toml(Path(__file__).with_name("spelling.toml"))


def _any_of(patterns: Iterable[str]) -> str:
    """Join patterns into one that matches any, with each {name} expanded to that list of words in `spelling.toml`."""
    joined = "|".join(f"(?:{pattern})" for pattern in patterns)
    return re.sub(_WORD_LIST, lambda name: _any_of(_rules()["words"][name[1]]), joined)


def _has(words: pl.Expr, pattern: str) -> pl.Expr:
    """Tell whether a text contains a pattern, which may use {name} as in `_any_of`. A null text does not."""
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


def _label_precedes_name(words: pl.Expr, label: str) -> pl.Expr:
    """Tell whether a role, such as `attending`, is followed by something that may be a person's name.

    It is not if an entry of the record follows (`gp/diagnosis/asthma`), one word that is no name (`referred by/gp`), or
    only services (`attending/cardiology`).
    """
    entry = r"/(\w+ )?({entry})\b"
    no_name = r"/({no_name})$"
    services = r"(/(\w+ )?({service})\b[^/]*)+$"
    return _has(words, f"{label}/.") & ~_has(words, f"{label}({entry}|{no_name}|{services})")


def _kind_after_label(words: pl.Expr) -> pl.Expr:
    """Return the kind of identifier that follows a label in a code, as in `ZIP//10423` or `ATTENDING//Lee`, or null."""
    kinds = []
    for kind, labels in _rules()["labels"].items():
        label = f"(^|/)({_any_of(labels)})"
        found = _label_precedes_name(words, label) if kind == "name" else _has(words, label + _AFTER_LABEL[kind])
        kinds.append(pl.when(found).then(pl.lit(kind)))
    return pl.coalesce(kinds)


def _kind_in_code(code: pl.Expr, words: pl.Expr) -> pl.Expr:
    """Return the kind of identifier that a code holds, known by its own form or by a label before it, or null."""
    return pl.coalesce(_kind_in_text(code), _kind_after_label(words))


def _kind_of_values(words: pl.Expr) -> pl.Expr:
    """Return `date` or `number` if the last part of a name says that its values are such, or null."""
    labels = _rules()["labels"]
    dates = _any_of([*labels["date"], r"(\w+ )*date(time)?", "date of [^/]+"])
    numbers = _any_of([*labels["contact"], *labels["place"], *labels["number"], "({role}) (id|number|no|npi)"])
    is_duration = _has(words, r"\b(to|from|since|until|before|after)\b")  # as in `days since admission date`
    is_date = _has(words, f"(^|/)({dates})$") & ~is_duration
    is_date |= _has(words, "(^|/)days (to|from) birth$")  # an age counted backwards, which no cap would pool
    is_number = _has(words, f"(^|/)({numbers})$")
    return pl.when(is_date).then(pl.lit("date")).when(is_number).then(pl.lit("number"))


def _named_age_unit(words: pl.Expr) -> pl.Expr:
    """Return the unit, in seconds, that words such as `age in days` or `months old` give an age, or null."""
    units = []
    for unit, seconds in UNITS.items():
        spelled = _any_of(_rules()["units"][unit])
        named = _has(words, rf"\b({{age}})(.*[ /\d])?({spelled})\b|\b({spelled}) (of age|old)\b")
        units.append(pl.when(named).then(seconds))
    return pl.coalesce(units)


def _names_age(words: pl.Expr) -> pl.Expr:
    """Tell whether the last part of a code names the patient's age, as `admit age` and `age at entry/days` do."""
    unit = _any_of(spelling for spellings in _rules()["units"].values() for spelling in spellings)
    words_before = r"(^|/)(\pL\w* ){0,3}"
    age = rf"({{age}}|({unit}) old)"
    words_after = rf"( ([^/\d]|\pL\d\b|\d(st|nd|rd|th)\b)+|{unit})?"  # as in `age at 1st visit` and `age dx2`
    unit_part = rf"(/({unit}|a|unk))?/?$"
    return _has(words, words_before + age + words_after + unit_part) & ~_has(words, r"\b({other_age})\b")


def safe_prefixes(codes: pl.Series) -> pl.Series:
    """Drop each code's last parts, at `//`, until what is left spells no identifier. If nothing is left, it is null."""
    table = pl.DataFrame({"code": codes})
    without_last_part = CODE.str.extract(r"(?s)^(.+)//")
    while True:
        is_safe = table.select(_kind_in_code(CODE, _words(CODE)).is_null()).to_series()
        if is_safe.all():
            return table["code"]
        table = table.select(pl.when(is_safe).then(CODE).otherwise(without_last_part))


def code_families(codes: Sequence[str]) -> list[str | None]:
    """Return each code's first part, without any long number, or None where that could be an identifier itself."""
    first_part = CODE.str.extract(r"^([^/|:=]*)").str.replace(r"[ _-]*\d{4,}.*", "")
    table = pl.DataFrame({"code": codes}, {"code": pl.String}).select(code=first_part)
    is_safe = CODE.str.contains(r"^\w+$") & _kind_in_text(CODE).is_null()
    return table.select(pl.when(is_safe).then(CODE))["code"].to_list()


def _is_essential(words: pl.Expr, profile: Profile) -> pl.Expr:
    """Select the codes whose events a record needs: demographics, deaths, stays, visits, diagnoses and treatments."""
    stays = [has_role(pattern) for stay in profile.stays.values() for pattern in (stay.start, stay.end)]
    return pl.any_horizontal(is_demographic(profile), has_role(profile.death), *stays, _has(words, "^({event})(/|$)"))


def read_spelling(codes: pl.Series, descriptions: Mapping[str, str], profile: Profile) -> pl.DataFrame:
    """Return one row a code, in the given order, with these columns.

    in_code, in_values    the kind of identifier that the code spells, and that its name says its values are
    in_description        whether its description spells one
    is_age, unit          whether its name says that its values are ages, and their unit in seconds if it is named
    is_birth_year         whether its name says that its values are years of birth
    is_measure            whether its name or description gives a unit or a quantity
    is_clinical           whether its name says that it is a clinical item
    is_essential          whether its events must stay, even if the code or its values cannot
    is_birth              whether the profile knows it as a birth
    is_demographic        whether the profile knows it as a birth, a sex or a race
    head, number, tail    its last number and the text around it, unless a terminology's name comes before it
    head_is_age           whether that number is named as an age
    """
    table = pl.DataFrame({"code": codes}).with_columns(
        CODE.str.extract_groups(_LAST_NUMBER).struct.unnest(),
        description=CODE.replace_strict(descriptions, default=None, return_dtype=pl.String),
    )
    table = table.with_columns(
        code_words=_words(CODE), description_words=_words(_DESCRIPTION), head_words=_words(pl.col("head"))
    )
    code_words = pl.col("code_words")
    description_words = pl.col("description_words")
    head_words = pl.col("head_words")
    is_concept = _has(head_words, r"\b({terminology})\b")
    says_years_old = _has(code_words, r"\d ?(y/?o|(years?|yrs?) old)\b")
    return table.select(
        CODE,
        in_code=_kind_in_code(CODE, code_words),
        in_values=pl.coalesce(_kind_of_values(code_words), _kind_of_values(description_words)),
        in_description=_kind_in_text(_DESCRIPTION).is_not_null() | _has(_DESCRIPTION, _OLD_AGE_IN_TEXT),
        is_age=has_role(profile.age) | _names_age(code_words) | _names_age(description_words),
        unit=pl.coalesce(_named_age_unit(code_words), _named_age_unit(description_words)),
        is_birth_year=_has(code_words, "(^|/)({birth_year})$"),
        is_measure=_has(code_words, r"(\b|\d)({measure})\b") | _has(description_words, r"\b({measure})\b"),
        is_clinical=_has(code_words, r"\b({clinical})\b"),
        is_essential=_is_essential(code_words, profile),
        is_birth=has_role(profile.birth),
        is_demographic=is_demographic(profile),
        head=pl.when(~is_concept).then("head"),
        number=pl.when(~is_concept).then(pl.col("number").cast(pl.Float64)),
        tail="tail",
        head_is_age=_names_age(head_words) | says_years_old,
    )

"""Which codes mean sex, admission, death and so on at a given hospital."""

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import polars as pl
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from synthehr.configuration import as_input_error, read_toml


def _validate_pattern(pattern: str) -> str:
    """Refuse a regular expression that either Python or polars cannot compile, since both will run it."""
    try:
        re.compile(pattern)
        pl.Series([""]).str.contains(pattern)
    except (re.error, pl.exceptions.ComputeError) as error:
        raise ValueError("not a valid regular expression") from error
    return pattern


Pattern = Annotated[str, AfterValidator(_validate_pattern)]


class StayPatterns(BaseModel):
    """The codes that open and close one kind of stay."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    start: Pattern
    end: Pattern


class Profile(BaseModel):
    """A regular expression for each role that a code can have. `profile.toml` has the defaults and explains them."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    birth: Pattern
    age: Pattern = "^$"  # matches no code
    death: Pattern
    sex: Pattern
    female: Pattern
    male: Pattern
    race: Pattern
    drg: Pattern
    sofa: Pattern
    stays: dict[str, StayPatterns]
    hierarchies: dict[str, Pattern]

    def agrees_with(self, other: "Profile") -> bool:
        """Say whether two sites read codes alike. They may differ on `age`, since each pools its own ages."""
        return self.model_dump(exclude={"age"}) == other.model_dump(exclude={"age"})

    def lineage(self, code: str) -> list[str]:
        """Return a code's ancestors, broadest first, and then the code itself.

        The first hierarchy whose groups cover the whole code gives the ancestors. If none does, they are the code's
        prefixes up to each `//` and `|`.
        """
        for pattern in self.hierarchies.values():
            match = re.match(pattern, code)
            if match is None:
                continue
            parts = [part for part in match.groups() if part]
            if "".join(parts) == code:
                return list(accumulate(parts))
        cuts = [separator.start() for separator in re.finditer(r"//|\|", code)]
        return [*(code[:cut] for cut in cuts if cut > 0), code]


def load_profile(path: str | Path | None = None) -> Profile:
    """Return the default profile, with the keys in the file at `path` laid over it."""
    settings = read_toml(Path(__file__).with_name("profile.toml"))
    overrides = read_toml(path) if path else {}
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            settings[key] = settings[key] | value
        else:
            settings[key] = value
    try:
        return Profile(**settings)
    except ValidationError as error:
        raise as_input_error(error, path) from error


def has_role(pattern: str) -> pl.Expr:
    """Select the events whose code matches one of a profile's patterns."""
    return pl.col("code").str.contains(pattern)


def is_demographic(profile: Profile) -> pl.Expr:
    """Select births, sexes and races: events that describe the patient, and are no part of their care."""
    return has_role(profile.birth) | has_role(profile.sex) | has_role(profile.race)


def is_code(*codes: str) -> pl.Expr:
    """Select events with one of these codes, or whatever continues one after `//`."""
    return pl.col("code").is_in(codes) | has_prefix([f"{code}//" for code in codes])


def has_prefix(prefixes: Sequence[str]) -> pl.Expr:
    """Select the events whose code starts with any of the prefixes. With no prefixes, select none."""
    return pl.any_horizontal(pl.lit(False), *(pl.col("code").str.starts_with(prefix) for prefix in prefixes))

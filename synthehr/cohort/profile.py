"""Which codes mean sex, admission, death and so on at a given hospital."""

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import polars as pl
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from synthehr.configuration import as_input_error, read_toml


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
        pl.Series([""]).str.contains(pattern)
    except (re.error, pl.exceptions.ComputeError) as error:
        raise ValueError("not a valid regular expression") from error
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


class StayPatterns(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    start: Pattern
    end: Pattern


class Profile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    birth: Pattern
    age: Pattern = "^$"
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
        """Return a code's ancestors, broadest first, and then the code itself."""
        for pattern in self.hierarchies.values():
            if (match := re.match(pattern, code)) and "".join(parts := [p for p in match.groups() if p]) == code:
                return list(accumulate(parts))
        return [code[: cut.start()] for cut in re.finditer(r"//|\|", code) if cut.start()] + [code]


def load_profile(path: str | Path | None = None) -> Profile:
    """Return the default profile, with the keys in the file at `path` laid over it."""
    settings = read_toml(Path(__file__).with_name("profile.toml"))
    for key, value in (read_toml(path) if path else {}).items():
        both_tables = isinstance(value, dict) and isinstance(settings.get(key), dict)
        settings[key] = settings[key] | value if both_tables else value
    try:
        return Profile(**settings)
    except ValidationError as error:
        raise as_input_error(error, path) from error


def has_role(pattern: str) -> pl.Expr:
    """Select the events whose code matches one of a profile's patterns."""
    return pl.col("code").str.contains(pattern)


def is_code(*codes: str) -> pl.Expr:
    """Select events with one of these codes, or whatever continues one after `//`."""
    return pl.col("code").is_in(codes) | has_prefix([f"{code}//" for code in codes])


def has_prefix(prefixes: Sequence[str]) -> pl.Expr:
    return pl.any_horizontal(pl.lit(False), *(pl.col("code").str.starts_with(prefix) for prefix in prefixes))

"""Invented hospital extracts with one event a person for each code, for the tests of identifiers."""

import numpy as np
import polars as pl

from synthehr.cohort.read import SCHEMA, open_cohort, sort_events
from synthehr.cohort.write import write_cohort

DAYS_A_YEAR = 365.25


class Extract:
    """Adults up to 104 who come once in eight years. Times are days since 1970."""

    def __init__(self, people, seed=0, ages=(18, 104), period=3000, births=True):
        self.people, self.rng, self.parts = people, np.random.default_rng(seed), []
        self.visit = 14_000.4 + self.rng.integers(0, period, people)
        self.birth = np.floor(self.visit - self.rng.uniform(*ages, people) * DAYS_A_YEAR)
        self.age = (self.visit - self.birth) / DAYS_A_YEAR
        self.add("VISIT")
        if births:
            self.add("MEDS_BIRTH", time=self.birth)

    def add(self, code, values=None, time="visit", holders=None):
        """`code` is one code or one a person. A `time` of None is static."""
        days = self.visit if isinstance(time, str) else time
        table = pl.DataFrame({"subject_id": np.arange(self.people)}).with_columns(
            time=None if days is None else pl.Series((days * 86_400e6).astype(np.int64)),
            code=pl.lit(code) if isinstance(code, str) else pl.Series(list(code)),
            numeric_value=None if values is None else pl.Series(np.asarray(values, float)),
        )
        self.parts.append(table.cast(SCHEMA).head(holders or self.people))
        return self

    def whole(self, mean, spread):
        return self.rng.normal(mean, spread, self.people).round()

    def drawn_from(self, choices):
        return self.rng.choice(choices, self.people)

    def write(self, folder, descriptions=None, split=None):
        splits = None if split is None else pl.DataFrame({"subject_id": np.arange(self.people), "split": split})
        write_cohort(folder, [sort_events(pl.concat(self.parts))], {}, descriptions, splits)
        return open_cohort(folder)


def as_number(days, pattern):
    """Write dates as numbers, by a pattern such as %Y%m%d."""
    return pl.Series(days.astype(np.int32)).cast(pl.Date).dt.strftime(pattern).cast(pl.Int64).to_numpy()


def inside(head, numbers):
    return [f"{head}{int(number)}" for number in numbers]

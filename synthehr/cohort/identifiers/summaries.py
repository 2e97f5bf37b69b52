"""Summarise the numbers in people's records: one row, a holding, for each person and series.

A series is the values of one code, or the numbers inside the codes that begin alike (`AGE//70`, `AGE//97`). Its key is
`name`, the code or that beginning, and `inside`. A holding rests on one person's record and on spelling alone.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.conventions import YEAR

SERIES = ("name", "inside")
OLDEST = 125 * YEAR  # no one is older
# The people that a series is judged on. More would cost memory for each of thousands of codes. With fewer, unique
# numbers of four digits could not be told from measurements that happen to differ.
SAMPLE_PEOPLE = 500
_BATCH_EVENTS = 1_000_000
# Numbers that often stand for "unknown", such as 999, and 300, which stands for "over 89" in MIMIC-III.
_MISSING = [0, -1, 300, *(sign * (10**digits - 1) for digits in range(2, 8) for sign in (1, -1))]
_ROW = pl.col("row")  # of an event's code in the table of spellings

Batch = tuple[pl.DataFrame, pl.DataFrame]  # events, and their subjects' people


def batches_with_people(cohort: Cohort) -> Iterator[Batch]:
    """Yield the cohort's batches, and an empty one if it has no subjects."""
    for events in cohort.batches(_BATCH_EVENTS) if len(cohort) else [cohort.frame()]:
        yield events, cohort.subjects


def _spelled(spelling: pl.DataFrame, column: str) -> pl.Expr:
    """Return a column of the spellings for each row's code."""
    return pl.lit(spelling[column]).gather(_ROW)


def _with_series(spelling: pl.DataFrame) -> pl.DataFrame:
    """Number the series. A code's values take the number of its row, and the numbers inside codes come after those."""
    return spelling.with_columns(inner_series=pl.col("head").rank("dense") + pl.len() - 1)


def _indexed(events: pl.DataFrame, people: pl.DataFrame, spelling: pl.DataFrame) -> Batch:
    """Return events that refer to their code and subject by row, with times in seconds, and those subjects."""
    subjects = events.select(ID.unique(maintain_order=True))
    subjects = subjects.join(people.select(ID, "person"), on="subject_id", maintain_order="left")
    indexed = events.select(
        owner=ID.rle_id(),
        row=CODE.cast(pl.Enum(spelling["code"])).to_physical().cast(pl.UInt32),
        time=TIME.to_physical() / 1e6,
        value=VALUE,
    )
    return indexed, subjects.with_row_index("owner")


def _with_anchors(subjects: pl.DataFrame, events: pl.DataFrame, spelling: pl.DataFrame) -> pl.DataFrame:
    """Add each subject's birth, and the start and end of their record.

    Without a birth event, a value named as a year of birth or as an age stands in for it.
    """
    time, value = pl.col("time"), pl.col("value").cast(pl.Float64)
    clinical = events.select("owner", "time").filter(~spelling["is_demographic"].gather(events["row"]))
    spans = clinical.group_by("owner").agg(start=time.min(), end=time.max())
    telling = spelling["is_birth"] | spelling["is_birth_year"] | spelling["is_age"]
    clues = events.filter(telling.gather(events["row"])).join(spans, on="owner", how="left")
    age = value * _spelled(spelling, "unit").fill_null(YEAR)
    clues = clues.select(
        "owner",
        given=pl.when(_spelled(spelling, "is_birth")).then(time),
        by_year=pl.when(_spelled(spelling, "is_birth_year") & (value > 1800)).then((value + 0.5 - 1970) * YEAR),
        by_age=pl.when(_spelled(spelling, "is_age") & (age < OLDEST)).then(time.fill_null(pl.col("start")) - age),
    )
    births = clues.group_by("owner").min()
    births = births.select("owner", birth=pl.coalesce("given", "by_year", "by_age"))
    return subjects.join(spans, on="owner", how="left").join(births, on="owner", how="left")


def _numbers(events: pl.DataFrame, spelling: pl.DataFrame) -> pl.DataFrame:
    """Return each value, and each number inside a code, with its series. One that says "missing" is null."""
    values = events.drop_nulls("value").with_columns(pl.col("value").cast(pl.Float64), series=_ROW)
    inner = events.filter(spelling["number"].is_not_null().gather(events["row"]))
    inner = inner.with_columns(value=_spelled(spelling, "number"), series=_spelled(spelling, "inner_series"))
    is_missing = pl.col("value").is_in(pl.Series(_MISSING, dtype=pl.Float64).implode())
    numbers = pl.concat([values, inner]).with_columns(value=pl.when(~is_missing).then("value"))
    # A person's first number is often such a one, and must not hide the rest. A labelled code is withheld for any.
    return numbers.filter(pl.col("value").is_not_null() | _spelled(spelling, "in_values").is_not_null())


def _held(numbers: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    """Reduce numbers to holdings. A person with several subjects is represented by the first that has the series."""
    time, value = pl.col("time"), pl.col("value")
    held = numbers.group_by("series", "owner").agg(
        _ROW.first(),
        time.first(),
        value.first(),
        change=value.last() - value.first(),
        lasted=time.last() - time.first(),
        varies=value.min() < value.max(),
    )
    held = held.join(subjects, on="owner")
    if subjects["person"].is_duplicated().any():
        held = held.sort("owner").unique(["series", "person"], keep="first")
    return held.drop("owner", "subject_id")


def _described(held: pl.DataFrame, spelling: pl.DataFrame) -> pl.DataFrame:
    """Add the key of each holding's series, and what the spelling of its first code says."""

    def spelled(column: str) -> pl.Expr:
        return _spelled(spelling, column)

    inside = pl.col("series") >= spelling.height
    return held.select(
        "series",
        "person",
        "birth",
        "start",
        "end",
        "change",
        "varies",
        name=pl.when(inside).then(spelled("head")).otherwise(spelled("code")),
        inside=inside,
        value="value",
        time=pl.col("time").fill_null(pl.col("start")),
        static=pl.col("time").is_null() | (pl.col("time") == pl.col("birth")).fill_null(False),
        lasted=pl.col("lasted").fill_null(0),
        label=pl.when(~inside).then(spelled("in_values")),
        named_age=pl.when(inside).then(spelled("head_is_age")).otherwise(spelled("is_age")),
        named_unit=spelled("unit"),
        is_measure=spelled("is_measure"),
        is_clinical=spelled("is_clinical"),
    )


def summarise_batches(source: Iterable[Batch], spelling: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the holdings of each batch.

    `value` and `time` are those of the first number that does not just say "missing". `change` and `lasted`
    lead from there to the last. Times are in seconds, and a static number has the time of the record's start.
    """
    spelling = _with_series(spelling)
    for batch in source:
        events, subjects = _indexed(*batch, spelling)
        yield _described(_held(_numbers(events, spelling), _with_anchors(subjects, events, spelling)), spelling)


def sample_summaries(source: Iterable[Batch], spelling: pl.DataFrame) -> pl.DataFrame:
    """Return the holdings of each series' SAMPLE people with the lowest lots. `source` must have a batch."""
    spelling = _with_series(spelling)
    lot = pl.col("lot")
    cutoff = np.full(2 * spelling.height, np.iinfo(np.uint64).max)  # the highest lot that a series may still take
    kept: list[pl.DataFrame] = []
    for batch in source:
        events, subjects = _indexed(*batch, spelling)
        subjects = subjects.with_columns(lot=pl.col("person").hash())
        numbers = _numbers(events, spelling)
        in_reach = subjects["lot"].to_numpy()[numbers["owner"].to_numpy()] <= cutoff[numbers["series"].to_numpy()]
        held = pl.concat([*kept, _held(numbers.filter(in_reach), _with_anchors(subjects, events, spelling))])
        full = (
            held.group_by("series")
            .agg(lot.bottom_k(SAMPLE_PEOPLE).max(), pl.len())
            .filter(pl.col("len") >= SAMPLE_PEOPLE)
        )
        cutoff[full["series"].to_numpy()] = full["lot"].to_numpy()
        kept = [held.filter(held["lot"].to_numpy() <= cutoff[held["series"].to_numpy()])]
    return _described(kept[0], spelling)

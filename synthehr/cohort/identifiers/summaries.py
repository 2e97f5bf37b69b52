"""Summarise the numbers in people's records, with one row for each person and series.

A series is the values of one code, or the numbers inside the codes that begin alike (`AGE//70`, `AGE//97`). A summary
rests on one person's record and on spelling alone. All times are seconds since 1970. The columns are:

name, inside              the series' key: the code and false, or the codes' common beginning and true
series                    a number for that key
person
value, time               the first number that does not just stand for "missing", and its time. A static number takes
                          the time of the record's start.
change, duration          from that number and its time to the last
varies                    whether the person's numbers differ
static                    whether the first has no time, or is dated at the birth
birth, start, end         the person's birth, and their first and last clinical event
label                     `date` or `number`, if the code's name says that its values are such
named_age, named_unit     whether the code's name says that the number is an age, and in what unit, in seconds
is_measure, is_clinical   as `read_spelling` gives them
"""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from synthehr.cohort.read import CODE, ID, TIME, VALUE, Cohort
from synthehr.conventions import YEAR

SERIES_KEY = ("name", "inside")
MAX_AGE = 125 * YEAR  # no one is older
EPOCH_YEAR = 1970
# The people that a series is classified on. More would cost memory for each of thousands of codes. With fewer, unique
# numbers of four digits could not be told from measurements that happen to differ.
SAMPLE_PEOPLE = 500
_SUMMARY_BATCH_EVENTS = 1_000_000
_EARLIEST_BIRTH_YEAR = 1800
# Numbers that often stand for "unknown", such as 999, and 300, which stands for "over 89" in MIMIC-III.
_ALL_NINES = [10**digits - 1 for digits in range(2, 8)]
_MISSING = [0, -1, 300, *_ALL_NINES, *(-nines for nines in _ALL_NINES)]
_CODE_ROW = pl.col("code_row")  # the row of an event's code in the spelling table

EventsAndPeople = tuple[pl.DataFrame, pl.DataFrame]  # a batch of events, and a table with subject_id and person


def batches_with_people(cohort: Cohort) -> Iterator[EventsAndPeople]:
    """Yield each batch of the cohort with its table of subjects. A cohort with no subjects gives one empty batch."""
    batches = cohort.batches(_SUMMARY_BATCH_EVENTS) if len(cohort) else [cohort.frame()]
    for events in batches:
        yield events, cohort.subjects


def _of_code(spelling: pl.DataFrame, column: str) -> pl.Expr:
    """Look up a column of the spelling table for each row's code."""
    return pl.lit(spelling[column]).gather(_CODE_ROW)


def _with_series_numbers(spelling: pl.DataFrame) -> pl.DataFrame:
    """Add `inside_series`: the number of the series that the number inside each code belongs to.

    The series of a code's values has the number of the code's row, so these start after the last row.
    """
    return spelling.with_columns(inside_series=pl.col("head").rank("dense") + pl.len() - 1)


def _index_batch(batch: EventsAndPeople, spelling: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Replace ids and codes by row numbers, and times by seconds.

    Return the events (subject, code_row, time, value) and the batch's subjects (subject, subject_id, person).
    """
    events, people = batch
    subjects = events.select(ID.unique(maintain_order=True))
    subjects = subjects.join(people.select(ID, "person"), on="subject_id", maintain_order="left")
    indexed = events.select(
        subject=ID.rle_id(),
        code_row=CODE.cast(pl.Enum(spelling["code"])).to_physical().cast(pl.UInt32),
        time=TIME.to_physical() / 1e6,
        value=VALUE,
    )
    return indexed, subjects.with_row_index("subject")


def _estimate_births(events: pl.DataFrame, spans: pl.DataFrame, spelling: pl.DataFrame) -> pl.DataFrame:
    """Return subject and birth: from a birth event, or else a value named as a year of birth, or else as an age.

    `spans` has each subject's start, at which a static age is taken to be true.
    """
    tells_birth = spelling["is_birth"] | spelling["is_birth_year"] | spelling["is_age"]
    clues = events.filter(tells_birth.gather(events["code_row"])).join(spans, on="subject", how="left")
    time = pl.col("time")
    value = pl.col("value").cast(pl.Float64)
    is_birth_year = _of_code(spelling, "is_birth_year") & (value > _EARLIEST_BIRTH_YEAR)
    middle_of_year = (value + 0.5 - EPOCH_YEAR) * YEAR
    age = value * _of_code(spelling, "unit").fill_null(YEAR)
    is_age = _of_code(spelling, "is_age") & (age < MAX_AGE)
    estimates = clues.select(
        "subject",
        given=pl.when(_of_code(spelling, "is_birth")).then(time),
        by_year=pl.when(is_birth_year).then(middle_of_year),
        by_age=pl.when(is_age).then(time.fill_null(pl.col("start")) - age),
    )
    return estimates.group_by("subject").min().select("subject", birth=pl.coalesce("given", "by_year", "by_age"))


def _with_record_times(subjects: pl.DataFrame, events: pl.DataFrame, spelling: pl.DataFrame) -> pl.DataFrame:
    """Add each subject's `birth`, and the `start` and `end` of their record."""
    clinical = events.select("subject", "time").filter(~spelling["is_demographic"].gather(events["code_row"]))
    spans = clinical.group_by("subject").agg(start=pl.col("time").min(), end=pl.col("time").max())
    births = _estimate_births(events, spans, spelling)
    return subjects.join(spans, on="subject", how="left").join(births, on="subject", how="left")


def _series_numbers(events: pl.DataFrame, spelling: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each event's value, and for each number inside an event's code, with its `series`.

    Numbers that stand for "missing" are left out, since a person's first number is often one and must not hide the
    rest. Under a labelled code they stay as null, since such a code is withheld for any value.
    """
    values = events.drop_nulls("value").with_columns(pl.col("value").cast(pl.Float64), series=_CODE_ROW)
    inside = events.filter(spelling["number"].is_not_null().gather(events["code_row"]))
    inside = inside.with_columns(value=_of_code(spelling, "number"), series=_of_code(spelling, "inside_series"))
    is_missing = pl.col("value").is_in(pl.Series(_MISSING, dtype=pl.Float64).implode())
    numbers = pl.concat([values, inside]).with_columns(value=pl.when(~is_missing).then("value"))
    return numbers.filter(pl.col("value").is_not_null() | _of_code(spelling, "in_values").is_not_null())


def _one_row_per_person(numbers: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    """Reduce numbers to one row for each person and series, with the other columns of `subjects`.

    A person with several subjects is represented by the first that has the series.
    """
    time = pl.col("time")
    value = pl.col("value")
    rows = numbers.group_by("series", "subject").agg(
        _CODE_ROW.first(),
        time.first(),
        value.first(),
        change=value.last() - value.first(),
        duration=time.last() - time.first(),
        varies=value.min() < value.max(),
    )
    rows = rows.join(subjects, on="subject")
    if subjects["person"].is_duplicated().any():
        rows = rows.sort("subject").unique(["series", "person"], keep="first")
    return rows.drop("subject", "subject_id")


def _as_summaries(rows: pl.DataFrame, spelling: pl.DataFrame) -> pl.DataFrame:
    """Give `_one_row_per_person` the columns of a summary, adding what the spelling of each row's first code says."""
    inside = pl.col("series") >= spelling.height
    time = pl.col("time")
    return rows.select(
        "series",
        "person",
        "birth",
        "start",
        "end",
        "change",
        "varies",
        name=pl.when(inside).then(_of_code(spelling, "head")).otherwise(_of_code(spelling, "code")),
        inside=inside,
        value="value",
        time=time.fill_null(pl.col("start")),
        static=time.is_null() | (time == pl.col("birth")).fill_null(False),
        duration=pl.col("duration").fill_null(0),
        label=pl.when(~inside).then(_of_code(spelling, "in_values")),
        named_age=pl.when(inside).then(_of_code(spelling, "head_is_age")).otherwise(_of_code(spelling, "is_age")),
        named_unit=_of_code(spelling, "unit"),
        is_measure=_of_code(spelling, "is_measure"),
        is_clinical=_of_code(spelling, "is_clinical"),
    )


def summarise_batches(batches: Iterable[EventsAndPeople], spelling: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the summaries of every person, a batch at a time."""
    spelling = _with_series_numbers(spelling)
    for batch in batches:
        events, subjects = _index_batch(batch, spelling)
        subjects = _with_record_times(subjects, events, spelling)
        yield _as_summaries(_one_row_per_person(_series_numbers(events, spelling), subjects), spelling)


def sample_summaries(batches: Iterable[EventsAndPeople], spelling: pl.DataFrame) -> pl.DataFrame:
    """Return the summaries of at most SAMPLE_PEOPLE people for each series. There must be at least one batch.

    Each series keeps the people whose ids have the lowest hashes (bottom-k sampling), so the sample does not depend on
    how the cohort is cut into batches.
    """
    spelling = _with_series_numbers(spelling)
    # For each series, the highest hash that can still enter its sample. A code brings at most two series.
    cutoff = np.full(2 * spelling.height, np.iinfo(np.uint64).max)
    sample = None
    for batch in batches:
        events, subjects = _index_batch(batch, spelling)
        subjects = subjects.with_columns(hash=pl.col("person").hash())
        numbers = _series_numbers(events, spelling)
        can_enter = subjects["hash"].to_numpy()[numbers["subject"].to_numpy()] <= cutoff[numbers["series"].to_numpy()]
        entering = _one_row_per_person(numbers.filter(can_enter), _with_record_times(subjects, events, spelling))
        sample = entering if sample is None else pl.concat([sample, entering])

        by_series = sample.group_by("series").agg(pl.col("hash").bottom_k(SAMPLE_PEOPLE).max(), people=pl.len())
        full = by_series.filter(pl.col("people") >= SAMPLE_PEOPLE)
        cutoff[full["series"].to_numpy()] = full["hash"].to_numpy()
        sample = sample.filter(sample["hash"].to_numpy() <= cutoff[sample["series"].to_numpy()])
    if sample is None:
        raise ValueError("There is no batch to summarise.")
    return _as_summaries(sample, spelling)

"""Read times and numbers as people spell them. Where a spelling has two readings, the table must settle it."""

import re
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from synthehr.cohort.read import SCHEMA
from synthehr.errors import InputError

_TIME = SCHEMA["time"]
_CELL = pl.col("cell")
_TIDY = _CELL.str.normalize("NFKC").str.strip_chars(' \t\r\n\0"').str.replace("−", "-")
_NOTHING = ["", "-", ".", "na", "n/a", "#n/a", "nan", "nat", "null", "none", r"\n"]
_ISO = ("%Y-%m-%d", *(f"%Y-%m-%d{mark}%H:%M{rest}" for mark in " T" for rest in ("", ":%S", ":%S%.f", ":%S%.fZ")))
_DATES = ("%Y %m %d", "%Y%m%d", "%d %B %Y", "%B %d %Y", "%d%B%Y", "%Y %B %d")  # separators become spaces first
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
_PARTS = (
    r"(?i)^(?<date>.*?[0-9])(?:(?:T|,? +|:)(?<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?)"
    r" ?(?:Z|UTC|GMT)?(?:(?<hours>[+-]\d\d):?(?<minutes>\d\d)?)?)?$"
)
_YEARS = (1000, 2999)  # outside them lie two-digit years and placeholders such as 9999-12-31


def is_blank(cells: pl.Series) -> pl.Series:
    blank = _TIDY.str.to_lowercase().is_in(_NOTHING).fill_null(True)
    return cells.cast(pl.String).to_frame("cell").select(blank).to_series()


def _plausible(times: pl.Series) -> pl.Series:
    return times.to_frame("cell").select(pl.when(_CELL.dt.year().is_between(*_YEARS)).then(_CELL)).to_series()


def _spelled_times(cells: pl.Series) -> pl.DataFrame:
    """Return each cell's time if read day-first, and if read month-first."""
    parts = cells.to_frame("cell").lazy().select(_TIDY.str.extract_groups(_PARTS).struct.unnest()).collect()
    date = pl.col("date").str.replace_all(r"[-/., ]+", " ")
    clock = pl.col("clock").fill_null("00:00").str.replace(" ", "").str.replace(",", ".")
    days, clocks = parts.select("date").unique(), parts.select("clock").unique()
    for order, spelling in (("day-first", "%d %m %Y"), ("month-first", "%m %d %Y")):
        readings = (date.str.to_datetime(f, time_unit="us", strict=False) for f in (*_DATES, spelling))
        whole = date.str.contains(r"^\d{8}$|(^|\D)\d{4}(\D|$)")
        days = days.with_columns(
            pl.coalesce(pl.when(whole & (r.dt.year() >= _YEARS[0])).then(r) for r in readings).alias(order)
        )
    since = pl.coalesce(clock.str.to_time(f, strict=False) for f in _CLOCKS).cast(pl.Int64) // 1000
    parts = parts.join(days, on="date", how="left", maintain_order="left")
    parts = parts.join(
        clocks.with_columns(since=since), on="clock", how="left", nulls_equal=True, maintain_order="left"
    )
    minutes = pl.col("minutes").cast(pl.Int64).fill_null(0) * (
        1 - 2 * pl.col("hours").str.starts_with("-").cast(pl.Int64)
    )
    offset = (60 * pl.col("hours").cast(pl.Int64) + minutes).fill_null(0)
    return parts.select(pl.col("day-first", "month-first") + pl.duration(microseconds="since", minutes=-offset))


def _spelled_numbers(cells: pl.Series) -> pl.DataFrame:
    """Return each cell's number if the decimal mark is a point, and if it is a comma."""

    def read(mark: str, groups: str) -> pl.Expr:
        fits = _CELL.str.contains(rf"^[+-]?([1-9]\d{{0,2}}([{groups} '’]\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?$")
        digits = _CELL.str.replace_all(f"[{groups} '’]", "").str.replace(",", ".")
        return pl.when(fits).then(digits.cast(pl.Float64, strict=False))

    return cells.to_frame("cell").select(_TIDY).select(point=read(".", ","), comma=read(",", "."))


@dataclass
class Choice:
    """Which of two readings a table uses: the user's word, or else what its cells prove."""

    question: str
    given: str | None
    proved: str | None = None

    def settle(self, readings: pl.DataFrame, where: str, usual: str | None = None) -> pl.Series:
        first, second = readings
        if self.given:
            return readings[self.given]
        proofs = {a.name for a, b in ((first, second), (second, first)) if (a.is_not_null() & b.is_null()).any()}
        proofs |= {self.proved} if self.proved else set()
        if (first != second).any() and not proofs:
            proofs = {usual} if usual else set(readings.columns)
        if len(proofs) > 1:
            raise InputError(f"{where} has {self.question}.")
        self.proved = next(iter(proofs), None)
        return readings[self.proved or first.name]


class Cells:
    """Reads the times and numbers of one table. What it cannot read comes back null."""

    def __init__(self, date_order: str | None, date_format: str | None, decimal: str | None) -> None:
        dates = "dates that could be day-first or month-first; pass --date-order day-first or --date-order month-first"
        numbers = "numbers whose decimal mark is unclear; pass --decimal point or --decimal comma"
        self.order, self.mark, self.date_format = Choice(dates, date_order), Choice(numbers, decimal), date_format

    def times(self, cells: pl.Series, where: str) -> pl.Series:
        if isinstance(cells.dtype, pl.Datetime | pl.Date):
            return _plausible(cells.cast(_TIME))
        cells = cells.cast(pl.String)
        if not cells.count():
            return pl.repeat(None, len(cells), dtype=_TIME, eager=True)
        # The first cell's spelling, tried on the whole column, leaves few cells for the slow way.
        first = cells.drop_nulls().head(1)
        usual = self.date_format or next((f for f in _ISO if first.str.to_datetime(f, strict=False).count()), None)
        try:
            parse = _CELL.str.to_datetime(usual, time_unit="us", strict=False) if usual else pl.lit(None, _TIME)
            times = cells.to_frame("cell").lazy().with_columns(cell=parse).collect().to_series()
        except pl.exceptions.PolarsError as error:
            raise InputError("--date-format needs a whole date, such as %d/%m/%y %H:%M.") from error
        times = _plausible(times.cast(_TIME))
        if re.search("%[yD]", self.date_format or ""):  # the reader takes a birth in '50 for 2050
            times = times.dt.offset_by("-100y").zip_with(times > datetime.now(), times)
        if len(rest := (times.is_null() & cells.is_not_null()).arg_true()):
            distinct = (odd := cells.gather(rest)).unique()
            read = _plausible(self.order.settle(_spelled_times(distinct), where))
            times = times.scatter(rest, odd.replace_strict(distinct, read, return_dtype=_TIME))
        return times

    def numbers(self, cells: pl.Series, where: str) -> pl.Series:
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            return cells.cast(pl.Float64)
        cells = cells.cast(pl.String)
        numbers = cells.cast(pl.Float64, strict=False)
        doubtful = numbers.is_null() & cells.is_not_null()
        if (self.mark.given or self.mark.proved) != "point":
            doubtful |= cells.str.contains(".", literal=True)
        if len(rest := doubtful.arg_true()):
            odd = cells.gather(rest)
            if odd.str.contains(r"\n.*[,;\t|]").any():
                raise InputError(f"{where} has a quote that is not closed; fix it and import again.")
            distinct = odd.unique()
            usual = None if distinct.str.contains(r"^\W*\d+,\d").any() else "point"
            read = self.mark.settle(_spelled_numbers(distinct), where, usual)
            numbers = numbers.scatter(rest, odd.replace_strict(distinct, read, return_dtype=pl.Float64))
        return numbers

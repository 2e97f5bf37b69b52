"""Parse times and numbers as people spell them. Where a spelling has two readings, the table must show which holds."""

import re
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from synthehr.cohort.read import SCHEMA
from synthehr.errors import InputError

_TIME_TYPE = SCHEMA["time"]
_CELL = pl.col("cell")
_TRIMMED = _CELL.str.normalize("NFKC").str.strip_chars(' \t\r\n\0"').str.replace("−", "-")
_WORDS_FOR_BLANK = ["", "-", ".", "na", "n/a", "#n/a", "nan", "nat", "null", "none", r"\n"]

_ISO_ENDINGS = ("", ":%S", ":%S%.f", ":%S%.fZ")
_ISO_FORMATS = ("%Y-%m-%d", *(f"%Y-%m-%d{mark}%H:%M{ending}" for mark in " T" for ending in _ISO_ENDINGS))
# In the formats of dates, a space stands for any separator.
_UNAMBIGUOUS_DATE_FORMATS = ("%Y %m %d", "%Y%m%d", "%d %B %Y", "%B %d %Y", "%d%B%Y", "%Y %B %d")
_DATE_ORDERS = {"day-first": "%d %m %Y", "month-first": "%m %d %Y"}
_CLOCK_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
# A date, perhaps a time of day, and perhaps that time's offset from UTC in hours and minutes.
_TIME_PARTS = (
    r"(?i)^(?<date>.*?[0-9])(?:(?:T|,? +|:)(?<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?)"
    r" ?(?:Z|UTC|GMT)?(?:(?<hours>[+-]\d\d):?(?<minutes>\d\d)?)?)?$"
)
# Outside these lie two-digit years and placeholders such as 9999-12-31.
_FIRST_YEAR = 1000
_LAST_YEAR = 2999


def blank_mask(cells: pl.Series, unparsed: pl.Series) -> pl.Series:
    """Mark the cells that are null, and those among the `unparsed` that hold a word for nothing, such as `N/A`."""
    rows = (unparsed & cells.is_not_null()).arg_true()
    if rows.is_empty():
        return cells.is_null()
    texts = cells.gather(rows).cast(pl.String).to_frame("cell")
    is_blank = texts.select(_TRIMMED.str.to_lowercase().is_in(_WORDS_FOR_BLANK)).to_series()
    return cells.is_null().scatter(rows, is_blank)


def _null_implausible_years(times: pl.Series) -> pl.Series:
    is_plausible = _CELL.dt.year().is_between(_FIRST_YEAR, _LAST_YEAR)
    return times.to_frame("cell").select(pl.when(is_plausible).then(_CELL)).to_series()


def _parse_date(order_format: str) -> pl.Expr:
    """Parse the column `date` by the first format that fits: an unambiguous one, or else `order_format`."""
    date = pl.col("date").str.replace_all(r"[-/., ]+", " ")
    has_whole_year = date.str.contains(r"^\d{8}$|(^|\D)\d{4}(\D|$)")
    readings = []
    for date_format in (*_UNAMBIGUOUS_DATE_FORMATS, order_format):
        reading = date.str.to_datetime(date_format, time_unit="us", strict=False)
        readings.append(pl.when(has_whole_year & (reading.dt.year() >= _FIRST_YEAR)).then(reading))
    return pl.coalesce(readings)


def _parse_clock() -> pl.Expr:
    """Parse the column `clock` as microseconds since midnight. A null is midnight."""
    clock = pl.col("clock").fill_null("00:00").str.replace(" ", "").str.replace(",", ".")
    time_of_day = pl.coalesce(clock.str.to_time(clock_format, strict=False) for clock_format in _CLOCK_FORMATS)
    return time_of_day.cast(pl.Int64) // 1000


def _utc_offset_minutes() -> pl.Expr:
    """Combine the columns `hours` (signed) and `minutes` into an offset from UTC. No offset is 0."""
    hours = pl.col("hours")
    minutes = pl.col("minutes").cast(pl.Int64).fill_null(0)
    signed_minutes = pl.when(hours.str.starts_with("-")).then(-minutes).otherwise(minutes)
    return (60 * hours.cast(pl.Int64) + signed_minutes).fill_null(0)


def _time_readings(cells: pl.Series) -> pl.DataFrame:
    """Return the columns `day-first` and `month-first`: each cell's time in UTC if read in that order, or null."""
    parts = cells.to_frame("cell").lazy().select(_TRIMMED.str.extract_groups(_TIME_PARTS).struct.unnest()).collect()
    # Dates and clock times repeat far more than whole times do, so each distinct one is parsed once.
    by_order = {order: _parse_date(order_format) for order, order_format in _DATE_ORDERS.items()}
    dates = parts.select("date").unique().with_columns(**by_order)
    clocks = parts.select("clock").unique().with_columns(since_midnight=_parse_clock())
    parts = parts.join(dates, on="date", how="left", maintain_order="left")
    parts = parts.join(clocks, on="clock", how="left", nulls_equal=True, maintain_order="left")
    time_of_day = pl.duration(microseconds="since_midnight", minutes=-_utc_offset_minutes())
    return parts.select(pl.col(list(_DATE_ORDERS)) + time_of_day)


def _parse_number(decimal_mark: str, thousands_mark: str) -> pl.Expr:
    """Parse the column `cell` as a number with these marks. Thousands may also be set off by a space or apostrophe."""
    separator = f"[{thousands_mark} '’]"
    integer = rf"([1-9]\d{{0,2}}({separator}\d{{3}})+|\d*)"
    fits = _CELL.str.contains(rf"^[+-]?{integer}([{decimal_mark}]\d*)?([eE][+-]?\d+)?$")
    plain = _CELL.str.replace_all(separator, "").str.replace(",", ".")
    return pl.when(fits).then(plain.cast(pl.Float64, strict=False))


def _number_readings(cells: pl.Series) -> pl.DataFrame:
    """Return the columns `point` and `comma`: each cell's number if that is the decimal mark, or null."""
    return cells.to_frame("cell").select(_TRIMMED).select(point=_parse_number(".", ","), comma=_parse_number(",", "."))


@dataclass
class Ambiguity:
    """Which of two readings a table uses, such as day-first or month-first, remembered from batch to batch."""

    problem: str  # for the error, if it stays unclear
    given: str | None  # the user's choice
    inferred: str | None = None  # what the table's cells have shown so far

    def resolve(self, readings: pl.DataFrame, label: str, default: str | None = None) -> pl.Series:
        """Return the one of two columns of `readings` that holds for this table. `label` names the cells in an error.

        The user's choice decides. Otherwise a cell that only one reading can parse, such as 13/02/2020, proves that
        reading. With no proof, readings that differ take the `default`. It is an error if there is none, or if both
        readings are proved.
        """
        if self.given:
            return readings[self.given]
        first, second = readings.get_columns()
        supported = {self.inferred} if self.inferred else set()
        for reading, other in ((first, second), (second, first)):
            if (reading.is_not_null() & other.is_null()).any():
                supported.add(reading.name)
        if not supported and (first != second).any():
            supported = {default} if default else {first.name, second.name}
        if len(supported) > 1:
            raise InputError(f"{label} has {self.problem}.")
        if not supported:
            return first  # the readings agree
        self.inferred = supported.pop()
        return readings[self.inferred]


class CellParser:
    """Parses the times and numbers of one table. What it cannot parse comes back null.

    Each method first tries one fast conversion on the whole column, and then every spelling on the distinct cells that
    are left. `label` names the column in an error.
    """

    def __init__(self, date_order: str | None, date_format: str | None, decimal: str | None) -> None:
        self._date_format = date_format
        self._date_order = Ambiguity(
            "dates that could be day-first or month-first; pass --date-order day-first or --date-order month-first",
            given=date_order,
        )
        self._decimal_mark = Ambiguity(
            "numbers whose decimal mark is unclear; pass --decimal point or --decimal comma", given=decimal
        )

    def times(self, cells: pl.Series, label: str) -> pl.Series:
        """Parse a column as naive UTC times."""
        if isinstance(cells.dtype, pl.Datetime | pl.Date):
            return _null_implausible_years(cells.cast(_TIME_TYPE))
        cells = cells.cast(pl.String)
        if not cells.count():
            return pl.repeat(None, len(cells), dtype=_TIME_TYPE, eager=True)
        times = self._times_in_one_format(cells)
        rows = (times.is_null() & cells.is_not_null()).arg_true()
        if rows.is_empty():
            return times
        unparsed = cells.gather(rows)
        distinct = unparsed.unique()
        parsed = _null_implausible_years(self._date_order.resolve(_time_readings(distinct), label))
        return times.scatter(rows, unparsed.replace_strict(distinct, parsed, return_dtype=_TIME_TYPE))

    def _times_in_one_format(self, cells: pl.Series) -> pl.Series:
        """Parse text by the user's --date-format, or else by the ISO 8601 format of the first cell, if it has one."""
        first = cells.drop_nulls().head(1)
        fitting = (iso for iso in _ISO_FORMATS if first.str.to_datetime(iso, strict=False).count())
        time_format = self._date_format or next(fitting, None)
        try:
            parse = pl.lit(None, _TIME_TYPE)
            if time_format:
                parse = _CELL.str.to_datetime(time_format, time_unit="us", strict=False)
            times = cells.to_frame("cell").lazy().with_columns(cell=parse).collect().to_series()
        except pl.exceptions.PolarsError as error:
            raise InputError("--date-format needs a whole date, such as %d/%m/%y %H:%M.") from error
        times = _null_implausible_years(times.cast(_TIME_TYPE))
        has_two_digit_years = re.search("%[yD]", self._date_format or "")
        if has_two_digit_years:  # polars takes a birth in '50 for 2050, so move any future date back a century
            times = times.dt.offset_by("-100y").zip_with(times > datetime.now(), times)
        return times

    def numbers(self, cells: pl.Series, label: str) -> pl.Series:
        """Parse a column as 64-bit floats."""
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            return cells.cast(pl.Float64)
        cells = cells.cast(pl.String)
        numbers = cells.cast(pl.Float64, strict=False)
        is_doubtful = numbers.is_null() & cells.is_not_null()
        if (self._decimal_mark.given or self._decimal_mark.inferred) != "point":
            is_doubtful |= cells.str.contains(".", literal=True)  # 12.000 may be twelve thousand
        rows = is_doubtful.arg_true()
        if rows.is_empty():
            return numbers
        doubtful = cells.gather(rows)
        if doubtful.str.contains(r"\n.*[,;\t|]").any():  # the cell has swallowed a later row
            raise InputError(f"{label} has a quote that is not closed; fix it and import again.")
        distinct = doubtful.unique()
        has_commas = distinct.str.contains(r"^\W*\d+,\d").any()
        parsed = self._decimal_mark.resolve(_number_readings(distinct), label, default=None if has_commas else "point")
        return numbers.scatter(rows, doubtful.replace_strict(distinct, parsed, return_dtype=pl.Float64))

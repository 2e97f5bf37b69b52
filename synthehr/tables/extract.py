"""Apply a mapping's rules to the rows of tables, giving events whose subject and code are dictionary-encoded."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from synthehr.cohort.people.ids import clean_ids
from synthehr.cohort.read import SCHEMA
from synthehr.cohort.table_files import TableFile
from synthehr.errors import InputError
from synthehr.tables.cells import CellParser, blank_mask
from synthehr.tables.dictionary import DictionaryEncoder
from synthehr.tables.external_sort import ExternalSorter
from synthehr.tables.mapping import EventRule, TableMapping
from synthehr.tables.skip_log import SkipLog
from synthehr.tables.templates import template_columns, template_of_column

MAX_CODES = 2_000_000  # the distinct codes must fit in memory, and more suggests a wrong code column
_ROW = " row"  # a row's running number in the skip log; no column of a user's table starts with a space

# Rules that are restricted to a table's columns, each with its position in `TableMapping.rules`.
PositionedRules = list[tuple[int, EventRule]]


@dataclass(frozen=True)
class EventKind:
    """The events of one rule, as restricted to some table's columns. Each kind numbers its own codes from 0."""

    number: int
    position: int  # of the rule in `TableMapping.rules`, which orders the events of one instant
    rule: EventRule
    codes: DictionaryEncoder  # of the cells that the rule's code and description are made from


def _has_code(batch: pl.DataFrame, rule: EventRule) -> pl.Series:
    """Mark the rows that have every cell of at least one of the rule's code templates."""
    complete = [pl.all_horizontal(True, pl.col(template_columns([code])).is_not_null()) for code in rule.code]
    # `with_columns` gives a value for every row even if no template has a field.
    return batch.with_columns(pl.any_horizontal(complete).alias(_ROW))[_ROW]


def _parse_values(batch: pl.DataFrame, rule: EventRule, parser: CellParser, label: str) -> dict[str, pl.Expr]:
    """Return the columns `value` (finite or null) and `bad_value` (the cell is not blank, yet gave no value)."""
    if not rule.value:
        return {"value": pl.lit(None, pl.Float32), "bad_value": pl.lit(False)}
    cells = batch[rule.value]
    values = parser.numbers(cells, f"`{rule.value}` in {label}").cast(pl.Float32)
    is_finite = values.is_finite().fill_null(False)
    is_bad = ~is_finite & ~blank_mask(cells, ~is_finite)
    return {"value": pl.when(is_finite).then(values), "bad_value": pl.lit(is_bad)}


class EventExtractor:
    """Reads tables one by one, and collects their events in `sorter`.

    An event there has subject (a number from `subjects`), time, kind (the number of one of `kinds`), code (a number
    from that kind's `codes`), value, and row (its origin, for `skip_log`).
    """

    def __init__(self, mapping: TableMapping, skip_log: SkipLog, scratch: Path) -> None:
        self.mapping = mapping
        self.skip_log = skip_log
        self.sorter = ExternalSorter(scratch)
        self.subjects = DictionaryEncoder(["id", "split"])
        self.kinds: dict[tuple[int, str], EventKind] = {}  # by the rule's position and text, in order of number
        self.in_roster = [pl.Series(dtype=pl.UInt32)]  # the subject numbers met in the roster, in parts
        self.rows = 0  # that were read and are not empty
        self._blank_ids = pl.Series(dtype=pl.UInt32)  # the subject numbers whose id is blank
        # The current batch's skipped rows, by reason and `kept`. They are logged together, so that a row that several
        # rules skip for one reason counts once.
        self._skipped: dict[tuple[str, bool], list[pl.Series]] = defaultdict(list)

    def extract(self, table: TableFile, rules: PositionedRules, parser: CellParser) -> None:
        """Extract one file's events. Refuse a file in which most of a time column is unreadable."""
        self.skip_log.start_table(table.label)
        readable: Counter[tuple[str, ...]] = Counter()  # by a rule's time templates
        unreadable: Counter[tuple[str, ...]] = Counter()
        columns = list(dict.fromkeys(name for _, rule in rules for name in rule.columns))
        for batch in table.batches(columns):
            batch = batch.with_columns(self.skip_log.number_rows(batch.height).alias(_ROW))
            batch = batch.filter(pl.any_horizontal(pl.col(columns).is_not_null()))
            self.rows += batch.height
            for templates, times in self._extract_batch(batch, rules, parser, table.label).items():
                readable[templates] += times["time"].count()
                unreadable[templates] += int(times["bad_time"].sum())
        for templates in unreadable:
            if unreadable[templates] > readable[templates]:
                raise InputError(
                    f"Most of `{template_columns(templates)[0]}` in {table.label} is not dates with four-digit years; "
                    "save it as YYYY-MM-DD HH:MM:SS, or pass --date-format."
                )

    def _extract_batch(
        self, batch: pl.DataFrame, rules: PositionedRules, parser: CellParser, label: str
    ) -> dict[tuple[str, ...], pl.DataFrame]:
        """Apply every rule to a batch, parsing only once the ids and times that several rules share.

        Return the result of `_parse_times` for each distinct `time` of the rules.
        """
        subjects: dict[tuple[tuple[str, ...], str | None], pl.DataFrame] = {}
        times: dict[tuple[str, ...], pl.DataFrame] = {}
        unselected = pl.repeat(True, batch.height, eager=True)
        for position, rule in rules:
            id_columns = (rule.subject, rule.split)
            if id_columns not in subjects:
                subjects[id_columns] = self._encode_subjects(batch, rule, label)
            if rule.time not in times:
                times[rule.time] = self._parse_times(batch, rule, parser, label)
            selected = self._select_rows(batch, rule)
            unselected &= ~selected
            if rule.code:  # a rule without one only gives splits
                rows = batch.filter(selected)
                events = subjects[id_columns].hstack(times[rule.time]).filter(selected)
                events = events.with_columns(row=rows[_ROW], **_parse_values(rows, rule, parser, label))
                self._add_events(events, rows, self._kind_of(position, rule), label)

        self._skipped["not selected by `where` or `unless`", False].append(batch[_ROW].filter(unselected))
        for (reason, kept), parts in self._skipped.items():
            self.skip_log.record(pl.concat(parts), reason, kept)
        self._skipped.clear()
        return times

    def _select_rows(self, batch: pl.DataFrame, rule: EventRule) -> pl.Series:
        """Mark the rows that pass the rule's `where` and `unless`."""

        def is_among(column: str, texts: Sequence[str]) -> pl.Expr:
            return self.mapping.cell(column).is_in(texts).fill_null(False)

        every_row = pl.col(_ROW).is_not_null()
        where = [is_among(column, texts) for column, texts in rule.where.items()]
        unless = [~is_among(column, texts) for column, texts in rule.unless.items()]
        return batch.select(pl.all_horizontal(every_row, *where, *unless)).to_series()

    def _encode_subjects(self, batch: pl.DataFrame, rule: EventRule, label: str) -> pl.DataFrame:
        """Return, for each row, `subject` (the number of its id and split, as they are spelled) and `no_id`."""
        first_new = len(self.subjects)
        split = pl.col(rule.split) if rule.split else pl.lit(None)
        numbers = self.subjects.encode(batch.select(id=pl.col(rule.subject[0]), split=split))
        new_ids = clean_ids(self.subjects.entries["id"][first_new:], label)
        self._blank_ids = pl.concat([self._blank_ids, new_ids.is_null().arg_true() + first_new])
        if rule.table == self.mapping.roster:
            self.in_roster.append(numbers.unique())
        return numbers.to_frame("subject").with_columns(no_id=pl.col("subject").is_in(self._blank_ids.implode()))

    def _parse_times(self, batch: pl.DataFrame, rule: EventRule, parser: CellParser, label: str) -> pl.DataFrame:
        """Return, for each row, `time`, from the first of the rule's templates that gives one, and `bad_time`.

        A time is bad if no template gave one although some template's text was not blank.
        """
        times = pl.repeat(None, batch.height, dtype=SCHEMA["time"], eager=True)
        failed = pl.repeat(False, batch.height, eager=True)
        for template in rule.time:
            rows = times.is_null().arg_true()
            if rows.is_empty():
                break
            is_every_row = len(rows) == batch.height  # the usual case, which needs no gather or scatter
            columns = template_columns([template])
            source = batch.select(columns) if is_every_row else batch.select(columns)[rows]
            if template != template_of_column(columns[0]):  # a plain column keeps its type, which may be a time already
                source = source.select(self.mapping.fill_without_lookups([template]))
            cells = source.to_series()
            parsed = parser.times(cells, f"`{columns[0]}` in {label}")
            is_unreadable = parsed.is_null() & ~blank_mask(cells, parsed.is_null())
            times = parsed if is_every_row else times.scatter(rows, parsed)
            failed = failed.scatter(rows.filter(is_unreadable), True)
        return pl.DataFrame({"time": times, "bad_time": failed & times.is_null()})

    def _kind_of(self, position: int, rule: EventRule) -> EventKind:
        """Return the kind of a rule's events, which is new if no earlier file gave the same restricted rule."""
        key = (position, repr(rule))
        if key not in self.kinds:
            codes = DictionaryEncoder(template_columns(rule.code + rule.description))
            self.kinds[key] = EventKind(len(self.kinds), position, rule, codes)
        return self.kinds[key]

    def _add_events(self, events: pl.DataFrame, rows: pl.DataFrame, kind: EventKind, label: str) -> None:
        """Give `events` their codes from the table's matching `rows`, and pass the complete ones to the sorter."""
        is_constant = kind.codes.entries.width == 0  # such as MEDS_BIRTH, which uses no cell
        code = pl.lit(0, pl.UInt32) if is_constant else kind.codes.encode(rows)
        if sum(len(each.codes) for each in self.kinds.values()) > MAX_CODES:
            raise InputError(f"{label} brings the distinct codes over {MAX_CODES:,}, the limit; check the code column.")
        events = events.with_columns(code=code, has_code=_has_code(rows, kind.rule))
        events = self._without_incomplete(events, kind.rule)
        self.sorter.add(events.select("subject", "time", "code", "value", "row", kind=pl.lit(kind.number, pl.UInt32)))

    def _without_incomplete(self, events: pl.DataFrame, rule: EventRule) -> pl.DataFrame:
        """Drop the events that lack an id, a code or a time, and note why, unless the rule expects such rows.

        An event with a bad value stays, and is noted too.
        """
        needs_time = bool(rule.time) and not rule.static_if_untimed
        lacks_time = pl.col("time").is_null() & ~pl.col("bad_time") & needs_time
        if rule.needs_value:
            events = events.filter(pl.col("value").is_not_null() | pl.col("bad_value"))
        if rule.optional:
            events = events.filter(~lacks_time & pl.col("has_code"))

        time_column = next(iter(template_columns(rule.time)), "time")
        faults = {
            "no patient id": pl.col("no_id"),
            "no code": ~pl.col("has_code"),
            f"unreadable `{time_column}`": pl.col("bad_time"),
            f"no `{time_column}`": lacks_time,
        }
        for reason, fault in faults.items():
            rows = events.filter(fault)["row"]
            if len(rows):
                self._skipped[reason, False].append(rows)
                events = events.filter(~fault)
        self._skipped[f"no finite number in `{rule.value}`", True].append(events["row"].filter(events["bad_value"]))
        return events

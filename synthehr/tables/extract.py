"""Apply a mapping's rules to the rows of tables, giving events whose subject and code are still numbers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import polars as pl

from synthehr.cohort.people.ids import clean_ids
from synthehr.cohort.read import SCHEMA
from synthehr.cohort.table_files import TableFile, text
from synthehr.errors import InputError
from synthehr.tables.cells import Cells, is_blank
from synthehr.tables.mapping import Mapping, Rule, columns_of, fill
from synthehr.tables.skip_log import SkipLog
from synthehr.tables.spill import Numbering, Spill

MAX_CODES = 2_000_000
Rules = Sequence[tuple[int, Rule]]  # each with its place in the mapping
_ROW = " row"  # no column's name starts with a space


def cell_of(mapping: Mapping, column: str) -> pl.Expr:
    if any(fnmatchcase(column, pattern) for pattern in mapping.numbered):
        return text(column).str.replace(r"\.0+$", "").replace(["0", "NA"], None)
    return text(column)


def _blanks(cells: pl.Series, suspects: pl.Series) -> pl.Series:
    """Mark the suspects whose cell says that there is nothing."""
    worded = (suspects & cells.is_not_null()).arg_true()
    return cells.is_null().scatter(worded, is_blank(cells.gather(worded))) if len(worded) else cells.is_null()


class Extraction:
    def __init__(self, mapping: Mapping, ledger: SkipLog, scratch: Path) -> None:
        self.mapping, self.ledger, self.spill = mapping, ledger, Spill(scratch)
        self.subjects = Numbering(["id", "split"])
        self.nobody = pl.Series(dtype=pl.UInt32)  # the numbers of blank ids
        self.kinds: dict[tuple[int, str], tuple[int, Rule, Numbering]] = {}  # a rule as fitted to a table's columns
        self.enrolled = [self.nobody]  # the numbers met in the roster
        self.rows = 0
        self.notes: dict[tuple[str, bool], list[pl.Series]] = defaultdict(list)  # of this batch, by reason and `kept`

    def read(self, table: TableFile, rules: Rules, cells: Cells) -> None:
        """Extract one file's events."""
        self.ledger.begin(table.label)
        balance: Counter[tuple[str, ...]] = Counter()  # readable times less unreadable ones
        columns = list(dict.fromkeys(name for _, rule in rules for name in rule.columns))
        for batch in table.batches(columns):
            start, self.ledger.next_row = self.ledger.next_row, self.ledger.next_row + batch.height
            batch = batch.with_columns(pl.int_range(start, start + batch.height).alias(_ROW))
            batch = batch.filter(pl.any_horizontal(pl.col(columns).is_not_null()))
            self.rows += batch.height
            balance.update(self._batch(batch, rules, cells, table.label))
        for templates, surplus in balance.items():
            if surplus < 0:
                raise InputError(
                    f"Most of `{columns_of(templates)[0]}` in {table.label} is not dates with four-digit years; "
                    "save it as YYYY-MM-DD HH:MM:SS, or pass --date-format."
                )

    def _batch(self, batch: pl.DataFrame, rules: Rules, cells: Cells, label: str) -> dict[tuple[str, ...], int]:
        """Apply every rule, reading once what several share. Return the balance of readable times."""
        subjects: dict[object, pl.DataFrame] = {}
        times: dict[tuple[str, ...], pl.DataFrame] = {}
        unselected = pl.repeat(True, batch.height, eager=True)
        for place, rule in rules:
            if (who := (rule.subject, rule.split)) not in subjects:
                subjects[who] = self._subjects(batch, rule, label)
            if rule.time not in times:
                times[rule.time] = self._times(batch, rule, cells, label)
            selected = self._selected(batch, rule)
            unselected &= ~selected
            if rule.code:
                events = subjects[who].hstack(times[rule.time]).filter(selected)
                self._events(batch.filter(selected), events, place, rule, cells, label)
        self.notes["not selected by `where` or `unless`", False].append(batch[_ROW].filter(unselected))
        for (reason, kept), rows in self.notes.items():
            self.ledger.note(pl.concat(rows), reason, kept)
        self.notes.clear()
        return {key: read["time"].count() - int(read["unreadable"].sum()) for key, read in times.items()}

    def _selected(self, batch: pl.DataFrame, rule: Rule) -> pl.Series:
        def among(name: str, texts: Sequence[str]) -> pl.Expr:
            return cell_of(self.mapping, name).is_in(texts).fill_null(False)

        tests = [*(among(*pair) for pair in rule.where.items()), *(~among(*pair) for pair in rule.unless.items())]
        return batch.select(pl.all_horizontal(pl.col(_ROW).is_not_null(), *tests)).to_series()

    def _subjects(self, batch: pl.DataFrame, rule: Rule, label: str) -> pl.DataFrame:
        known = len(self.subjects)
        spelled = batch.select(id=pl.col(rule.subject[0]), split=pl.col(rule.split) if rule.split else pl.lit(None))
        numbers = self.subjects.number(spelled)
        nobody = clean_ids(self.subjects.rows["id"][known:], label).is_null().arg_true() + known
        self.nobody = pl.concat([self.nobody, nobody])
        if rule.table == self.mapping.roster:
            self.enrolled.append(numbers.unique())
        return numbers.to_frame("subject").with_columns(anonymous=pl.col("subject").is_in(self.nobody.implode()))

    def _times(self, batch: pl.DataFrame, rule: Rule, cells: Cells, label: str) -> pl.DataFrame:
        times = pl.repeat(None, batch.height, dtype=SCHEMA["time"], eager=True)
        unreadable = pl.repeat(False, batch.height, eager=True)
        for template in rule.time:
            if not len(rest := times.is_null().arg_true()):
                break
            names = columns_of([template])
            part = batch.select(names) if len(rest) == batch.height else batch.select(names)[rest]
            if template != f"{{{names[0]}}}":
                part = part.select(fill([template], lambda column, _: cell_of(self.mapping, column)))
            read = cells.times(part.to_series(), f"`{names[0]}` in {label}")
            failed = read.is_null() & ~_blanks(part.to_series(), read.is_null())
            times = read if len(rest) == batch.height else times.scatter(rest, read)
            unreadable = unreadable.scatter(rest.filter(failed), True)
        return pl.DataFrame({"time": times, "unreadable": unreadable & times.is_null()})

    def _events(
        self, batch: pl.DataFrame, events: pl.DataFrame, place: int, rule: Rule, cells: Cells, label: str
    ) -> None:
        events = events.with_columns(row=batch[_ROW], value=pl.lit(None, pl.Float32), odd=False)
        if rule.value:
            values = cells.numbers(batch[rule.value], f"`{rule.value}` in {label}").cast(pl.Float32)
            absent = ~values.is_finite().fill_null(False)
            odd = absent & ~_blanks(batch[rule.value], absent)
            events = events.with_columns(value=pl.when(~absent).then(values), odd=odd)

        names = columns_of(rule.code + rule.description)
        kind, _, codes = self.kinds.setdefault((place, repr(rule)), (len(self.kinds), rule, Numbering(names)))
        filled = (pl.all_horizontal(True, pl.col(columns_of([template])).is_not_null()) for template in rule.code)
        coded = batch.with_columns(pl.any_horizontal(filled).alias(_ROW))[_ROW]
        events = events.with_columns(code=codes.number(batch) if names else pl.lit(0, pl.UInt32), coded=coded)
        if sum(len(numbering) for _, _, numbering in self.kinds.values()) > MAX_CODES:
            raise InputError(f"{label} brings the distinct codes over {MAX_CODES:,}, the limit; check the code column.")

        untimed = pl.col("time").is_null() & ~pl.col("unreadable") & bool(rule.time and not rule.static_if_untimed)
        if rule.needs_value:
            events = events.filter(pl.col("value").is_not_null() | pl.col("odd"))
        if rule.optional:
            events = events.filter(~untimed & pl.col("coded"))
        when = (columns_of(rule.time) or ["time"])[0]
        faults = {
            "no patient id": pl.col("anonymous"),
            "no code": ~pl.col("coded"),
            f"unreadable `{when}`": pl.col("unreadable"),
            f"no `{when}`": untimed,
        }
        for reason, fault in faults.items():
            if len(rows := events.filter(fault)["row"]):
                self.notes[reason, False].append(rows)
                events = events.filter(~fault)
        self.notes[f"no finite number in `{rule.value}`", True].append(events["row"].filter(events["odd"]))
        self.spill.add(events.select("subject", "time", "code", "value", "row", kind=pl.lit(kind, pl.UInt32)))

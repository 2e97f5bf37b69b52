"""Leave out the people who opted out, as a user's list names them.

A missed opt-out is a leak. So everyone whom an entry may mean is dropped, and a list that could miss someone is
refused. (Codes are left out with `profile.has_prefix`.)

Throughout, `known` is a table of the ids by which the data knows its subjects: source_id, subject_id and normalised.
"""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from synthehr.cohort.people.ids import SOURCE_ID, clean_ids, id_text, normalise_ids, source_ids
from synthehr.cohort.people.person_map import PersonMap
from synthehr.cohort.read import ID, Cohort
from synthehr.cohort.table_files import open_id_table
from synthehr.errors import InputError

# Titles of columns, as `column_name` spells them.
_OWN_ID_TITLES = ("subject_id", "patient_id", "person_id")
_NUMBER_TITLES = ("hospital_number", "nhs_number", "patient_number", "record_number", "medical_record_number")
_HEADER_TITLES = (*_OWN_ID_TITLES, *_NUMBER_TITLES, "mrn", "patient", "subject", "id")  # these mark a line as a header
_ROW_NUMBER_TITLE = re.compile(r"((row|line|serial)_?)?(id|no|nr|num|number|#)\.?")
_ID_TITLE = re.compile(r"(id|mrn|no|nr|num|number|identifier|pseudonym|ref|#)\.?$|^(id|patient|subject|person)(_|$)")
_PATIENT_TITLE = re.compile(r"^id$|(^|_)(pat|pt|subj|person|member|participant|hosp|nhs|mrn|record|pseudo)")

# Contents of cells.
_SMALL_NUMBER = r"^[1-9]?\d{0,3}$"  # an age, a year or a row number may equal such an id by chance
_PLAIN_ID = r"^[\pL-]*\d{5,}\pL*$"  # a word that is no date, time or small number
_WORD = r"""[^\s,;:|/&+#"'()\[\]]+"""
_RANGE = r"^(\w+)[-–](\w+)$"
_ONE_NUMBER = r"^\D*(\d+)\D*$"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IdList:
    """An opt-out list as it was read, before it is known which column has the ids."""

    path: str | Path
    columns: list[pl.Series]  # those with any entry, each named by its title, or by its first cell if it has none
    rows: int  # that are not empty
    header_cells: pl.Series  # of the header and of the lines above it, where a user may also have typed ids
    own_id_titles: Collection[str]  # titles that say that a column has the data's own ids


def read_id_list(path: str | Path, encoding: str | None = None, id_columns: Collection[str] = ()) -> IdList:
    """Read one id a line, one line of ids, or a table. `id_columns` are the source's own names for its id column."""
    with open_id_table(Path(path), {*_HEADER_TITLES, *id_columns}, encoding) as table:
        header_cells = clean_ids(pl.Series(table.header_cells(), dtype=pl.String), path)
        positions = [str(index) for index in range(len(table.columns))]  # titles may be empty or repeated
        parts = list(replace(table, columns=positions).batches(positions))
    cells = pl.concat(parts).select(map(id_text, positions)) if parts else pl.DataFrame()
    columns = [column.alias(title).drop_nulls() for title, column in zip(table.columns, cells, strict=False)]
    columns = [column for column in columns if len(column)]
    if not columns:
        raise InputError(f"{path} lists no ids; put one on each line, below any header.")
    is_one_line_of_ids = cells.height == 1 and table.separator is not None and table.header_lines == 0
    if is_one_line_of_ids:
        columns = [pl.concat(columns)]
    rows = cells.filter(pl.any_horizontal(pl.all().is_not_null())).height
    return IdList(path, columns, rows, header_cells.drop_nulls(), {*_OWN_ID_TITLES, *id_columns})


def _match_entries(entries: pl.Series, known: pl.DataFrame) -> pl.DataFrame:
    """Pair each distinct entry (source_id) with every subject_id that it equals once both are normalised.

    An entry that matches no one has one row, with a null subject_id.
    """
    listed = entries.unique().to_frame("source_id").with_columns(normalised=normalise_ids(SOURCE_ID))
    return listed.join(known.select(ID, "normalised"), on="normalised", how="left")


def _match_words(cells: pl.Series, known: pl.DataFrame) -> pl.DataFrame:
    """Return source_id and subject_id for the words that match a subject, in cells of several words."""
    words = cells.str.extract_all(_WORD)
    return _match_entries(words.filter(words.list.len() > 1).explode(), known).drop_nulls("subject_id")


def _is_row_counter(column: pl.Series) -> bool:
    """Tell whether a column's numbers count up by one, from 0 or 1."""
    numbers = column.cast(pl.Int64, strict=False).drop_nulls()
    return len(numbers) > 0 and numbers[0] in (0, 1) and bool((numbers.diff().drop_nulls() == 1).all())


def _candidate_columns(listed: IdList, matches: list[pl.DataFrame], counters: set[int]) -> set[int]:
    """Return the indices of the columns that may hold the patients' ids, going by their titles and their matches.

    `matches` has each column's entries that match a subject. `counters` are the columns that only count rows.
    """
    titles = [column.name for column in listed.columns]
    id_titled = {index for index, title in enumerate(titles) if _ID_TITLE.search(title)}
    matching = {index for index, rows in enumerate(matches) if rows.height}
    beyond_chance = {index for index in matching if not matches[index]["source_id"].str.contains(_SMALL_NUMBER).all()}
    own_id_titled = {index for index in matching - counters if titles[index] in listed.own_id_titles}
    if own_id_titled:
        return own_id_titled | beyond_chance
    if beyond_chance:
        return beyond_chance | (id_titled & matching)
    # Only small numbers match, so a column that matches no one may still be the one that was meant.
    candidates = id_titled - (counters - matching)
    if candidates and not any(_PATIENT_TITLE.search(titles[index]) for index in candidates):
        candidates |= matching  # `request_id` or `ward_no` has no better claim than any other column
    return candidates


def _find_id_column(listed: IdList, known: pl.DataFrame) -> int:
    """Return the index of the column that holds the patients' ids. Refuse a table in which that is in doubt.

    There is no doubt if every candidate column names the same subjects, and one of them is more than row numbers.
    """
    columns = listed.columns
    if len(columns) == 1:
        return 0
    matches = [_match_entries(column, known).drop_nulls("subject_id") for column in columns]
    counters = {
        index for index, column in enumerate(columns) if column.name != "subject_id" and _is_row_counter(column)
    }
    row_numbers = {index for index in counters if _ROW_NUMBER_TITLE.fullmatch(columns[index].name)}
    candidates = _candidate_columns(listed, matches, counters)
    subject_sets = {frozenset(matches[index]["subject_id"]) for index in candidates}
    if len(subject_sets) == 1 and candidates - row_numbers:
        return min(candidates)
    raise InputError(
        f"{listed.path} has several columns, and it is not clear which has the patients' ids; keep only that one, "
        "and name it subject_id."
    )


def _id_among_text_error(listed: IdList) -> InputError:
    return InputError(f"{listed.path} has a line with a patient's id among other text; list one bare id a line.")


def _refuse_near_misses(listed: IdList, entries: pl.Series, known: pl.DataFrame) -> None:
    """Refuse an entry that is no id but seems to mean one.

    That is an id among other words (`3 phoned`), a range of ids (`2-4`), or `H82` where the data has `82`, or the
    reverse.
    """
    cells = pl.concat([entries, listed.header_cells])
    inexact = cells.filter(~cells.is_in(known["source_id"].implode()))
    if _match_words(inexact, known).height:
        raise _id_among_text_error(listed)

    unmatched = _match_entries(entries, known).filter(ID.is_null())
    range_ends = unmatched["source_id"].str.extract_groups(_RANGE).struct.unnest()
    both_ends_are_ids = pl.all_horizontal(normalise_ids(pl.all()).is_in(known["normalised"].implode()))
    if range_ends.select(both_ends_are_ids.any()).item():
        raise InputError(f"{listed.path} has a range of ids; list one bare id a line.")

    for with_letters, without_letters in ((unmatched, known), (known, unmatched)):
        numbers = with_letters["normalised"].str.extract(_ONE_NUMBER)
        if numbers.is_in(without_letters["normalised"].implode()).any():
            raise InputError(
                f"{listed.path} has an entry that differs from a patient's id only by letters; list ids as the data "
                "spells them."
            )


def _refuse_ids_in_notes(listed: IdList, id_column: int, known: pl.DataFrame, dropped: pl.Series) -> None:
    """Refuse a note in another column, such as `twin is 410002`, that names a subject who is not among `dropped`."""
    for index, column in enumerate(listed.columns):
        if index == id_column:
            continue
        named = _match_words(column, known).filter(SOURCE_ID.str.contains(_PLAIN_ID))
        if named.filter(~ID.is_in(dropped.implode())).height:
            raise _id_among_text_error(listed)


def _warn_of_unused_rows(listed: IdList, entries: pl.Series, matches: pl.DataFrame) -> None:
    """Warn of entries that match no one, and of rows whose id is blank."""
    unmatched = matches["subject_id"].null_count()
    if unmatched:
        log.warning(
            "%d of the %d entries in %s match no patient; check them.", unmatched, entries.n_unique(), listed.path
        )
    blank = listed.rows - len(entries)
    if blank > 0:
        log.warning("%d row(s) of %s have no id, so their patients stay in; fill them in.", blank, listed.path)


def _describe_column(listed: IdList, index: int) -> str:
    """Name a column for the log: by its title, or by its number if that title may be a patient's id."""
    title = listed.columns[index].name
    looks_like_title = _ID_TITLE.search(title) and not re.search(r"\d", title)
    name = f"`{title}`" if looks_like_title or title in listed.own_id_titles else str(index + 1)
    return f"column {name} of {listed.path}"


def listed_subjects(listed: IdList, aliases: pl.DataFrame) -> tuple[pl.Series, str]:
    """Return the id of every subject that a list may mean, and a description of the column that was read.

    `aliases` has source_id and subject_id: each id by which a subject may be listed. A list that names nobody is an
    error.
    """
    known = aliases.with_columns(normalised=normalise_ids(SOURCE_ID))
    id_column = _find_id_column(listed, known)
    entries = clean_ids(listed.columns[id_column], listed.path)
    _refuse_near_misses(listed, entries, known)

    matches = _match_entries(entries, known)
    header_matches = _match_entries(listed.header_cells, known)
    subject_ids = pl.concat([matches, header_matches])["subject_id"].drop_nulls().unique()
    _refuse_ids_in_notes(listed, id_column, known, subject_ids)
    if not matches["subject_id"].count():
        raise InputError(
            f"No id in {listed.path} is in the data; list ids as the data spells them, or drop --exclude-patients."
        )
    _warn_of_unused_rows(listed, entries, matches)
    return subject_ids, _describe_column(listed, id_column)


def without_patients(
    cohort: Cohort, path: str | Path, encoding: str | None = None, person_map: PersonMap | None = None
) -> Cohort:
    """Drop the listed subjects and every other subject of the same people. Group the cohort into people first.

    A list may name a subject by its source id or its subject_id, and a person by any id in their person map.
    """
    by_source_id = source_ids(cohort)
    aliases = [by_source_id, by_source_id.with_columns(source_id=ID.cast(pl.String))]
    if person_map:
        aliases.append(person_map.aliases())
    subject_ids, column_read = listed_subjects(read_id_list(path, encoding), pl.concat(aliases).unique())

    opted_out = cohort.only(subject_ids).subjects
    kept = replace(cohort, subjects=cohort.subjects.join(opted_out, on="person", how="anti", maintain_order="left"))
    dropped = f"{cohort.people - kept.people:,} person(s) with {len(cohort) - len(kept):,} subject(s)"
    log.info("Opt-outs: read %s, and dropped %s.", column_read, dropped)
    return kept

"""Leave out people who opted out: everyone whom a list may mean, or else the list is refused.

Codes are left out with `profile.has_prefix`.
"""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from synthehr.cohort.people.ids import SOURCE_ID, clean_ids, id_text, loosely, source_ids
from synthehr.cohort.people.person_map import PersonMap
from synthehr.cohort.read import ID, Cohort
from synthehr.cohort.table_files import open_list
from synthehr.errors import InputError

_SURE_TITLES = ("subject_id", "patient_id", "person_id")
_NUMBERS = ("hospital_number", "nhs_number", "patient_number", "record_number", "medical_record_number")
_HEADER_WORDS = (*_SURE_TITLES, *_NUMBERS, "mrn", "patient", "subject", "id")
_ROW_TITLE = re.compile(r"((row|line|serial)_?)?(id|no|nr|num|number|#)\.?")
_ID_TITLE = re.compile(r"(id|mrn|no|nr|num|number|identifier|pseudonym|ref|#)\.?$|^(id|patient|subject|person)(_|$)")
_PATIENT_TITLE = re.compile(r"^id$|(^|_)(pat|pt|subj|person|member|participant|hosp|nhs|mrn|record|pseudo)")
_SMALL_NUMBER = r"^[1-9]?\d{0,3}$"  # an age, a year or a row number may equal such an id by chance
_PLAIN_ID = r"^[\pL-]*\d{5,}\pL*$"  # a word that is no date, time or small number
_WORD = r"""[^\s,;:|/&+#"'()\[\]]+"""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IdList:
    path: str | Path
    columns: list[pl.Series]  # those with any entry, each named by its title, or by its first cell if it has none
    rows: int  # that are not empty
    heading: pl.Series  # the cells of the header and of the lines above it
    sure_titles: Collection[str]  # titles that say that a column has the data's own ids


def read_id_list(path: str | Path, encoding: str | None = None, id_columns: Collection[str] = ()) -> IdList:
    """Read one id a line, one line of ids, or a table. `id_columns` are the source's own names for its id column."""
    with open_list(Path(path), {*_HEADER_WORDS, *id_columns}, encoding) as table:
        heading = clean_ids(pl.Series(table.heading(), dtype=pl.String), path)
        places = [str(place) for place in range(len(table.columns))]
        parts = list(replace(table, columns=places).batches(places))
    cells = pl.concat(parts).select(map(id_text, places)) if parts else pl.DataFrame()
    columns = [column.alias(title).drop_nulls() for title, column in zip(table.columns, cells, strict=False)]
    columns = [column for column in columns if len(column)]
    if not columns:
        raise InputError(f"{path} lists no ids; put one on each line, below any header.")
    if cells.height == 1 and table.separator and not table.preamble:
        columns = [pl.concat(columns)]
    rows = cells.filter(pl.any_horizontal(pl.all().is_not_null())).height
    return IdList(path, columns, rows, heading.drop_nulls(), {*_SURE_TITLES, *id_columns})


def _matches(entries: pl.Series, known: pl.DataFrame) -> pl.DataFrame:
    """Return source_id and subject_id: each entry with everyone whom it may mean, or with null."""
    listed = entries.unique().to_frame("source_id").with_columns(loose=loosely(SOURCE_ID))
    return listed.join(known.select(ID, "loose"), on="loose", how="left")


def _counts_rows(column: pl.Series) -> bool:
    numbers = column.cast(pl.Int64, strict=False).drop_nulls()
    return len(numbers) > 0 and numbers[0] in (0, 1) and bool((numbers.diff().drop_nulls() == 1).all())


def _id_column(listed: IdList, known: pl.DataFrame) -> int:
    """Return the place of the one column that holds the patients' ids. Refuse a table in which that is in doubt."""
    columns = listed.columns
    if len(columns) == 1:
        return 0
    found = [_matches(column, known).drop_nulls("subject_id") for column in columns]
    beyond_chance = {n for n, rows in enumerate(found) if not rows["source_id"].str.contains(_SMALL_NUMBER).all()}
    titled = {n for n, column in enumerate(columns) if _ID_TITLE.search(column.name)}
    counters = {n for n, column in enumerate(columns) if column.name != "subject_id" and _counts_rows(column)}
    matching = {n for n, rows in enumerate(found) if rows.height}
    sure = {n for n in matching - counters if columns[n].name in listed.sure_titles}
    if sure:
        candidates = sure | beyond_chance
    elif beyond_chance:
        candidates = beyond_chance | (titled & matching)
    else:  # only small numbers match, so a column that matches no one may still be the one that was meant
        candidates = titled - (counters - matching)
        if candidates and not any(_PATIENT_TITLE.search(columns[n].name) for n in candidates):
            candidates |= matching  # `request_id` or `ward_no` has no better claim than any other column
    row_numbers = {n for n in counters if _ROW_TITLE.fullmatch(columns[n].name)}
    if len({frozenset(found[n]["subject_id"]) for n in candidates}) == 1 and candidates - row_numbers:
        return min(candidates)
    raise InputError(
        f"{listed.path} has several columns, and it is not clear which has the patients' ids; keep only that one, "
        "and name it subject_id."
    )


def _refuse_near_misses(listed: IdList, entries: pl.Series, known: pl.DataFrame) -> None:
    """Refuse an entry that is no id but has one among its words, or that has other letters about the same number."""
    cells = pl.concat([entries, listed.heading])
    inexact = cells.filter(~cells.is_in(known["source_id"].implode()))
    words = inexact.str.extract_all(_WORD)
    if _matches(words.filter(words.list.len() > 1).explode(), known)["subject_id"].count():
        raise InputError(f"{listed.path} has a line with a patient's id among other text; list one bare id a line.")
    missed = _matches(entries, known).filter(ID.is_null())
    ends = missed["source_id"].str.extract_groups(r"^(\w+)[-–](\w+)$").struct.unnest()
    if ends.select(pl.all_horizontal(loosely(pl.all()).is_in(known["loose"].implode())).any()).item():
        raise InputError(f"{listed.path} has a range of ids; list one bare id a line.")
    unmatched = missed["loose"]
    for lettered, bare in ((unmatched, known["loose"]), (known["loose"], unmatched)):
        if lettered.str.extract(r"^\D*(\d+)\D*$").is_in(bare.implode()).any():
            raise InputError(
                f"{listed.path} has an entry that differs from a patient's id only by letters; list ids as the data "
                "spells them."
            )


def _refuse_ids_in_notes(listed: IdList, place: int, known: pl.DataFrame, found: pl.Series) -> None:
    """Refuse a note beside the ids, such as `twin is 410002`, that names a patient who would stay in."""
    for column in listed.columns[:place] + listed.columns[place + 1 :]:
        words = column.str.extract_all(_WORD)
        named = _matches(words.filter(words.list.len() > 1).explode(), known).drop_nulls("subject_id")
        named = named.filter(SOURCE_ID.str.contains(_PLAIN_ID), ~ID.is_in(found.implode()))
        if named.height:
            raise InputError(f"{listed.path} has a line with a patient's id among other text; list one bare id a line.")


def listed_subjects(listed: IdList, spellings: pl.DataFrame) -> tuple[pl.Series, str]:
    """Return every subject that a list may mean, and words that say what was read.

    `spellings` has source_id and subject_id. A list that names nobody is an error: a silent miss would leak an opt-out.
    """
    known = spellings.with_columns(loose=loosely(SOURCE_ID))
    place = _id_column(listed, known)
    entries = clean_ids(listed.columns[place], listed.path)
    _refuse_near_misses(listed, entries, known)
    matches = _matches(entries, known)
    found = pl.concat([matches, _matches(listed.heading, known)])["subject_id"].drop_nulls().unique()
    _refuse_ids_in_notes(listed, place, known, found)
    if not matches["subject_id"].count():
        raise InputError(
            f"No id in {listed.path} is in the data; list ids as the data spells them, or drop --exclude-patients."
        )
    if missed := matches["subject_id"].null_count():
        log.warning("%d of the %d entries in %s match no patient; check them.", missed, entries.n_unique(), listed.path)
    if (blank := listed.rows - len(entries)) > 0:
        log.warning("%d row(s) of %s have no id, so their patients stay in; fill them in.", blank, listed.path)
    title = listed.columns[place].name
    is_title = _ID_TITLE.search(title) and not re.search(r"\d", title)  # a first cell may be an id, which is not shown
    column = f"`{title}`" if is_title or title in listed.sure_titles else str(place + 1)
    return found, f"column {column} of {listed.path}"


def without_patients(
    cohort: Cohort, path: str | Path, encoding: str | None = None, person_map: PersonMap | None = None
) -> Cohort:
    """Drop the listed subjects and every other subject of the same people. Group the cohort into people first.

    A list may name a subject by its source id or its subject_id, and a person by any id in their person map.
    """
    own = source_ids(cohort)
    spellings = [own, own.with_columns(source_id=ID.cast(pl.String)), *([person_map.spellings()] if person_map else [])]
    listed, read = listed_subjects(read_id_list(path, encoding), pl.concat(spellings).unique())
    people = cohort.subjects.filter(ID.is_in(listed.implode()))
    kept = replace(cohort, subjects=cohort.subjects.join(people, on="person", how="anti", maintain_order="left"))
    dropped = f"{cohort.people - kept.people:,} person(s) with {len(cohort) - len(kept):,} subject(s)"
    log.info("Opt-outs: read %s, and dropped %s.", read, dropped)
    return kept

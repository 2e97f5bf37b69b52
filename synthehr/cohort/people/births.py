"""Find the holders of a code who share a sex and a birth date far beyond chance, and so are one person.

A birth cell is the people of one sex and birth date. A code is enriched in a cell if, by Fisher's exact test, the cell
has far more of its holders than the rest of that sex, and also than the people born just before and just after, since
many codes belong to an age.

People are sorted by sex and birth throughout, so a cell, a sex and a cell's neighbours are each a range of rows.
"""

import numpy as np
import polars as pl
from scipy import sparse
from scipy.special import gammaln

from synthehr.cohort.people.signatures import Signatures
from synthehr.conventions import MIN_PEOPLE

# The test of enrichment.
_MIN_HOLDERS = 3  # two people with one birthday and one rare code are too common
_FAMILYWISE_ALPHA = 1e-3  # the chance of any false merge, in a cohort whose codes have nothing to do with birth
_NEIGHBOUR_ALPHA = 1e-5  # the same for one cell whose code goes with age; lower would miss people with few records
_MIN_ENRICHMENT = 10  # times the holders that chance gives a cell, so that few of those merged are bystanders
_NEIGHBOURS = 200  # on each side; more give a sharper test, but over a wider range of ages
_MIN_NEIGHBOURS = 30  # a side with fewer is not tested
_OTHER_SEX_SHARE = 0.25  # if the other sex has this many holders for each of the cell's, the code goes with the date

# Coarse births: those known only to the month or the year, or made up from ages.
_COARSE_GAP_DAYS = 28  # the least median gap between coarse birth dates
_COARSE_SHARED_DATES = 0.25  # the least share of them that several people have
_FEW_CELLS = 5  # so many odd cells may be odd people; more are a convention of the source
_MAX_COARSE_HOLDERS = 100  # more holders with a coarse birth are likelier a programme for one age than one person
_NEARLY_ALL = 0.9

_CODES_AT_ONCE = 2_000  # bounds the memory of counting
_HOLDERS = pl.col("holders")
_SIZE = pl.col("size")
_IS_COARSE = pl.col("is_coarse")


def births_are_coarse(births: pl.Series) -> bool:
    """Tell whether births are known only to the month or the year, or are made up from ages."""
    days = births.drop_nulls().to_physical().sort().to_numpy()
    dates, people = np.unique(days, return_counts=True)
    if len(dates) < 2:
        return True
    far_apart = np.median(np.diff(dates)) >= _COARSE_GAP_DAYS
    # Exact births lie far apart too in a small cohort, but then few are shared.
    often_shared = np.mean(people > 1) >= _COARSE_SHARED_DATES
    return bool(far_apart and often_shared)


def _log_choose(total: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Return the logarithm of the binomial coefficient."""
    return gammaln(total + 1) - gammaln(taken + 1) - gammaln(total - taken + 1)


def _is_enriched(counts: pl.DataFrame, other_holders: np.ndarray, other_people: np.ndarray, alpha: float) -> np.ndarray:
    """Mark the rows of `counts` whose cell has the code far more often than a group of other people does.

    The rate must be _MIN_ENRICHMENT times the others', and significant at level `alpha` by Fisher's exact test. At such
    a ratio the hypergeometric tail is hardly more than its first term, so only that is computed.
    """
    holders = counts["holders"].to_numpy()
    size = counts["size"].to_numpy()
    log_p = (
        _log_choose(size, holders)
        + _log_choose(other_people, other_holders)
        - _log_choose(size + other_people, holders + other_holders)
    )
    has_ratio = holders * other_people >= _MIN_ENRICHMENT * size * other_holders
    return has_ratio & (log_p < np.log(alpha))


def _describe_cells(people: pl.DataFrame, all_coarse: bool) -> pl.DataFrame:
    """Return a row for each birth cell: sex, birth, size, is_coarse, and these half-open ranges of rows of `people`.

    start to stop            the cell itself
    sex_start to sex_stop    everyone of its sex
    older_start to start     its older neighbours: about _NEIGHBOURS people of that sex
    stop to younger_stop     its younger neighbours
    """
    start = pl.col("start")
    stop = pl.col("stop")
    rows = people.select("sex", "birth").with_row_index("start")
    cells = rows.group_by("sex", "birth", maintain_order=True).agg(start.min(), size=pl.len())
    cells = cells.cast({"start": pl.Int64, "size": pl.Int64}).with_columns(stop=start + _SIZE)
    cells = cells.with_columns(sex_start=start.min().over("sex"), sex_stop=stop.max().over("sex"))

    # Neighbours are whole cells, so that the order within a cell does not matter.
    edges = np.append(cells["start"], people.height)
    older_start = edges[np.searchsorted(edges, (cells["start"] - _NEIGHBOURS).clip(0), "right") - 1]
    younger_stop = edges[np.searchsorted(edges, (cells["stop"] + _NEIGHBOURS).clip(0, people.height))]
    # The first of a month stands for an unknown day in a source where many such dates are crowded (date heaping).
    is_heaped = (pl.col("birth").dt.day() == 1) & (_SIZE > 2 * _SIZE.median())
    return cells.with_columns(
        older_start=np.maximum(older_start, cells["sex_start"].to_numpy()),
        younger_stop=np.minimum(younger_stop, cells["sex_stop"].to_numpy()),
        is_coarse=all_coarse | (is_heaped & (is_heaped.sum() > _FEW_CELLS)),
    )


def _column_of_entries(matrix: sparse.csc_array) -> np.ndarray:
    """Return the column of each stored entry, as `matrix.indices` gives its row."""
    return np.repeat(np.arange(matrix.shape[1]), np.diff(matrix.indptr))


def _count_holders(has_code: sparse.csc_array, cells: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each code and cell with at least _MIN_HOLDERS holders. `has_code` is [people, codes].

    It has code, cell, the cell's own columns, and the code's holders in the cell (`holders`), with that birth date in
    any sex (`holders_on_date`), and in the cohort (`all_holders`).
    """
    cell_of_person = np.repeat(np.arange(cells.height), cells["size"])
    entries = pl.DataFrame({"code": _column_of_entries(has_code), "cell": cell_of_person[has_code.indices]})
    counts = entries.group_by("code", "cell").agg(holders=pl.len().cast(pl.Int64))
    counts = counts.with_columns(birth=cells["birth"].gather(counts["cell"]))
    counts = counts.with_columns(
        holders_on_date=_HOLDERS.sum().over("code", "birth"),
        all_holders=_HOLDERS.sum().over("code"),
    )
    counts = counts.filter(_HOLDERS >= _MIN_HOLDERS).drop("birth")
    return counts.hstack(cells[counts["cell"]])


def _test_codes(has_code: sparse.csc_array, cells: pl.DataFrame, alpha: float) -> pl.DataFrame:
    """Test each code in each cell, and return the rows of `_count_holders` for which either new column is true.

    is_enriched    the cell has far more holders than its sex and its neighbours, and the other sex has few on that date
    spells_birth   the birth is coarse, and nearly all of the cell but hardly anyone else has the code

    `has_code` is [people, codes]. `alpha` is the level of the test against the rest of the cell's sex.
    """
    has_code.sort_indices()
    counts = _count_holders(has_code, cells)
    # Number the entries column by column. They then ascend, so a binary search counts the holders in a range of rows.
    people = has_code.shape[0]
    entry_numbers = _column_of_entries(has_code) * people + has_code.indices
    column_start = counts["code"].to_numpy() * people

    def count_in_range(start_column: str, stop_column: str) -> tuple[np.ndarray, np.ndarray]:
        """Count the holders, and the people, in one of the ranges of rows that `_describe_cells` gives."""
        start = column_start + counts[start_column].to_numpy()
        stop = column_start + counts[stop_column].to_numpy()
        return np.searchsorted(entry_numbers, stop) - np.searchsorted(entry_numbers, start), stop - start

    sex_holders, sex_people = count_in_range("sex_start", "sex_stop")
    other_holders = sex_holders - counts["holders"].to_numpy()
    other_people = sex_people - counts["size"].to_numpy()
    enriched = _is_enriched(counts, other_holders, other_people, alpha)
    for side in (("older_start", "start"), ("stop", "younger_stop")):
        side_holders, side_people = count_in_range(*side)
        # With coarse births, the first and the last cell are the pooled oldest and the newborn, who are like no one.
        # They must pass the test however few neighbours they have.
        is_exempt = (side_people < _MIN_NEIGHBOURS) & ~counts["is_coarse"].to_numpy()
        enriched &= is_exempt | _is_enriched(counts, side_holders, side_people, _NEIGHBOUR_ALPHA)

    on_date = pl.col("holders_on_date")
    rare_in_other_sex = on_date - _HOLDERS < _OTHER_SEX_SHARE * _HOLDERS
    fills_cell = _HOLDERS >= _NEARLY_ALL * _SIZE
    only_on_date = on_date >= _NEARLY_ALL * pl.col("all_holders")
    counts = counts.with_columns(
        is_enriched=rare_in_other_sex & pl.Series(enriched),
        spells_birth=_IS_COARSE & fills_cell & only_on_date,
    )
    return counts.filter(pl.col("is_enriched") | pl.col("spells_birth"))


def _without_codes_of_an_age(tested: pl.DataFrame) -> pl.DataFrame:
    """Keep the enriched rows of `_test_codes`, except those that a coarse birth may explain.

    A coarse cell is everyone of one age, so it counts only if it has few holders and few others have the code. Where
    many cells each have a code of their own, such as BIRTH_YEAR//1981, those codes are no evidence.
    """
    spells_birth = pl.col("spells_birth")
    is_convention = spells_birth & (pl.col("cell").filter(spells_birth).n_unique() > _FEW_CELLS)
    few_others = pl.col("all_holders") - _HOLDERS <= pl.max_horizontal(_HOLDERS, MIN_PEOPLE)
    is_one_person = few_others & ~is_convention & (_HOLDERS <= _MAX_COARSE_HOLDERS)
    return tested.filter("is_enriched", ~_IS_COARSE | is_one_person)


def _find_enriched(has_code: sparse.csc_array, cells: pl.DataFrame) -> pl.DataFrame:
    """Return the pairs of a code and a cell whose holders seem to be one person. `has_code` is [people, codes]."""
    alpha = _FAMILYWISE_ALPHA / has_code.nnz  # Bonferroni's correction: there are no more tests than entries
    tested = []
    for first in range(0, has_code.shape[1], _CODES_AT_ONCE):
        chunk = _test_codes(has_code[:, first : first + _CODES_AT_ONCE], cells, alpha)
        tested.append(chunk.with_columns(pl.col("code") + first))
    return _without_codes_of_an_age(pl.concat(tested))


def _list_holders(enriched: pl.DataFrame, has_code: sparse.csc_array, people: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each holder of each enriched code in its cell, with subject, death, is_coarse and group.

    `group` is the number of the row of `enriched`.
    """
    groups = enriched.with_row_index("group").select("group", "code", "is_coarse", row=pl.int_ranges("start", "stop"))
    members = groups.explode("row").drop_nulls()
    if members.height:
        members = members.filter(has_code[members["row"].to_numpy(), members["code"].to_numpy()])
    return members.hstack(people.select("subject", "death")[members["row"]])


def same_birth_groups(signatures: Signatures, person: np.ndarray) -> pl.DataFrame:
    """Return subject and group for the groups of people who, by their sex, birth date and a code, are one person.

    `person` is [subjects], and numbers the people that the subjects are already known to be. Each of those counts
    once, and one of their subjects stands for them in the result.
    """
    subjects = signatures.subjects.with_columns(person=person).with_row_index("subject").drop_nulls("birth")
    people = subjects.sort("birth", "sex").unique("person", keep="first").sort("sex", "birth", "subject")
    if people.height < _MIN_HOLDERS:
        return pl.DataFrame(schema={"subject": pl.Int64, "group": pl.Int64})
    has_subject = sparse.csr_array((np.ones(len(person), bool), (person, np.arange(len(person)))))
    has_code = sparse.csc_array(has_subject[people["person"].to_numpy()] @ signatures.has_code)  # [people, codes]

    cells = _describe_cells(people, births_are_coarse(people["birth"]))
    members = _list_holders(_find_enriched(has_code, cells), has_code, people)
    # One person dies once, but where dates are made up each of their records may have its own day for it.
    many_deaths = pl.col("death").drop_nulls().n_unique().over("group") > pl.len().over("group") / 2
    return members.filter(_IS_COARSE | ~many_deaths).select("subject", "group")

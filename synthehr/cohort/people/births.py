"""Find the holders of a code who share a sex and a birth date far beyond chance, and so are one person.

A cell is the people of one sex and birth date. Its holders of a code are compared, by Fisher's exact test, with the
rest of that sex, and with the people born just before and just after, since many codes belong to an age.
"""

import numpy as np
import polars as pl
from scipy import sparse
from scipy.special import gammaln

from synthehr.cohort.people.signatures import Sketch
from synthehr.conventions import MIN_PEOPLE

_FEWEST = 3  # two people with one birthday and one rare code are too common
_FALSE_MERGES = 1e-3  # the chance of any, in a cohort whose codes have nothing to do with birth
_AGE_CHANCE = 1e-5  # the same for one cell whose code goes with age; lower would miss people with few records
_LEAST_RATIO = 10  # times the holders that chance gives a cell, so that few of those merged are bystanders
_NEIGHBOURS = 200  # on each side; more give a sharper test, but over a wider range of ages
_FEWEST_NEIGHBOURS = 30
_OTHER_SEX_SHARE = 0.25  # if the other sex has this many holders for each of the cell's, the code goes with the date
_COARSE_DAYS = 28  # the least usual gap between coarse birth dates
_COARSE_SHARED = 0.25  # the least share of them that several people have
_FEW_CELLS = 5  # so many odd cells may be odd people; more are a habit of the source
_MOST_COARSE = 100  # more holders with a coarse birth are likelier a programme for one age than one person
_NEARLY_ALL = 0.9
_CODES_AT_ONCE = 2_000
_HOLDERS = pl.col("holders")
_SIZE = pl.col("size")
_COARSE = pl.col("coarse")


def births_are_coarse(births: pl.Series) -> bool:
    """Tell whether births are known only to the month or the year, or are made up from ages."""
    days = births.drop_nulls().to_physical().sort().to_numpy()
    dates, people = np.unique(days, return_counts=True)
    if len(dates) < 2:
        return True
    # Exact births lie far apart too in a small cohort, but then few are shared.
    return bool(np.median(np.diff(dates)) >= _COARSE_DAYS and np.mean(people > 1) >= _COARSE_SHARED)


def _log_choose(total: np.ndarray, taken: np.ndarray) -> np.ndarray:
    return gammaln(total + 1) - gammaln(taken + 1) - gammaln(total - taken + 1)


def _stands_out(found: pl.DataFrame, outside: np.ndarray, others: np.ndarray, chance: float) -> np.ndarray:
    """Mark the cells with far more holders than the `outside` holders among `others` people lead one to expect.

    At such a ratio the tail of Fisher's test is hardly more than its first term, so only that is computed.
    """
    holders = found["holders"].to_numpy()
    size = found["size"].to_numpy()
    ways = _log_choose(size, holders) + _log_choose(others, outside) - _log_choose(size + others, holders + outside)
    return (holders * others >= _LEAST_RATIO * size * outside) & (ways < np.log(chance))


def _cells(people: pl.DataFrame, coarse: bool) -> pl.DataFrame:
    """Describe each cell of people who are sorted by sex and birth. Runs of rows go from `first` up to `stop`."""
    first = pl.col("first")
    stop = pl.col("stop")
    cells = people.with_row_index("first").group_by("sex", "birth", maintain_order=True).agg(first.min(), size=pl.len())
    cells = cells.cast({"first": pl.Int64, "size": pl.Int64}).with_columns(stop=first + _SIZE)
    cells = cells.with_columns(sex_first=first.min().over("sex"), sex_stop=stop.max().over("sex"))
    # Neighbours are whole cells, so that the order within a cell does not matter.
    edges = np.append(cells["first"], people.height)
    older = edges[np.searchsorted(edges, (cells["first"] - _NEIGHBOURS).clip(0), "right") - 1]
    younger = edges[np.searchsorted(edges, (cells["stop"] + _NEIGHBOURS).clip(0, people.height))]
    # The first of a month stands for an unknown day in a source where many such dates are crowded.
    heaped = (pl.col("birth").dt.day() == 1) & (_SIZE > 2 * _SIZE.median())
    return cells.with_columns(
        older=np.maximum(older, cells["sex_first"].to_numpy()),
        younger=np.minimum(younger, cells["sex_stop"].to_numpy()),
        coarse=coarse | (heaped & (heaped.sum() > _FEW_CELLS)),
    )


def _count_holders(codes: sparse.csc_array, cells: pl.DataFrame) -> pl.DataFrame:
    """Count each code's holders in each cell that has a few, on that cell's date, and everywhere."""
    code = np.repeat(np.arange(codes.shape[1]), np.diff(codes.indptr))
    cell = np.repeat(np.arange(cells.height), cells["size"])[codes.indices]
    counts = pl.DataFrame({"code": code, "cell": cell}).group_by("code", "cell").agg(holders=pl.len().cast(pl.Int64))
    counts = counts.with_columns(birth=cells["birth"].gather(counts["cell"]))
    counts = counts.with_columns(on_date=_HOLDERS.sum().over("code", "birth"), everywhere=_HOLDERS.sum().over("code"))
    counts = counts.filter(_HOLDERS >= _FEWEST).drop("birth")
    return counts.hstack(cells[counts["cell"]])


def _crowded(codes: sparse.csc_array, cells: pl.DataFrame, chance: float) -> pl.DataFrame:
    """Return the pairs of a cell and a code that are `crowded`, or in which the code `names_date`.

    `codes` is [people, some codes].
    """
    codes.sort_indices()
    found = _count_holders(codes, cells)
    # These ascend, so that a code's holders among a run of people are a run too.
    places = np.repeat(np.arange(codes.shape[1]), np.diff(codes.indptr)) * codes.shape[0] + codes.indices

    def among(first: str, stop: str) -> tuple[np.ndarray, np.ndarray]:
        """Count the holders, and the people, in a run of rows."""
        ends = (found.select(first, stop).to_numpy() + found["code"].to_numpy()[:, None] * codes.shape[0]).T
        return np.searchsorted(places, ends[1]) - np.searchsorted(places, ends[0]), ends[1] - ends[0]

    holders, people = among("sex_first", "sex_stop")
    beyond = _stands_out(found, holders - found["holders"].to_numpy(), people - found["size"].to_numpy(), chance)
    for side in (("older", "first"), ("stop", "younger")):
        holders, people = among(*side)
        # With coarse births, the first and the last cell are the pooled oldest and the newborn, who are like no one.
        untestable = (people < _FEWEST_NEIGHBOURS) & ~found["coarse"].to_numpy()
        beyond &= untestable | _stands_out(found, holders, people, _AGE_CHANCE)
    on_date = pl.col("on_date")
    return found.with_columns(
        crowded=(on_date - _HOLDERS < _OTHER_SEX_SHARE * _HOLDERS) & pl.Series(beyond),
        names_date=_COARSE & (_HOLDERS >= _NEARLY_ALL * _SIZE) & (on_date >= _NEARLY_ALL * pl.col("everywhere")),
    ).filter(pl.col("crowded") | pl.col("names_date"))


def _without_codes_of_an_age(found: pl.DataFrame) -> pl.DataFrame:
    """Keep the crowded pairs, but where births are coarse only those whose code few others have.

    Where many cells have a code of their own, such as BIRTH_YEAR//1981, those codes are no evidence.
    """
    names_date = pl.col("names_date")
    spells_birth = names_date & (pl.col("cell").filter(names_date).n_unique() > _FEW_CELLS)
    few_others = pl.col("everywhere") - _HOLDERS <= pl.max_horizontal(_HOLDERS, MIN_PEOPLE)
    return found.filter("crowded", ~_COARSE | (few_others & ~spells_birth & (_HOLDERS <= _MOST_COARSE)))


def same_birth_groups(sketch: Sketch, person: np.ndarray) -> pl.DataFrame:
    """Return subject and group: a subject of each holder of a code that stands out in a cell.

    `person` numbers the people that the sketch's subjects are already known to be. Each counts once.
    """
    subjects = sketch.subjects.with_columns(person=person).with_row_index("subject").drop_nulls("birth")
    people = subjects.sort("birth", "sex").unique("person", keep="first").sort("sex", "birth", "subject")
    if people.height < _FEWEST:
        return pl.DataFrame(schema={"subject": pl.Int64, "group": pl.Int64})
    owns = sparse.csr_array((np.ones(len(person), bool), (person, np.arange(len(person)))))
    codes = sparse.csc_array(owns[people["person"].to_numpy()] @ sketch.codes)
    cells = _cells(people, births_are_coarse(people["birth"]))
    chance = _FALSE_MERGES / codes.nnz
    found = pl.concat(
        _crowded(codes[:, first : first + _CODES_AT_ONCE], cells, chance).with_columns(pl.col("code") + first)
        for first in range(0, codes.shape[1], _CODES_AT_ONCE)
    )
    found = _without_codes_of_an_age(found).with_row_index("group")
    members = found.select("group", "code", "coarse", row=pl.int_ranges("first", "stop")).explode("row").drop_nulls()
    if members.height:
        members = members.filter(codes[members["row"].to_numpy(), members["code"].to_numpy()])
    members = members.hstack(people.select("subject", "death")[members["row"]])
    # One person dies once, but where dates are made up each of their records may have its own day for it.
    many_deaths = pl.col("death").drop_nulls().n_unique().over("group") > pl.len().over("group") / 2
    return members.filter(_COARSE | ~many_deaths).select("subject", "group")

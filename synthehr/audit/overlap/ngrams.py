"""Turn records into hashed n-grams that ignore ids, calendar dates and the order within an instant."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from synthehr.audit.codebook import QUARTILES
from synthehr.cohort.read import CODE, ID, TIME, VALUE

# Seven ways to recognise a copy. Each survives edits that defeat another.
VALUES = "values in order"  # 4 consecutive measurements; survives any change of the gaps
RUNS = "long runs of values"  # 10 consecutive measurements; stands out even between very long records
EVENTS = "events and gaps"  # 8 consecutive events, varied and not all at one instant; finds short pieces
SERIES = "one code's values"  # 5 consecutive values of one code; survives jittered times and dropped codes
TIMING = "gaps and codes"  # 3 consecutive instants; survives any change of the values
OUTLINE = "codes and quartiles"  # 8 consecutive events; survives noise on both values and gaps
RECORDS = "whole record"  # finds records too short for the others
COPY_FAMILIES = (VALUES, RUNS, EVENTS, SERIES, TIMING, OUTLINE, RECORDS)

# Two more that need neither order nor times. Their n-grams are single events, which `sets` compares as multisets.
EVENT_SET = "codes and values in any order"
CODE_SET = "codes in any order"  # survives any change of the values too
SET_FAMILIES = (EVENT_SET, CODE_SET)

EXACT_VALUES, VALUE_PAIRS, CODE_TRIPLES, QUARTILE_PAIRS = "values", "pairs", "triples", "quartiles"
FAMILIES = (*COPY_FAMILIES, EXACT_VALUES, VALUE_PAIRS, CODE_TRIPLES, QUARTILE_PAIRS)

_ODD = np.uint64(0x9E3779B97F4A7C15)


class Grams(NamedTuple):
    hashes: np.ndarray  # uint64
    subjects: np.ndarray  # each one's subject, counted from 0 in the order of the batch


def mixed(numbers: np.ndarray) -> np.ndarray:
    """Spread every bit of each number over its hash."""
    numbers = (numbers ^ (numbers >> np.uint64(32))) * _ODD
    return (numbers ^ (numbers >> np.uint64(29))) * _ODD


def run_starts(ordered: np.ndarray) -> np.ndarray:
    """Mark the first of each run of equal items."""
    first = np.ones(len(ordered), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return first


def _distinct_in_windows(tokens: np.ndarray, length: int) -> np.ndarray:
    """Count the distinct tokens among every `length` consecutive ones."""
    count = max(len(tokens) - length + 1, 0)
    distinct = np.ones(count, np.int8)
    unseen = np.ones(len(tokens), bool)  # among the `step` tokens before it
    for step in range(1, length):
        unseen[step:] &= tokens[step:] != tokens[:-step]
        distinct += unseen[step : step + count]
    return distinct


def _windows(
    tokens: np.ndarray,
    subjects: np.ndarray,
    length: int,
    within: np.ndarray | None = None,
    across: np.ndarray | None = None,
    distinct: int = 1,
) -> Grams:
    """Hash every `length` consecutive tokens with one `within` (by default, one subject) and several `across`.

    At least `distinct` of the tokens must differ.
    """
    within = subjects if within is None else within
    count = max(len(tokens) - length + 1, 0)
    hashes = tokens[:count].copy()
    for step in range(1, length):
        hashes *= _ODD
        hashes += tokens[step : step + count]
    whole = within[:count] == within[length - 1 :]
    if across is not None:
        whole &= across[:count] != across[length - 1 :]
    if distinct > 1:
        whole &= _distinct_in_windows(tokens, length) >= distinct
    return Grams(mixed(hashes[whole]), subjects[:count][whole])


def _canonical(events: pl.DataFrame, codebook: pl.DataFrame) -> pl.DataFrame:
    """Hash codes and values, and put each instant's events in one fixed order."""
    value = VALUE.abs() * VALUE.sign()  # -0.0 and 0.0 are one value
    book = codebook.lazy().select(CODE, *QUARTILES, panel=pl.col("panel").hash())
    return (
        events.lazy()
        .join(book, on="code", how="left", maintain_order="left")
        .select(
            subject=ID.rle_id(),
            instant=((ID.shift() != ID) | TIME.ne_missing(TIME.shift())).fill_null(True).cum_sum(),
            second=TIME.dt.epoch("s"),
            code=CODE.hash(),
            panel=pl.col("panel").fill_null(CODE.hash()),
            value=value.hash(),
            valued=VALUE.is_not_null(),
            quartile=pl.sum_horizontal(pl.col(name) < VALUE for name in QUARTILES),
        )
        .sort(pl.col("instant").cast(pl.UInt64) * 2**40 + pl.col("code") // 2**40 * 2**16 + pl.col("value") // 2**48)
        .collect()
    )


def grams_of(events: pl.DataFrame, codebook: pl.DataFrame) -> Iterator[tuple[str, Grams]]:
    """Yield each family's n-grams for a batch of whole, sorted subjects."""
    table = _canonical(events, codebook)
    subject, code, valued = (table[name].to_numpy() for name in ("subject", "code", "valued"))
    exact = mixed(code * _ODD + table["value"].to_numpy())
    coarse = mixed(code + table["quartile"].to_numpy().astype(np.uint64))

    # A panel counts as one code, or two people who had the same rare order would seem to share many rare events.
    panel = table["panel"].to_numpy()
    yield EVENT_SET, Grams(mixed(panel * _ODD + table["value"].to_numpy()), subject)
    yield CODE_SET, Grams(mixed(panel), subject)

    yield VALUES, _windows(exact[valued], subject[valued], 4)
    yield RUNS, _windows(exact[valued], subject[valued], 10)
    yield EXACT_VALUES, Grams(exact[valued], subject[valued])
    yield VALUE_PAIRS, _windows(exact, subject, 2)
    yield CODE_TRIPLES, _windows(code, subject, 3)
    yield OUTLINE, _windows(coarse, subject, 8)
    yield QUARTILE_PAIRS, _windows(coarse, subject, 2)

    series = subject[valued].astype(np.uint64) << np.uint64(32) | code[valued] >> np.uint64(32)
    by_code = np.argsort(series, kind="stable")
    yield SERIES, _windows(exact[valued][by_code], subject[valued][by_code], 5, within=series[by_code])

    instant = table["instant"].to_numpy()
    instants = np.flatnonzero(run_starts(instant))
    seconds = table[instants].select(pl.col("second").diff().over("subject").fill_null(0)).to_series()
    gaps = mixed(seconds.to_numpy().astype(np.uint64))
    yield TIMING, _windows(mixed(np.add.reduceat(code, instants) + gaps), subject[instants], 3)

    timed = exact.copy()
    timed[instants] += gaps
    # Order sets within one instant repeat by chance, and so do schedules, such as a yearly refill or dialysis.
    yield EVENTS, _windows(timed, subject, 8, across=instant, distinct=6)

    records = np.flatnonzero(run_starts(subject[instants]))
    whole = np.add.reduceat(mixed(np.add.reduceat(exact, instants) + gaps), records)
    yield RECORDS, Grams(mixed(whole), subject[instants][records])

"""Turn records into hashed n-grams that ignore ids, calendar dates and the order within an instant.

An instant is all of a subject's events that have one time. The names of the families that find copies are published.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from synthehr.audit.code_stats import QUARTILES
from synthehr.cohort.read import CODE, ID, TIME, VALUE

# Seven families recognise a copy by its order. Each survives edits that defeat another.
SHORT_VALUE_RUNS = "values in order"  # 4 consecutive measurements; survives any change of the gaps
LONG_VALUE_RUNS = "long runs of values"  # 10 consecutive measurements; stands out even between very long records
EVENTS_AND_GAPS = "events and gaps"  # 8 consecutive events, varied and not all at one instant; finds short pieces
CODE_SERIES = "one code's values"  # 5 consecutive values of one code; survives jittered times and dropped codes
GAPS_AND_CODES = "gaps and codes"  # 3 consecutive instants; survives any change of the values
CODES_AND_QUARTILES = "codes and quartiles"  # 8 consecutive events; survives noise on both values and gaps
WHOLE_RECORD = "whole record"  # finds records too short for the others
RUN_FAMILIES = (SHORT_VALUE_RUNS, LONG_VALUE_RUNS, EVENTS_AND_GAPS, CODE_SERIES, GAPS_AND_CODES, CODES_AND_QUARTILES)

# Two more need neither order nor times. Their n-grams are single events, which `sets` compares as multisets.
EVENT_SET = "codes and values in any order"
CODE_SET = "codes in any order"  # survives any change of the values too
SET_FAMILIES = (EVENT_SET, CODE_SET)

# Four compare a person with a whole release, for the membership attacks and the check of rare values.
EXACT_VALUES = "values"  # one code with its value
VALUE_PAIRS = "pairs"  # 2 consecutive events, with their values
CODE_TRIPLES = "triples"  # 3 consecutive codes
QUARTILE_PAIRS = "quartiles"  # 2 consecutive events, with the quartiles of their values
TOTALLED_FAMILIES = (EXACT_VALUES, VALUE_PAIRS, CODE_TRIPLES, QUARTILE_PAIRS)

ORDERED_FAMILIES = (*RUN_FAMILIES, WHOLE_RECORD, *TOTALLED_FAMILIES)  # all but the sets

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio; it is odd, so multiplying loses no bit


class Ngrams(NamedTuple):
    """One family's n-grams in a batch of subjects."""

    hashes: np.ndarray  # uint64
    subjects: np.ndarray  # each one's subject, counted from 0 in the order of the batch


def mix_bits(numbers: np.ndarray) -> np.ndarray:
    """Hash each uint64, so that every bit of it affects the whole result (two rounds of xorshift and multiply)."""
    numbers = (numbers ^ (numbers >> np.uint64(32))) * _MULTIPLIER
    return (numbers ^ (numbers >> np.uint64(29))) * _MULTIPLIER


def is_run_start(items: np.ndarray) -> np.ndarray:
    """Mark the first of each run of equal items."""
    is_first = np.ones(len(items), bool)
    is_first[1:] = items[1:] != items[:-1]
    return is_first


def _distinct_in_windows(tokens: np.ndarray, length: int) -> np.ndarray:
    """Count the distinct tokens in each sliding window of `length` tokens."""
    windows = max(len(tokens) - length + 1, 0)
    distinct = np.ones(windows, np.int8)
    is_new = np.ones(len(tokens), bool)  # whether a token differs from all of the `offset` tokens before it
    for offset in range(1, length):
        is_new[offset:] &= tokens[offset:] != tokens[:-offset]
        distinct += is_new[offset : offset + windows]
    return distinct


def _hash_windows(
    tokens: np.ndarray,
    subjects: np.ndarray,
    length: int,
    within: np.ndarray | None = None,
    across: np.ndarray | None = None,
    min_distinct: int = 1,
) -> Ngrams:
    """Hash each sliding window of `length` tokens with a polynomial hash. All arrays have an entry for each token.

    A window is kept if it lies in one run of `within` (by default, one subject), spans more than one run of `across`,
    and has at least `min_distinct` different tokens.
    """
    within = subjects if within is None else within
    windows = max(len(tokens) - length + 1, 0)
    hashes = tokens[:windows].copy()
    for offset in range(1, length):
        hashes *= _MULTIPLIER
        hashes += tokens[offset : offset + windows]
    is_kept = within[:windows] == within[length - 1 :]
    if across is not None:
        is_kept &= across[:windows] != across[length - 1 :]
    if min_distinct > 1:
        is_kept &= _distinct_in_windows(tokens, length) >= min_distinct
    return Ngrams(mix_bits(hashes[is_kept]), subjects[:windows][is_kept])


def _canonical_events(events: pl.DataFrame, code_stats: pl.DataFrame) -> pl.DataFrame:
    """Replace codes and values by their hashes, and put the events of each instant in one fixed order.

    `subject` and `instant` number those through the batch, and `quartile` is 0 to 3 among the code's real values.
    """
    value = VALUE.abs() * VALUE.sign()  # -0.0 and 0.0 are one value
    starts_instant = ((ID.shift() != ID) | TIME.ne_missing(TIME.shift())).fill_null(True)
    # One sort key is quicker than three: the instant, then the top 24 bits of the code and the top 16 of the value.
    instant_field = pl.col("instant").cast(pl.UInt64) * 2**40
    code_field = (pl.col("code") // 2**40) * 2**16
    value_field = pl.col("value") // 2**48
    by_code = code_stats.lazy().select(CODE, *QUARTILES, panel=pl.col("panel").hash())
    return (
        events.lazy()
        .join(by_code, on="code", how="left", maintain_order="left")
        .select(
            subject=ID.rle_id(),
            instant=starts_instant.cum_sum(),
            second=TIME.dt.epoch("s"),
            code=CODE.hash(),
            panel=pl.col("panel").fill_null(CODE.hash()),
            value=value.hash(),
            has_value=VALUE.is_not_null(),
            quartile=pl.sum_horizontal(pl.col(name) < VALUE for name in QUARTILES),
        )
        .sort(instant_field + code_field + value_field)
        .collect()
    )


def _measurement_ngrams(exact: np.ndarray, code: np.ndarray, subject: np.ndarray) -> Iterator[tuple[str, Ngrams]]:
    """Yield the families made of measurements. The arrays hold only events with a value; `exact` hashes both parts."""
    yield SHORT_VALUE_RUNS, _hash_windows(exact, subject, 4)
    yield LONG_VALUE_RUNS, _hash_windows(exact, subject, 10)
    yield EXACT_VALUES, Ngrams(exact, subject)

    series = (subject.astype(np.uint64) << np.uint64(32)) | (code >> np.uint64(32))  # one subject's values of one code
    by_series = np.argsort(series, kind="stable")
    yield CODE_SERIES, _hash_windows(exact[by_series], subject[by_series], 5, within=series[by_series])


def _timed_ngrams(table: pl.DataFrame, exact: np.ndarray) -> Iterator[tuple[str, Ngrams]]:
    """Yield the families that include the gaps between instants, given canonical events and each one's hash."""
    subject = table["subject"].to_numpy()
    instant = table["instant"].to_numpy()
    instant_starts = np.flatnonzero(is_run_start(instant))
    instant_subjects = subject[instant_starts]
    gap_seconds = table[instant_starts].select(pl.col("second").diff().over("subject").fill_null(0)).to_series()
    gaps = mix_bits(gap_seconds.to_numpy().astype(np.uint64))

    instant_codes = np.add.reduceat(table["code"].to_numpy(), instant_starts)
    yield GAPS_AND_CODES, _hash_windows(mix_bits(instant_codes + gaps), instant_subjects, 3)

    with_gaps = exact.copy()
    with_gaps[instant_starts] += gaps
    # Order sets within one instant repeat by chance, and so do schedules, such as a yearly refill or dialysis.
    yield EVENTS_AND_GAPS, _hash_windows(with_gaps, subject, 8, across=instant, min_distinct=6)

    instant_hashes = mix_bits(np.add.reduceat(exact, instant_starts) + gaps)
    record_starts = np.flatnonzero(is_run_start(instant_subjects))
    record_hashes = mix_bits(np.add.reduceat(instant_hashes, record_starts))
    yield WHOLE_RECORD, Ngrams(record_hashes, instant_subjects[record_starts])


def ngrams_of(events: pl.DataFrame, code_stats: pl.DataFrame) -> Iterator[tuple[str, Ngrams]]:
    """Yield each family's name and n-grams for a batch of whole, sorted subjects."""
    table = _canonical_events(events, code_stats)
    subject = table["subject"].to_numpy()
    code = table["code"].to_numpy()
    value = table["value"].to_numpy()
    exact = mix_bits(code * _MULTIPLIER + value)
    coarse = mix_bits(code + table["quartile"].to_numpy().astype(np.uint64))

    # A panel counts as one code, or two people who had the same rare order would seem to share many rare events.
    panel = table["panel"].to_numpy()
    yield EVENT_SET, Ngrams(mix_bits(panel * _MULTIPLIER + value), subject)
    yield CODE_SET, Ngrams(mix_bits(panel), subject)

    yield VALUE_PAIRS, _hash_windows(exact, subject, 2)
    yield CODE_TRIPLES, _hash_windows(code, subject, 3)
    yield CODES_AND_QUARTILES, _hash_windows(coarse, subject, 8)
    yield QUARTILE_PAIRS, _hash_windows(coarse, subject, 2)

    has_value = table["has_value"].to_numpy()
    yield from _measurement_ngrams(exact[has_value], code[has_value], subject[has_value])
    yield from _timed_ngrams(table, exact)

"""Build a tokenizer from summaries, with no look at any record."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import SCHEMA
from synthehr.cohort.strata import pool_ages
from synthehr.conventions import DAY, MIN_PEOPLE, MINUTE, POOLED_AGE
from synthehr.errors import InputError
from synthehr.timeline.bins import Bins, fit_bins
from synthehr.timeline.clock import MAX_CLOCK, PERIODS
from synthehr.timeline.fit import GAP_BINS, VALUE_BINS
from synthehr.timeline.records import matches
from synthehr.timeline.summary.summarise import DISCHARGED_AGAIN, EVERYONE, GAP, Summary, arrange
from synthehr.timeline.summary.values import CELLS_AN_OCTAVE, Distribution
from synthehr.timeline.tokenizer import DEATH, Entry, StayRules, Tokenizer
from synthehr.timeline.vocab_arrays import AGE_BANDS, MAX_STAYS

_DRAWS = (2_000, 40_000)  # made-up values that a series' bins are fitted to: the fewest and the most
_STEP_SHARE = 0.9
_CONSPICUOUS = 4  # a fact is taken never to hold if it is missing where this many times the floor was expected
_LARGEST = 3e38  # about the largest float32
_RANGES = {"age": (0, POOLED_AGE), "clock": (0, DAY // MINUTE - 1), GAP: (1, MAX_CLOCK)}

Facts = Counter[tuple[str, str, int]]


def _precision(parts: Sequence[Distribution], values: np.ndarray) -> float:
    """Return the coarsest step that most values keep to, or else one that gives three significant digits."""
    steps = sorted((step for part in parts for step in part.steps), reverse=True)
    if not steps:
        return float(10 ** (np.floor(np.log10(np.median(np.abs(values)) + 1e-30)) - 2))
    running = np.cumsum([count for _, count in steps])
    return steps[int(np.searchsorted(running, _STEP_SHARE * running[-1]))][0]


def _narrowed(level: np.ndarray, low: np.ndarray, high: np.ndarray, count: np.ndarray) -> None:
    """Keep coarse cells near the finer ones that they overlap: the odd pH in the cell from 4 to 16 is not 15."""
    for coarse in CELLS_AN_OCTAVE:
        finer = level < coarse
        if finer.sum() >= 3 and count[finer].sum() >= count.sum() / 4:
            least, most = low[finer].min(), high[finer].max()
            least, most = least - (most - least) / 4, most + (most - least) / 4
            near = (level == coarse) & (low < most) & (high > least)
            low[near], high[near] = low[near].clip(min=least), high[near].clip(max=most)


def _ceilings(codes: Sequence[str], profile: Profile) -> dict[str, float]:
    """Return each code's highest value. A stated age is pooled, but the cell that holds the pool reaches beyond it."""
    highest = pl.DataFrame({"code": codes, "numeric_value": _LARGEST}).cast({"numeric_value": SCHEMA["numeric_value"]})
    return dict(pool_ages(highest, profile).select("code", "numeric_value").iter_rows())


def _bins(kind: str, parts: Sequence[Distribution], ceiling: float = _LARGEST) -> Bins | None:
    """Fit bins to made-up values, spread evenly through each cell."""
    cells = np.array([cell for part in parts for cell in part.cells])
    if not len(cells):
        return None
    limits = _RANGES.get(kind, (-_LARGEST, ceiling))
    level, count, (low, high) = cells[:, 0], cells[:, 3], cells[:, 1:3].T.clip(*limits)
    if kind == "length":  # it is an exponent, so a coarse cell would reach to absurd lengths
        high = np.minimum(high, low + 3)
    _narrowed(level, low, high, count)
    draws = (count / count.sum() * np.clip(400 * len(cells), *_DRAWS)).astype(int).clip(min=2 * MIN_PEOPLE)
    cell = np.repeat(np.arange(len(cells)), draws)
    within = (np.arange(len(cell)) - (np.cumsum(draws) - draws)[cell] + 0.5) / draws[cell]
    values = low[cell] + within * (high - low)[cell]
    step = _precision(parts, values)
    if step := max(step, 1) if kind in (GAP, "clock", "length") else step:
        values = np.where((low < high)[cell], np.round(values / step) * step, values)
    values = values.clip(*limits)
    return fit_bins(values, np.arange(len(values)), GAP_BINS if kind == GAP else min(VALUE_BINS, 8 + 2 * len(cells)))


def _never(facts: Facts, floor: float, family: str, name: str, bands: int) -> tuple[int, ...]:
    own, everyone = (np.array([facts[family, key, band] for band in range(bands)]) for key in (name, EVERYONE))
    expected = own.sum() * everyone / max(everyone.sum(), 1)
    return tuple(np.flatnonzero((own == 0) & (expected >= _CONSPICUOUS * floor)).tolist())


def _stay_rules(facts: Facts, floor: float, name: str) -> StayRules:
    """Forbid an irregularity only if a small share of the people at risk would have shown it."""
    sure = facts["stay", name, 0] >= _CONSPICUOUS * floor
    return StayRules(*(not sure or facts["stay", name, detail] > 0 for detail in (1, 2, 3, 4)))


def _birth_code(summaries: Sequence[Summary]) -> str | None:
    """Return the code for birth of the largest site that names one."""
    named = [(summary.people, summary.birth) for summary in summaries if summary.birth is not None]
    return max(named)[1] if named else None


def tokenizer_from_summaries(summaries: Sequence[Summary], conditions: Sequence[str] = ()) -> Tokenizer:
    """Merge summaries that share a profile.

    A code is in the vocabulary if any of them has it, so the tokenizer can claim only the lowest of their thresholds.
    """
    if len(summaries[0].profile.stays) > MAX_STAYS:
        raise InputError(f"The profile names more than {MAX_STAYS} kinds of stay, which is the limit.")
    profile, floor = summaries[0].profile, sum(summary.floor for summary in summaries)
    min_people = min(summary.min_people for summary in summaries)
    facts: Facts = Counter()
    series: dict[tuple[str, str], list[Distribution]] = defaultdict(list)
    for summary in summaries:
        facts.update({(family, name, detail): count for family, name, detail, count in summary.facts})
        for kind, name, distribution in summary.series:
            series[kind, name].append(distribution)
    codes = sorted({code for summary in summaries for code in summary.codes})
    endings, several = ([name for family, name, _ in facts if family == own] for own in ("ending", "several"))
    # A record must be able to close at any age.
    closing = (profile.death, profile.drg, *(stay.end for stay in profile.stays.values()))
    ceilings = _ceilings([name for _, name in codes], profile)

    def filled(entry: Entry) -> Entry:
        parts = series.get((entry.kind, entry.name), [])
        bins = _bins(entry.kind, parts, ceilings.get(entry.name, _LARGEST))
        entry = replace(entry, bins=bins, may_lack_value=not parts or any(part.bare for part in parts))
        entry = replace(entry, twice=facts["twice", entry.name, 0] > 0)
        if entry.kind in ("event", "ending") and entry.name and 0 in _never(facts, floor, "death", entry.name, 2):
            entry = replace(entry, implies=(DEATH,))
        if entry.kind != "event" or any(matches(pattern, [entry.name])[0] for pattern in closing):
            return entry
        sexes, ages = (_never(facts, floor, family, entry.name, n) for family, n in (("sex", 2), ("decade", AGE_BANDS)))
        return replace(entry, never_in_sexes=sexes, never_at_ages=ages)

    tokenizer = Tokenizer(
        profile=profile,
        scheme="fitted",
        entries=[filled(entry) for entry in arrange(profile, codes, endings, list(conditions), several, min_people)],
        gaps=[_bins(GAP, series.get((GAP, str(grid)), [])) for grid in range(len(PERIODS))],
        stays={name: _stay_rules(facts, floor, name) for name in profile.stays},
        one_discharge=facts["death", EVERYONE, 0] >= _CONSPICUOUS * floor
        and not facts["stay", "hospital", DISCHARGED_AGAIN],
        min_people=min_people,
    )
    return tokenizer.with_birth(_birth_code(summaries))

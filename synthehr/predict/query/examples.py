"""Random prediction times and queries from a corpus, labelled on the fly.

Whether a time is drawn depends on its history alone. Otherwise the model would learn the rates of a selected group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from synthehr.conventions import DAY, HOUR, MINUTE
from synthehr.model.corpus import Corpus
from synthehr.timeline.tokens import concatenated_ranges
from synthehr.timeline.vocab_arrays import END, SAME_INSTANT

CODES, HORIZONS, SETS, SET_SIZE = 96, 10, 12, 12  # in one batch
_KNOTS = 16
_CANDIDATES = 6  # for each time that is kept


def code_counts(corpus: Corpus, codes: int) -> np.ndarray:
    return np.bincount(corpus.steps["code"][:: 1 + len(corpus.steps) // 10_000_000], minlength=codes)


def knots_of(corpus: Corpus) -> list[float]:
    """Space the horizons evenly in logarithm, from an hour or less to the longest record."""
    clock = corpus.steps["clock"]
    longest = max(int((clock[corpus.offsets[1:] - 1] - clock[corpus.offsets[:-1]]).max()), MINUTE)
    return np.geomspace(min(HOUR, longest / 64), longest, _KNOTS).tolist()


class Times(NamedTuple):
    firsts: np.ndarray  # the step at which each history begins
    stops: np.ndarray  # and the one after its last
    now: np.ndarray
    waits: np.ndarray  # [rows, codes] seconds until each code next comes, or inf
    remaining: np.ndarray  # seconds until the record's last event; negative if that is past


def draw_times(corpus: Corpus, appeal: np.ndarray, longest: float, count: int, rng: np.random.Generator) -> Times:
    """Draw instants in proportion to their codes' `appeal`, then a wait, and keep those in which nothing came."""
    gap, code, clock = (np.asarray(corpus.steps)[name] for name in ("gap", "code", "clock"))
    picks = rng.integers(corpus.offsets[-1], size=_CANDIDATES * count)
    owner = np.searchsorted(corpus.offsets, picks, "right") - 1
    firsts, ends, stops = corpus.offsets[owner], corpus.offsets[owner + 1], picks + 1
    moving = np.arange(len(picks))
    while len(moving := moving[gap[stops[moving]] == SAME_INSTANT]):
        stops[moving] += 1

    # People ask at an event, at any time after one, or at whole hours and days since the start.
    elapsed = clock[picks] - clock[firsts]
    at_random = np.exp(rng.uniform(np.log(MINUTE), np.log(longest), len(picks))).astype(np.int64)
    kind = rng.choice(4, len(picks), p=[0.45, 0.3, 0.05, 0.2])
    now = clock[picks] + np.choose(kind, [0, at_random, -elapsed % HOUR, -elapsed % DAY])
    weights = appeal[code[picks]] * ((gap[stops] == END) | (clock[stops] > now)) + 1e-30
    kept = rng.choice(len(picks), count, p=weights / weights.sum())
    firsts, ends, stops, now = firsts[kept], ends[kept], stops[kept], now[kept]

    later, rows = concatenated_ranges(stops, ends - stops), np.repeat(np.arange(count), ends - stops)
    waits = np.full(count * len(appeal), np.inf)
    np.minimum.at(waits, rows * len(appeal) + code[later], (clock[later] - now[rows]).astype(float))
    return Times(firsts, stops, now, waits.reshape(count, -1), clock[ends - 1] - now)


class Queries(NamedTuple):
    codes: np.ndarray
    members: np.ndarray  # [sets, size] places in `codes`, padded with -1
    horizons: np.ndarray  # seconds


@dataclass(frozen=True)
class Catalogue:
    """What may be asked."""

    codes: np.ndarray
    families: Sequence[np.ndarray]  # sets that have a name: a role, or the start of several codes
    knots: Sequence[float]

    def draw(self, rng: np.random.Generator) -> Queries:
        single = rng.permutation(self.codes)[:CODES]
        named = [self.families[n] for n in rng.permutation(len(self.families))[: SETS * 2 // 3]]
        sets = [rng.permutation(family)[:SET_SIZE] for family in named]
        sets += [rng.permutation(single)[: rng.integers(2, 6)] for _ in range(SETS - len(sets))]
        codes, members = padded([single, *sets])
        position = (np.arange(HORIZONS) + rng.random(HORIZONS)) / HORIZONS
        shortest = self.knots[0] / 2
        return Queries(codes, members[1:, :SET_SIZE], shortest * (self.knots[-1] / shortest) ** position)


def padded(sets: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes that the sets use, and each set as places among them."""
    codes, sizes = np.unique(np.concatenate(sets)), np.array([len(own) for own in sets])
    members = np.full((len(sets), sizes.max()), -1)
    members[np.arange(sizes.max()) < sizes[:, None]] = np.searchsorted(codes, np.concatenate(sets))
    return codes, members


def label(times: Times, queries: Queries, stay_ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each code, then each set, occurs by each horizon, then each end of stay; and whether the record
    ends before that horizon. The shapes are [rows, queries, horizons + stays] and [rows, 1, horizons]."""
    waits = times.waits[:, queries.codes]
    unions = np.where(queries.members >= 0, waits[:, queries.members], np.inf).min(-1)
    stays = [times.waits[:, ends].min(1, initial=np.finfo(float).max) for ends in stay_ends]
    limits = np.column_stack([np.broadcast_to(queries.horizons, (len(waits), len(queries.horizons))), *stays])
    return np.hstack([waits, unions])[..., None] <= limits[:, None], times.remaining[:, None, None] < queries.horizons

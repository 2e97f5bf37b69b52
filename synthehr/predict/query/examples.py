"""Draw training examples for the query model: random prediction times and queries from a corpus, with their labels.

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

# The queries of one batch, which are put to all of its histories.
_SINGLE_CODES = 96
_HORIZONS = 10
_SETS = 12
_FAMILY_SETS = 8  # of those sets; the others are a few unrelated codes
_MAX_SET_SIZE = 12

_KNOTS = 16
_CANDIDATES_PER_TIME = 6  # more candidates follow the codes' weights more closely, and take longer
# The shares of prediction times that lie at an event, at any time after one, at the next whole hour since the record
# began, and at the next whole day.
_DELAY_SHARES = [0.45, 0.3, 0.05, 0.2]


def choose_knots(corpus: Corpus) -> list[float]:
    """Return the hazard's knots in seconds: evenly spaced in logarithm, from an hour or less to the longest record."""
    clock = corpus.steps["clock"]
    durations = clock[corpus.offsets[1:] - 1] - clock[corpus.offsets[:-1]]
    longest = max(int(durations.max()), MINUTE)
    return np.geomspace(min(HOUR, longest / 64), longest, _KNOTS).tolist()


class FutureSteps(NamedTuple):
    """[steps] each: all the steps that follow some prediction times in their records."""

    time: np.ndarray  # the number of the prediction time
    code: np.ndarray
    seconds: np.ndarray  # after it


class SampledTimes(NamedTuple):
    """Prediction times in a corpus, with what came after each."""

    firsts: np.ndarray  # the corpus's step at which each history begins
    stops: np.ndarray  # and the one after its last
    now: np.ndarray  # the prediction time, in seconds on the history's clock
    future: FutureSteps
    until_record_end: np.ndarray  # seconds until the record's last event; negative if that is past

    def until_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return [times, codes]: the seconds until each of these ascending `codes` next comes, or inf."""
        future = self.future
        is_asked = np.isin(future.code, codes)
        until_code = np.full((len(self.now), len(codes)), np.inf)
        column = np.searchsorted(codes, future.code[is_asked])
        np.minimum.at(until_code, (future.time[is_asked], column), future.seconds[is_asked])
        return until_code


def _after_instant(gaps: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return, for each of these steps of a corpus, the first later step that is not part of the same instant."""
    stops = steps + 1
    unfinished = np.flatnonzero(gaps[stops] == SAME_INSTANT)
    while len(unfinished):
        stops[unfinished] += 1
        unfinished = unfinished[gaps[stops[unfinished]] == SAME_INSTANT]
    return stops


def _draw_delays(elapsed: np.ndarray, longest: float, rng: np.random.Generator) -> np.ndarray:
    """Draw the seconds from an event to a prediction time. `elapsed` is each event's time since its record began."""
    log_uniform = np.exp(rng.uniform(np.log(MINUTE), np.log(longest), len(elapsed))).astype(np.int64)
    to_whole_hour = -elapsed % HOUR
    to_whole_day = -elapsed % DAY
    kind = rng.choice(len(_DELAY_SHARES), len(elapsed), p=_DELAY_SHARES)
    return np.choose(kind, [0, log_uniform, to_whole_hour, to_whole_day])


def _future_steps(steps: np.ndarray, stops: np.ndarray, record_ends: np.ndarray, now: np.ndarray) -> FutureSteps:
    """Collect each record's steps from `stops` on, with their seconds after `now`."""
    index = concatenated_ranges(stops, record_ends - stops)
    time = np.repeat(np.arange(len(now)), record_ends - stops)
    return FutureSteps(time, steps["code"][index], (steps["clock"][index] - now[time]).astype(float))


def draw_times(
    corpus: Corpus, code_weights: np.ndarray, longest: float, count: int, rng: np.random.Generator
) -> SampledTimes:
    """Draw `count` prediction times, each some delay of up to `longest` seconds after a random event.

    Candidate events are drawn evenly from the corpus, and then resampled in proportion to their codes' weights. A
    candidate is dropped if a later event comes during its delay.
    """
    steps = np.asarray(corpus.steps)
    clock = steps["clock"]
    candidates = rng.integers(corpus.offsets[-1], size=_CANDIDATES_PER_TIME * count)
    record = np.searchsorted(corpus.offsets, candidates, "right") - 1
    firsts = corpus.offsets[record]
    stops = _after_instant(steps["gap"], candidates)
    now = clock[candidates] + _draw_delays(clock[candidates] - clock[firsts], longest, rng)

    nothing_came = (steps["gap"][stops] == END) | (clock[stops] > now)
    weights = code_weights[steps["code"][candidates]] * nothing_came + 1e-30  # so that the sum is never 0
    kept = rng.choice(len(candidates), count, p=weights / weights.sum())

    record_ends = corpus.offsets[record[kept] + 1]
    return SampledTimes(
        firsts=firsts[kept],
        stops=stops[kept],
        now=now[kept],
        future=_future_steps(steps, stops[kept], record_ends, now[kept]),
        until_record_end=clock[record_ends - 1] - now[kept],
    )


class Queries(NamedTuple):
    """Single codes and sets of those codes, each to be asked about at every horizon."""

    codes: np.ndarray
    members: np.ndarray  # [sets, size] indices into `codes`, padded with -1
    horizons: np.ndarray  # seconds


def index_sets(sets: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct codes of some sets, and [sets, size]: each set as indices into those, padded with -1."""
    all_members = np.concatenate(sets)
    codes = np.unique(all_members)
    sizes = np.array([len(code_set) for code_set in sets])
    members = np.full((len(sets), sizes.max()), -1)
    members[np.arange(sizes.max()) < sizes[:, None]] = np.searchsorted(codes, all_members)
    return codes, members


@dataclass(frozen=True)
class QuerySampler:
    """The distribution of the queries that the model is trained on."""

    codes: np.ndarray  # that may be asked about
    chances: np.ndarray  # [codes] with which each is drawn; they add up to 1
    families: Sequence[np.ndarray]  # sets of codes that share a role or a prefix
    knots: Sequence[float]

    def draw(self, rng: np.random.Generator) -> Queries:
        """Draw one batch's queries: single codes, subsets of families, a few sets of unrelated codes, and horizons."""
        single_codes = rng.choice(self.codes, min(_SINGLE_CODES, len(self.codes)), replace=False, p=self.chances)
        families = [self.families[index] for index in rng.permutation(len(self.families))[:_FAMILY_SETS]]
        sets = [rng.permutation(family)[:_MAX_SET_SIZE] for family in families]
        sets += [rng.permutation(single_codes)[: rng.integers(2, 6)] for _ in range(_SETS - len(sets))]
        codes, members = index_sets([single_codes, *sets])

        # A stratified log-uniform sample: one horizon from each equal part of the range.
        fractions = (np.arange(_HORIZONS) + rng.random(_HORIZONS)) / _HORIZONS
        shortest = self.knots[0] / 2
        horizons = shortest * (self.knots[-1] / shortest) ** fractions
        return Queries(codes, members[1:, :_MAX_SET_SIZE], horizons)


class QueryLabels(NamedTuple):
    """The true answers to `Queries` at `SampledTimes`."""

    occurs: np.ndarray  # [times, codes + sets, horizons + stays] one of the query's codes comes by then
    record_ends: np.ndarray  # [times, 1, horizons] the record ends before the horizon


def label_queries(times: SampledTimes, queries: Queries, stay_ends: np.ndarray) -> QueryLabels:
    """Answer each query at each time from the record. `stay_ends` is [stays, codes]: the codes that end each kind."""
    until_code = times.until_codes(queries.codes)
    until_set = np.where(queries.members >= 0, until_code[:, queries.members], np.inf).min(-1)
    until_query = np.hstack([until_code, until_set])

    # Where no stay ends, the limit is finite but huge: any later event counts, and a code that never comes does not.
    until_stay_ends = [
        times.until_codes(np.flatnonzero(codes)).min(1, initial=np.finfo(float).max) for codes in stay_ends
    ]
    horizons = np.broadcast_to(queries.horizons, (len(until_code), len(queries.horizons)))
    limits = np.column_stack([horizons, *until_stay_ends])
    return QueryLabels(
        occurs=until_query[..., None] <= limits[:, None],
        record_ends=times.until_record_end[:, None, None] < queries.horizons,
    )

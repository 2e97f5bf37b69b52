"""Measure the moments that calibration matches: which codes each outcome's records have, how often, at what values.

Each timeline gives one sparse row of statistics. The row has a block of columns for every outcome, laid out by
`MomentLayout`, and only the block of the timeline's own outcome is filled. A moment is a ratio of two column sums.

The rare codes of one cluster count as one code here, so the columns are few however large the vocabulary is.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from synthehr.cohort.read import BATCH_EVENTS
from synthehr.conventions import MIN_PEOPLE
from synthehr.model.corpus import Corpus
from synthehr.timeline.tokens import Timelines
from synthehr.timeline.vocab_arrays import BIASES_PER_CODE, END, NO_BIN, SAME_INSTANT, VocabArrays

_MAX_RECORDS = 50_000  # measured of a corpus. More would give exacter moments, and take time from the rounds.

# A sample takes as long as its longest timeline, so long ones are measured neither in the data nor in samples.
_MAX_LENGTH = 1_000  # steps
_MAX_LENGTH_OVER_TYPICAL = 1.3  # the limit where most records are long

# A moment needs max(_MIN_PEOPLE_PER_MOMENT, _PEOPLE_PRODUCT / N) people in a cohort of N. Lower values would match
# rarer codes, and help membership attacks.
_MIN_PEOPLE_PER_MOMENT = 100
_PEOPLE_PRODUCT = 1e6


@dataclass(frozen=True)
class MomentLayout:
    """The column of each statistic within one outcome's block.

    The first five fields have a column for each cluster, in the order of the biases in `Generator.code_calibration`.
    """

    has_code: np.ndarray  # 1 if the record has the code
    later_events: np.ndarray  # the number of its events after the first
    first_score: np.ndarray  # the quantile score of its first value
    mean_score: np.ndarray  # the mean quantile score of its values
    instant_continues: np.ndarray  # the number of its events that another follows in the same instant
    gap: np.ndarray  # for each gap, the number of events that come after it
    records: int  # always 1, so the sum counts records
    steps: int  # the record's number of steps

    @classmethod
    def of(cls, vocab: VocabArrays) -> "MomentLayout":
        """Number the columns for a vocabulary: five blocks of clusters, then the gaps, then the two totals."""
        first_gap = BIASES_PER_CODE * vocab.clusters.count
        has_code, later_events, first_score, mean_score, continues = np.arange(first_gap).reshape(BIASES_PER_CODE, -1)
        gap = first_gap + np.arange(vocab.gaps)
        records = first_gap + vocab.gaps
        return cls(has_code, later_events, first_score, mean_score, continues, gap, records, steps=records + 1)

    def __len__(self) -> int:
        return self.steps + 1

    def records_behind(self, sums: np.ndarray) -> np.ndarray:
        """Given [..., columns] sums, return how many records each one is taken over: all, or those with its code."""
        records = sums[..., [self.records] * len(self)]
        for columns in (self.first_score, self.mean_score, self.instant_continues):
            records[..., columns] = sums[..., self.has_code]
        return records

    def denominators(self, sums: np.ndarray) -> np.ndarray:
        """Given [..., columns] sums, return what each one is divided by to make a moment.

        `has_code` is taken per record, the scores per record with the code, `instant_continues` per event of the
        code, and the rest per step.
        """
        with_code = sums[..., self.has_code]
        denominators = sums[..., [self.steps] * len(self)]
        denominators[..., self.has_code] = sums[..., [self.records]]
        denominators[..., self.first_score] = with_code
        denominators[..., self.mean_score] = with_code
        denominators[..., self.instant_continues] = with_code + sums[..., self.later_events]
        return denominators


@dataclass(frozen=True)
class TargetMoments:
    """The data's side of calibration. A DP training stores these fields under their names."""

    sums: np.ndarray  # [outcomes, columns] the statistics, summed over records
    usable: np.ndarray  # [outcomes, columns] false where too few people contribute to a sum
    longest: float  # only records whose header gives at most this length are counted
    noise: np.ndarray  # [columns] the standard deviation of the DP noise in the sums; zero without DP


def max_measured_length(typical_length: float) -> float:
    """Return the header length, in steps, above which a record is left out of the moments."""
    return max(_MAX_LENGTH, _MAX_LENGTH_OVER_TYPICAL * typical_length)


def min_people_per_moment(people: int) -> float:
    """Return how many people must contribute to a moment before it is matched, in a training set of `people`.

    Every matched moment helps to tell who was trained on, and the more so the smaller the cohort.
    """
    return max(_MIN_PEOPLE_PER_MOMENT, _PEOPLE_PRODUCT / people)


def _event_table(timelines: Timelines, vocab: VocabArrays[np.ndarray]) -> pl.DataFrame:
    """Return a row for each clinical event, with its value's quantile score (NaN if it has no value)."""
    steps = timelines.steps
    score = np.where(steps["bin"] == NO_BIN, np.nan, vocab.bin_middle[steps["bin"]])
    cluster = vocab.clusters.of_code[steps["code"]]
    table = pl.DataFrame({"timeline": timelines.owners, "code": cluster, "gap": steps["gap"], "score": score})
    table = table.with_columns(instant_continues=pl.col("gap").shift(-1) == SAME_INSTANT)
    return table.filter(steps["code"] >= vocab.first_event)


def _statistics_by_timeline(timelines: Timelines, vocab: VocabArrays[np.ndarray]) -> sparse.csr_array:
    """Return [timelines, outcomes * columns]: each timeline's statistics, in the block of its outcome."""
    layout = MomentLayout.of(vocab)
    events = _event_table(timelines, vocab)
    scores = pl.col("score").drop_nans()
    by_code = events.group_by("timeline", "code").agg(
        later_events=pl.len() - 1,
        first_score=scores.first(),
        mean_score=scores.mean(),
        instant_continues=pl.col("instant_continues").sum(),
    )
    timeline, code, later_events, first_score, mean_score, instant_continues = by_code.fill_null(0).to_numpy().T
    code = code.astype(int)
    by_gap = events.filter(pl.col("gap") != END).group_by("timeline", "gap").len()
    gap_timeline, gap, gap_count = by_gap.to_numpy().T

    count = len(timelines)
    entries = [  # rows, columns within a block, values
        (timeline, layout.has_code[code], np.ones(len(code))),
        (timeline, layout.later_events[code], later_events),
        (timeline, layout.first_score[code], first_score),
        (timeline, layout.mean_score[code], mean_score),
        (timeline, layout.instant_continues[code], instant_continues),
        (gap_timeline, layout.gap[gap], gap_count),
        (np.arange(count), np.full(count, layout.records), np.ones(count)),
        (np.arange(count), np.full(count, layout.steps), timelines.records["steps"]),
    ]
    rows, columns, values = (np.concatenate(parts) for parts in zip(*entries, strict=True))
    rows = rows.astype(int)
    columns += timelines.outcomes(vocab)[rows] * len(layout)
    return sparse.csr_array((values, (rows, columns)), (count, vocab.outcomes * len(layout)))


def statistics_by_person(
    timelines: Timelines, person: np.ndarray, vocab: VocabArrays[np.ndarray], max_length: float
) -> sparse.csr_array:
    """Return [people, outcomes * columns]: the statistics of each person's timelines, added up.

    `person` has an id for each timeline. Timelines whose header gives a length over `max_length` are left out.
    """
    measured = np.flatnonzero(timelines.records["length"] <= max_length)
    if not len(measured):
        return sparse.csr_array((1, vocab.outcomes * len(MomentLayout.of(vocab))))
    batch_number = np.cumsum(timelines.records["steps"][measured]) // BATCH_EVENTS
    batches = np.split(measured, np.flatnonzero(np.diff(batch_number)) + 1)
    by_timeline = sparse.vstack([_statistics_by_timeline(timelines[batch], vocab) for batch in batches])

    _, person_row = np.unique(person[measured], return_inverse=True)
    person_has_timeline = sparse.csr_array((np.ones(len(measured)), (person_row, np.arange(len(measured)))))
    return person_has_timeline @ by_timeline


def _statistics_of_subsample(
    corpus: Corpus, person: np.ndarray, vocab: VocabArrays[np.ndarray], max_length: float
) -> sparse.csr_array:
    """Return `statistics_by_person` for a fixed random choice of at most _MAX_RECORDS of the corpus's timelines."""
    left_out = np.random.default_rng(0).permutation(len(corpus))[_MAX_RECORDS:]
    records = corpus.records.copy()
    records["length"][left_out] = np.inf  # too long to be measured; this spares a copy of the steps
    return statistics_by_person(Timelines(corpus.steps, records), person, vocab, max_length)


def measure_moments(
    train: Corpus,
    person: np.ndarray,
    vocab: VocabArrays[np.ndarray],
    mixed: Corpus | None = None,
    min_people: int = MIN_PEOPLE,
) -> TargetMoments:
    """Measure the moments of `mixed` (real and synthetic patients together) or else of `train`, without noise.

    Whether a moment is usable depends on the real people in `train` alone.
    """
    max_length = max_measured_length(float(np.median(train.records["length"])))
    real = _statistics_of_subsample(train, person, vocab, max_length)
    measured = _statistics_of_subsample(mixed, np.arange(len(mixed)), vocab, max_length) if mixed else real
    sums = measured.sum(0).reshape(vocab.outcomes, -1)

    contributors = (real != 0).sum(0).reshape(sums.shape)
    needed = max(min_people, min_people_per_moment(len(np.unique(person))))
    return TargetMoments(sums, usable=contributors >= needed, longest=max_length, noise=np.zeros(sums.shape[1]))

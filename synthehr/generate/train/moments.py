"""What each outcome's records are like on average: which codes they have, how often, and at what level."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from synthehr.cohort.read import BATCH_EVENTS
from synthehr.conventions import MIN_PEOPLE
from synthehr.model.corpus import Corpus
from synthehr.timeline.tokens import Timelines
from synthehr.timeline.vocab_arrays import BIASES_PER_CODE, END, NO_BIN, SAME_INSTANT, VocabArrays

_MOST_RECORDS = 50_000
_LONGEST = 1_000  # steps. A sample takes as long as its longest timeline, so longer ones are measured on neither side.


@dataclass(frozen=True)
class MomentLayout:
    """Where an outcome's amounts stand. The first five have one for each code, in the order of `Generator.tilt`."""

    has: np.ndarray  # 1 for a record with the code
    again: np.ndarray  # its later events
    first: np.ndarray  # the level of its first value
    level: np.ndarray  # the mean level of its values
    goes_on: np.ndarray  # its events that another follows in the same instant
    gap: np.ndarray  # steps after each gap
    records: int
    steps: int

    @classmethod
    def of(cls, lexicon: VocabArrays) -> "MomentLayout":
        gap = BIASES_PER_CODE * lexicon.codes + np.arange(lexicon.gaps)
        has, again, first, level, goes_on = np.arange(gap[0]).reshape(BIASES_PER_CODE, -1)
        return cls(has, again, first, level, goes_on, gap, int(gap[-1]) + 1, int(gap[-1]) + 2)

    def __len__(self) -> int:
        return self.steps + 1

    def bases(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what each sum is divided by to make a mean, and the records behind that."""
        bases, records = (sums[..., [column] * len(self)] for column in (self.steps, self.records))
        for part in (self.first, self.level, self.goes_on):
            bases[..., part] = records[..., part] = sums[..., self.has]
        bases[..., self.has] = records[..., self.has]
        bases[..., self.goes_on] += sums[..., self.again]
        return bases, records


@dataclass(frozen=True)
class TargetMoments:
    sums: np.ndarray  # [outcomes, columns]
    usable: np.ndarray  # [outcomes, columns] false where too few people stand behind a sum
    longest: float  # only records whose header gives at most this length count
    noise: np.ndarray  # [columns] the standard deviation of what was added to the sums


def longest_measured(typical: float) -> float:
    return max(_LONGEST, 1.3 * typical)


def fewest_people(people: int) -> float:
    """Return how many must stand behind a mean. Each one that is matched helps to tell who was trained on, and the
    more so the smaller the cohort."""
    return max(100, 1e6 / people)


def _amounts(timelines: Timelines, lexicon: VocabArrays[np.ndarray]) -> sparse.csr_array:
    """Return [timelines, outcomes * columns]."""
    at, steps, count = MomentLayout.of(lexicon), timelines.steps, len(timelines)
    level = np.where(steps["bin"] == NO_BIN, np.nan, lexicon.bin_middle[steps["bin"]])
    table = pl.DataFrame({"owner": timelines.owners, "code": steps["code"], "gap": steps["gap"], "level": level})
    table = table.with_columns(goes_on=pl.col("gap").shift(-1) == SAME_INSTANT)
    events, values = table.filter(pl.col("code") >= lexicon.first_event), pl.col("level").drop_nans()
    held = events.group_by("owner", "code").agg(
        again=pl.len() - 1, first=values.first(), level=values.mean(), goes_on=pl.col("goes_on").sum()
    )
    owner, code, *amounts = held.fill_null(0).to_numpy().T
    gap_owner, gap, gaps = events.filter(pl.col("gap") != END).group_by("owner", "gap").len().to_numpy().T
    everyone, code = np.arange(count), code.astype(int)
    rows = np.concatenate([np.tile(owner, BIASES_PER_CODE), gap_owner, everyone, everyone]).astype(int)
    by_code = np.arange(BIASES_PER_CODE)[:, None] * lexicon.codes + code
    columns = np.concatenate([*by_code, at.gap[gap], np.repeat([at.records, at.steps], count)])
    data = np.concatenate([np.ones(len(code)), *amounts, gaps, np.ones(count), timelines.records["steps"]])
    columns += timelines.outcomes(lexicon)[rows] * len(at)
    return sparse.csr_array((data, (rows, columns)), (count, lexicon.outcomes * len(at)))


def amounts_of(
    timelines: Timelines, person: np.ndarray, lexicon: VocabArrays[np.ndarray], longest: float
) -> sparse.csr_array:
    """Return [people, outcomes * columns]."""
    chosen = np.flatnonzero(timelines.records["length"] <= longest)
    if not len(chosen):
        return sparse.csr_array((1, lexicon.outcomes * len(MomentLayout.of(lexicon))))
    batch = np.cumsum(timelines.records["steps"][chosen]) // BATCH_EVENTS
    parts = np.split(chosen, np.flatnonzero(np.diff(batch)) + 1)
    _, number = np.unique(person[chosen], return_inverse=True)
    whose = sparse.csr_array((np.ones(len(chosen)), (number, np.arange(len(chosen)))))
    return whose @ sparse.vstack([_amounts(timelines[part], lexicon) for part in parts])


def moments_of(
    train: Corpus,
    person: np.ndarray,
    lexicon: VocabArrays[np.ndarray],
    mixed: Corpus | None = None,
    min_people: int = MIN_PEOPLE,
) -> TargetMoments:
    """Measure `mixed`, or else `train`, exactly. Rule out what too few of the people in `train` stand behind."""
    longest = longest_measured(float(np.median(train.records["length"])))

    def measured(corpus: Corpus, person: np.ndarray) -> sparse.csr_array:
        records = corpus.records.copy()
        records["length"][np.random.default_rng(0).permutation(len(corpus))[_MOST_RECORDS:]] = np.inf
        return amounts_of(Timelines(corpus.steps, records), person, lexicon, longest)

    own = measured(train, person)
    sums = (measured(mixed, np.arange(len(mixed))) if mixed else own).sum(0).reshape(lexicon.outcomes, -1)
    usable = (own != 0).sum(0).reshape(sums.shape) >= max(min_people, fewest_people(len(np.unique(person))))
    return TargetMoments(sums, usable, longest, np.zeros(sums.shape[1]))

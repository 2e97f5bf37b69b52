"""What a classifier reads: a history's timeline, pooled into one summary and a short sequence of spans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from scipy import sparse
from torch import Tensor

from synthehr.cohort.histories import history_batches
from synthehr.cohort.read import Cohort
from synthehr.conventions import HOUR, MIN_PEOPLE
from synthehr.generate.prepare.real_data import batches_without_codes
from synthehr.predict.labels import task_labels
from synthehr.predict.task import Task
from synthehr.progress import track
from synthehr.stats.bootstrap import has_enough_of_each_label
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer
from synthehr.timeline.tokens import Timelines, sort_into_series, take_rows
from synthehr.timeline.vocab_arrays import NO_BIN, NO_CONTROL, VocabArrays

SPANS = 8
_USUAL_SIZE = 0.7  # of a level, so that an ordinary value weighs about as much as a missing one


class FeatureLayout(NamedTuple):
    """The summary holds two numbers for each code and four for each valued one; a span, one of each and its time."""

    codes: int
    valued: np.ndarray  # the codes that have values, ascending

    @classmethod
    def of(cls, lexicon: VocabArrays) -> "FeatureLayout":
        return cls(lexicon.codes, np.flatnonzero(lexicon.valued))

    @property
    def summary(self) -> int:
        return 2 * self.codes + 4 * len(self.valued)

    @property
    def span(self) -> int:
        return self.codes + len(self.valued) + 1

    @property
    def total(self) -> int:
        return self.summary + SPANS * self.span


def pool_timelines(timelines: Timelines, lexicon: VocabArrays[np.ndarray]) -> sparse.csr_array:
    """Return [timelines, Columns.total], without hindsight. Spans hold equal shares of a timeline's steps."""
    columns, code = FeatureLayout.of(lexicon), timelines.steps["code"]
    known = np.flatnonzero((code > NO_CONTROL) & ~lexicon.is_control(code))
    steps, owner = take_rows(timelines.steps, known), timelines.owners[known]
    sizes = np.bincount(owner, minlength=len(timelines))
    ends = np.cumsum(sizes)
    span = (np.arange(len(owner)) - (ends - sizes)[owner]) * SPANS // sizes[owner]
    cells: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # rows, columns, numbers

    closes = np.flatnonzero(np.diff(owner * SPANS + span, append=-1))
    hours_ago = (steps["clock"][ends[owner[closes]] - 1] - steps["clock"][closes]) / HOUR
    cells.append((owner[closes], columns.summary + (span[closes] + 1) * columns.span - 1, np.log1p(hours_ago) / 4))

    def runs(among: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Line these steps up by code. Also return where a timeline's run of a code opens, and a span's run."""
        order, opens = sort_into_series(owner[among], steps["code"][among])
        rows = among[order]
        return rows, np.flatnonzero(opens), np.flatnonzero(opens | (np.diff(span[rows], prepend=-1) != 0))

    rows, whole, parts = runs(np.arange(len(owner)))
    at, counts = rows[whole], np.diff(whole, append=len(rows))
    for index, number in enumerate((np.ones(len(at)), np.log1p(counts) / 2)):
        cells.append((owner[at], index * columns.codes + steps["code"][at], number))
    at, counts = rows[parts], np.diff(parts, append=len(rows))
    cells.append((owner[at], columns.summary + span[at] * columns.span + steps["code"][at], np.log1p(counts) / 2))

    rows, whole, parts = runs(np.flatnonzero(steps["bin"] != NO_BIN))
    level, slot = lexicon.bin_middle[steps["bin"][rows]], np.searchsorted(columns.valued, steps["code"][rows])
    counts = np.diff(whole, append=len(rows))
    mean, last = np.add.reduceat(level, whole) / counts, level[whole + counts - 1]
    spread = (np.maximum.reduceat(level, whole) - np.minimum.reduceat(level, whole)) / 2
    middle, trend = (last + mean) / 2, (last - mean) / 2  # these two overlap less, so clipping wastes less on them
    for index, number in enumerate((middle, trend, np.abs(middle) - _USUAL_SIZE, spread)):
        cells.append((owner[rows[whole]], 2 * columns.codes + index * len(columns.valued) + slot[whole], number))
    at, mean = rows[parts], np.add.reduceat(level, parts) / np.diff(parts, append=len(rows))
    cells.append((owner[at], columns.summary + span[at] * columns.span + columns.codes + slot[parts], mean))

    row, column, number = map(np.concatenate, zip(*cells, strict=True))
    place = row.astype(np.int32), column.astype(np.int32)
    return sparse.csr_array((number.astype(np.float32), place), shape=(len(timelines), columns.total))


@dataclass(frozen=True)
class OutcomeExamples:
    """One row for each prediction time."""

    table: pl.DataFrame  # subject_id, prediction_time, boolean_value, person, split
    features: sparse.csr_array

    def __len__(self) -> int:
        return self.table.height

    @property
    def labels(self) -> np.ndarray:
        return self.table["boolean_value"].to_numpy()

    @property
    def people(self) -> np.ndarray:
        return self.table["person"].to_numpy()

    def where(self, condition: pl.Expr) -> "OutcomeExamples":
        rows = self.table.select(pl.arg_where(condition)).to_series().to_numpy()
        return OutcomeExamples(self.table[rows], self.features[rows])

    def split(self, name: str) -> "OutcomeExamples":
        return self.where(pl.col("split") == name)

    def inputs(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.features[rows].toarray())

    def without_rare_features(self) -> "OutcomeExamples":
        """Blank each column that only a few people have, since an update would show it."""
        _, person = np.unique(self.people, return_inverse=True)
        owns = sparse.csr_array((np.ones(len(self), np.float32), (person, np.arange(len(self)))))
        common = ((owns @ abs(self.features)) > 0).sum(0) >= MIN_PEOPLE
        return OutcomeExamples(self.table, self.features @ sparse.diags_array(common.astype(np.float32)))

    def has_both_answers(self) -> bool:
        return has_enough_of_each_label(self.labels, self.people)


def build_examples(
    cohort: Cohort, tokenizer: Tokenizer, task: Task, exclude_code: Sequence[str] = (), unanswered: bool = False
) -> OutcomeExamples:
    """Encode the history at each of the task's prediction times. `unanswered` keeps those with no true answer yet."""
    lexicon, profile, tables = vocab_arrays_of(tokenizer), tokenizer.profile, []
    features = [sparse.csr_array((0, FeatureLayout.of(lexicon).total), dtype=np.float32)]
    done = 0
    with track("Encoding the histories", cohort.events) as update:
        for events in batches_without_codes(cohort, list(exclude_code)):
            labels = task_labels(events, task, profile).select("subject_id", "prediction_time", "boolean_value")
            tables.append(labels.clear())
            for at, known in history_batches(events, labels if unanswered else labels.drop_nulls(), profile):
                if known.height:
                    timelines = encode(known, tokenizer)
                    tables.append(at[timelines.records["id"]])
                    features.append(pool_timelines(timelines, lexicon))
            update(done := done + events.height)
    subjects = cohort.subjects.select("subject_id", "person", "split")
    return OutcomeExamples(
        pl.concat(tables).join(subjects, on="subject_id", maintain_order="left"), sparse.vstack(features)
    )

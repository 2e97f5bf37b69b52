"""The labelled examples that an outcome classifier learns from: one for each of a task's prediction times."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch
from scipy import sparse
from torch import Tensor

from synthehr.cohort.histories import history_batches
from synthehr.cohort.read import Cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.federate.outcome.features import FeatureLayout, pool_timelines
from synthehr.generate.prepare.real_data import batches_without_codes
from synthehr.predict.labels import task_labels
from synthehr.predict.task import Task
from synthehr.progress import track
from synthehr.stats.bootstrap import has_enough_of_each_label
from synthehr.timeline.encode import encode
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer


@dataclass(frozen=True)
class OutcomeExamples:
    """Labels and features, with one row for each prediction time. A person may have several rows."""

    table: pl.DataFrame  # subject_id, prediction_time, boolean_value, person, split
    features: sparse.csr_array  # [rows, FeatureLayout.width]

    def __len__(self) -> int:
        return self.table.height

    @property
    def labels(self) -> np.ndarray:
        return self.table["boolean_value"].to_numpy()

    @property
    def people(self) -> np.ndarray:
        """The person whom each row is about."""
        return self.table["person"].to_numpy()

    def count_people(self) -> int:
        return len(np.unique(self.people))

    def where(self, condition: pl.Expr) -> "OutcomeExamples":
        """Return the rows that meet a condition on `table`."""
        rows = self.table.select(pl.arg_where(condition)).to_series().to_numpy()
        return OutcomeExamples(self.table[rows], self.features[rows])

    def split(self, name: str) -> "OutcomeExamples":
        return self.where(pl.col("split") == name)

    def dense_features(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.features[rows].toarray())

    def without_rare_features(self) -> "OutcomeExamples":
        """Zero each column that is non-zero for fewer than MIN_PEOPLE people, since a model update would reveal it."""
        _, person_of_row = np.unique(self.people, return_inverse=True)
        ones = np.ones(len(self), np.float32)
        rows_of_person = sparse.csr_array((ones, (person_of_row, np.arange(len(self)))))  # [people, rows]
        person_has_feature = (rows_of_person @ abs(self.features)) > 0  # [people, columns]
        is_common = person_has_feature.sum(0) >= MIN_PEOPLE
        return OutcomeExamples(self.table, self.features @ sparse.diags_array(is_common.astype(np.float32)))

    def is_scorable(self) -> bool:
        """Say whether enough people have each label for a score on these examples to be published."""
        return has_enough_of_each_label(self.labels, self.people)


def build_examples(
    cohort: Cohort, tokenizer: Tokenizer, task: Task, exclude_code: Sequence[str] = (), keep_unlabelled: bool = False
) -> OutcomeExamples:
    """Label each of the task's prediction times, and pool the history up to that time into features.

    `keep_unlabelled` also keeps the times whose outcome is not known yet, with a null label.
    """
    vocab = vocab_arrays_of(tokenizer)
    profile = tokenizer.profile
    # Both lists get an empty part, so that a cohort with no example still gives the right columns.
    label_parts = []
    feature_parts = [sparse.csr_array((0, FeatureLayout.from_vocab(vocab).width), dtype=np.float32)]
    events_done = 0
    with track("Encoding the histories", cohort.events) as report_progress:
        for events in batches_without_codes(cohort, list(exclude_code)):
            labels = task_labels(events, task, profile).select("subject_id", "prediction_time", "boolean_value")
            label_parts.append(labels.clear())
            if not keep_unlabelled:
                labels = labels.drop_nulls()
            for part_labels, histories in history_batches(events, labels, profile):
                if histories.is_empty():
                    continue
                timelines = encode(histories, tokenizer)
                label_parts.append(part_labels[timelines.records["id"]])  # a history's id is its row in `part_labels`
                feature_parts.append(pool_timelines(timelines, vocab))
            events_done += events.height
            report_progress(events_done)
    subjects = cohort.subjects.select("subject_id", "person", "split")
    table = pl.concat(label_parts).join(subjects, on="subject_id", maintain_order="left")
    return OutcomeExamples(table, sparse.vstack(feature_parts))

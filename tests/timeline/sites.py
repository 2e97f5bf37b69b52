"""Small training splits, for the tests of summaries and shared tokenizers."""

import numpy as np
import polars as pl

from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.timeline.summary.values import CELL_QUERIES
from tests.records import frame

SUMMARY_QUERIES = ("people", "codes", "facts", *CELL_QUERIES, "values")


def patients(count, seed=0, mean=140):
    rng = np.random.default_rng(seed)
    sodium, ph = rng.normal(mean, 4, count).round(), rng.normal(7.4, 0.05, count).round(2)
    return [
        [(None, f"GENDER//{'FM'[number % 2]}"), (0, "SODIUM", sodium[number]), (2, "PH", ph[number])]
        + [(3, "PREGNANT")] * (number % 4 == 0)
        for number in range(count)
    ]


def cohort_of(people, folder, person=None):
    splits = pl.DataFrame({"subject_id": range(len(people)), "person": person or range(len(people)), "split": "train"})
    write_cohort(folder, [frame(*people)], {}, splits=splits)
    return open_cohort(folder)

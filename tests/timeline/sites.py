"""Small training splits, for the tests of summaries and shared tokenizers."""

import numpy as np
import polars as pl

from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.privacy.counts import SmallCellSuppression
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import summarise
from synthehr.timeline.summary.values import CELL_QUERIES
from tests.records import frame

SUMMARY_QUERIES = ("people", "codes", "facts", *CELL_QUERIES, "values")


def patients(count, seed=0, mean=140):
    """Women and men in turn, each with a sodium around `mean` and a pH. Every other woman is pregnant."""
    rng = np.random.default_rng(seed)
    sodium = rng.normal(mean, 4, count).round()
    ph = rng.normal(7.4, 0.05, count).round(2)
    people = [[(None, f"GENDER//{'FM'[n % 2]}"), (0, "SODIUM", sodium[n]), (2, "PH", ph[n])] for n in range(count)]
    for person in people[::4]:
        person.append((3, "PREGNANT"))
    return people


def cohort_of(people, folder, person=None):
    """Write patients as a cohort that is all `train`. `person` groups them into people; by default each is one."""
    splits = pl.DataFrame({"subject_id": range(len(people)), "person": person or range(len(people)), "split": "train"})
    write_cohort(folder, [frame(*people)], {}, splits=splits)
    return open_cohort(folder)


def event_entry(tokenizer, name):
    return tokenizer.entries[tokenizer.index["event", name]]


def summary_tokenizer(cohorts, scratch, profile=None):
    """Fit a tokenizer as a federation does: summarise each cohort with small cells suppressed, and merge."""
    profile = profile or load_profile()
    return tokenizer_from_summaries([summarise(site, profile, SmallCellSuppression(), scratch) for site in cohorts])


def summary_counts(summary):
    """Return every count that a summary states."""
    counts = [summary.people, *(count for *_, count in summary.facts)]
    for *_, histogram in summary.series:
        counts += [count for *_, count in (*histogram.cells, *histogram.steps)]
    return counts

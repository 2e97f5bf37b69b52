"""Whoever leaves the training split, every exact sum behind a DP statistic moves by a norm of at most 1."""

from functools import partialmethod

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthehr.cohort.hospital import simulate
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import ID, TRAIN, Cohort, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.generate.train.corpora import person_of_timelines, write_corpora
from synthehr.generate.train.dp import noisy_statistics
from synthehr.model.corpus import open_corpus
from synthehr.privacy import counts
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import summarise
from synthehr.timeline.tokens import Timelines
from tests.timeline.sites import SUMMARY_QUERIES

SHARES = dict.fromkeys((*SUMMARY_QUERIES, "rates", "moments"), 0.1)


def exact_sums(tables):
    rows = pl.concat(counts.bound_contributions(table) for table in tables).drop("person")
    return {tuple(key): amount for *key, amount in rows.group_by(pl.exclude("amount")).sum().iter_rows()}


def distance(ours, theirs):
    return np.linalg.norm([ours.get(key, 0) - theirs.get(key, 0) for key in ours | theirs])


class ReplayingMechanism(counts.GaussianMechanism):
    """Notes each query's exact sums, and repeats the `answers` that another data set got, as composition assumes."""

    def __init__(self, answers):
        super().__init__(1e-3, SHARES, 1e-6)
        self.answers = answers
        self.sums = {}

    def noised(self, query, sums):
        self.sums[query] = dict(enumerate(sums.ravel()))
        return self.answers.setdefault(query, super().noised(query, sums))

    def select(self, query, rows):
        tables = list(rows)
        if ("keys", query) not in self.answers:
            self.answers["keys", query] = super().select(query, tables)
        self.sums[query] = exact_sums(tables)
        return self.answers["keys", query]


def sums_of_every_query(events, folder, answers):
    """Put every query to a cohort whose subjects and people are numbered by rank, and return the exact sums."""
    splits = events.select(ID.rank("dense"), pl.col("person").rank("dense"), split=pl.lit(TRAIN)).unique()
    events = events.with_columns(ID.rank("dense").cast(pl.Int64)).drop("person")
    write_cohort(folder / "real", [events], {}, splits=splits.cast({"subject_id": pl.Int64, "person": pl.Int64}))
    real = open_cohort(folder / "real")
    mechanism = ReplayingMechanism(answers)
    tokenizer = tokenizer_from_summaries([summarise(real, load_profile(), mechanism, folder)])
    write_corpora(folder, real, tokenizer)
    train = open_corpus(folder / TRAIN)
    given = Timelines(train.steps, train.records), person_of_timelines(train, real), vocab_arrays_of(tokenizer)
    rates = noisy_statistics.noisy_token_rates(*given, 40, mechanism)
    noisy_statistics.noisy_moments(*given, rates, 40, mechanism)
    return mechanism.sums


def test_one_person_moves_each_querys_sums_by_at_most_one_whatever_the_ids_and_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "_MAX_KEYS_PER_PERSON", 12)
    events = simulate(300, 0).filter(pl.int_range(pl.len()).over(ID) < 30)
    events = events.with_columns(person=ID.rank("dense") % 250)  # some people have two subjects
    answers = {}
    everyone = sums_of_every_query(events, tmp_path / "everyone", answers)
    monkeypatch.setattr(Cohort, "batches", partialmethod(Cohort.batches, events.height // 2))
    monkeypatch.setattr(noisy_statistics, "BATCH_EVENTS", events.height // 3)
    without = sums_of_every_query(events.filter(pl.col("person") != 1), tmp_path / "without", answers)
    assert everyone.keys() == SHARES.keys()
    moved = {query: distance(sums, without[query]) for query, sums in everyone.items()}
    assert moved["codes"] == pytest.approx(1)
    assert {query: norm for query, norm in moved.items() if norm > 1 + 1e-6} == {}


@given(st.lists(st.sets(st.text("abc", max_size=3), min_size=1), min_size=2, max_size=6), st.integers(0, 10**6))
def test_the_keys_that_a_person_keeps_follow_from_their_own_keys_alone(held, seed):
    def table(people):
        rows = [(rank, 0, key, 1) for rank, keys in enumerate(people) for key in sorted(keys)]
        return pl.DataFrame(rows, ["person", "family", "key", "amount"], orient="row")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counts, "_MAX_KEYS_PER_PERSON", 3)
        together = counts.bound_contributions(table(held).sample(fraction=1, shuffle=True, seed=seed))
        for rank, keys in enumerate(held):
            alone = counts.bound_contributions(table([keys]))
            assert sorted(together.filter(person=rank)["key"]) == sorted(alone["key"])
            assert alone.height == min(len(keys), 3)

"""Rare codes and rare values, on cohorts and counts whose right verdict is known."""

import numpy as np
import polars as pl
import pytest

from synthehr.audit import canaries
from synthehr.audit.checks.rare import check_rare, rare_items_verdict
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import overall
from synthehr.cohort.read import CODE, ID, VALUE
from tests.audit.examples import named

POLICY = load_policy()


def test_values_drawn_from_the_training_table_fail(case):
    turn = pl.int_range(pl.len()).over(CODE).alias("turn")
    values = case.members.select(CODE, VALUE, turn)
    many = pl.concat(case.stand_in.with_columns(ID + n * 10**6) for n in range(3)).drop("numeric_value")
    events = many.with_columns(turn).join(values, on=["code", "turn"], how="left", maintain_order="left")
    assert named(check_rare(Evidence(case.real, case.write(events)))) == {"rare values"}


def test_a_code_is_rare_by_people_not_by_subjects(case):
    holders = case.members.filter(ID.is_in(case.members["subject_id"].unique().sort().head(11).implode()))
    added = canaries.with_event(holders, "X").filter(CODE == "X")
    real = case.write(pl.concat([case.real.frame(), added]), splits=case.splits)
    synthetic = case.write(canaries.with_event(case.stand_in, "X"))
    assert overall(check_rare(Evidence(real, synthetic))) == "PASS"
    first, second = added["subject_id"].head(2)
    merged = type(real)(real.root, real.files, real.subjects.with_columns(pl.col("person").replace(first, second)))
    assert named(check_rare(Evidence(merged, synthetic))) == {"rare codes"}


def excess(members, non_members, holders, items, rate, chance):
    """Judge people of whom a share hold `items` each, all released or none, at these rates almost exactly."""
    held = []
    found = []
    for size, share in ((members, rate), (non_members, chance)):
        held.append(items * (np.arange(size) < holders * size))
        found.append(items * (np.arange(size) < round(share * holders * size)))
    is_member = np.arange(members + non_members) < members
    return rare_items_verdict(
        np.concatenate(found).astype(float), np.concatenate(held), is_member, POLICY.level(2), POLICY
    )


@pytest.mark.parametrize(
    ("people", "holders", "items", "rate", "chance", "verdict"),
    [
        (500, 1, 1, 0.3, 0.3, "PASS"),
        (500, 1, 1, 0.45, 0.3, "FAIL"),
        (40, 1, 1, 0.45, 0.3, "INCONCLUSIVE"),
        (40, 1, 100, 0.45, 0.3, "INCONCLUSIVE"),  # one person's items are no independent evidence
        (500, 1, 1, 0, 0, "PASS"),
        (20, 1, 1, 0, 0, "INCONCLUSIVE"),
        (500, 0.01, 1, 0.6, 0.4, "PASS"),  # too few for odds, but hardly anyone could be exposed
        (500, 0.04, 1, 1, 0, "FAIL"),
    ],
)
def test_rare_items(people, holders, items, rate, chance, verdict):
    assert excess(people, people, holders, items, rate, chance)[0] == verdict


def test_rare_items_pass_with_as_many_more_people_as_advised():
    verdict, growth = excess(30, 30, 1, 1, 0.3, 0.3)
    assert verdict == "INCONCLUSIVE"
    assert excess(int(30 * growth), int(30 * growth), 1, 1, 0.34, 0.28)[0] == "PASS"

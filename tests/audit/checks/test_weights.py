"""The attack on a model's weights."""

import numpy as np
import polars as pl

from synthehr.audit.checks.weights import check_audit_covers_model, check_loss_attacks
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import overall
from synthehr.cohort.read import ID
from synthehr.run.manifest import Manifest
from tests.audit.examples import named


def test_a_small_or_steered_cohort_or_other_sites_cannot_clear_the_weights(case):
    fair = case.write(case.stand_in)
    small = case.write(case.stand_in.filter(ID % 4 == 0))
    steered = case.write(case.stand_in, {"synthehr": {"mix": {"GENDER//F": 0.9}}})
    assert check_audit_covers_model(Evidence(case.real, fair), Manifest()) == []
    for cohort, manifest in [(small, {}), (steered, {}), (fair, {"sources": {"packs": {"id": "north"}}})]:
        assert named(check_audit_covers_model(Evidence(case.real, cohort), Manifest(**manifest)), "INCONCLUSIVE")


def test_a_model_with_lower_loss_on_members_fails(case):
    hard, luck = np.random.default_rng(0).normal(size=(2, case.splits.height))
    losses = case.splits.with_columns(reference=5 + hard, loss=4 + hard + luck / 50, events=40)
    assert overall(check_loss_attacks(losses.drop("split"), case.real, load_policy())) == "PASS"
    losses = losses.with_columns(loss=pl.col("loss") - (pl.col("split") == "train") / 50)
    assert named(check_loss_attacks(losses.drop("split"), case.real, load_policy())) == {"calibrated loss"}

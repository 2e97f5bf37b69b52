"""Decide whether a model's weights may be shared. This has no bearing on the verdict of its cohort."""

import numpy as np
import polars as pl

from synthehr.audit.checks.attack_scores import Attack, check_attacks
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import Policy
from synthehr.audit.verdict import Check, CheckGroup, Verdict
from synthehr.cohort.read import HELD_OUT, ID, TRAIN, Cohort, reading
from synthehr.run.folder import Run
from synthehr.run.manifest import Manifest


def check_weights(losses: pl.DataFrame, real: Cohort, policy: Policy) -> list[Check]:
    """Attack a model by its losses: subject_id, loss, reference (an early checkpoint's loss) and events."""
    subjects = losses.join(real.split(TRAIN, HELD_OUT).subjects.select(ID, "person", "split"), on="subject_id")
    people = subjects.group_by("person", "split").agg(
        (pl.col("loss", "reference").fill_null(np.nan) * pl.col("events")).sum() / pl.col("events").sum()
    )
    loss, reference = (people[name].to_numpy() for name in ("loss", "reference"))
    member = (people["split"] == TRAIN).to_numpy()
    return check_attacks([Attack("calibrated loss", reference - loss, member), Attack("loss", -loss, member)], policy)


def check_model_weights(run: Run, real: Cohort, policy: Policy) -> list[Check]:
    if not (path := run.model / "losses.parquet").exists():
        return [
            Check("calibrated loss", CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, "The model's losses are missing.")
        ]
    with reading(path):
        losses = pl.read_parquet(path, glob=False)
    return check_weights(losses, real, policy)


def check_reach(evidence: Evidence, manifest: Manifest) -> list[Check]:
    """Losses do not show one memorised patient. The search for copies does, if the candidate is a fair sample."""
    if manifest.sources.packs:
        finding = "The model learned from other sites' patients, whom this attack cannot see."
    elif evidence.steered or 2 * len(evidence.synthetic) < len(evidence.real.split(TRAIN)):
        finding = "A steered cohort, or one under half the training data's size, does not show what the model recites."
    else:
        return []
    return [Check("reach of the audit", CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, finding)]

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

_CALIBRATED_LOSS = "calibrated loss"  # the name of an attack


def check_loss_attacks(losses: pl.DataFrame, real: Cohort, policy: Policy) -> list[Check]:
    """Infer membership from each person's loss: calibrated against a reference for their difficulty, and plain.

    `losses` has subject_id, the mean `loss` and an early checkpoint's (`reference`), and the number of `events`.
    """
    subjects = losses.join(real.split(TRAIN, HELD_OUT).subjects.select(ID, "person", "split"), on="subject_id")
    events = pl.col("events")
    mean_over_events = (pl.col("loss", "reference").fill_null(np.nan) * events).sum() / events.sum()
    people = subjects.group_by("person", "split").agg(mean_over_events)
    loss = people["loss"].to_numpy()
    reference = people["reference"].to_numpy()
    is_member = (people["split"] == TRAIN).to_numpy()
    attacks = [Attack(_CALIBRATED_LOSS, reference - loss, is_member), Attack("loss", -loss, is_member)]
    return check_attacks(attacks, policy)


def check_model_weights(run: Run, real: Cohort, policy: Policy) -> list[Check]:
    """Attack a run's model by the losses that are stored with it."""
    path = run.attack_losses
    if not path.exists():
        return [Check(_CALIBRATED_LOSS, CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, "The model's losses are missing.")]
    with reading(path):
        losses = pl.read_parquet(path, glob=False)
    return check_loss_attacks(losses, real, policy)


def check_audit_covers_model(evidence: Evidence, manifest: Manifest) -> list[Check]:
    """Return an INCONCLUSIVE check if this audit cannot speak for the whole model, and otherwise none.

    Losses do not show one memorised patient. The search for copies does, if the candidate is a fair sample.
    """
    if manifest.sources.packs:
        finding = "The model learned from other sites' patients, whom this attack cannot see."
    elif evidence.steered or 2 * len(evidence.synthetic) < len(evidence.real.split(TRAIN)):
        finding = "A steered cohort, or one under half the training data's size, does not show what the model recites."
    else:
        return []
    return [Check("reach of the audit", CheckGroup.MEMBERSHIP, Verdict.INCONCLUSIVE, finding)]

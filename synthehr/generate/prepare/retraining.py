"""Prepare to train a new model beside a run's old one, which stays whole until the new one is finished."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from synthehr.audit.policy import policy_for
from synthehr.cohort.layout import PEOPLE_FILE
from synthehr.cohort.people.duplicates import merge_duplicates
from synthehr.cohort.read import ID, open_cohort
from synthehr.generate.prepare.resolve_options import options_for_new_model, resolve_training
from synthehr.generate.settings import Training
from synthehr.run.folder import Run
from synthehr.run.manifest import ExternalSources, Options

log = logging.getLogger(__name__)


def _with_last_audits_min_people(run: Run, training: Training) -> Training:
    """Return `training` with `min_people` raised to that of the run's last audit, unless it has its own policy."""
    manifest = run.manifest()
    if training.policy is not None or not manifest.attempts:
        return training
    min_people = manifest.attempts[-1].min_people
    if min_people <= manifest.options.min_people:
        return training
    log.info(f"The last audit had min_people = {min_people}, so the new model will too.")
    return replace(training, policy=policy_for(manifest).model_copy(update={"min_people": min_people}))


def _can_resume(run: Run, options: Options) -> bool:
    """Say whether an unfinished retraining has these options, and no audit has come since it began."""
    if not run.retraining.training.exists():
        return False
    unfinished = run.retraining.manifest()
    return unfinished.options == options and unfinished.history == run.manifest().history


def _copy_without_model(run: Run, target: Run) -> None:
    """Replace `target` with a copy of the run's data, external inputs and manifest."""
    shutil.rmtree(target.path, ignore_errors=True)
    for folder in filter(Path.exists, (run.real, run.external_inputs)):
        shutil.copytree(folder, target.private / folder.name)
    target.write_manifest(run.manifest().model_copy(update={"model": None, "sources": ExternalSources()}))


def _regroup_people(run: Run) -> None:
    """Find again which subjects are one person, as the audit will under the present profile. No split changes."""
    dp = run.manifest().options.epsilon is not None
    regrouped = merge_duplicates(open_cohort(run.real), run.profile(), dp=dp, move_splits=False)
    regrouped.subjects.select(ID, "person").write_parquet(run.real / PEOPLE_FILE)


def begin_retraining(run: Run, training: Training, seed: int) -> None:
    """Fill `run.retraining` with a copy of the run that has the new options and no model, unless it can resume."""
    training = _with_last_audits_min_people(run, training)
    options = options_for_new_model(run, training)
    if _can_resume(run, options):
        resolve_training(run.retraining, training, seed)
        return
    _copy_without_model(run, run.retraining)
    resolve_training(run.retraining, training, seed, restart=True)
    _regroup_people(run.retraining)

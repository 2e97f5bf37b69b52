"""What federated training starts from: a task, a tokenizer or a pretrained generator, and the initial weights."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from synthehr.cohort.identifiers.find import find_identifiers
from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import TRAIN, Cohort, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.federate.outcome.plan import FederatedPlan, Federation
from synthehr.generate.checkpoint import Checkpoint, load_checkpoint
from synthehr.generate.pack import LABEL_FILE, read_pack
from synthehr.generate.prepare.real_data import batches_without_codes, log_screening
from synthehr.predict.task import Task, code_task, load_task
from synthehr.run.folder import Run
from synthehr.timeline.fit import fit_tokenizer
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer


def outcome_task(
    task: str | Path | Task | None = None, code: Sequence[str] = (), after: str | None = None, within: str | None = None
) -> Task:
    """Return a named task, or the question whether one of these codes follows. The answer must be yes or no."""
    if task and not (code or after or within):
        chosen = load_task(task)
    elif code and after and not task:
        chosen = code_task(code, after, within)
    else:
        raise InputError("Name the outcome with either --task, or --code and --after (and perhaps --within).")
    if chosen.answer != "probability":
        raise InputError(f"The task `{chosen.name}` asks for a {chosen.answer}; an outcome model answers yes or no.")
    return chosen


def fit_pooled_tokenizer(cohort: Cohort, profile: Profile, exclude_code: Sequence[str], private: Path) -> Tokenizer:
    """Fit a tokenizer to the training split of all the simulated sites together, with scratch files in `private`.

    The tokenizer is saved with the models, so it must learn no excluded code and no identifier.
    """
    with TemporaryDirectory(prefix=".scratch-", dir=private) as scratch:
        if exclude_code:
            write_cohort(Path(scratch), batches_without_codes(cohort, list(exclude_code)), {}, splits=cohort.subjects)
            cohort = open_cohort(scratch)
        train = cohort.split(TRAIN)
        screening = log_screening(find_identifiers(train, profile))
        return fit_tokenizer(screened(train, screening), profile)


def plan_from_tokenizer(
    tokenizer: Tokenizer, task: Task, federation: Federation, sites: int
) -> tuple[FederatedPlan, np.ndarray]:
    """Return a plan that trains from scratch, and its seeded initial weights."""
    plan = FederatedPlan(task, federation, sites, replace(tokenizer, descriptions={}))
    return plan, plan.build_classifier().weights()


def plan_from_files(
    tokenizer: str | Path | None,
    pretrained: str | Path | None,
    task: Task,
    federation: Federation,
    sites: int,
    sent_to_sites: bool = False,
) -> tuple[FederatedPlan, np.ndarray]:
    """Return a plan and its initial weights, from either a tokenizer file or a pretrained generator.

    `sent_to_sites` says that the weights will leave this machine, which only audited or DP-trained ones may.
    """
    if tokenizer and not pretrained:
        return plan_from_tokenizer(load_tokenizer(Path(tokenizer)), task, federation, sites)
    if tokenizer or not pretrained:
        raise InputError("Pass either --tokenizer, or --pretrained, which brings its own.")
    if federation.network != "transformer":
        raise InputError("--pretrained starts a transformer from a generator; add --network transformer.")
    checkpoint = _load_pretrained(Path(pretrained), sent_to_sites)
    plan, _ = plan_from_tokenizer(checkpoint.tokenizer, task, federation, sites)
    plan = replace(plan, pretrained=replace(checkpoint.model.config, dropout=0.0))
    model = plan.build_classifier()
    model.warm_start(checkpoint.model)
    return plan, model.weights()


def _load_pretrained(path: Path, sent_to_sites: bool) -> Checkpoint:
    """Load the generator of a pack or of a run folder. A run's may be sent to sites only if it was trained with DP."""
    cpu = torch.device("cpu")
    if (path / LABEL_FILE).exists():
        return read_pack(path, cpu)
    run = Run(path)
    if not run.model.is_dir():
        raise InputError(f"{path} is neither a pack nor a run folder with a trained generator.")
    if sent_to_sites and not run.manifest().privacy:
        raise InputError(
            f"Every site would get the weights in {path}, which were trained without DP and are not audited; "
            "pass a pack from `federate pack` or `federate distil`."
        )
    return load_checkpoint(run.model, cpu)

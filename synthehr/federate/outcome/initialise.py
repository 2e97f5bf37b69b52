"""What a study starts from: a task, a cohort and, perhaps, a pretrained generator."""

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
    if bool(task) == bool(code) or (task and (after or within)) or (code and not after):
        raise InputError("Name the outcome with either --task, or --code and --after (and perhaps --within).")
    chosen = load_task(task) if task else code_task(code, after or "", within)
    if chosen.answer != "probability":
        raise InputError(f"The task `{chosen.name}` asks for a {chosen.answer}; an outcome model answers yes or no.")
    return chosen


def pooled_tokenizer(cohort: Cohort, profile: Profile, exclude_code: Sequence[str], private: Path) -> Tokenizer:
    """Fit a tokenizer to the training split. It goes with the models, so it learns no excluded code or identifier."""
    with TemporaryDirectory(prefix=".scratch-", dir=private) as scratch:
        if exclude_code:
            write_cohort(Path(scratch), batches_without_codes(cohort, list(exclude_code)), {}, splits=cohort.subjects)
            cohort = open_cohort(scratch)
        train = cohort.split(TRAIN)
        return fit_tokenizer(screened(train, log_screening(find_identifiers(train, profile))), profile)


def _generator(path: Path, leaves: bool) -> Checkpoint:
    cpu = torch.device("cpu")
    if (path / LABEL_FILE).exists():
        return read_pack(path, cpu)
    if not Run(path).model.is_dir():
        raise InputError(f"{path} is neither a pack nor a run folder with a trained generator.")
    if leaves and not Run(path).manifest().privacy:
        raise InputError(
            f"Every site would get the weights in {path}, which were trained without DP and are not audited; "
            "pass a pack from `federate pack` or `federate distil`."
        )
    return load_checkpoint(Run(path).model, cpu)


def fresh_start(
    tokenizer: Tokenizer, task: Task, federation: Federation, sites: int
) -> tuple[FederatedPlan, np.ndarray]:
    plan = FederatedPlan(task, federation, sites, replace(tokenizer, descriptions={}))
    return plan, plan.classifier().weights()


def given_start(
    tokenizer: str | Path | None,
    pretrained: str | Path | None,
    task: Task,
    federation: Federation,
    sites: int,
    leaves: bool = False,
) -> tuple[FederatedPlan, np.ndarray]:
    """Return a plan and first weights, from a tokenizer file or a generator. `leaves`: others will get the weights."""
    if tokenizer and not pretrained:
        return fresh_start(load_tokenizer(Path(tokenizer)), task, federation, sites)
    if tokenizer or not pretrained:
        raise InputError("Pass either --tokenizer, or --pretrained, which brings its own.")
    if federation.network != "transformer":
        raise InputError("--pretrained starts a transformer from a generator; add --network transformer.")
    trained = _generator(Path(pretrained), leaves)
    plan, _ = fresh_start(trained.tokenizer, task, federation, sites)
    plan = replace(plan, pretrained=replace(trained.model.config, dropout=0.0))
    model = plan.classifier()
    model.start_from(trained.model)
    return plan, model.weights()

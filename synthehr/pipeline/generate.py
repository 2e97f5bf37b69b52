"""`train` and `generate`: from real data to a candidate cohort."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from synthehr.conventions import DEFAULT_RUN
from synthehr.generate.sample.cohort import Sampled, write_synthetic
from synthehr.generate.settings import Request, Training
from synthehr.generate.train.ensure_model import ensure_model
from synthehr.model.device import init_distributed, on_rank_zero, pick_device
from synthehr.run.folder import Run, open_run
from synthehr.storage import atomic_folder, temporary_path

log = logging.getLogger(__name__)


@contextmanager
def _shared_run(path: str | Path, device: torch.device) -> Iterator[Run]:
    """Open a run for this process or, under torchrun, for all ranks. Rank zero holds the lock."""
    init_distributed(device)
    with ExitStack() as stack:
        on_rank_zero(lambda: stack.enter_context(open_run(path, create=True)))
        yield Run(Path(path))


def _replace_candidate(run: Run, request: Request) -> Sampled:
    """Sample a new candidate. The earlier one and its release stay as they are until the new one is whole.

    Every rank writes into one temporary folder, which rank zero makes and then moves into place.
    """
    with ExitStack() as pending_move:
        on_rank_zero(lambda: pending_move.enter_context(atomic_folder(run.candidate)))
        sampled = write_synthetic(run, temporary_path(run.candidate), request)
        on_rank_zero(run.archive_release)
        on_rank_zero(pending_move.close)  # the other ranks wait until the candidate is in place
    return sampled


def train_generator(
    run: str | Path = DEFAULT_RUN,
    training: Training | None = None,
    *,
    seed: int = 0,
    device: str = "auto",
    retrain: bool = False,
) -> Path:
    """Train the run's generator, or finish an interrupted training. Return the model's folder."""
    torch_device = pick_device(device)
    with _shared_run(run, torch_device) as opened:
        ensure_model(opened, training or Training(), seed, torch_device, retrain)
        return opened.model


def generate_cohort(
    run: str | Path = DEFAULT_RUN, training: Training | None = None, request: Request | None = None
) -> Sampled:
    """Train if the run has no model, then sample a candidate. It stays in `private/` until `audit` passes it."""
    request = request or Request()
    device = pick_device(request.device)
    with _shared_run(run, device) as opened:
        ensure_model(opened, training or Training(), request.seed, device)
        sampled = _replace_candidate(opened, request)
    if sampled.capped:
        log.warning(f"{sampled.capped:,} timelines reached the length cap and were cut there.")
    if sampled.censored:
        log.info(f"{sampled.censored:,} timelines were ended before the age of 91, since ages over 89 are pooled.")
    return sampled

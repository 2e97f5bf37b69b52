"""Open what every kind of prediction starts from: a trained run, and the records to predict for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.read import Cohort, open_cohort
from synthehr.errors import InputError
from synthehr.generate.checkpoint import Checkpoint, load_checkpoint
from synthehr.model.device import pick_device
from synthehr.run.folder import Run, open_run
from synthehr.timeline.tokenizer import Tokenizer


@dataclass(frozen=True)
class PredictionContext:
    """An open run with its generator loaded, and the cohort to predict for."""

    run: Run
    checkpoint: Checkpoint
    real: Cohort  # the run's own data, with the splits that the generator was trained on
    cohort: Cohort  # whose histories are read: the same, or those of --data

    @property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.tokenizer

    @property
    def demo(self) -> bool:
        """Whether no real patient is involved. Other data may be real, even if the model learnt from the demo's."""
        return self.run.manifest().demo and self.cohort.root == self.real.root

    def events_of(self, subject: int) -> pl.DataFrame:
        """Return one subject's events, or raise an InputError if the cohort has no such subject."""
        fits_int64 = -(2**63) <= subject < 2**63
        patient = self.cohort.only([subject]) if fits_int64 else None
        if patient is None or not len(patient):
            raise InputError("The data has no such subject_id.")
        return patient.frame()


@contextmanager
def open_context(run: str | Path, data: str | Path | None, device: str) -> Iterator[PredictionContext]:
    """Open a run and load its generator. Other `data` is screened for identifiers as the run's own data was."""
    torch_device = pick_device(device)
    with open_run(run) as opened:
        if not opened.manifest().model:
            raise InputError(f"{opened.path} has no model; train one with `synthehr train --data MEDS`.")
        real = opened.cohort()
        cohort = screened(open_cohort(data), opened.manifest().screening) if data else real
        yield PredictionContext(opened, load_checkpoint(opened.model, torch_device), real, cohort)

"""The run folder: where things live, who may write there, and how a new model takes the old one's place."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import Cohort, open_cohort
from synthehr.errors import InputError
from synthehr.run.manifest import FORMAT_VERSION, Manifest
from synthehr.storage import locked, read_versioned, write_json

DATA_CARD = "DATA_CARD.md"
_LOCK = "synthehr.lock"


@dataclass(frozen=True)
class Run:
    """The paths of a run folder, and its manifest. Get one from `open_run`, which holds the lock."""

    path: Path

    @property
    def private(self) -> Path:
        return self.path / "private"

    @property
    def real(self) -> Path:
        """The run's own copy of the real data, split and with exclusions applied."""
        return self.private / "real"

    @property
    def model(self) -> Path:
        return self.private / "model"

    @property
    def reference_weights(self) -> Path:
        """The model early in its training. It is kept until `attack_losses` has been worked out with it."""
        return self.model / "reference.safetensors"

    @property
    def attack_losses(self) -> Path:
        """Some members' and non-members' losses, for the audit's attack on the weights."""
        return self.model / "losses.parquet"

    @property
    def training(self) -> Path:
        """The tokens and the optimiser's state of an unfinished training."""
        return self.private / "training"

    @property
    def external_inputs(self) -> Path:
        """Copies of the shared tokenizer, packs and synthetic cohorts that training was given."""
        return self.private / "borrowed"

    @property
    def candidate(self) -> Path:
        return self.private / "candidate"

    @property
    def report(self) -> Path:
        return self.path / "report"

    @property
    def release(self) -> Path:
        return self.path / "release"

    @property
    def earlier(self) -> list[Path]:
        """The folders `earlier/N`, oldest first, each with a `release` and its `report`."""
        return [folder for folder in self.numbered_folders() if (folder / "release").exists()]

    def numbered_folders(self) -> list[Path]:
        """Return every folder `earlier/N`, even one whose release has been moved away."""
        folders = (folder for folder in self.path.glob("earlier/*") if folder.name.isdecimal())
        return sorted(folders, key=lambda folder: int(folder.name))

    @property
    def retraining(self) -> "Run":
        """A run inside this one, in which a new model is trained while the old one stays whole."""
        return Run(self.private / "retraining")

    @property
    def manifest_file(self) -> Path:
        return self.private / "manifest.json"

    def manifest(self) -> Manifest:
        content = read_versioned(self.manifest_file, FORMAT_VERSION)
        try:
            return Manifest.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{self.manifest_file} is damaged; restore it from a copy, or start a new run.") from error

    def write_manifest(self, manifest: Manifest) -> None:
        content = manifest.model_dump(mode="json", exclude_none=True)
        write_json(self.manifest_file, content | {"format_version": FORMAT_VERSION})

    def record(self, **entries: Any) -> None:
        """Set top-level entries of the manifest."""
        self.write_manifest(Manifest(**dict(self.manifest()) | entries))

    def profile(self) -> Profile:
        return self.manifest().profile or load_profile()

    def cohort(self) -> Cohort:
        """Open the real data as the model sees it: with identifiers withheld, and ages over 89 pooled."""
        return screened(open_cohort(self.real), self.manifest().screening)

    def has_current_release(self) -> bool:
        """Say whether `report/` describes a release, even one that has been moved away."""
        if self.release.exists():
            return True
        report = self.report / "audit.json"
        return report.exists() and DATA_CARD in json.loads(report.read_bytes())["files"]

    def archive_release(self) -> Path | None:
        """Move the release and its reports to `earlier/N`, and return that folder. This makes way for a new candidate.

        If there is no release, delete the reports on the old candidate and return None.
        """
        if not self.has_current_release():
            for stale in [*self.report.glob("audit*"), *self.report.glob("fidelity.*"), *self.report.glob("sweep.*")]:
                stale.unlink()
            return None
        # A number is never used twice: a folder whose release was handed out still holds that release's report.
        last = max((int(folder.name) for folder in self.numbered_folders()), default=0)
        kept = self.path / "earlier" / str(last + 1)
        kept.mkdir(parents=True)
        for folder in filter(Path.exists, (self.release, self.report)):
            folder.rename(kept / folder.name)
        return kept

    def swap_in_retrained(self) -> None:
        """Put a finished retraining in the place of the old model. If this is interrupted, calling it again ends it."""
        new = self.retraining
        if not new.manifest_file.exists() or not new.manifest().model:
            return
        self.archive_release()
        for stale in (self.candidate, self.training):
            shutil.rmtree(stale, ignore_errors=True)
        for folder in filter(Path.exists, (new.real, new.external_inputs, new.model)):
            shutil.rmtree(self.private / folder.name, ignore_errors=True)
            folder.rename(self.private / folder.name)
        self.write_manifest(new.manifest().model_copy(update=self.manifest().history))
        new.manifest_file.unlink()
        shutil.rmtree(new.path)


def _create_folder(run: Run) -> None:
    """Make a new run's `private/`, refusing a path that holds anything else."""
    has_other_files = any(entry != run.private or not entry.is_dir() for entry in run.path.rglob("*"))
    if run.path.is_file() or has_other_files:
        raise InputError(f"{run.path} holds files that synthehr did not write; pass a new or empty --run folder.")
    run.private.mkdir(parents=True, exist_ok=True)


def _recover(run: Run) -> None:
    """Clear up after a command that was killed: delete its scratch folders, and finish a swap of models."""
    for leftover in [*run.private.glob(".scratch-*"), *run.retraining.private.glob(".scratch-*")]:
        shutil.rmtree(leftover)
    run.swap_in_retrained()


@contextmanager
def open_run(path: str | Path, create: bool = False) -> Iterator[Run]:
    """Open a run folder and hold its lock, which the operating system frees if the process dies."""
    run = Run(Path(path))
    lock = run.private / _LOCK
    if not (run.manifest_file.exists() or lock.exists()):
        if not create:
            raise InputError(f"{run.path} is not a run folder; make one with `synthehr generate`, or pass --run.")
        _create_folder(run)
    run.private.chmod(0o700)  # a copied folder may have lost its permissions
    lock.touch()
    with locked(lock, f"Another synthehr command is working on {run.path}; wait for it to end."):
        has_results = any(folder.exists() for folder in (run.model, run.release, run.candidate))
        if not run.manifest_file.exists() and not has_results:
            run.write_manifest(Manifest())
        run.manifest()  # refuses a damaged or newer run before any work starts
        _recover(run)
        yield run

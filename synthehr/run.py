"""The run folder: where things live, who may write there, and its manifest."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synthehr.errors import InputError
from synthehr.storage import locked, read_versioned, write_json

FORMAT_VERSION = 1
DEFAULT_RUN = Path("synthehr-run")
_LOCK = "synthehr.lock"


@dataclass(frozen=True)
class Run:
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
        return [folder for folder in self._numbered() if (folder / "release").exists()]

    def _numbered(self) -> list[Path]:
        return sorted((f for f in self.path.glob("earlier/*") if f.name.isdecimal()), key=lambda f: int(f.name))

    def manifest(self) -> dict[str, Any]:
        return read_versioned(self.private / "manifest.json", FORMAT_VERSION)

    def record(self, **entries: Any) -> None:
        """Set top-level entries of the manifest."""
        write_json(self.private / "manifest.json", self.manifest() | entries)

    def forget(self, *keys: str) -> None:
        write_json(self.private / "manifest.json", {k: v for k, v in self.manifest().items() if k not in keys})

    def retire(self) -> None:
        """Make way for a new candidate: keep the release and its report under `earlier/`, drop stale reports."""
        if self.release.exists():
            # A number is never used twice: a folder whose release was handed out still holds that release's report.
            kept = self.path / "earlier" / str(max((int(f.name) for f in self._numbered()), default=0) + 1)
            kept.mkdir(parents=True)
            self.release.rename(kept / "release")
            if self.report.exists():
                self.report.rename(kept / "report")
        for stale in [*self.report.glob("audit.*"), *self.report.glob("fidelity.*"), *self.report.glob("sweep.*")]:
            stale.unlink()


@contextmanager
def open_run(path: str | Path, create: bool = False) -> Iterator[Run]:
    """Hold the run's lock, which the operating system frees if the process dies."""
    run = Run(Path(path))
    manifest, lock = run.private / "manifest.json", run.private / _LOCK
    if not (manifest.exists() or lock.exists()):
        if not create:
            raise InputError(f"{run.path} is not a run folder; make one with `synthehr generate`, or pass --run.")
        if run.path.is_file() or any(entry != run.private or not entry.is_dir() for entry in run.path.rglob("*")):
            raise InputError(f"{run.path} holds files that synthehr did not write; pass a new or empty --run folder.")
        run.private.mkdir(parents=True, exist_ok=True)
    run.private.chmod(0o700)  # a copied folder may have lost its permissions
    lock.touch()
    with locked(lock, f"Another synthehr command is working on {run.path}; wait for it to end."):
        if not manifest.exists() and not any(f.exists() for f in (run.model, run.release, run.candidate)):
            write_json(manifest, {"format_version": FORMAT_VERSION, "attempts": []})
        run.manifest()  # refuses a damaged or newer run before any work starts
        for leftover in run.private.glob(".scratch-*"):  # of a command that was killed
            shutil.rmtree(leftover)
        yield run

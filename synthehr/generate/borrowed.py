"""What a training takes from outside its run: a shared tokenizer, a pack to start from, synthetic patients."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import torch

from synthehr.audit.release import REPORT, verify
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.generate.events import synthetic_events
from synthehr.generate.pack import FILES, LABEL, read_label, read_pack
from synthehr.generate.settings import Training
from synthehr.generate.trained import TOKENIZER
from synthehr.run import Run
from synthehr.storage import whole_folder
from synthehr.timeline.sharing import tokenizer_id
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def is_pack(path: Path) -> bool:
    return any((path / name).exists() for name in (LABEL, *FILES))


def _released(path: Path) -> bool:
    return (path / REPORT).exists() and verify(path).intact


def _copy_pack(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in (LABEL, *FILES):
        shutil.copyfile(source / name, target / name)


def check_borrowed(training: Training, profile: Profile) -> None:
    """Refuse what is damaged or does not fit, before the run is changed."""
    packs = [Path(pack) for pack in (training.start_from, training.generator) if pack]
    for source in map(Path, training.synthetic or ()):
        _ = read_label(source) if is_pack(source) else open_cohort(source, use_splits=False)
    for pack in packs:
        read_label(pack)
    for path in filter(None, [training.tokenizer, *(pack / TOKENIZER for pack in packs)]):
        if load_tokenizer(Path(path)).profile != profile:
            raise InputError(f"{path} was made under another profile; pass the --profile that the sites agreed on.")


@dataclass(frozen=True)
class Borrowed:
    """The run's own copies, so that a training can be resumed or repeated once the originals are gone."""

    run: Run

    @property
    def base(self) -> Path:
        """The pack to start from or to use as it is, or a folder with the shared tokenizer alone."""
        return self.run.private / "borrowed/base"

    @property
    def synthetic(self) -> list[Path]:
        return sorted((self.run.private / "borrowed/synthetic").glob("*"))

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.base / TOKENIZER)

    def take_in(self, training: Training) -> None:
        if training.tokenizer:
            with whole_folder(self.base) as folder:
                shutil.copyfile(training.tokenizer, folder / TOKENIZER)
        if pack := training.start_from or training.generator:
            with whole_folder(self.base) as folder:
                _copy_pack(Path(pack), folder)
        if training.synthetic:
            with whole_folder(self.run.private / "borrowed/synthetic") as folder:
                for number, source in enumerate(map(Path, training.synthetic)):
                    if is_pack(source):
                        _copy_pack(source, folder / str(number))
                        continue
                    cohort = open_cohort(source, use_splits=False)
                    write_cohort(folder / str(number), cohort.batches(), {"released": _released(source)})

    def synthetic_batches(self, seed: int, device: torch.device) -> Iterator[pl.DataFrame]:
        """Yield every cohort, and from every pack as many patients as it was trained on."""
        for source in self.synthetic:
            if is_pack(source):
                trained = read_pack(source, device)
                yield from synthetic_events(trained, trained.patients, seed, read_label(source).site)
            else:
                yield from open_cohort(source).batches()

    def sources(self) -> dict[str, Any]:
        """Return the manifest's account of whose patients, besides the run's own, stand behind the model."""
        labels = [read_label(path) for path in (self.base, *self.synthetic) if (path / LABEL).exists()]
        cohorts = [open_cohort(path).metadata() for path in self.synthetic if not is_pack(path)]
        from_pack = (self.base / LABEL).exists()
        entries = self.tokenizer().entries if from_pack else []
        if unaudited := not all(cohort["released"] for cohort in cohorts):
            log.warning("A --synthetic cohort is no release of an audit, so no cohort of this model can PASS.")
        return {
            "packs": {part.model: part.site for label in labels for part in label.contributions},
            "codes": sorted({entry.name for entry in entries if entry.kind in ("static", "event")}),
            "tokenizer": tokenizer_id(self.tokenizer()) if self.base.exists() and not from_pack else None,
            "unaudited": unaudited,
        }

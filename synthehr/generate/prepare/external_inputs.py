"""What a training takes from outside its run: a shared tokenizer, a pack to start from, synthetic patients."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import torch

from synthehr.audit.evidence import sampling_metadata
from synthehr.audit.release import REPORT, is_withdrawn, verify_release
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.generate.checkpoint import TOKENIZER, WEIGHTS
from synthehr.generate.pack import CHECKPOINT_FILES, LABEL_FILE, read_label, read_pack
from synthehr.generate.sample.events import synthetic_events
from synthehr.generate.settings import Training
from synthehr.run.folder import Run
from synthehr.run.manifest import ExternalSources
from synthehr.storage import atomic_folder
from synthehr.timeline.shared_vocabulary import tokenizer_id
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def is_pack(path: Path) -> bool:
    return any((path / name).exists() for name in (LABEL_FILE, *CHECKPOINT_FILES))


def _released(path: Path) -> bool:
    return (path / REPORT).exists() and verify_release(path).intact


def _copy_pack(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in (LABEL_FILE, *CHECKPOINT_FILES):
        shutil.copyfile(source / name, target / name)


def _models_behind(source: Path) -> set[str]:
    """Return the ids of the models behind a pack or a cohort, having checked that it can be read."""
    if is_pack(source):
        label = read_label(source)
        return {label.files[WEIGHTS], *(part.model for part in label.contributions)}
    sampling = sampling_metadata(open_cohort(source, use_splits=False))
    return {str(model) for model in (sampling.get("model"), *sampling.get("packs", ())) if model}


def validate_external_inputs(
    training: Training, profile: Profile, barred: set[str], min_people: int = MIN_PEOPLE
) -> None:
    """Refuse what is damaged, does not fit or is known to leak, before the run is changed."""
    packs = [Path(pack) for pack in (training.start_from, training.generator) if pack]
    for pack in packs:
        read_label(pack)
    for source in (*packs, *map(Path, training.synthetic or ())):
        if is_withdrawn(source) or _models_behind(source) & barred:
            raise InputError(f"{source} was withdrawn after an audit, and a new model would inherit its leaks.")
    for path in filter(None, [training.tokenizer, *(pack / TOKENIZER for pack in packs)]):
        if not load_tokenizer(Path(path)).profile.agrees_with(profile):
            raise InputError(f"{path} was made under another profile; pass the --profile that the sites agreed on.")
    if training.generator and load_tokenizer(Path(training.generator) / TOKENIZER).min_people < min_people:
        raise InputError(
            f"{training.generator} has codes that fewer than the policy's {min_people} people may have; "
            "pass it as --start-from, which withholds them."
        )


@dataclass(frozen=True)
class ExternalInputs:
    """The run's own copies, so that a training can be resumed or repeated once the originals are gone."""

    run: Run

    @property
    def base(self) -> Path:
        """The pack to start from or to use as it is, or a folder with the shared tokenizer alone."""
        return self.run.external_inputs / "base"

    @property
    def synthetic(self) -> list[Path]:
        return sorted((self.run.external_inputs / "synthetic").glob("*"))

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.base / TOKENIZER)

    def take_in(self, training: Training) -> None:
        if training.tokenizer:
            with atomic_folder(self.base) as folder:
                shutil.copyfile(training.tokenizer, folder / TOKENIZER)
        if pack := training.start_from or training.generator:
            with atomic_folder(self.base) as folder:
                _copy_pack(Path(pack), folder)
        if training.synthetic:
            with atomic_folder(self.run.external_inputs / "synthetic") as folder:
                for number, source in enumerate(map(Path, training.synthetic)):
                    if is_pack(source):
                        _copy_pack(source, folder / str(number))
                        continue
                    cohort = open_cohort(source, use_splits=False)
                    about = {"released": _released(source), "synthehr": sampling_metadata(cohort)}
                    write_cohort(folder / str(number), cohort.batches(), about)

    def synthetic_batches(self, seed: int, device: torch.device) -> Iterator[pl.DataFrame]:
        """Yield every cohort, and from every pack as many patients as it was trained on."""
        for source in self.synthetic:
            if is_pack(source):
                trained = read_pack(source, device)
                yield from synthetic_events(trained, trained.patients, seed, read_label(source).site)
            else:
                yield from open_cohort(source).batches()

    def sources(self) -> ExternalSources:
        """Return the manifest's account of whose patients, besides the run's own, stand behind the model."""
        labels = [read_label(path) for path in (self.base, *self.synthetic) if (path / LABEL_FILE).exists()]
        cohorts = [open_cohort(path).metadata() for path in self.synthetic if not is_pack(path)]
        from_pack = (self.base / LABEL_FILE).exists()
        brought = {*self.tokenizer().codes, self.tokenizer().birth} if from_pack else set()
        barred = self.run.manifest().barred  # a model may have been barred since its cohort was taken in
        leaky = any(_models_behind(source) & barred for source in self.synthetic)
        unaudited = leaky or not all(cohort["released"] for cohort in cohorts)
        if unaudited:
            log.warning("A --synthetic cohort is no standing release of an audit, so no cohort of this model can PASS.")
        return ExternalSources(
            packs={part.model: part.site for label in labels for part in label.contributions},
            codes=sorted(brought),
            tokenizer=tokenizer_id(self.tokenizer()) if self.base.exists() and not from_pack else None,
            unaudited=unaudited,
        )

"""Validate and copy what a training takes from outside its run: a shared tokenizer, a pack, synthetic patients."""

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


def _is_pack(path: Path) -> bool:
    """Say whether `path` is a pack, even an incomplete one, and not a MEDS cohort."""
    return any((path / name).exists() for name in (LABEL_FILE, *CHECKPOINT_FILES))


def _is_intact_release(path: Path) -> bool:
    return (path / REPORT).exists() and verify_release(path).intact


def _copy_pack(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in (LABEL_FILE, *CHECKPOINT_FILES):
        shutil.copyfile(source / name, target / name)


def _copy_cohort(source: Path, target: Path) -> None:
    """Copy a synthetic cohort's events, with how it was sampled and whether an audit released it."""
    cohort = open_cohort(source, use_splits=False)
    metadata = {"released": _is_intact_release(source), "synthehr": sampling_metadata(cohort)}
    write_cohort(target, cohort.batches(), metadata)


def _source_model_ids(source: Path) -> set[str]:
    """Return the ids of the models that a pack or a synthetic cohort derives from. An unreadable one raises."""
    if _is_pack(source):
        label = read_label(source)
        return {label.files[WEIGHTS], *(contribution.model for contribution in label.contributions)}
    sampling = sampling_metadata(open_cohort(source, use_splits=False))
    models = (sampling.get("model"), *sampling.get("packs", ()))
    return {str(model) for model in models if model}


def validate_external_inputs(
    training: Training, profile: Profile, barred: set[str], min_people: int = MIN_PEOPLE
) -> None:
    """Refuse an external input that is damaged, is known to leak, or does not fit the profile or the policy.

    `barred` has the ids of the models that an audit found exposing their members.
    """
    packs = [Path(pack) for pack in (training.start_from, training.generator) if pack]
    for pack in packs:
        read_label(pack)  # raises if the pack is damaged

    for source in (*packs, *map(Path, training.synthetic or ())):
        if is_withdrawn(source) or _source_model_ids(source) & barred:
            raise InputError(f"{source} was withdrawn after an audit, and a new model would inherit its leaks.")

    tokenizer_files = [training.tokenizer, *(pack / TOKENIZER for pack in packs)]
    for path in filter(None, tokenizer_files):
        if not load_tokenizer(Path(path)).profile.agrees_with(profile):
            raise InputError(f"{path} was made under another profile; pass the --profile that the sites agreed on.")

    if training.generator and load_tokenizer(Path(training.generator) / TOKENIZER).min_people < min_people:
        raise InputError(
            f"{training.generator} has codes that fewer than the policy's {min_people} people may have; "
            "pass it as --start-from, which withholds them."
        )


@dataclass(frozen=True)
class ExternalInputs:
    """A run's own copies of its external inputs, so that it can resume or retrain once the originals are gone."""

    run: Run

    @property
    def base(self) -> Path:
        """The copy of the `--start-from` or `--generator` pack, or a folder with the shared `--tokenizer` alone."""
        return self.run.external_inputs / "base"

    @property
    def synthetic(self) -> list[Path]:
        """The copies of the `--synthetic` cohorts and packs."""
        return sorted((self.run.external_inputs / "synthetic").glob("*"))

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.base / TOKENIZER)

    def copy_in(self, training: Training) -> None:
        """Copy the inputs that `training` names into the run. Earlier copies of the others stay."""
        if training.tokenizer:
            with atomic_folder(self.base) as folder:
                shutil.copyfile(training.tokenizer, folder / TOKENIZER)
        pack = training.start_from or training.generator
        if pack:
            with atomic_folder(self.base) as folder:
                _copy_pack(Path(pack), folder)
        if training.synthetic:
            with atomic_folder(self.run.external_inputs / "synthetic") as folder:
                for number, source in enumerate(map(Path, training.synthetic)):
                    if _is_pack(source):
                        _copy_pack(source, folder / str(number))
                    else:
                        _copy_cohort(source, folder / str(number))

    def synthetic_batches(self, seed: int, device: torch.device) -> Iterator[pl.DataFrame]:
        """Yield every synthetic cohort's events, and sample from every pack as many patients as it learned from."""
        for source in self.synthetic:
            if _is_pack(source):
                checkpoint = read_pack(source, device)
                yield from synthetic_events(checkpoint, checkpoint.patients, seed, read_label(source).site)
            else:
                yield from open_cohort(source).batches()

    def sources(self) -> ExternalSources:
        """Return the manifest's entry on whose patients, besides the run's own, the model derives from."""
        labels = [read_label(path) for path in (self.base, *self.synthetic) if (path / LABEL_FILE).exists()]
        sites = {part.model: part.site for label in labels for part in label.contributions}

        pack_codes: list[str] = []
        shared_tokenizer_id = None
        if (self.base / LABEL_FILE).exists():
            tokenizer = self.tokenizer()
            pack_codes = sorted({*tokenizer.codes, tokenizer.birth})
        elif self.base.exists():
            shared_tokenizer_id = tokenizer_id(self.tokenizer())

        unaudited = self._has_unaudited_synthetic()
        if unaudited:
            log.warning("A --synthetic cohort is no standing release of an audit, so no cohort of this model can PASS.")
        return ExternalSources(packs=sites, codes=pack_codes, tokenizer=shared_tokenizer_id, unaudited=unaudited)

    def _has_unaudited_synthetic(self) -> bool:
        """Say whether a `--synthetic` input was never released, or derives from a model that is barred by now."""
        cohorts = [open_cohort(path).metadata() for path in self.synthetic if not _is_pack(path)]
        barred = self.run.manifest().barred  # a model may have been barred since its cohort was copied in
        from_barred_model = any(_source_model_ids(source) & barred for source in self.synthetic)
        return from_barred_model or not all(metadata["released"] for metadata in cohorts)

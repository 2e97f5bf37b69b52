"""Train the six arms of a synthesis study. As in a clinical trial, an arm is one of the alternatives compared."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import polars as pl
import torch

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import ID, TRAIN, Cohort, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.federate.synthesis.global_generator import train_global_generator
from synthehr.federate.synthesis.site_summary import SiteSummary
from synthehr.federate.synthesis.study_sites import BIG, LITTLE, SMALL
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.pack import PackLabel, write_pack
from synthehr.generate.sample.events import synthetic_events
from synthehr.generate.train.corpora import open_training_data, write_corpora
from synthehr.generate.train.initial_model import continued_generator, new_generator
from synthehr.generate.train.model_size import config_of_size
from synthehr.generate.train.train_and_calibrate import fit_generator
from synthehr.messages import write_message
from synthehr.privacy.counts import SmallCellSuppression
from synthehr.timeline.shared_vocabulary import extend_with_site, restrict_to_site
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import Summary, summarise
from synthehr.timeline.tokenizer import Tokenizer

log = logging.getLogger(__name__)

GLOBAL, SMALL_MIXED, LITTLE_MIXED = "global", "small + global", "little + global"
# Each arm, and the kind of data that it is trained on.
ARMS = {BIG: "real", SMALL: "real", LITTLE: "real", GLOBAL: "synthetic", SMALL_MIXED: "mixed", LITTLE_MIXED: "mixed"}
CONTRIBUTING_SITES = (BIG, SMALL)  # those that send a summary and a pack; little only receives
_MIXED_SHARE_OF_MINUTES = 0.25


class TrainedArm(NamedTuple):
    generator: Checkpoint
    cohort: Cohort  # the training data: real, synthetic or both


def agree_on_tokenizer(
    sites: Mapping[str, Cohort], profile: Profile, scratch: Path
) -> tuple[Tokenizer, dict[str, Summary]]:
    """Return the tokenizer that the contributing sites share, and the summaries that it is merged from."""
    summaries = {
        name: summarise(sites[name].split(TRAIN), profile, SmallCellSuppression(), scratch)
        for name in CONTRIBUTING_SITES
    }
    return tokenizer_from_summaries(list(summaries.values())), summaries


@dataclass(frozen=True)
class ArmTrainer:
    """Trains generators as `synthehr train` would at a site, but with no run folder."""

    scratch: Path
    shared: Tokenizer
    minutes: float  # for each generator
    size: int
    seed: int
    device: torch.device

    def train_arms(self, sites: Mapping[str, Cohort]) -> dict[str, TrainedArm]:
        """Train each site alone, then the Global Generator, and then continue that at the two smaller sites."""
        arms = {name: self._train_alone(name, site) for name, site in sites.items()}
        arms[GLOBAL] = self._train_global({name: arms[name].generator for name in CONTRIBUTING_SITES})
        arms[SMALL_MIXED] = self._train_mixed(SMALL_MIXED, sites[SMALL], arms[GLOBAL])
        arms[LITTLE_MIXED] = self._train_mixed(LITTLE_MIXED, sites[LITTLE], arms[GLOBAL])
        return arms

    def _begin_arm(self, arm: str) -> Path:
        """Seed torch, so that no arm depends on those before it, and return a new folder for the arm's corpora."""
        log.info(f"Training {arm}.")
        torch.manual_seed(self.seed)
        folder = self.scratch / arm
        folder.mkdir()
        return folder

    def _train_alone(self, arm: str, site: Cohort) -> TrainedArm:
        """Train a new generator on one site's patients. One that will be sent stops as early as a pack must."""
        folder = self._begin_arm(arm)
        tokenizer = restrict_to_site(self.shared, site.split(TRAIN))
        write_corpora(folder, site, tokenizer)
        data = open_training_data(folder, site)
        model = new_generator(tokenizer, data.train, config_of_size(self.size), self.device)
        will_be_sent = arm in CONTRIBUTING_SITES
        fitted = fit_generator(model, tokenizer, data, 60 * self.minutes, self.seed, shared=will_be_sent)
        return TrainedArm(fitted.checkpoint, site.split(TRAIN))

    def _train_global(self, generators: Mapping[str, Checkpoint]) -> TrainedArm:
        """Distil the sites' generators, and sample from the result as many patients as they were trained on."""
        generator = train_global_generator(generators, self.shared, self.minutes, self.scratch / GLOBAL, seed=self.seed)
        samples = synthetic_events(generator, generator.patients, self.seed, GLOBAL)
        return TrainedArm(generator, self._write_cohort(GLOBAL, samples))

    def _train_mixed(self, arm: str, site: Cohort, global_arm: TrainedArm) -> TrainedArm:
        """Continue training the Global Generator on a site's patients together with its own samples."""
        folder = self._begin_arm(arm)
        extension = extend_with_site(global_arm.generator.tokenizer, site.split(TRAIN))
        write_corpora(folder, site, extension.tokenizer, extension.withhold_rare, global_arm.cohort.batches())
        data = open_training_data(folder, site)
        model = continued_generator(global_arm.generator, extension.tokenizer, data.all_training)
        seconds = _MIXED_SHARE_OF_MINUTES * 60 * self.minutes
        fitted = fit_generator(model, extension.tokenizer, data, seconds, self.seed, continued=True)
        real_and_synthetic = chain(site.split(TRAIN).batches(), global_arm.cohort.batches())
        return TrainedArm(fitted.checkpoint, self._write_cohort(arm, real_and_synthetic))

    def _write_cohort(self, arm: str, batches: Iterable[pl.DataFrame]) -> Cohort:
        """Write batches as one cohort, numbering subjects anew so that real and synthetic ids cannot collide."""
        place_in_batch = ID.rle_id().cast(pl.Int64)
        renumbered = (events.with_columns(place_in_batch + (batch << 32)) for batch, events in enumerate(batches))
        folder = self.scratch / f"{arm} cohort"
        write_cohort(folder, renumbered, {})
        return open_cohort(folder)


def measure_bytes_sent(
    summaries: Mapping[str, Summary], shared: Tokenizer, arms: Mapping[str, TrainedArm], scratch: Path
) -> dict[str, dict[str, int]]:
    """Write every file that a real exchange would send, and return the bytes by sender and kind of file."""

    def pack_bytes(arm: str) -> int:
        folder = scratch / f"{arm} pack"
        write_pack(folder, arms[arm].generator, PackLabel(arm, "", [], {}))
        return sum(file.stat().st_size for file in folder.iterdir())

    message = scratch / "message.json"
    sent = {}
    for site, summary in summaries.items():
        write_message(message, SiteSummary(site, summary))
        sent[site] = {"summary": message.stat().st_size, "pack": pack_bytes(site)}
    shared.save(message)
    recipients = len(summaries)
    sent["coordinator"] = {"tokenizer": recipients * message.stat().st_size, "pack": recipients * pack_bytes(GLOBAL)}
    return sent

"""The published study on one data set: what do a small and a little site gain from the Global Generator?

No site's generator is audited here, since nothing leaves the one owner of the data but scores.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import torch

from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import HELD_OUT, ID, TRAIN, Cohort, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.federate.synthesis.distil import global_generator
from synthehr.federate.synthesis.study_score import StudyReport
from synthehr.federate.synthesis.study_sites import BIG, LITTLE, SMALL, split_into_sites
from synthehr.federate.synthesis.study_tasks import HeldOutTasks
from synthehr.federate.synthesis.summary import SiteSummary
from synthehr.generate.checkpoint import Checkpoint
from synthehr.generate.pack import PackLabel, write_pack
from synthehr.generate.prepare.real_data import ingest_real_data, screen_identifiers
from synthehr.generate.sample.events import synthetic_events
from synthehr.generate.settings import Training
from synthehr.generate.train.corpora import open_training_data, write_corpora
from synthehr.generate.train.model_size import config_of_size, default_size
from synthehr.generate.train.train_and_calibrate import fit_generator
from synthehr.generate.train.warm_start import resize_embeddings
from synthehr.messages import require_vacant, write_message
from synthehr.model.device import pick_device
from synthehr.model.generator import Generator
from synthehr.predict.futures import SimulationConfig
from synthehr.predict.task import Task, code_task
from synthehr.predict.task_selection import ALL_TASKS, choose_tasks
from synthehr.privacy.counts import SmallCellSuppression
from synthehr.report.study import write_study
from synthehr.run.folder import open_run
from synthehr.storage import atomic_folder
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.shared_vocabulary import extend_with_site, restrict_to_site
from synthehr.timeline.summary.merge import tokenizer_from_summaries
from synthehr.timeline.summary.summarise import summarise
from synthehr.timeline.tokenizer import Tokenizer

log = logging.getLogger(__name__)

STUDY_MINUTES = 3.0
GLOBAL, SMALL_MIXED, LITTLE_MIXED = "global", "small + global", "little + global"
ARMS = {BIG: "real", SMALL: "real", LITTLE: "real", GLOBAL: "synthetic", SMALL_MIXED: "mixed", LITTLE_MIXED: "mixed"}


@dataclass(frozen=True)
class _Lab:
    """Trains as `synthehr train` would at a site, but with no run folder and no losses for an audit."""

    scratch: Path
    shared: Tokenizer
    minutes: float
    size: int
    seed: int
    device: torch.device

    def _work(self, arm: str) -> Path:
        log.info(f"Training {arm}.")
        torch.manual_seed(self.seed)
        (work := self.scratch / arm).mkdir()
        return work

    def alone(self, arm: str, site: Cohort) -> Checkpoint:
        """Big and small send their weights, so they stop where a pack would have to."""
        work, tokenizer = self._work(arm), restrict_to_site(self.shared, site.split(TRAIN))
        write_corpora(work, site, tokenizer)
        model = Generator(vocab_arrays_of(tokenizer), config_of_size(self.size)).to_device(self.device)
        return fit_generator(
            model, tokenizer, open_training_data(work, site), self.minutes, self.seed, shared=arm != LITTLE
        )[0]

    def mixed(self, arm: str, site: Cohort, start: Checkpoint, synthetic: Cohort) -> Checkpoint:
        work, extension = self._work(arm), extend_with_site(start.tokenizer, site.split(TRAIN))
        write_corpora(work, site, extension.tokenizer, extension.withhold_rare, synthetic.batches())
        model, material = resize_embeddings(start, extension.tokenizer), open_training_data(work, site)
        return fit_generator(model, extension.tokenizer, material, self.minutes / 4, self.seed, continued=True)[0]

    def cohort(self, name: str, batches: Iterable[pl.DataFrame]) -> Cohort:
        """Write batches as one cohort, numbering subjects anew so that real and synthetic ids cannot meet."""
        numbered = (events.with_columns(ID.rle_id().cast(pl.Int64) + (n << 32)) for n, events in enumerate(batches))
        write_cohort(self.scratch / f"{name} cohort", numbered, {})
        return open_cohort(self.scratch / f"{name} cohort")

    def packed_bytes(self, name: str, trained: Checkpoint) -> int:
        write_pack(folder := self.scratch / f"{name} pack", trained, PackLabel(name, "", [], {}))
        return sum(file.stat().st_size for file in folder.iterdir())


def _agree(sites: dict[str, Cohort], profile: Profile, scratch: Path) -> tuple[Tokenizer, dict[str, dict[str, int]]]:
    """Return the tokenizer of big and small, and the bytes that it took."""
    summaries = {
        name: summarise(sites[name].split(TRAIN), profile, SmallCellSuppression(), scratch) for name in (BIG, SMALL)
    }
    shared, file, sent = tokenizer_from_summaries(list(summaries.values())), scratch / "message.json", {}
    for name, summary in summaries.items():
        write_message(file, SiteSummary(name, summary))
        sent[name] = {"summary": file.stat().st_size}
    shared.save(file)
    return shared, sent | {"coordinator": {"tokenizer": len(summaries) * file.stat().st_size}}


def _tasks(task: Sequence[str | Path], code: Sequence[str], after: str | None, within: str | None) -> list[Task]:
    if bool(code) != (after is not None) or (within is not None and not code):
        raise InputError("--code and --after go together, and --within goes with them.")
    named = choose_tasks(list(task) or ALL_TASKS, None, None, None) if task or not code else []
    return [*named, *(code_task(own, after or "", within) for own in dict.fromkeys(code))]


def study(
    out: str | Path,
    training: Training | None = None,
    *,
    task: Sequence[str | Path] = (),
    code: Sequence[str] = (),
    after: str | None = None,
    within: str | None = None,
    by: str | None = None,
    futures: int = SimulationConfig.futures,
    seed: int = 0,
    device: str = "auto",
) -> StudyReport:
    """Train six generators, score them on the held-out patients, and write study.json, .csv, .png and .html.

    `training` gives the data, and the minutes and size of each generator; continuing one takes a quarter of the
    minutes. Each `code` is a task of its own.
    """
    training, out, chosen = training or Training(), require_vacant(out, folder=True), pick_device(device)
    tasks, simulation = _tasks(task, code, after, within), SimulationConfig(futures, seed=seed)
    profile, minutes, notes = load_profile(training.profile), training.train_minutes or STUDY_MINUTES, list[str]()
    if training.size == "published":
        raise InputError("The study takes a --size from 1 to 24.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".scratch-", dir=out.parent) as folder, open_run(folder, create=True) as run:
        demo = ingest_real_data(training, profile, run)["demo"]
        run.record(profile=profile)
        real = screened(open_cohort(run.real), screen_identifiers(run))
        scratch = run.private
        sites = split_into_sites(real, by, seed)
        shared, sent = _agree(sites, profile, scratch)
        exam = HeldOutTasks.of(real.split(HELD_OUT), tasks, shared, notes)
        size = int(training.size or default_size(sites[BIG].events, minutes, chosen))
        lab = _Lab(scratch, shared, minutes, size, seed, chosen)

        models = {name: lab.alone(name, site) for name, site in sites.items()}
        federated = {name: models[name] for name in (BIG, SMALL)}
        models[GLOBAL] = joint = global_generator(federated, shared, minutes, scratch / GLOBAL, seed=seed)
        synthetic = lab.cohort(GLOBAL, synthetic_events(joint, joint.patients, seed, GLOBAL))
        cohorts = {name: site.split(TRAIN) for name, site in sites.items()} | {GLOBAL: synthetic}
        for arm, name in ((SMALL_MIXED, SMALL), (LITTLE_MIXED, LITTLE)):
            models[arm] = lab.mixed(arm, sites[name], joint, synthetic)
            cohorts[arm] = lab.cohort(arm, chain(cohorts[name].batches(), synthetic.batches()))
        for name, trained in federated.items():
            sent[name]["pack"] = lab.packed_bytes(name, trained)
        sent["coordinator"]["pack"] = len(federated) * lab.packed_bytes(GLOBAL, joint)

        answers = {
            "futures": {arm: exam.by_futures(models[arm], simulation) for arm in ARMS},
            "boosting": {arm: exam.by_boosting(cohorts[arm], shared) for arm in ARMS},
        }
        downstream = {name: exam.mark(own, (LITTLE, LITTLE_MIXED, BIG)) for name, own in answers.items()}
        people = {name: cohorts[name].people for name in sites} | {HELD_OUT: exam.cohort.people}
    report = StudyReport(ARMS, downstream, people, sent, by, minutes, futures, demo, notes)
    with atomic_folder(out) as folder_out:
        write_study(folder_out, report)
    return report

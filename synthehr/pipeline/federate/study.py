"""`federate study`: on one data set, measure what a small and a little site gain from the Global Generator.

It repeats the published study (Renc, 2025). No site's generator is audited here, since nothing but scores leaves the
one owner of the data.
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import HELD_OUT, open_cohort
from synthehr.errors import InputError
from synthehr.federate.synthesis.study_arms import (
    ARMS,
    LITTLE_MIXED,
    ArmTrainer,
    agree_on_tokenizer,
    measure_bytes_sent,
)
from synthehr.federate.synthesis.study_score import StudyReport
from synthehr.federate.synthesis.study_sites import BIG, LITTLE, split_into_sites
from synthehr.federate.synthesis.study_tasks import HeldOutTasks, choose_study_tasks
from synthehr.generate.prepare.real_data import ingest_real_data, screen_identifiers
from synthehr.generate.settings import Training
from synthehr.generate.train.model_size import default_size
from synthehr.messages import require_vacant
from synthehr.model.device import pick_device
from synthehr.predict.futures import SimulationConfig
from synthehr.report.study import write_study
from synthehr.run.folder import open_run
from synthehr.storage import atomic_folder

STUDY_MINUTES = 3.0  # for each generator, by default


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
    training = training or Training()
    out = require_vacant(out, folder=True)
    torch_device = pick_device(device)
    tasks = choose_study_tasks(task, code, after, within)
    simulation = SimulationConfig(futures, seed=seed)
    profile = load_profile(training.profile)
    minutes = training.train_minutes or STUDY_MINUTES
    if training.size == "published":
        raise InputError("The study takes a --size from 1 to 24.")

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".scratch-", dir=out.parent) as scratch, open_run(scratch, create=True) as run:
        demo = ingest_real_data(training, profile, run)["demo"]
        run.record(profile=profile)
        real = screened(open_cohort(run.real), screen_identifiers(run))
        sites = split_into_sites(real, by, seed)
        shared, summaries = agree_on_tokenizer(sites, profile, run.private)
        test = HeldOutTasks.from_cohort(real.split(HELD_OUT), tasks, shared)

        size = int(training.size or default_size(sites[BIG].events, minutes, torch_device))
        arms = ArmTrainer(run.private, shared, minutes, size, seed, torch_device).train_arms(sites)
        bytes_sent = measure_bytes_sent(summaries, shared, arms, run.private)

        by_futures = {name: test.predict_by_futures(arm.generator, simulation) for name, arm in arms.items()}
        by_boosting = {name: test.predict_by_boosting(arm.cohort, shared) for name, arm in arms.items()}
        gap_arms = (LITTLE, LITTLE_MIXED, BIG)
        downstream = {
            "futures": test.score_arms(by_futures, gap_arms),
            "boosting": test.score_arms(by_boosting, gap_arms),
        }
        people = {name: arms[name].cohort.people for name in sites} | {HELD_OUT: test.cohort.people}

    report = StudyReport(ARMS, downstream, people, bytes_sent, by, minutes, futures, demo, test.skipped)
    with atomic_folder(out) as staging:
        write_study(staging, report)
    return report

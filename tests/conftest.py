import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def open_data():
    folder = Path(os.environ.get("SYNTHEHR_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("the open data sets are absent; point SYNTHEHR_DATA at them")
    return folder


@pytest.fixture(scope="session")
def hospital(tmp_path_factory):
    """The simulated hospital as a MEDS folder with splits. Read only."""
    from synthehr.cohort.hospital import write_hospital

    root = tmp_path_factory.mktemp("hospital") / "meds"
    write_hospital(root, patients=2000, seed=0)
    return root


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, hospital):
    """A run with a small model of the simulated hospital, conditioned on diabetes. Copy it before writing."""
    from synthehr.cohort.hospital import DIABETES
    from synthehr.generate.settings import Training
    from synthehr.pipeline.generate import train_generator

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # so that only one worker trains it
    with FileLock(shared / "trained.lock"):
        run = shared / "trained-run"
        if not (run / "private/model").exists():
            train_generator(run, Training(data=hospital, condition_on=[DIABETES], size=2), device="cpu")
    return shutil.copytree(run, tmp_path_factory.mktemp("trained") / "run")  # a copy each, since a run is locked

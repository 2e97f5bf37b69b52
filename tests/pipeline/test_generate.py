"""`generate` and `train` as users run them: options, damage, interruptions and several processes."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time

import polars as pl
import pytest

from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.generate.settings import Request, Training
from synthehr.pipeline.generate import generate_cohort, train_generator
from synthehr.run.folder import Run, open_run
from synthehr.storage import sha256
from tests.generate.short_records import train_on_short_records, write_short_records
from tests.records import frame

SYNTHEHR = [sys.executable, "-m", "synthehr.cli"]
FEW = Request(patients=12, device="cpu")


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    return train_on_short_records(tmp_path_factory.mktemp("short"))


@pytest.fixture
def run(short_run, tmp_path):
    return Run(shutil.copytree(short_run, tmp_path / "run"))


def visits(count):
    return frame(
        *(
            [(None, f"GENDER//{'FM'[n % 2]}"), (0, "VISIT"), (1, "HIV//TEST", n % 3), (2, "LAB", n % 4)]
            for n in range(count)
        )
    )


def contents(folder):
    return {file.relative_to(folder): sha256(file) for file in folder.rglob("*") if file.is_file()}


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.02)


def test_a_trained_run_takes_its_own_options_and_refuses_others(run, short_run, tmp_path):
    model = contents(run.model)
    moved = shutil.copytree(short_run.parent / "meds", tmp_path / "moved")
    generate_cohort(run.path, Training(data=moved, size=1), FEW)
    assert contents(run.model) == model and len(open_cohort(run.candidate)) == 12
    write_cohort(tmp_path / "other", [visits(40)], {})
    for options in ({"data": tmp_path / "other"}, {"size": 3}, {"resplit": True}, {"exclude_code": ["LAB"]}):
        with pytest.raises(InputError, match="differs from what the model"):
            generate_cohort(run.path, Training(**options), FEW)


def test_a_new_candidate_moves_the_release_aside_and_a_refused_one_does_not(run):
    for folder in (run.release, run.report):
        folder.mkdir()
        (folder / "audit.json").write_text("kept")
    with pytest.raises(InputError):
        generate_cohort(run.path, request=Request(where=["NOPE"]))
    assert run.release.exists()
    generate_cohort(run.path, request=FEW)
    assert not run.release.exists() and not run.report.exists()
    assert [file.read_text() for file in run.path.glob("earlier/1/*/audit.json")] == ["kept", "kept"]


def test_an_event_table_trains_without_what_is_excluded(tmp_path):
    visits(60).write_csv(tmp_path / "events.csv")
    (tmp_path / "out.txt").write_text("3\n4\n")
    options = {"exclude_code": ["HIV"], "exclude_patients": tmp_path / "out.txt", "size": 1, "train_minutes": 0.02}
    generate_cohort(tmp_path / "run", Training(data=tmp_path / "events.csv", **options), FEW)
    run = Run(tmp_path / "run")
    assert set(open_cohort(run.real).subjects["subject_id"]) == set(range(60)) - {3, 4}
    assert "HIV" not in (run.model / "tokenizer.json").read_text()
    assert open_cohort(run.candidate).frame().filter(pl.col("code").str.starts_with("HIV")).is_empty()
    assert run.manifest().source.excluded_codes and not run.manifest().demo
    assert run.private.stat().st_mode & 0o077 == 0
    first = run.manifest().model_id
    train_generator(run.path, seed=1, retrain=True)
    assert run.manifest().model_id != first and "HIV" not in (run.model / "tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("patients", "options", "message"),
    [
        (12, {}, "Too few patients"),
        (60, {"exclude_code": ["hiv"]}, "matches no code"),
        (60, {"condition_on": ["X"]}, "condition-on X"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused_and_the_run_stays_usable(tmp_path, patients, options, message):
    write_cohort(tmp_path / "meds", [visits(patients)], {})
    with pytest.raises(InputError, match=message):
        train_generator(tmp_path / "run", Training(data=tmp_path / "meds", **options))
    write_cohort(tmp_path / "good", [visits(60)], {})
    assert train_generator(tmp_path / "run", Training(data=tmp_path / "good", size=1, train_minutes=0.01)).is_dir()


@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "model/tokenizer.json", "model/config.json", "manifest.json"]
)
def test_a_damaged_run_is_refused(run, name):
    (run.private / name).write_bytes((run.private / name).read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged"):
        generate_cohort(run.path, request=FEW)


@pytest.mark.parametrize("name", ["model/config.json", "manifest.json"])
def test_a_newer_format_is_refused(run, name):
    (run.private / name).write_text(json.dumps(json.loads((run.private / name).read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="upgrade synthehr"):
        generate_cohort(run.path, request=FEW)


def test_someone_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "release").mkdir()
    with pytest.raises(InputError, match="did not write"):
        generate_cohort(tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "release"]


def test_a_killed_training_frees_its_lock_and_resumes_from_its_checkpoint(tmp_path):
    run = Run(tmp_path / "run")
    data = write_short_records(tmp_path / "meds", 8000)  # so that training lasts until it is killed
    options = ["--size", "1", "--train-minutes", "0.05", "--patients", "5", "--json"]
    command = [*SYNTHEHR, "generate", "--data", data, "--run", run.path, *options]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_for((run.private / "training/checkpoint.safetensors").exists, process)
        with pytest.raises(InputError, match="Another synthehr command"), open_run(run.path):
            pass
        process.kill()
    assert not run.model.exists() and not run.candidate.exists()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Resuming" in done.stderr and json.loads(done.stdout)["patients"] == 5
    assert not (run.private / "training").exists()


def test_a_kill_or_a_full_disk_while_sampling_leaves_the_earlier_candidate_whole(run):
    generate_cohort(run.path, request=FEW)
    before = contents(run.candidate)
    command = [*SYNTHEHR, "generate", "--run", run.path, "--patients"]
    with subprocess.Popen([*command, "100000"], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: list(run.private.glob(".candidate*")), process)
        process.kill()
    full = subprocess.run(
        [*command, "1000"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
    )
    assert full.returncode == 2 and "Traceback" not in full.stderr
    assert contents(run.candidate) == before
    assert generate_cohort(run.path, request=Request(patients=30)).patients == len(open_cohort(run.candidate)) == 30


def test_two_ranks_train_one_model_and_sample_one_cohort(tmp_path):
    """torchrun listens on every interface, so it runs in a network namespace that has only a loopback."""
    isolated = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    data = write_short_records(tmp_path / "meds", 400)
    options = ["--size", "1", "--train-minutes", "0.03", "--patients", "41", "--mix", "GENDER//F=0.39", "--json"]
    command = ["-m", "--", "synthehr.cli", "generate", "--data", data, "--run", tmp_path / "run", *options]
    done = subprocess.run(
        [*isolated, *torchrun, *command],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    cohort = open_cohort(Run(tmp_path / "run").candidate)
    assert (len(cohort), cohort.events) == (41, json.loads(done.stdout)["events"])
    assert len(cohort.files) >= 2 and cohort.subjects["files"].list.len().max() == 1
    assert cohort.frame().filter(code="GENDER//F").height == 16

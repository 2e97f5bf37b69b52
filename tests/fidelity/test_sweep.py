import json
import shutil

import polars as pl
import pytest
from typer.testing import CliRunner

from synthehr.audit.verdict import CheckGroup, Verdict
from synthehr.cli.main import app
from synthehr.cohort.hospital import write_hospital
from synthehr.cohort.read import ID, Cohort, open_cohort, sort_events
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.generate.settings import Request, Training
from synthehr.pipeline.generate import generate_cohort
from synthehr.pipeline.sweep import sweep_temperatures
from synthehr.run.folder import Run, open_run
from synthehr.storage import sha256


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    write_hospital(folder / "meds", patients=250, seed=0)
    generate_cohort(folder / "run", Training(data=folder / "meds", size=1, train_minutes=0.02), Request(patients=12))
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return Run(shutil.copytree(trained, tmp_path / "run"))


def test_a_sweep_without_the_grammar_shows_glitches_and_changes_nothing_but_its_records(run):
    def files():
        return {file: sha256(file) for file in run.path.rglob("*") if file.is_file()}

    before = files()
    arguments = ["--run", str(run.path), "--temps", "1.5", "--patients", "25", "--no-grammar", "--json"]
    printed = json.loads(CliRunner().invoke(app, ["sweep", *arguments], catch_exceptions=False).stdout)
    assert printed == json.loads((run.report / "sweep.json").read_text())
    assert [(trial["temperature"], trial["glitches"]) for trial in printed["trials"]] == [(1.5, "FAIL")]
    assert {c["name"]: c["verdict"] for c in printed["trials"][0]["checks"]}["unpaired hospital stays"] == "FAIL"
    assert "The grammar was off" in (run.report / "sweep.html").read_text()
    assert {file.name for file, _ in files().items() ^ before.items()} == {"sweep.json", "sweep.html", "manifest.json"}
    assert [(attempt.kind, attempt.barred) for attempt in run.manifest().attempts] == [("sweep", False)]


def test_a_copying_temperature_bars_the_model_and_held_out_is_never_read(run, perfect, monkeypatch):
    real = open_cohort(run.real)
    copies = real.split("train").sample(25).frame().with_columns(ID + 10**7)
    cohorts = {0.5: copies, 1.0: perfect.filter(ID < 10**6 + 25)}
    monkeypatch.setattr(
        "synthehr.pipeline.sweep.write_synthetic",
        lambda run, folder, request: write_cohort(folder, [sort_events(cohorts[request.temperature])], {}),
    )
    read, frame = [], Cohort.frame
    monkeypatch.setattr(Cohort, "frame", lambda self: read.append(self.subjects["subject_id"]) or frame(self))
    report = sweep_temperatures(run.path, temperatures=[1, 0.5], patients=25)
    assert [trial.verdict(CheckGroup.COPIES) for trial in report.trials] == [Verdict.FAIL, Verdict.PASS]
    assert report.recommended is None
    assert run.manifest().barred == {report.model}
    assert set(real.only(pl.concat(read)).subjects["split"]) == {"train", "tuning"}


@pytest.mark.parametrize("temperatures", ["", "warm", "0,1", "nan", "0.7;0.9"])
def test_bad_temperatures_are_refused(tmp_path, temperatures):
    with pytest.raises(InputError, match="--temps takes"):
        sweep_temperatures(tmp_path, temperatures=temperatures)


def test_a_run_without_a_model_is_refused(tmp_path):
    with open_run(tmp_path, create=True):
        pass
    with pytest.raises(InputError, match="no trained model"):
        sweep_temperatures(tmp_path)

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import polars as pl
import pytest
from typer.testing import CliRunner

from synthehr.cli.main import app
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import ID
from synthehr.errors import InputError
from synthehr.fidelity.job import measure_fidelity
from synthehr.pipeline.fidelity import is_released, score_fidelity
from synthehr.run.folder import open_run

AWKWARD = r"LAB//<script>$\frac$[bold]血"


@pytest.fixture(scope="module")
def small(stored, events_of):
    rows = [(s, hours, AWKWARD, s % 2) for s in range(28) for hours in range(3)]
    return stored(events_of([*rows, *((s, None, "GENDER//F", None) for s in range(28))]), pl.lit("train"))


@pytest.fixture
def run(tmp_path, small):
    with open_run(tmp_path / "run", create=True) as run:
        run.record(profile=load_profile().model_dump())
        for folder in (run.real, run.candidate):
            shutil.copytree(small.root, folder)
    return run


def test_the_command_prints_json_and_writes_a_page_where_codes_stay_text(tmp_path, small):
    cohorts = ["--real", str(small.root), "--synthetic", str(small.root)]
    result = CliRunner().invoke(app, ["fidelity", "--run", str(tmp_path), *cohorts, "--json"], catch_exceptions=False)
    printed = json.loads(result.stdout)
    assert (printed["unigram_r2"], printed["dimwise_r2"]) == (1, 1)
    assert {"group": "LAB", "real": 80, "synthetic": 84}.items() <= printed["token_groups"][3].items()
    assert printed == json.loads((tmp_path / "report/fidelity.json").read_text())
    page = (tmp_path / "report/fidelity.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_timelines_are_drawn_only_for_the_released_bytes(run, small):
    def draws_timelines():
        result = CliRunner().invoke(app, ["fidelity", "--run", str(run.path)], catch_exceptions=False)
        assert "Unigram R²" in result.stderr
        return "on a time axis" in (run.report / "fidelity.html").read_text()

    assert not draws_timelines()
    shutil.copytree(run.candidate, run.release)
    assert draws_timelines()
    small.frame().filter(ID > 0).write_parquet(next((run.candidate / "data").rglob("*.parquet")))
    assert not is_released(run)


def test_misuse_gets_a_message(run, small):
    with pytest.raises(InputError, match="together"):
        score_fidelity(run.path, real=small.root)
    with pytest.raises(InputError, match="leave out --person-map"):
        score_fidelity(run.path, person_map="people.csv")
    with pytest.raises(InputError, match="pass a new --run"):
        score_fidelity(run.path, real=small.root, synthetic=small.root)
    shutil.rmtree(run.candidate)
    with pytest.raises(InputError, match="no candidate"):
        score_fidelity(run.path)


def test_fidelity_does_not_import_torch():
    program = "import sys, synthehr.fidelity.job; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_report_of_a_dp_run_says_that_its_budget_does_not_cover_it(run):
    run.record(privacy={"epsilon": 1, "delta": 1e-5, "unit": "subject"})
    assert any("privacy budget" in note for note in score_fidelity(run.path).notes)


def test_another_stay_of_a_training_person_is_not_unseen(stored, small):
    real = stored(small.frame(), pl.when(ID < 14).then(pl.lit("train")).otherwise(pl.lit("held_out")))
    assert measure_fidelity(real, small).patients["unseen"] == 20
    paired = replace(real, subjects=real.subjects.with_columns(person=ID % 14))
    assert measure_fidelity(paired, small).patients["unseen"] == "fewer than 11"


def test_stated_ages_over_89_are_pooled_as_in_a_release(stored, events_of):
    real, synthetic = (stored(events_of([(s, 0, "AGE", age + s % 2) for s in range(28)])) for age in (96, 90))
    report = measure_fidelity(real, synthetic)
    assert report.figures["value_ks"].synthetic.value == 0 and max(report.value_distributions[0].edges) < 92

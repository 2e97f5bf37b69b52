"""The product as a whole: its start-up, and the main job from a trained run to a verified release."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import synthehr
from synthehr.cohort.write import write_cohort
from synthehr.generate.train import standard_training as training
from synthehr.generate.train import train_and_calibrate
from synthehr.model.training.optimise import ValidationScore

ROOT = Path(__file__).parents[1]


def test_the_api_example_runs(trained_run, tmp_path, monkeypatch):
    shutil.copytree(trained_run, tmp_path / "synthehr-run")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1], names)
    assert names["events"].filter(code="GENDER//F").height == 150


def test_a_model_overfitted_on_purpose_fails(hospital, tmp_path, monkeypatch):
    real = synthehr.open_cohort(hospital)
    short = real.subjects.filter(pl.col("events").is_between(40, 70))
    few = real.only(
        short.filter((pl.int_range(pl.len()).over("split") < 50) | (pl.col("split") == "held_out"))["subject_id"]
    )
    write_cohort(tmp_path / "few", few.batches(), {}, splits=few.subjects)
    pretrain = train_and_calibrate.pretrain

    def by_heart(model, corpus, watch, *options, **more):
        watch()
        falling = (1 / check for check in range(1, 99))
        return pretrain(model, corpus, lambda: ValidationScore(next(falling)), epochs=250)

    monkeypatch.setattr(train_and_calibrate, "pretrain", by_heart)
    monkeypatch.setattr(training, "default_dropout", lambda *options: 0.0)
    synthehr.generate_cohort(
        tmp_path / "run", synthehr.Training(data=tmp_path / "few", size=2), synthehr.Request(patients=400)
    )
    assert synthehr.audit_cohort(tmp_path / "run").verdict is synthehr.Verdict.FAIL
    checks = json.loads((tmp_path / "run/report/audit.json").read_text())["checks"]
    assert {check["group"] for check in checks if check["verdict"] == "FAIL"} & {"copies", "membership", "anonymeter"}
    assert not (tmp_path / "run/release").exists()


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")]
)
def test_waiting_threads_give_way_unless_the_user_says_otherwise(given, spins):
    show = "import os, synthehr; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert subprocess.check_output([sys.executable, "-c", show], env=given, text=True).strip() == spins

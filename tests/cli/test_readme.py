"""The README's commands and its example, run as they are written, from a CSV extract."""

import re
import shlex
from contextlib import chdir
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

import synthehr
from synthehr.cli.main import app
from synthehr.cohort.hospital import simulate

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
SHELL = "".join(re.findall(r"```sh\n(.*?)```", README, re.S))
COMMANDS = [shlex.split(line, comments=True)[1:] for line in SHELL.splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Short records keep it quick. People are many, so that no attack fails a sound generator by luck."""
    folder, subject = tmp_path_factory.mktemp("readme"), pl.col("subject_id")
    events, place = simulate(7000, seed=3).filter(pl.len().over(subject) <= 48), subject.rank("dense")
    split = pl.when(place <= 1400).then(pl.lit("train")).when(place <= 1500).then(pl.lit("tuning"))
    events = events.filter(place <= 2500).with_columns(split=split.otherwise(pl.lit("held_out")))
    events.write_csv(folder / "extract.csv")
    return folder


@pytest.fixture(scope="module")
def shown(folder):
    """What each command wrote to the terminal."""
    shown = {}
    with chdir(folder):
        for words in COMMANDS:
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert (result.exit_code, result.stdout) == (0, ""), result.stderr
            shown[words[0]] = result.stderr.splitlines()
    return shown


def test_the_commands_lead_to_a_release_predictions_and_a_federated_study(folder, shown):
    assert list(shown) == ["import", "generate", "fidelity", "audit", "verify", "predict", "federate"]
    assert any("files match the audit, whose verdict was PASS." in line for line in shown["verify"])
    assert pl.read_parquet(folder / "risks.parquet")["predicted_boolean_probability"].is_between(0, 1).all()


def test_every_result_ends_with_where_it_is_and_what_to_do_next(folder, shown):
    for command, (*_, written, step) in shown.items():
        assert step.startswith("Next: ")
        assert command == "verify" or (folder / written.split()[-1].rstrip(".")).exists()
    assert shown["generate"][-1] == shown["fidelity"][-1] == "Next: synthehr audit --run run"


def test_the_example_samples_and_audits_another_cohort(folder, shown, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    exec(re.search(r"```python\n(.*?)```", README, re.S)[1], names)
    assert names["report"].verdict is synthehr.Verdict.PASS
    assert names["events"]["subject_id"].n_unique() == 200
    assert len(synthehr.open_cohort("run/earlier/1/release")) == 1400

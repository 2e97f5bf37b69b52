"""Retraining loses nothing, and is the way out that the audit's remedies promise."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from synthehr.audit.policy import load_policy
from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.generate.checkpoint import TOKENIZER
from synthehr.generate.settings import Request, Training
from synthehr.generate.train import standard_training
from synthehr.pipeline.audit import audit_cohort
from synthehr.pipeline.federate.summarise import summarise_site
from synthehr.pipeline.generate import generate_cohort, train_generator
from synthehr.run.folder import Run, open_run
from synthehr.run.manifest import FORMAT_VERSION
from synthehr.storage import sha256
from synthehr.timeline.tokenizer import load_tokenizer
from tests.records import frame

QUICK = {"size": 1, "train_minutes": 0.005}
TWENTY = load_policy().model_copy(update={"min_people": 20})


def patient(number):
    """The first 15 have a code of their own. YRS is an age, which only a profile can tell."""
    events = [(None, f"GENDER//{'FM'[number % 2]}"), (0, "VISIT"), (1, "LAB", number % 4), (2, "YRS", 60 + number % 40)]
    if number < 15:
        events.append((3, "FIFTEEN"))
    return events


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retraining")
    events = frame(*map(patient, range(200)))
    splits = pl.DataFrame({"subject_id": range(200), "split": ["train"] * 150 + ["tuning"] * 20 + ["held_out"] * 30})
    write_cohort(folder / "meds", [events], {}, splits=splits)
    generate_cohort(folder / "run", Training(folder / "meds", **QUICK), Request(patients=300))
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return Run(shutil.copytree(trained, tmp_path / "run"))


def contents(folder):
    return {file.relative_to(folder): sha256(file) for file in folder.rglob("*") if file.is_file()}


def interrupt(*given, **named):
    raise KeyboardInterrupt


def vocabulary(run):
    return load_tokenizer(run.model / TOKENIZER).names


@pytest.mark.parametrize("options", [{"condition_on": ["TYPO"]}, {"allow_code": ["TYPO"]}, {"exclude_code": ["TYPO"]}])
def test_a_refused_retraining_changes_nothing(run, trained, options):
    before = contents(run.path)
    with pytest.raises(InputError, match="TYPO"):
        train_generator(run.path, Training(trained.parent / "meds", **options), retrain=True)
    assert contents(run.path) == before


def test_a_misspelt_code_does_not_outlive_a_first_training(trained, tmp_path):
    with pytest.raises(InputError, match="TYPO"):
        train_generator(tmp_path, Training(trained.parent / "meds", condition_on=["TYPO"], **QUICK))
    assert train_generator(tmp_path).is_dir()


def test_the_old_model_serves_until_an_interrupted_retraining_is_finished(run, monkeypatch):
    old = run.manifest().model_id
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(standard_training, "fit_generator", interrupt)
        train_generator(run.path, Training(condition_on=["FIFTEEN"]), retrain=True)
    assert generate_cohort(run.path, request=Request(patients=5)).patients == 5
    assert run.manifest().model_id == old

    monkeypatch.setattr(standard_training, "_tokenize", interrupt)  # it resumes, and does not begin again
    train_generator(run.path, Training(condition_on=["FIFTEEN"]), retrain=True)
    assert "FIFTEEN" in load_tokenizer(run.model / TOKENIZER).conditions
    assert run.manifest().model_id == sha256(run.model / "model.safetensors") != old
    assert not run.retraining.path.exists() and not run.candidate.exists()


def test_a_misspelt_code_does_not_cost_an_unfinished_training(trained, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(standard_training, "fit_generator", interrupt)
        train_generator(tmp_path, Training(trained.parent / "meds", **QUICK))
    before = contents(tmp_path)
    with pytest.raises(InputError, match="TYPO"):
        train_generator(tmp_path, Training(condition_on=["TYPO"]))
    assert contents(tmp_path) == before
    monkeypatch.setattr(standard_training, "_tokenize", interrupt)
    assert train_generator(tmp_path, retrain=True).is_dir()


def test_epsilon_is_refused_over_splits_whose_shares_followed_a_count(trained, tmp_path):
    train_generator(tmp_path, Training(trained.parent / "meds", resplit=True, **QUICK))
    with pytest.raises(InputError, match="ε would not hold"):
        train_generator(tmp_path, Training(epsilon=8), retrain=True)


def test_a_refused_command_does_not_erase_that_a_summary_was_sent(trained, tmp_path):
    data = trained.parent / "meds"
    with pytest.raises(InputError, match="TYPO"):
        summarise_site("north", tmp_path / "north.json", tmp_path / "run", Training(data, allow_code=["TYPO"]))
    summarise_site("north", tmp_path / "north.json", tmp_path / "run")
    with pytest.raises(InputError, match="TYPO"):
        train_generator(tmp_path / "run", Training(data, exclude_code=["TYPO"]))
    with pytest.raises(InputError, match="no privacy budget"):
        train_generator(tmp_path / "run", Training(data, epsilon=8))


def test_a_swap_that_was_cut_short_is_finished_by_the_next_command(run, monkeypatch):
    old = run.manifest().model_id
    rename = Path.rename

    def die_at_the_model(self, target):
        if target == run.model:
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", die_at_the_model)
        train_generator(run.path, seed=1, retrain=True)
    with open_run(run.path):
        assert run.manifest().model_id == sha256(run.model / "model.safetensors") != old


def test_retraining_with_a_profile_pools_the_ages_that_it_names(run, tmp_path):
    (tmp_path / "profile.toml").write_text("age = '^YRS$'")
    train_generator(run.path, Training(profile=tmp_path / "profile.toml"), retrain=True)
    generate_cohort(run.path)
    for cohort in (run.cohort(), open_cohort(run.candidate)):
        assert cohort.frame().filter(code="YRS")["numeric_value"].max() == 90


def test_a_higher_min_people_is_met_by_following_the_audits_advice(run):
    def rare_codes(report):
        return next(check for check in report.checks if check.name == "rare codes")

    failed = rare_codes(audit_cohort(run.path, policy=TWENTY))
    assert failed.verdict == "FAIL" and "--retrain" in failed.remedy
    with pytest.raises(InputError, match=r"min_people differs .* --retrain"):
        generate_cohort(run.path, Training(policy=TWENTY))
    train_generator(run.path, retrain=True)
    generate_cohort(run.path)
    report = audit_cohort(run.path)
    assert "FIFTEEN" not in vocabulary(run)
    assert (rare_codes(report).verdict, report.policy["min_people"]) == ("PASS", 20)


def test_a_run_of_format_version_1_opens_and_keeps_its_splits(run):
    current = json.loads(run.manifest_file.read_text())
    options = {"resplit": False, "exclude_code": [], "condition_on": [], "bins": "fitted", "size": "1"}
    first = {
        "format_version": 1,
        "attempts": [{"time": "2026-05-01T10:00:00+00:00", "model": "0a", "verdict": "FAIL", "barred": True}],
        "training": {"options": options | {"data": {"file": "0b"}, "train_minutes": 0.005}, "seed": 0, "size": "1"},
        "source": {"hashes": {"file": "0b"}, "excluded_codes": False, "excluded_patients": False},
        "sources": {"packs": {}, "codes": [], "tokenizer": None, "unaudited": False},
        "candidate": {"temperature": 1.0, "patients": 300, "capped": 0},
    }
    run.manifest_file.write_text(json.dumps(first | {key: current[key] for key in ("profile", "demo", "model")}))
    splits = open_cohort(run.real).subjects.sort("subject_id")["split"]
    with pytest.raises(InputError, match="ε would not hold"):
        train_generator(run.path, Training(epsilon=8), retrain=True)
    train_generator(run.path, retrain=True)
    assert open_cohort(run.real).subjects.sort("subject_id")["split"].equals(splits)
    assert (run.manifest().format_version, run.manifest().barred) == (FORMAT_VERSION, {"0a"})

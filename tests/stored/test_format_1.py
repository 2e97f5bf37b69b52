"""What synthehr 0.1.0 stored still opens and works. `make_format_1.py` says how the fixtures were made."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import synthehr
from synthehr import Request, Training, Verdict
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.model.corpus import build_corpus
from synthehr.model.likelihood import timeline_losses
from synthehr.timeline.encode import encode

FIXTURES = Path(__file__).parent / "format-1"
RECORDED = json.loads((FIXTURES / "recorded.json").read_text())
A_FEW = Request(patients=8, device="cpu")
ONE_STEP = 1e-6  # minutes


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Work inside a whole copy of the fixtures, in float32, as their figures were computed."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "stored"))
    for copy, original in json.loads(Path("copies.json").read_text()).items():
        Path(copy).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


def contents(folder):
    files = {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
    assert files
    return files


def weights(run):
    return Path(run, "private/model/model.safetensors").read_bytes()


def splits(run):
    return dict(synthehr.open_cohort(Path(run, "private/real")).subjects.select("subject_id", "split").rows())


def manifest(run):
    return json.loads(Path(run, "private/manifest.json").read_text())


def attempts(run):
    return [attempt["verdict"] for attempt in manifest(run)["attempts"]]


def assert_is_a_cohort(sampled, patients):
    events = synthehr.open_cohort(sampled.path).frame()
    assert events["subject_id"].n_unique() == patients
    assert events["code"].str.starts_with("LAB//").sum() > patients


def assert_as_recorded(table, recorded):
    expected = pl.DataFrame(recorded)
    assert_frame_equal(table.select(expected.columns), expected, check_dtypes=False, rel_tol=1e-3, abs_tol=1e-6)


@pytest.mark.parametrize("run", ["run", "private-run"])
def test_a_generators_losses_are_as_recorded(run):
    checkpoint = load_checkpoint(Path(run, "private/model"), torch.device("cpu"))
    corpus = build_corpus(
        encode(synthehr.open_cohort("patients").frame(), checkpoint.tokenizer), checkpoint.model.vocab
    )
    losses, _ = timeline_losses(checkpoint.model, corpus, np.arange(len(corpus)), 100)
    np.testing.assert_allclose(losses, RECORDED["losses"][run], atol=1e-4)


def test_a_run_generates_and_is_audited_with_its_model_splits_and_history():
    model, people, history, release = weights("run"), splits("run"), attempts("run"), contents("run/release")
    assert_is_a_cohort(synthehr.generate_cohort("run", request=Request(patients=30, seed=1, device="cpu")), 30)
    report = synthehr.audit_cohort("run")
    assert report.checks
    assert report.verdict is not Verdict.FAIL
    assert report.earlier_releases == 1
    assert (weights("run"), splits("run")) == (model, people)
    assert attempts("run") == [*history, report.verdict.value]
    assert contents("run/earlier/1/release") == release


def test_a_run_is_retrained_on_the_same_splits():
    model, people, history = weights("run"), splits("run"), attempts("run")
    synthehr.train_generator("run", Training(train_minutes=ONE_STEP), device="cpu", retrain=True)
    assert weights("run") != model
    assert (splits("run"), attempts("run")) == (people, history)


def test_a_release_is_intact_until_it_is_changed():
    assert synthehr.verify_release("run/release").intact
    Path("run/release/data/train/0.parquet").write_bytes(b"other")
    assert not synthehr.verify_release("run/release").intact


def test_a_private_run_generates_and_its_audit_states_its_epsilon():
    model = weights("private-run")
    assert_is_a_cohort(synthehr.generate_cohort("private-run", request=A_FEW), A_FEW.patients)
    assert synthehr.audit_cohort("private-run").privacy["epsilon"] == RECORDED["epsilon"]
    assert json.loads(Path("private-run/report/audit.json").read_text())["privacy"]["epsilon"] == RECORDED["epsilon"]
    assert weights("private-run") == model


def test_a_private_run_still_refuses_to_spend_its_budget_again():
    with pytest.raises(synthehr.InputError, match=r"priva|budget|epsilon"):
        synthehr.train_generator("private-run", device="cpu", retrain=True)


def test_a_query_model_gives_the_recorded_answers_without_training():
    model = contents("run/private/query")
    answers = synthehr.query("run", data="patients", device="cpu", **RECORDED["query"])
    assert contents("run/private/query") == model
    assert_as_recorded(answers, RECORDED["answers"])


def test_a_pack_generates_at_another_site():
    synthehr.write_hospital(Path("south"), 200, seed=2)
    sampled = synthehr.generate_cohort("south-run", Training(data="south", generator="pack"), A_FEW)
    assert_is_a_cohort(sampled, A_FEW.patients)
    assert weights("south-run") == Path("pack/model.safetensors").read_bytes()


def test_a_pack_is_started_from():
    synthehr.write_hospital(Path("south"), 200, seed=2)
    training = Training(data="south", start_from="pack", train_minutes=ONE_STEP)
    sampled = synthehr.generate_cohort("south-run", training, A_FEW)
    assert_is_a_cohort(sampled, A_FEW.patients)
    assert synthehr.open_cohort(sampled.path).metadata()["synthehr"]["packs"]  # north must clear the cohort
    assert weights("south-run") != Path("pack/model.safetensors").read_bytes()


def test_a_summary_merges_into_the_same_tokenizer_and_with_a_new_summary():
    alone = synthehr.merge_summaries(["north.json"], "alone.json")
    merged, before = (json.loads(path.read_text()) for path in (alone, Path("shared.json")))
    assert {key: merged[key] for key in before} == before
    synthehr.write_hospital(Path("south"), 200, seed=2)
    synthehr.summarise_site("south", "south.json", "south-run", Training(data="south"))
    both = synthehr.merge_summaries(["north.json", "south.json"], "both.json")
    assert "MEDICATION" in both.read_text()
    assert "MEDICATION" not in alone.read_text()  # north excluded these


def test_a_merged_tokenizer_is_trained_with_and_keeps_its_id():
    """Or else a new site's pack could not be distilled together with the stored one."""
    synthehr.write_hospital(Path("south"), 200, seed=2)
    training = Training(data="south", tokenizer="shared.json", size=1, train_minutes=ONE_STEP)
    synthehr.train_generator("south-run", training, device="cpu")
    assert manifest("south-run")["sources"]["tokenizer"] == manifest("run")["sources"]["tokenizer"]


def test_an_outcome_model_gives_the_recorded_scores():
    scores = synthehr.score_outcomes("outcome-model", "patients", "risks.parquet")
    assert_as_recorded(scores, RECORDED["scores"])

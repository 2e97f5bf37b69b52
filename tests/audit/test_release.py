"""A run from candidate to release, and what its recipient can check."""

import json
import re
import shutil
import subprocess
import sys

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from synthehr.audit.attempts import AuditContext, run_audit
from synthehr.audit.policy import load_policy
from synthehr.audit.release import verify_release
from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import Check, CheckGroup, Verdict
from synthehr.cli.main import app
from synthehr.cohort.layout import METADATA_FILES
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import ID, open_cohort
from synthehr.errors import InputError
from synthehr.generate.prepare.external_inputs import validate_external_inputs
from synthehr.generate.settings import Request, Training
from synthehr.pipeline import audit as audit_pipeline
from synthehr.pipeline.audit import audit_cohort
from synthehr.pipeline.generate import generate_cohort, train_generator
from synthehr.run.folder import Run
from tests.audit.examples import named

SHARD = "data/train/0.parquet"


def record_failure(run, kind, check):
    return run_audit(Run(run), AuditContext(kind, "first", load_policy()), None, further=[check])


def without_release(run):
    """Put a run back to before its first audit."""
    for folder in ("release", "report", "private/released"):
        shutil.rmtree(run / folder)


def test_a_pass_releases_the_audited_bytes_and_nothing_else(released):
    run, report = released
    assert (report.verdict, report.weights_verdict) == ("PASS", "PASS")
    names = {path.relative_to(run / "release").as_posix() for path in (run / "release").rglob("*") if path.is_file()}
    assert names == {SHARD, *METADATA_FILES, "audit.json", "DATA_CARD.md", "SHA256SUMS"}
    assert (run / "release" / SHARD).read_bytes() == (run / "private/candidate" / SHARD).read_bytes()
    meds.DataSchema.validate(pq.read_table(run / "release" / SHARD))
    assert verify_release(run / "release", run / "report/audit.json").intact


def test_the_page_and_the_card_say_how_the_cohort_was_made(released):
    for name in ("report/audit.html", "release/DATA_CARD.md"):
        text = (released[0] / name).read_text(encoding="utf-8")
        for phrase in ("Demo output", "ε = 2.5", "does not cover", "Some codes were excluded", "not a legal opinion"):
            assert phrase in text


def test_verify_notices_any_changed_missing_or_added_file(run):
    folder = run / "release"
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        original = path.read_bytes()
        path.write_bytes(original + b" ")
        assert not verify_release(folder).intact
        path.write_bytes(original)
    (folder / SHARD).rename(folder / "data/.extra")
    assert verify_release(folder).problems == [f"{SHARD} is missing.", "data/.extra was not audited."]
    assert CliRunner().invoke(app, ["verify", str(folder)]).exit_code == 1
    with pytest.raises(InputError, match="not a synthehr release"):
        verify_release(run / "private")


def test_a_copy_withdraws_the_release_and_bars_the_model(case, run):
    target = case.long_record(case.members)
    case.put_candidate(run, pl.concat([case.stand_in, case.as_synthetic(target, 2 * 10**12)]))
    assert named(audit_cohort(run).checks) == {"copied records"}
    assert not (run / "release").exists()
    assert (run / "earlier/1/WITHDRAWN.txt").exists()
    assert set(pl.read_csv(run / "private/matches.csv")["real_subject_id"]) == {target["subject_id"][0]}

    case.put_candidate(run, case.stand_in)
    again = audit_cohort(run)
    assert named(again.checks) == {"model's earlier attempts"}
    assert again.earlier_attempts == {"PASS": 1, "FAIL": 1}

    Run(run).record(model={"id": "second"})
    case.put_candidate(run, case.stand_in, model="second")
    assert audit_cohort(run).release == run / "release"


def test_sampling_again_does_not_clear_a_model_that_has_leaked(trained_run, tmp_path):
    run = Run(shutil.copytree(trained_run, tmp_path / "run"))
    generate_cohort(run.path, request=Request(patients=30, device="cpu"))
    members = run.cohort().split("train")
    target = members.subjects.sort("events", ID)["subject_id"][len(members) * 3 // 4]
    shard = open_cohort(run.candidate).files[0]
    sampled = pl.read_parquet(shard)
    copy = members.only([target]).frame().with_columns(subject_id=pl.lit(sampled["subject_id"].max() + 1, pl.Int64))
    pl.concat([sampled, copy], how="diagonal_relaxed").write_parquet(shard)
    assert "copied records" in named(audit_cohort(run.path).checks)
    assert target in pl.read_csv(run.private / "matches.csv")["real_subject_id"]

    generate_cohort(run.path, request=Request(patients=30, seed=1, device="cpu"))
    again = audit_cohort(run.path)
    assert named(again.checks, "PASS") >= {"copied records", "ids", "dates", "ages", "foreign metadata", "valid MEDS"}
    assert "model's earlier attempts" in named(again.checks)
    assert again.earlier_attempts == {"FAIL": 1}
    assert not run.release.exists()


@pytest.mark.parametrize(
    ("name", "group", "barred"),
    [
        ("linkability", "anonymeter", True),
        ("rare values", "rare", True),
        ("identifiers", "rare", True),
        ("ids", "rare", False),
    ],
)
def test_any_leak_that_another_seed_could_hide_bars_the_model(run, name, group, barred):
    record_failure(run, "sweep", Check(name, CheckGroup(group), Verdict.FAIL, ""))
    assert ("first" in Run(run).manifest().barred) == barred
    assert (run / "release").exists() != barred


def test_barring_a_model_withdraws_its_earlier_releases_and_no_others(run, tmp_path):
    first = Run(run).archive_release()
    moved_away, other = (shutil.copytree(first, run / f"earlier/{number}") for number in (2, 3))
    handed_out = (moved_away / "release").rename(tmp_path / "handed out")
    (other / "release/audit.json").write_text(json.dumps({"format_version": 1, "files": {SHARD: "another model's"}}))
    assert verify_release(first / "release").intact

    record_failure(run, "sweep", Check("copied records", CheckGroup.COPIES, Verdict.FAIL, ""))
    assert {path.parent for path in run.glob("earlier/*/WITHDRAWN.txt")} == {first, moved_away}
    assert "withdrawn" in verify_release(first / "release").problems[0]
    with pytest.raises(InputError, match="withdrawn"):
        train_generator(tmp_path / "new run", Training(run / "private/real", synthetic=[first / "release"]))
    with pytest.raises(InputError, match="withdrawn"):
        validate_external_inputs(Training(synthetic=[handed_out]), load_profile(), Run(run).manifest().barred)


def test_auditing_again_changes_neither_the_release_nor_its_report(run, tmp_path):
    def published():
        files = [*(run / "release").rglob("*.*"), run / "release/SHA256SUMS", *run.glob("report/audit.*")]
        return {file: file.read_bytes() for file in files}

    before = published()
    assert audit_cohort(run).page == run / "report/audit-again.html"
    assert published() == before
    (run / "release").rename(tmp_path / "handed out")
    assert audit_cohort(run).release == run / "release"
    assert published() == before
    assert verify_release(tmp_path / "handed out", run / "report/audit.json").intact
    assert json.loads((run / "report/audit-again.json").read_bytes())["earlier_attempts"] == {"PASS": 2}


def test_the_report_of_a_release_that_was_moved_away_outlives_the_next_candidate(run, tmp_path):
    (run / "release").rename(tmp_path / "handed out")
    assert verify_release(tmp_path / "handed out", Run(run).archive_release() / "report/audit.json").intact


def test_a_dp_release_holds_no_figure_of_the_real_data(released):
    run, report = released
    published = json.loads((run / "release/audit.json").read_bytes())
    assert published["population"].keys() == {"synthetic_patients", "synthetic_events"}
    assert all(check.keys() == {"name", "group", "verdict"} for check in published["checks"])
    assert not published.keys() & {"sensitivity", "fidelity", "weights", "advice", "identifiers", "earlier_attempts"}
    card = (run / "release/DATA_CARD.md").read_text(encoding="utf-8")
    assert not re.search(rf"{report.population['members']} training|R²|AUC", card)
    assert json.loads((run / "report/audit-figures.json").read_bytes()) == report.as_json()


def test_a_dp_run_is_never_advised_to_retrain(run):
    checks = record_failure(
        run, "audit", Check("copied records", CheckGroup.COPIES, Verdict.FAIL, "", f"{RETRAIN} See X.")
    )
    assert not any("--retrain" in check.remedy for check in checks)
    assert checks[0].remedy.startswith("See X. A private run cannot be trained again")


def test_a_release_that_was_moved_away_still_counts(case, run):
    shutil.rmtree(run / "release")
    case.put_candidate(run, case.stand_in.filter(ID % 2 == 0))
    report = audit_cohort(run)
    assert report.earlier_releases == 1
    assert any("with earlier releases" in check.name for check in report.checks)


def test_a_fail_is_recorded_before_it_can_be_read(case, run, monkeypatch):
    def die(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(audit_pipeline, "write_json", die)
    case.put_candidate(run, case.stand_in, grammar=False)
    with pytest.raises(KeyboardInterrupt):
        audit_cohort(run)
    assert Run(run).manifest().attempts[-1].failed == ["glitches"]
    assert not (run / "release").exists()
    assert not (run / "report/audit.json").exists()


@pytest.mark.parametrize("folder", ["candidate", ".scratch-audited"])
def test_a_byte_changed_after_the_checks_is_never_released(run, monkeypatch, folder):
    original = (run / "release" / SHARD).read_bytes()
    data_card = audit_pipeline.data_card
    without_release(run)

    def tamper(report):
        (run / "private" / folder / SHARD).write_bytes(original + b"x")
        return data_card(report)

    monkeypatch.setattr(audit_pipeline, "data_card", tamper)
    if folder == "candidate":
        assert (audit_cohort(run).release / SHARD).read_bytes() == original
    else:
        with pytest.raises(InputError, match="changed"):
            audit_cohort(run)
        assert not (run / "release").exists()


def test_a_looser_policy_shows_wherever_the_pass_does(run, tmp_path):
    without_release(run)
    Run(run).record(privacy=None)
    (tmp_path / "policy.toml").write_text("max_auc = 0.7")
    result = CliRunner().invoke(app, ["audit", "--run", str(run), "--policy", str(tmp_path / "policy.toml"), "--json"])
    assert (result.exit_code, json.loads(result.stdout)["loosened"]) == (0, ["max_auc"])
    pages = [(run / name).read_text(encoding="utf-8") for name in ("report/audit.html", "release/DATA_CARD.md")]
    for text in (result.stderr, verify_release(run / "release").headline, *pages):
        assert "PASS under a looser policy" in text
    assert (run / "release/audit.json").read_bytes() == (run / "report/audit.json").read_bytes()
    assert json.loads((run / "release/audit.json").read_bytes())["sensitivity"]


def test_another_generators_ids_and_dates_are_advice_and_nothing_is_released(case, tmp_path):
    events = case.stand_in.with_columns(ID.rank("dense").cast(pl.Int64) + case.splits["subject_id"].min())
    report = audit_cohort(tmp_path / "run", real=case.real.root, synthetic=case.write(events).root)
    assert report.verdict == "PASS"
    assert any("ids that real subjects have" in line for line in report.advice)
    assert not (tmp_path / "run/release").exists()


def test_wrong_usage_is_refused(case, run):
    with pytest.raises(InputError, match="holds a model"):
        audit_cohort(run, real=case.real.root, synthetic=case.real.root)
    with pytest.raises(InputError, match="together"):
        audit_cohort(run, real=case.real.root)
    Run(run).record(model={"id": "second"})
    with pytest.raises(InputError, match="not from its present model"):
        audit_cohort(run)
    (run / "private/candidate" / SHARD).write_bytes(b"PAR1")
    with pytest.raises(InputError, match="Cannot read"):
        audit_cohort(run)


@pytest.mark.parametrize("non_members", [0, 10])
def test_a_small_cohort_is_inconclusive_and_says_how_many_are_needed(case, make_case, tmp_path, non_members):
    small = make_case(case.non_members, members=80, non_members=non_members)
    options = ["--real", small.real.root, "--synthetic", small.write(small.stand_in).root, "--run", tmp_path / "run"]
    result = CliRunner().invoke(app, ["audit", *map(str, options), "--json"])
    assert result.exit_code == 3
    assert "at least 100 non-members" in result.stderr
    assert "crashed" not in result.stdout
    assert json.loads(result.stdout)["population"]["non_members"] in ("0", "fewer than 11")


def test_the_audit_does_not_import_torch():
    code = "import sys, synthehr.pipeline.audit; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_killed_audit_leaves_no_release_and_the_same_command_finishes(run):
    without_release(run)
    run = Run(run)
    # The process kills itself at the worst moment: with the release staged and about to be renamed.
    kill = "import os, pathlib; rename = pathlib.Path.rename; pathlib.Path.rename = lambda self, to: "
    kill += "os.kill(os.getpid(), 9) if to.name == 'release' else rename(self, to); import synthehr.cli.__main__"
    assert (
        subprocess.run([sys.executable, "-c", kill, "audit", "--run", run.path], capture_output=True).returncode == -9
    )
    assert not run.release.exists()
    assert audit_cohort(run.path).verdict == "PASS" and verify_release(run.release).intact

import json
import shutil
from datetime import timedelta

import meds
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from synthehr.cli.main import app
from synthehr.cohort.hospital import simulate
from synthehr.cohort.read import ID, PEOPLE_FILE, TIME, open_cohort
from synthehr.errors import InputError
from synthehr.fidelity.result import rounded_count
from synthehr.pipeline.generate import train_generator
from synthehr.pipeline.predict import predict_outcomes
from synthehr.predict.cases import read_labels, seen_in_training
from synthehr.predict.estimates import CLASS, NUMBER, RISK
from synthehr.predict.output import evaluation_table
from synthehr.predict.task import load_task, shipped_tasks
from synthehr.run.folder import Run
from synthehr.stats.auc import auc

ADMITTED = {"code": "HOSPITAL_ADMISSION", "within": "30d", "futures": 3}


def changed_after(events, cuts):
    """Return the events up to each subject's `cut`, and those followed by a late race, an admission and a death."""
    kept = events.join(cuts, on="subject_id").filter(TIME.is_null() | (pl.col("cut") >= TIME)).drop("cut")
    added = ["RACE//ASIAN", "HOSPITAL_ADMISSION//URGENT//PHYSICIAN REFERRAL", "MEDS_DEATH"]
    late = [cuts.select(ID, time=pl.col("cut") + timedelta(seconds=1), code=pl.lit(code)) for code in added]
    return kept, pl.concat([kept, *late], how="diagonal")


@pytest.mark.parametrize("method", ["futures", "query"])
def test_nothing_after_the_prediction_time_changes_a_prediction(query_run, few_patients, as_meds, method):
    events = few_patients.filter(~pl.col("code").str.starts_with("RACE"))
    options = {**ADMITTED, "after": "50d", "method": method, "score": False}
    before = predict_outcomes(query_run, data=as_meds(events), **options).table
    assert before[RISK].n_unique() > 5
    for changed in changed_after(events, before.select(ID, cut="prediction_time")):
        after = predict_outcomes(query_run, data=as_meds(changed), **options).table
        assert after.select(ID, "prediction_time", RISK).equals(before.select(ID, "prediction_time", RISK))
    assert after["boolean_value"].all()


def test_an_early_prediction_is_unchanged_when_later_ones_vanish_but_changes_with_the_seed(run, few_patients, as_meds):
    options = {"task": "icu-admission", "futures": 3, "score": False}
    before = predict_outcomes(run, data=as_meds(few_patients), **options).table
    firsts = before.unique("subject_id", keep="first", maintain_order=True)
    cut = as_meds(changed_after(few_patients, firsts.select(ID, cut="prediction_time"))[0])
    assert firsts.height < before.height
    assert predict_outcomes(run, data=cut, **options).table[RISK].to_numpy() == pytest.approx(
        firsts[RISK].to_numpy(), abs=1e-4
    )
    assert (predict_outcomes(run, data=cut, seed=1, **options).table[RISK] != firsts[RISK]).all()


def test_every_shipped_task_runs(run, few_patients, as_meds, tmp_path):
    result = predict_outcomes(
        run, task="all", data=as_meds(few_patients), futures=2, max_events=40, out=tmp_path / "all", score=False
    )
    assert sorted(result.tables) == shipped_tasks()
    for name, table in result.tables.items():
        column = {"probability": RISK, "class": CLASS, "number": NUMBER}[load_task(name).answer]
        known = table.drop_nulls(load_task(name).column)
        assert pl.read_parquet(tmp_path / f"all/{name}.parquet")[column].equals(known[column])
        assert pl.read_parquet(tmp_path / f"all/{name}.details.parquet")[column].equals(table[column])
        assert table[column].count()


@pytest.mark.slow
def test_every_shipped_task_beats_chance(tmp_path):
    train_generator(tmp_path / "run")
    for name, table in predict_outcomes(tmp_path / "run", task="all", score=False).tables.items():
        task = load_task(name)
        table = table.drop_nulls(task.column)
        truth = table[task.column]
        if task.answer == "probability":
            assert auc(truth.to_numpy(), table[RISK].to_numpy()) > 0.54, name
        elif task.answer == "class":
            assert (truth == table[CLASS]).mean() > 0.5
        else:
            assert table.select(pl.corr(task.column, NUMBER, method="spearman")).item() > 0.3, name


def test_the_command_writes_the_evaluation_schema_and_a_report_that_names_no_patient(run, held_out, tmp_path):
    out = tmp_path / "risks.parquet"
    arguments = ["predict", "--run", str(run), "--task", "ed-admission", "--futures", "4", "--out", str(out), "--json"]
    printed = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    table = pq.read_table(out)
    meds.LabelSchema.validate(table.drop_columns(["predicted_boolean_value", RISK]))
    assert (table.schema.field(RISK).type, out.stat().st_mode & 0o077) == ("float", 0)
    assert set(table["subject_id"].to_pylist()) <= set(held_out.subjects["subject_id"])

    (task,) = printed["tasks"]
    scores = task["everyone"]["scores"]
    assert scores["zero_shot"]["auroc"]["value"] == pytest.approx(
        auc(*(table[c].to_numpy() for c in ("boolean_value", RISK))), abs=1e-6
    )
    assert all(scores[model]["auroc"]["low"] > 0.7 for model in ("zero_shot", "linear", "boosting"))
    assert {"female", "male", "RACE//WHITE"} <= {group["name"] for group in task["groups"]}
    assert json.loads((Run(run).report / "prediction.json").read_text())["tasks"] == printed["tasks"]
    assert "not a medical device" in (Run(run).report / "prediction.html").read_text()
    assert sorted(path.name for path in Run(run).report.iterdir()) == ["prediction.html", "prediction.json"]


def test_a_label_file_keeps_its_rows_order_and_answers_and_only_unseen_patients_are_scored(run, hospital, tmp_path):
    cohort = open_cohort(hospital).sample(300)
    events = cohort.frame()
    labels = events.group_by(ID).agg(prediction_time=TIME.max()).sort(ID, descending=True)
    early = labels.head(1).with_columns(pl.col("prediction_time") - timedelta(days=60_000))
    labels = pl.concat([labels, labels.head(2), early]).with_columns(boolean_value=ID % 2 == 0, float_value=None)
    labels.cast({"prediction_time": pl.Datetime("ns", "UTC"), "subject_id": pl.UInt32}).write_parquet(
        tmp_path / "l.parquet"
    )
    result = predict_outcomes(run, at=tmp_path / "l.parquet", **ADMITTED)
    assert result.table.select(labels.columns[:3]).equals(labels.drop("float_value"))
    dead = result.table.head(300).filter(ID.is_in(events.filter(code="MEDS_DEATH")["subject_id"].implode()))
    assert dead.height and dead[RISK].max() == 0
    assert result.table[RISK].is_between(0, 1).all()
    scored = result.report.tasks[0].everyone
    assert scored.cases == rounded_count(labels.join(cohort.split("held_out").subjects, on="subject_id").height)
    assert "boosting" in scored.scores


@pytest.mark.parametrize("method", ["futures", "query"])
def test_a_stay_that_is_not_over_gets_a_risk_but_no_label(query_run, few_patients, as_meds, tmp_path, method):
    admitted = TIME.filter(pl.col("code").str.starts_with("HOSPITAL_ADMISSION")).max().over(ID)
    events = few_patients.filter(TIME.is_null() | (admitted >= TIME) | (ID % 2 == 0))
    options = {"task": "hospital-mortality", "method": method, "futures": 1, "max_events": 20, "score": False}
    files = predict_outcomes(query_run, data=as_meds(events), out=tmp_path / "risks.parquet", **options).files
    scorable, details = map(pl.read_parquet, files)
    still_in = events.filter(ID % 2 == 1).group_by(ID).agg(prediction_time=TIME.max())
    unknown = details.join(still_in, on=still_in.columns, how="semi")
    assert unknown[RISK].count() == unknown["boolean_value"].null_count() == unknown.height > 0
    known = details.join(still_in, on=still_in.columns, how="anti", maintain_order="left")
    assert scorable.drop("predicted_boolean_value").equals(known.select(ID, "prediction_time", "boolean_value", RISK))


@pytest.mark.parametrize(("name", "answer"), [("icu-mortality", False), ("drg", "DRG//1"), ("sofa", 2.0)])
def test_no_kind_of_task_writes_a_null_or_made_up_label(hours, name, answer):
    task = load_task(name)
    answers = {task.column: [None, answer], RISK: 0.1, CLASS: "DRG//2", NUMBER: 3.0}
    table = pl.DataFrame({"subject_id": [1, 2], "prediction_time": hours(0), **answers})
    assert evaluation_table(table, task).select(ID, task.column).rows() == [(2, answer)]
    unlabelled = evaluation_table(table.head(1), task)
    assert unlabelled.height == 1 and task.column not in unlabelled.columns


def test_patients_are_recognised_by_their_records_and_not_by_ids_alone(run, hospital, as_meds):
    real = open_cohort(Run(run).real)
    assert seen_in_training(open_cohort(hospital), real).height == len(real.split("train", "tuning"))
    assert seen_in_training(open_cohort(as_meds(simulate(50, seed=5))), real).is_empty()


def test_the_source_data_is_counted_in_the_runs_people_and_is_not_called_a_demo(run, hospital, tmp_path):
    copy = Run(shutil.copytree(run, tmp_path / "run"))
    subjects = open_cohort(copy.real).subjects
    ten = pl.when(pl.col("split") == "held_out").then(-(ID % 10)).otherwise(ID)
    subjects.select(ID, person=ten).write_parquet(copy.real / PEOPLE_FILE)
    report = predict_outcomes(copy.path, data=hospital, task="ed-admission", futures=1, max_events=1).report
    assert report.tasks[0].everyone is None and "person map" in report.unit and not report.demo


def test_a_label_files_whole_numbers_are_answers(held_out, hours, tmp_path):
    labels = held_out.subjects.select(ID, prediction_time=hours(0), integer_value=7, float_value=None)
    labels.write_parquet(tmp_path / "l.parquet")
    assert (read_labels(tmp_path / "l.parquet", held_out)["float_value"] == 7).all()
    labels.with_columns(float_value=np.nan).drop("integer_value").write_parquet(tmp_path / "l.parquet")
    assert "float_value" not in read_labels(tmp_path / "l.parquet", held_out).columns


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "either --task"),
        ({"code": "SOFA", "after": "1d"}, "needs a horizon"),
        ({"code": "SOFA", "within": "1d"}, "Say when"),
        ({"code": "NO//SUCH", "within": "1d", "after": "1d"}, "lacks the codes"),
        ({"code": ["SOFA", "SOFFA"], "within": "1d", "after": "1d"}, "SOFFA"),
        ({"code": "GENDER//F", "within": "1d", "after": "1d"}, "no timed code"),
        ({"task": "sofa", "within": "1d"}, "own start and horizon"),
        ({"task": "sofa", "futures": 0}, "--futures"),
        ({"task": "sofa", "estimator": "reach"}, "one probability or class"),
        ({"task": "sofa", "method": "guess"}, "--method"),
        ({"task": "sofa", "embeddings": "vectors.parquet"}, "add --method query"),
        ({"task": "sofa", "split": "test"}, "--split"),
        ({"task": "sofa", "at": "missing.parquet"}, "Cannot read"),
    ],
)
def test_bad_requests_get_a_sentence(run, options, complaint):
    with pytest.raises(InputError, match=complaint):
        predict_outcomes(run, **options)


@pytest.mark.parametrize("place", ["report/risks.parquet", "release/data/x.parquet", "private/real/data/x.parquet"])
def test_predictions_are_never_written_where_they_would_be_passed_on_or_read_as_data(run, place):
    with pytest.raises(InputError, match=r"passed on|change the input"):
        predict_outcomes(run, task="sofa", out=run / place)


def test_a_number_is_scored_beside_baselines(run):
    sofa = predict_outcomes(run, task="sofa", futures=5).report.tasks[0].everyone
    assert all(0.3 < sofa.scores[model]["mae"].value < 2.5 for model in ("zero_shot", "linear", "boosting"))


@pytest.mark.slow
def test_a_class_is_scored_beside_baselines(run):
    drg = predict_outcomes(run, task="drg", futures=2)
    assert (drg.table[CLASS] == drg.table["categorical_value"]).mean() > 0.3
    top_five = drg.table["class_probabilities"]
    assert top_five.equals(top_five.list.sort(descending=True))
    assert top_five.list.sum().max() <= 1 + 1e-6
    assert top_five.list.sum().mean() > 0.5  # of one patient's probability, five classes may hold less than half
    assert drg.report.tasks[0].everyone.scores["linear"]["top_1"].value > 0.5

import json
from dataclasses import replace

import meds
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from synthehr.audit.verdict import Verdict, overall
from synthehr.cli.main import app
from synthehr.cohort.read import open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.federate.outcome.evaluate import check_classifier_membership, train_centralised
from synthehr.federate.outcome.examples import OutcomeExamples
from synthehr.federate.outcome.initialise import outcome_task, plan_from_files
from synthehr.federate.outcome.plan import Federation, load_classifier, save_classifier
from synthehr.federate.outcome.simulation.result import ArmResult
from synthehr.federate.outcome.simulation.sites import assign_sites
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.pipeline.federate.score import score_outcomes
from synthehr.pipeline.federate.simulate import simulate_outcomes
from synthehr.predict.task import load_task


@pytest.fixture(scope="module")
def study(hospital, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    options = ["--data", hospital, "--out", out, "--task", "ed-admission", "--sites", 3, "--rounds", 2, "--json"]
    options += ["--exclude-code", "RACE"]
    result = CliRunner().invoke(app, ["federate", "simulate", *map(str, options)], catch_exceptions=False)
    return out, json.loads(result.stdout)


def test_the_study_reports_every_arm(study):
    out, report = study
    assert report == json.loads((out / "federated.json").read_text())
    aucs, private = report["auc"], report["arms"]["private"]
    assert aucs["central"] > 0.75 and aucs["fedavg"] > aucs["central"] - 0.02 and aucs["private"] > 0.6
    assert len(aucs["local"]) == len(private["by_site"]) == len(private["epsilons"]) == 3
    assert 2.9 < report["epsilon"] <= 3 and report["megabytes"] > private["megabytes"] > 0
    assert {check["name"] for check in private["membership"]["checks"]} >= {"loss", "calibrated loss"}
    page = (out / "federated.html").read_text()
    assert "Demo output" in page and f"{aucs['private']:.3f}" in page
    assert (out / "private").stat().st_mode & 0o077 == 0


def test_the_saved_model_gives_the_reported_auc(study, hospital, tmp_path):
    out, report = study
    score_outcomes(out / "private/fedavg", hospital, tmp_path / "risks.parquet")
    held_out = open_cohort(hospital).split("held_out").subjects
    risks = pl.read_parquet(tmp_path / "risks.parquet").join(held_out, on="subject_id").drop_nulls("boolean_value")
    measured = roc_auc_score(risks["boolean_value"], risks["predicted_boolean_probability"])
    assert measured == pytest.approx(report["auc"]["fedavg"], abs=1e-4)


def test_scores_follow_the_label_schema_even_where_a_stay_is_still_open(study, hospital, tmp_path):
    plan, model = load_classifier(study[0] / "private/fedavg")
    save_classifier(tmp_path / "model", replace(plan, task=load_task("hospital-mortality")), model.weights())
    events = open_cohort(hospital).sample(40).frame().filter(~pl.col("code").str.contains("DISCHARGE"))
    write_cohort(tmp_path / "meds", [events], {})
    assert score_outcomes(tmp_path / "model", tmp_path / "meds", tmp_path / "x.parquet")["boolean_value"].has_nulls()
    table = pq.read_table(tmp_path / "x.parquet")
    meds.LabelSchema.validate(table.drop_columns(["predicted_boolean_value", "predicted_boolean_probability"]))


def test_an_excluded_code_is_not_in_the_saved_models_vocabulary(study):
    names = load_classifier(study[0] / "private/private")[0].tokenizer.names
    assert "GENDER//F" in names and not any(name.startswith("RACE") for name in names)


def test_a_damaged_model_is_refused(study, tmp_path):
    saved = study[0] / "private/fedavg"
    (tmp_path / "plan.json").write_bytes((saved / "plan.json").read_bytes())
    (tmp_path / "model.safetensors").write_bytes((saved / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        load_classifier(tmp_path)


def test_sites_are_unequal_and_can_follow_a_code(hospital):
    cohort = open_cohort(hospital)
    women = cohort.frame().filter(code="GENDER//F")["subject_id"].implode()

    def by_site(by):
        return assign_sites(cohort, 5, by).group_by("site").agg(pl.len(), women=pl.col("person").is_in(women).mean())

    assert by_site(None).sort("site")["len"].to_list() == pytest.approx([800, 400, 400, 200, 200], abs=50)
    assert by_site("GENDER").sort("site")["len"].to_list() == [800, 400, 400, 200, 200]
    assert assign_sites(cohort.only(range(2, 2001)), 5).equals(assign_sites(cohort, 5)[1:])
    assert by_site(None)["women"].is_between(0.35, 0.65).all()
    assert by_site("GENDER")["women"].is_in([0.0, 1.0]).sum() >= 4
    with pytest.raises(InputError, match="matches no code"):
        assign_sites(cohort, 5, "gender")


def test_the_attack_catches_a_model_that_memorises(plan_for, visits):
    coins = np.random.default_rng(0).random(len(visits)) < 0.5
    noise = OutcomeExamples(visits.table.with_columns(boolean_value=coins), visits.features)
    noise = noise.where((pl.col("split") != "train") | (pl.col("person") <= 250))
    plan = plan_for(3, rounds=3, local_steps=20, batch_share=1)
    model, _ = train_centralised(plan, plan.build_classifier().weights(), noise.split("train"), noise.split(""))
    assert overall(check_classifier_membership(model, noise, None)) is Verdict.FAIL


def test_a_transformer_starts_from_a_generator(trained_run):
    task = load_task("ed-admission")
    generator = load_checkpoint(trained_run / "private/model", torch.device("cpu")).model
    plan, start = plan_from_files(None, trained_run, task, Federation(network="transformer"), 3)
    model = plan.build_classifier(start)
    assert all(map(torch.equal, model.sequence.parameters(), generator.transformer.parameters()))
    assert torch.equal(
        model.embed.weight[:, 7], generator.embedding.code_vectors(torch.tensor(7), generator.vocab_tensors)
    )
    private, _ = plan_from_files(None, trained_run, task, Federation(network="transformer", epsilon=3), 3)
    assert all(p.requires_grad for p in model.sequence.parameters())
    assert not any(p.requires_grad for p in private.build_classifier().sequence.parameters())
    with pytest.raises(InputError, match="--network transformer"):
        plan_from_files(None, trained_run, task, Federation(), 3)


@pytest.mark.parametrize(
    "options", [{}, {"code": ["X"]}, {"task": "drg"}, {"task": "ed-admission", "code": ["X"], "after": "1d"}]
)
def test_an_unclear_outcome_is_refused(options):
    with pytest.raises(InputError):
        outcome_task(**options)


def test_a_misspelt_outcome_is_refused(hospital, tmp_path):
    with pytest.raises(InputError, match="spelling"):
        simulate_outcomes(hospital, outcome_task(code=["MEDS_DAETH"], after="24h"), tmp_path)


@pytest.mark.parametrize(
    ("curve", "expected"),
    [([0.7, 0.8, 0.79, 0.797, 0.8], 4), ([0.8, 0.9, 0.8], 1), ([0.6, 0.8], 2), ([None, None], None)],
)
def test_an_arm_has_converged_once_its_auc_stays_near_the_last(curve, expected):
    assert ArmResult("arm", None, [], None, curve).rounds_to_converge == expected

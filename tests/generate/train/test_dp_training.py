"""A whole training under --epsilon: its budget, its resumption, its cohort, and what it refuses."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from synthehr.cohort.read import HELD_OUT, ID, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.generate.settings import Request, Training
from synthehr.generate.train import calibration
from synthehr.generate.train.dp import dp_training, noisy_statistics, person_windows
from synthehr.generate.train.dp.budget import PrivacyBudget, open_answers
from synthehr.model.training import optimise
from synthehr.pipeline.audit import audit_cohort
from synthehr.pipeline.generate import generate_cohort, train_generator
from synthehr.privacy import clipping, counts
from synthehr.privacy.accounting import SampledGaussian, epsilon_spent
from synthehr.privacy.clipping import DPGradients
from synthehr.run.folder import Run


def manifest_of(run):
    return json.loads((run / "private/manifest.json").read_text())


@pytest.fixture(scope="module")
def dp_run(tmp_path_factory, hospital):
    """A DP training that was interrupted once and resumed, with its steps counted and its stored plan.

    Its noise is seeded, so that a test of its cohort cannot fail by chance.
    """
    trained = SimpleNamespace(path=tmp_path_factory.mktemp("dp") / "run", steps=0, plan=None)
    set_gradients = DPGradients.__call__
    seeds = np.random.default_rng(0)

    def counted_step(self, rng):
        if trained.steps == 6 and trained.plan is None:
            raise KeyboardInterrupt
        trained.steps += 1
        set_gradients(self, rng)

    with pytest.MonkeyPatch.context() as patch:
        for module in (clipping, counts, person_windows):
            patch.setattr(module, "secret_rng", lambda: seeds.spawn(1)[0])
        patch.setattr(dp_training, "plan_schedule", lambda *given: (0.02, 20, None))
        patch.setattr(calibration, "_ROUNDS_RANGE", (1, 1))
        patch.setattr(DPGradients, "__call__", counted_step)
        patch.setattr(optimise, "_SECONDS_BETWEEN_SAVES", -1)
        with pytest.raises(KeyboardInterrupt):
            train_generator(trained.path, Training(data=hospital, epsilon=8, train_minutes=1), device="cpu")
        trained.plan = json.loads((trained.path / "private/training/settled.json").read_text())["plan"]
        patch.setattr(optimise, "_SECONDS_BETWEEN_SAVES", 20)
        train_generator(trained.path, device="cpu")
    return trained


@pytest.fixture
def run(dp_run, tmp_path):
    return shutil.copytree(dp_run.path, tmp_path / "run")


@pytest.fixture(scope="module")
def sampled_run(dp_run, tmp_path_factory):
    """A copy of the DP run, with a cohort of the default size as its candidate."""
    run = Run(shutil.copytree(dp_run.path, tmp_path_factory.mktemp("dp") / "run"))
    generate_cohort(run.path)
    return run


def test_a_resumed_training_keeps_its_plan_and_its_budget(dp_run):
    manifest = manifest_of(dp_run.path)
    privacy = manifest["privacy"]
    sgd = SampledGaussian(privacy["noise_multiplier"], privacy["sampling_rate"], privacy["steps"])
    statistics = SampledGaussian(privacy["statistics_noise"])
    assert list(sgd) == dp_run.plan["mechanism"]
    assert dp_run.steps == manifest["model"]["steps"] == sgd.steps
    assert epsilon_spent([statistics, sgd], privacy["delta"]) <= privacy["epsilon"] <= 8
    assert (privacy["delta"], privacy["unit"]) == (1e-5, "subject")
    assert not (dp_run.path / "private/training").exists()


def test_the_cohort_has_a_noisy_size(dp_run, sampled_run):
    assert len(open_cohort(sampled_run.candidate)) == dp_run.plan["people"]


def test_the_cohort_has_the_code_frequencies_and_lengths_of_held_out_patients(sampled_run):
    synthetic = open_cohort(sampled_run.candidate)
    real = open_cohort(sampled_run.real).split(HELD_OUT)
    shares = [cohort.frame()["code"].value_counts(normalize=True) for cohort in (real, synthetic)]
    both = shares[0].join(shares[1], on="code", how="full").fill_null(0)
    total_variation = (both["proportion"] - both["proportion_right"]).abs().sum() / 2
    assert total_variation < 0.3  # equally frequent codes would give over 0.5
    assert synthetic.subjects["events"].median() == pytest.approx(real.subjects["events"].median(), rel=0.5)


def test_the_audit_finds_no_leak_and_its_report_states_the_guarantee(sampled_run):
    report = audit_cohort(sampled_run.path)
    assert report.verdict == "PASS"
    published = (sampled_run.report / "audit.json").read_text()
    assert json.loads(published)["privacy"]["epsilon"] <= 8
    assert "--retrain" not in published
    assert "does not cover the audit" in (sampled_run.report / "audit.html").read_text()


def test_strata_are_judged_without_counting_anyone(run):
    shard = min((run / "private/real/data/train").iterdir())
    pl.read_parquet(shard).head(1).write_parquet(shard)  # an exact count would now refuse every stratum
    for where, mix in ((["GENDER//F"], {}), (["age=40+"], {"GENDER//M": 0.5})):
        assert generate_cohort(run, request=Request(patients=20, where=where, mix=mix)).patients == 20
    with pytest.raises(InputError, match="age=65` is not known to hold enough"):
        generate_cohort(run, request=Request(where=["age=65"]))


def test_a_spent_budget_cannot_be_spent_again(run):
    before = manifest_of(run)
    for training in (Training(), Training(epsilon=1)):
        with pytest.raises(InputError, match="has spent its privacy budget"):
            train_generator(run, training, retrain=True)
    assert manifest_of(run) == before


def test_a_refused_training_reuses_its_noisy_answers_or_pays_for_new_ones(hospital, tmp_path, monkeypatch):
    summaries = []
    tokenizer_from_summaries = noisy_statistics.tokenizer_from_summaries

    def record_summaries(given, *rest):
        summaries.extend(given)
        return tokenizer_from_summaries(given, *rest)

    monkeypatch.setattr(noisy_statistics, "tokenizer_from_summaries", record_summaries)
    write_cohort(tmp_path / "meds", [open_cohort(hospital).frame().filter(pl.int_range(pl.len()).over(ID) < 20)], {})
    for typo in ("TYPO", "ANOTHER"):
        with pytest.raises(InputError, match=typo):
            train_generator(tmp_path / "run", Training(tmp_path / "meds", epsilon=8, condition_on=[typo]))
    assert summaries[0] == summaries[1]

    options = Run(tmp_path / "run").manifest().options
    answers_folder = tmp_path / "run/private/noisy-answers"
    assert not open_answers(options, answers_folder).abandoned

    answers = open_answers(options.model_copy(update={"epsilon": 9}), answers_folder)
    budget = PrivacyBudget(9, options.delta)
    queries = budget.count_mechanism(answers, 11)
    assert budget.statistics_cost(queries, answers).noise < 0.9 * queries.mechanism.noise
    with pytest.raises(InputError, match="already spent"):
        train_generator(tmp_path / "run", Training(epsilon=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 0}, "--epsilon must"),
        ({"epsilon": float("nan")}, "--epsilon must"),
        ({"epsilon": 8, "delta": 0.5}, "--delta must"),
        ({"delta": 1e-6}, "needs --epsilon"),
        ({"epsilon": 8, "tokenizer": "shared.json"}, "cannot be combined"),
        ({"epsilon": 8, "synthetic": ["cohort"]}, "cannot be combined"),
    ],
)
def test_options_that_would_void_the_guarantee_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train_generator(tmp_path / "run", replace(Training(), **options))

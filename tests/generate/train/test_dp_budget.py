import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from torch.utils._pytree import tree_map

from synthehr.cohort.read import ID, open_cohort
from synthehr.cohort.write import write_cohort
from synthehr.errors import InputError
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.generate.settings import Request, Training
from synthehr.generate.train import calibration
from synthehr.generate.train.dp import budget as private
from synthehr.generate.train.dp import dp_sgd, noisy_statistics
from synthehr.generate.train.dp import loss as private_loss
from synthehr.generate.train.dp.dp_sgd import People, clipped_together
from synthehr.generate.train.dp.loss import PersonLoss
from synthehr.generate.train.dp.noisy_statistics import TokenRates
from synthehr.model import optimise
from synthehr.model.corpus import build_corpus
from synthehr.model.heads import LENGTH_STAGES
from synthehr.pipeline.audit import audit_cohort
from synthehr.pipeline.generate import generate_cohort, train_generator
from synthehr.privacy.accounting import SampledGaussian, epsilon_spent
from synthehr.privacy.clipping import DPGradients
from synthehr.run.folder import Run
from synthehr.timeline.encode import encode


def manifest_of(run):
    return json.loads((run / "private/manifest.json").read_text())


@pytest.fixture(scope="module")
def private_run(tmp_path_factory, hospital):
    """Stopped once in mid-training and resumed. Also gives the steps taken in each go, and the plan between them."""
    run, taken, step = tmp_path_factory.mktemp("private") / "run", [0, 0], DPGradients.__call__

    def counted(self, rng, go):
        if go == 0 and taken[0] == 6:
            raise KeyboardInterrupt
        taken[go] += 1
        step(self, rng)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private, "schedule", lambda *given: (0.02, 20))
        patch.setattr(calibration, "_ROUNDS", (1, 1))
        patch.setattr(optimise, "_SECONDS_BETWEEN_SAVES", -1)
        patch.setattr(DPGradients, "__call__", lambda self, rng: counted(self, rng, 0))
        with pytest.raises(KeyboardInterrupt):
            train_generator(run, Training(data=hospital, epsilon=8, train_minutes=1), device="cpu")
        planned = json.loads((run / "private/training/settled.json").read_text())
        patch.setattr(optimise, "_SECONDS_BETWEEN_SAVES", 20)
        patch.setattr(DPGradients, "__call__", lambda self, rng: counted(self, rng, 1))
        train_generator(run, device="cpu")
    return run, taken, planned


@pytest.fixture
def run(private_run, tmp_path):
    return shutil.copytree(private_run[0], tmp_path / "run")


@pytest.fixture
def reading(private_run, monkeypatch):
    """A trained model's loss in float32, and eight timelines."""
    monkeypatch.setattr(private_loss, "mixed_precision", lambda device: torch.autocast("cpu", enabled=False))
    trained = load_checkpoint(private_run[0] / "private/model", torch.device("cpu"))
    tokenizer, lexicon = trained.tokenizer, trained.model.vocab
    rates = TokenRates(
        *(np.random.default_rng(0).dirichlet(np.ones(n), LENGTH_STAGES).tolist() for n in (lexicon.gaps, lexicon.codes))
    )
    loss = PersonLoss(trained.model, rates, tokenizer.with_role(tokenizer.profile.stays["hospital"].end))
    return loss, encode(open_cohort(private_run[0] / "private/real").sample(8).frame(), tokenizer)


@pytest.mark.parametrize("clip", [1.0, 1e9])
def test_clipped_gradients_equal_a_plain_loop_over_people(reading, clip):
    loss, timelines = reading
    people = People(loss.model, build_corpus(timelines, loss.model.vocab), np.array([5, 5, 1, 2, 5, 3, 4, 4]), 3)
    windows, weights = people.read(np.arange(len(people)))
    expected = 0
    for person in range(5):
        loss.zero_grad()
        loss(tree_map(lambda tensor, person=person: tensor[person], windows), weights[person]).backward()
        gradient = torch.cat([parameter.grad.flatten() for parameter in loss.parameters()])
        expected += gradient * min(1, clip / float(gradient.norm()))
    together = torch.cat([part.flatten() for part in clipped_together(loss, windows, weights, clip)])
    assert len(people) == 5 and (together - expected).norm() < 1e-3 * expected.norm()


def test_a_gradient_owes_nothing_to_the_neighbouring_timelines(reading):
    loss, timelines = reading
    gradients = []
    for order in ([0, 1, 2], [3, 1, 4], [5, 1]):
        people = People(
            loss.model, build_corpus(timelines[np.array(order)], loss.model.vocab), np.arange(len(order)), 3
        )
        people.rng = np.random.default_rng(0)
        gradients.append(torch.cat([part.flatten() for part in dp_sgd.sum_of(loss, people, np.array([1]), 1.0)]))
    assert float(gradients[0].norm()) == pytest.approx(1, rel=1e-4)
    assert all((gradient - gradients[0]).norm() < 1e-5 for gradient in gradients[1:])


def test_a_schedule_stops_at_a_hundred_passes_however_long_the_time(reading):
    rate, steps = dp_sgd.schedule(reading[0], windows=3, people=1000, minutes=10**6)
    assert rate * steps == pytest.approx(100) and 0 < rate < 1


def test_weighting_rare_tokens_skews_no_probability():
    truth, logits = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.7, 0.2, 0.1]).log().requires_grad_()
    losses = private_loss._weighted(logits.expand(3, 3), torch.arange(3), torch.tensor([1.0, 5.0, 25.0]))
    (losses @ truth).backward()
    assert logits.grad.abs().max() < 1e-5


def test_a_resumed_training_keeps_its_plan_and_its_budget(private_run):
    run, taken, planned = private_run
    privacy = manifest_of(run)["privacy"]
    mechanism = SampledGaussian(privacy["noise_multiplier"], privacy["sampling_rate"], privacy["steps"])
    assert list(mechanism) == planned["plan"]["mechanism"]
    assert sum(taken) == manifest_of(run)["model"]["steps"] <= mechanism.steps
    assert (
        epsilon_spent([SampledGaussian(privacy["statistics_noise"]), mechanism], privacy["delta"])
        <= privacy["epsilon"]
        <= 8
    )
    assert (privacy["delta"], privacy["unit"]) == (1e-5, "subject")
    assert not (run / "private/training").exists()


def test_the_cohort_has_a_noisy_size_and_its_report_states_the_guarantee(private_run, run):
    assert generate_cohort(run).patients == private_run[2]["plan"]["people"]
    audit_cohort(run)
    assert json.loads((run / "report/audit.json").read_text())["privacy"]["epsilon"] <= 8
    assert "--retrain" not in (run / "report/audit.json").read_text()
    assert "does not cover the audit" in (run / "report/audit.html").read_text()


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
    summaries, tokenizer_of = [], noisy_statistics.tokenizer_of
    monkeypatch.setattr(
        noisy_statistics, "tokenizer_of", lambda own, *rest: summaries.extend(own) or tokenizer_of(own, *rest)
    )
    write_cohort(tmp_path / "meds", [open_cohort(hospital).frame().filter(pl.int_range(pl.len()).over(ID) < 20)], {})
    for typo in ("TYPO", "ANOTHER"):
        with pytest.raises(InputError, match=typo):
            train_generator(tmp_path / "run", Training(tmp_path / "meds", epsilon=8, condition_on=[typo]))
    assert summaries[0] == summaries[1]

    options = Run(tmp_path / "run").manifest().options
    same, other = (
        private._answers_for(own, tmp_path / "run/private/noisy-answers")
        for own in (options, options.model_copy(update={"epsilon": 9}))
    )
    allowance = private.PrivacyBudget(9, options.delta)
    gate = allowance.count_mechanism(other, 11)
    assert not same.abandoned
    assert private._statistics(allowance, gate, other).noise < 0.9 * gate.mechanism.noise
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

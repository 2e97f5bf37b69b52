"""Train a run's generator with differential privacy: ask the noisy queries, run DP-SGD, calibrate, and save.

Whatever shapes the model is public, or follows from noisy answers that the one budget pays for.
"""

import copy
import logging
import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from synthehr.cohort.identifiers.find import find_identifiers_dp
from synthehr.cohort.read import TRAIN, Cohort, open_cohort
from synthehr.errors import InputError
from synthehr.generate.checkpoint import TOKENIZER, Checkpoint
from synthehr.generate.prepare.real_data import log_screening
from synthehr.generate.sample.cells import cells_of
from synthehr.generate.train.calibration import calibration_seconds
from synthehr.generate.train.corpora import person_of_timelines, write_corpora
from synthehr.generate.train.dp.budget import budget_of, open_answers
from synthehr.generate.train.dp.dp_sgd import train_by_dp_sgd
from synthehr.generate.train.dp.loss import PersonLoss
from synthehr.generate.train.dp.noisy_statistics import (
    TokenRates,
    fit_dp_tokenizer,
    noisy_cell_shares,
    noisy_moments,
    noisy_token_rates,
    typical_length,
)
from synthehr.generate.train.dp.person_windows import windows_per_person
from synthehr.generate.train.dp.plan import DPPlan, SGDPlan, load_moments, load_plan, save_plan
from synthehr.generate.train.dp.schedule import plan_schedule
from synthehr.generate.train.initial_model import load_vocab, save_clusters
from synthehr.generate.train.model_size import config_of_size, default_dp_config
from synthehr.generate.train.moments import TargetMoments
from synthehr.generate.train.save_model import save_model
from synthehr.generate.train.train_and_calibrate import (
    REFERENCE_FILE,
    RESUME_FILE,
    FittedGenerator,
    calibrate_trained,
)
from synthehr.model.corpus import open_corpus
from synthehr.model.device import world_size
from synthehr.model.generator import Generator
from synthehr.model.rare.clusters import choose_clusters
from synthehr.model.transformer import ModelConfig
from synthehr.privacy.counts import GaussianMechanism
from synthehr.run.folder import Run
from synthehr.run.manifest import Options, TrainingEntry
from synthehr.storage import atomic_folder
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

# Clipping skews what DP-SGD learns, so calibration has much to correct, and gets more of the time than usual.
_CALIBRATION_TIME_SHARE = 0.3
_MAX_DELTA_TIMES_PEOPLE = 0.2  # δ should be well below 1 / people; over this, the user is warned


def train_dp_model(run: Run, entry: TrainingEntry, answers_folder: Path, device: torch.device) -> None:
    """Train the run's generator within the ε and δ of its options, and save it with its guarantee.

    `answers_folder` keeps the answer to every noisy query from one try at training to the next, and `run.training`
    keeps the plan and the steps taken. So an interrupted call resumes, and spends nothing twice.
    """
    if world_size() > 1:
        raise InputError("--epsilon trains in one process; start it without torchrun.")
    options = entry.options
    if not run.training.exists():
        _query_and_plan(run, options, answers_folder, device)

    plan = load_plan(run.training)
    budget = budget_of(options, plan.abandoned_delta)
    privacy = budget.guarantee(plan.statistics, plan.sgd.mechanism, has_person_map=bool(options.person_map))
    log.info(
        f"Training with ε = {privacy.epsilon:.3g} and δ = {privacy.delta:g}: "
        f"{plan.sgd.mechanism.steps:,} steps of about {plan.sgd.batch:,.0f} people."
    )
    torch.manual_seed(entry.seed)  # of the initial weights, which are no secret
    fitted = _fit_to_plan(run.training, run.cohort(), plan, options, device)
    log.info(f"Trained for {fitted.result.seconds:.0f} s.")
    save_model(run, fitted, privacy=privacy)


def _query_and_plan(run: Run, options: Options, answers_folder: Path, device: torch.device) -> None:
    """Ask every noisy query, plan DP-SGD with the budget that is left, and write corpora and plan to `run.training`."""
    answers = open_answers(options, answers_folder)
    # The queries' noise ignores abandoned answers, so that a reused answer has the noise that is charged for it.
    mechanism = budget_of(options).count_mechanism(answers, options.min_people)
    budget = budget_of(options, abandoned_delta=sum(answer.delta for answer in answers.abandoned))
    statistics = budget.statistics_cost(mechanism, answers)

    profile = run.profile()
    unscreened = open_cohort(run.real).split(TRAIN)
    screening = find_identifiers_dp(unscreened, profile, mechanism, options.allow_code)
    run.record(screening=log_screening(screening))

    real = run.cohort()
    tokenizer, people = fit_dp_tokenizer(real.split(TRAIN), profile, options.condition_on, mechanism, run.private)
    if people * budget.delta > _MAX_DELTA_TIMES_PEOPLE:
        log.warning(f"δ = {budget.delta:g} is large for about {people:,} people; lower it with --delta.")
    config = config_of_size(options.size) if options.size else default_dp_config(people, device)

    with atomic_folder(run.training) as work:
        write_corpora(work, real, tokenizer)
        cells, rates, moments = _query_timelines(work, real, tokenizer, people, mechanism)

        windows = windows_per_person(typical_length(tokenizer), config.context)
        loss = _new_model_with_loss(work, tokenizer, config, rates, device)  # only to be timed
        sgd_seconds, _ = _divide_time(options)
        sampling_rate, steps, cut_short_at = plan_schedule(loss, windows, people, sgd_seconds)
        sgd = SGDPlan(budget.sgd_mechanism(sampling_rate, steps, statistics), windows, people, cut_short_at)
        save_plan(work, DPPlan(config, cells, rates, statistics, sgd, budget.abandoned_delta), moments)


def _divide_time(options: Options) -> tuple[float, float]:
    """Return the seconds for DP-SGD and for calibration, which are infinite without a cap.

    The time that has been taken so far is ignored. It depends on the real records, so it must not shape the model.
    """
    if not options.train_minutes:
        return math.inf, math.inf
    seconds = 60 * options.train_minutes
    to_calibrate = calibration_seconds(seconds, _CALIBRATION_TIME_SHARE)
    return seconds - to_calibrate, to_calibrate


def _query_timelines(
    work: Path, real: Cohort, tokenizer: Tokenizer, people: int, mechanism: GaussianMechanism
) -> tuple[dict[int, float], TokenRates, TargetMoments]:
    """Return the noisy cell shares, token rates and moments of the training corpus in `work`.

    The noisy rates also decide which codes are rare, and the clusters are saved in `work`.
    """
    train = open_corpus(work / TRAIN)
    person = person_of_timelines(train, real)
    vocab = vocab_arrays_of(tokenizer)
    typical_steps = typical_length(tokenizer)
    cells = noisy_cell_shares(cells_of(train, vocab), train.records["origin"], person, people, mechanism)
    rates = noisy_token_rates(train, person, vocab, typical_steps, mechanism)
    vocab = vocab.clustered(choose_clusters(vocab, np.array(rates.code[0])))
    save_clusters(work, vocab)
    moments = noisy_moments(train, person, vocab, rates, typical_steps, mechanism)
    return cells, rates, moments


def _new_model_with_loss(
    work: Path, tokenizer: Tokenizer, config: ModelConfig, rates: TokenRates, device: torch.device
) -> PersonLoss:
    """Return the loss of a new generator, which is its `model`."""
    model = Generator(load_vocab(work, tokenizer), config).to_device(device)
    is_discharge = tokenizer.with_role(tokenizer.profile.stays["hospital"].end)
    return PersonLoss(model, rates, is_discharge)


def _fit_to_plan(work: Path, real: Cohort, plan: DPPlan, options: Options, device: torch.device) -> FittedGenerator:
    """Train a new generator by the planned steps of DP-SGD, then calibrate it to the noisy moments."""
    tokenizer = load_tokenizer(work / TOKENIZER)
    corpus = open_corpus(work / TRAIN)
    person = person_of_timelines(corpus, real)
    loss = _new_model_with_loss(work, tokenizer, plan.config, plan.rates, device)

    sgd_seconds, to_calibrate = _divide_time(options)
    result = train_by_dp_sgd(loss, corpus, person, plan.sgd, sgd_seconds, work / REFERENCE_FILE, work / RESUME_FILE)
    checkpoint = Checkpoint(loss.model, tokenizer, plan.sgd.people, plan.cells)
    checkpoint, result = calibrate_trained(checkpoint, result, lambda: load_moments(work), to_calibrate)
    reference = copy.deepcopy(loss.model)
    reference.load_state_dict(load_file(work / REFERENCE_FILE))
    return FittedGenerator(checkpoint, reference, result)

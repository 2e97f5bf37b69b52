"""Spend one privacy budget on all that a model is made of: statistics for its tokenizer and strata, then DP-SGD."""

import copy
import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file

from synthehr.cohort.identifiers import dp_vote as identifier_votes
from synthehr.cohort.identifiers.find import find_identifiers_dp
from synthehr.cohort.read import TRAIN, open_cohort
from synthehr.errors import InputError
from synthehr.generate.checkpoint import TOKENIZER, Checkpoint
from synthehr.generate.prepare.real_data import log_screening
from synthehr.generate.sample.cells import POOLED_CELL, cells_of
from synthehr.generate.train.calibration import tilt, tilting_minutes
from synthehr.generate.train.corpora import person_of_timelines, write_corpora
from synthehr.generate.train.dp.dp_sgd import (
    FEWEST_WINDOWS,
    MOST_WINDOWS,
    Plan,
    pretrain_privately,
    private_shape,
    schedule,
)
from synthehr.generate.train.dp.loss import PersonLoss
from synthehr.generate.train.dp.noisy_statistics import TokenRates, fit_dp_tokenizer, noisy_moments, noisy_token_rates
from synthehr.generate.train.model_size import PUBLISHED_CONFIG, config_of_size
from synthehr.generate.train.moments import TargetMoments
from synthehr.messages import checksum
from synthehr.model.corpus import open_corpus
from synthehr.model.device import world_size
from synthehr.model.generator import Generator
from synthehr.model.optimise import TrainResult
from synthehr.model.transformer import ModelConfig
from synthehr.privacy.accounting import SampledGaussian, calibrate_noise, epsilon_spent
from synthehr.privacy.answers import AnswerStore, CachedGaussianMechanism
from synthehr.privacy.counts import GaussianMechanism
from synthehr.run.folder import Run
from synthehr.run.manifest import Options, Privacy, TrainingEntry
from synthehr.storage import atomic_folder
from synthehr.timeline.grammar import vocab_arrays_of
from synthehr.timeline.summary.values import CELL_QUERIES
from synthehr.timeline.tokenizer import LENGTH_BASE, Tokenizer, load_tokenizer
from synthehr.timeline.tokens import Timelines

log = logging.getLogger(__name__)

# Gaussian mechanisms compose by adding 1/σ². These are the statistics' shares of that sum; DP-SGD gets the rest.
QUERY_SHARES = {
    "people": 0.002,
    identifier_votes.QUERY: identifier_votes.BUDGET_SHARE,
    "codes": 0.08,
    "facts": 0.03,
    **dict.fromkeys(CELL_QUERIES, 0.018),
    "values": 0.025,
    "strata": 0.02,
    "rates": 0.04,
    "moments": 0.1,
}
_CONDITIONED = ("strata", "rates", "moments")  # the queries that come after the tokenizer, which has the conditions
_MOST_ON_STATISTICS = 0.9  # of ε; with more, DP-SGD would learn nothing
_TILTING = 0.3  # of the time. Clipping skews what DP-SGD learns, so there is much to correct.
_SETTLED, _MOMENTS = "settled.json", "moments.npz"
_THRESHOLDS = 0.25  # the share of δ that goes to the chance of naming a key at the edge of being rare


@dataclass(frozen=True)
class PrivacyBudget:
    epsilon: float
    delta: float
    abandoned_delta: float = 0.0  # spent on the thresholds of answers that cannot be used again

    @property
    def noise_delta(self) -> float:
        return self.delta * (1 - _THRESHOLDS) - self.abandoned_delta

    @property
    def threshold_epsilon(self) -> float:
        """What it costs that a threshold may hold a key back, where otherwise there would be no key at all."""
        return -math.log1p(-self.delta * _THRESHOLDS - self.abandoned_delta)

    def count_mechanism(self, answers: AnswerStore, min_people: int) -> GaussianMechanism:
        noise = calibrate_noise(self.epsilon, self.noise_delta).noise
        return CachedGaussianMechanism(noise, QUERY_SHARES, self.delta * _THRESHOLDS, answers, min_people)


@dataclass(frozen=True)
class Settled:
    """What is fixed before the first step, so that a resumed training neither asks nor plans again."""

    shape: ModelConfig
    cells: dict[int, float]
    rates: TokenRates
    statistics: SampledGaussian
    plan: Plan
    abandoned_delta: float = 0.0


_JSON = TypeAdapter(Settled)


def _cells(
    cells: np.ndarray, origins: np.ndarray, person: np.ndarray, people: int, gate: GaussianMechanism
) -> dict[int, float]:
    """Do what `headers.cell_shares` does, with noise. A person counts once, in the cell of their first timeline."""
    table = pl.DataFrame({"person": person, "family": 0, "cell": cells, "amount": 1, "origin": origins})
    table = table.sort("origin", "cell").unique("person", keep="first").drop("origin")  # by time: ids may be ranks
    counts = dict(gate.select("strata", [table]).select("cell", "count").iter_rows())
    counts[POOLED_CELL] = max(people - sum(counts.values()), 1)
    return {cell: count / sum(counts.values()) for cell, count in counts.items()}


def _person_loss(tokenizer: Tokenizer, shape: ModelConfig, rates: TokenRates, device: torch.device) -> PersonLoss:
    discharges = tokenizer.with_role(tokenizer.profile.stays["hospital"].end)
    return PersonLoss(Generator(vocab_arrays_of(tokenizer), shape).to_device(device), rates, discharges)


def _typical_steps(tokenizer: Tokenizer) -> float:
    lengths = tokenizer.entries[tokenizer.index["length", ""]].bins
    assert lengths  # a summary has them
    return float(LENGTH_BASE ** np.average(lengths.common or lengths.edges, weights=lengths.shares or None))


def _answers_for(options: Options, folder: Path) -> AnswerStore:
    """Open the run's earlier answers. One is used again if every option that its query depends on is the same."""
    common = options.model_dump(exclude={"condition_on", "size", "train_minutes"})
    conditioned = common | {"condition_on": options.condition_on}
    return AnswerStore(
        folder, {query: checksum(conditioned if query in _CONDITIONED else common) for query in QUERY_SHARES}
    )


def _statistics(allowance: PrivacyBudget, gate: GaussianMechanism, answers: AnswerStore) -> SampledGaussian:
    """Return this training's queries and all abandoned ones as one mechanism, if they leave a budget for DP-SGD."""
    precision = gate.mechanism.noise**-2 + sum(answer.noise**-2 for answer in answers.abandoned)
    statistics = SampledGaussian(precision**-0.5)
    spent = math.inf if allowance.noise_delta <= 0 else epsilon_spent([statistics], allowance.noise_delta)
    if answers.abandoned and spent > _MOST_ON_STATISTICS * allowance.epsilon:
        raise InputError(
            "Trainings with other options have already spent most of this run's privacy budget. Repeat their "
            "options, or raise --epsilon and --delta."
        )
    return statistics


def _prepare(run: Run, options: Options, answers_folder: Path, device: torch.device) -> None:
    """Ask the noisy queries, plan DP-SGD with the budget that is left, and write both into the work folder."""
    assert options.epsilon and options.delta
    answers = _answers_for(options, answers_folder)
    gate = PrivacyBudget(options.epsilon, options.delta).count_mechanism(answers, options.min_people)
    allowance = PrivacyBudget(options.epsilon, options.delta, sum(answer.delta for answer in answers.abandoned))
    statistics = _statistics(allowance, gate, answers)
    profile = run.profile()
    screening = find_identifiers_dp(open_cohort(run.real).split(TRAIN), profile, gate, options.allow_code)
    run.record(screening=log_screening(screening))
    real = run.cohort()
    tokenizer, people = fit_dp_tokenizer(real.split(TRAIN), profile, options.condition_on, gate, run.private)
    if people * allowance.delta > 0.2:
        log.warning(f"δ = {allowance.delta:g} is large for about {people:,} people; lower it with --delta.")
    if size := options.size:
        shape = PUBLISHED_CONFIG if size == "published" else config_of_size(int(size))
    else:
        shape = private_shape(people, device)
    with atomic_folder(run.training) as work:
        write_corpora(work, real, tokenizer)
        train, typical = open_corpus(work / TRAIN), _typical_steps(tokenizer)
        windows = int(np.clip(math.ceil(typical / shape.context), FEWEST_WINDOWS, MOST_WINDOWS))
        person = person_of_timelines(train, real)
        lexicon, timelines = vocab_arrays_of(tokenizer), Timelines(train.steps, train.records)
        cells = _cells(cells_of(train, lexicon), train.records["origin"], person, people, gate)
        rates = noisy_token_rates(timelines, person, lexicon, typical, gate)
        np.savez(work / _MOMENTS, **vars(noisy_moments(timelines, person, lexicon, rates, typical, gate)))
        minutes = options.train_minutes - tilting_minutes(options.train_minutes, _TILTING)
        rate, steps = schedule(_person_loss(tokenizer, shape, rates, device), windows, people, minutes)
        epsilon = allowance.epsilon - allowance.threshold_epsilon
        plan = Plan(calibrate_noise(epsilon, allowance.noise_delta, rate, steps, [statistics]), windows, people)
        settled = Settled(shape, cells, rates, statistics, plan, allowance.abandoned_delta)
        (work / _SETTLED).write_bytes(_JSON.dump_json(settled))


def _statement(options: Options, settled: Settled) -> Privacy:
    """Return the guarantee."""
    assert options.epsilon and options.delta
    allowance = PrivacyBudget(options.epsilon, options.delta, settled.abandoned_delta)
    descent = settled.plan.mechanism
    return Privacy(
        epsilon=epsilon_spent([settled.statistics, descent], allowance.noise_delta) + allowance.threshold_epsilon,
        delta=allowance.delta,
        unit="person (subjects grouped by a person map)" if options.person_map else "subject",
        accountant="PRV",
        statistics_noise=settled.statistics.noise,
        noise_multiplier=descent.noise,
        sampling_rate=descent.rate,
        steps=descent.steps,
    )


def train_privately(
    run: Run, entry: TrainingEntry, answers: Path, device: torch.device
) -> tuple[Checkpoint, Generator, TrainResult, Privacy]:
    """Return the generator, an early checkpoint of it, how the training went, and what it guarantees.

    `answers` is the folder that keeps the answer to every noisy query, from one try at training to the next.
    """
    if world_size() > 1:
        raise InputError("--epsilon trains in one process; start it without torchrun.")
    work = run.training
    minutes = entry.options.train_minutes
    if not work.exists():
        _prepare(run, entry.options, answers, device)
    real = run.cohort()
    settled, tokenizer = _JSON.validate_json((work / _SETTLED).read_bytes()), load_tokenizer(work / TOKENIZER)
    plan, train, early = settled.plan, open_corpus(work / TRAIN), work / "reference.safetensors"
    privacy = _statement(entry.options, settled)
    log.info(
        f"Training with ε = {privacy.epsilon:.3g} and δ = {privacy.delta:g}, for about {minutes:g} minutes: "
        f"{plan.mechanism.steps:,} steps of about {plan.mechanism.rate * plan.people:,.0f} people."
    )
    torch.manual_seed(entry.seed)  # of the first weights, which are no secret
    loss = _person_loss(tokenizer, settled.shape, settled.rates, device)
    person, tilting = person_of_timelines(train, real), tilting_minutes(minutes, _TILTING)
    fitted = pretrain_privately(loss, train, person, plan, minutes - tilting, early, work / "checkpoint.safetensors")
    reference = copy.deepcopy(loss.model)
    reference.load_state_dict(load_file(early))
    trained = Checkpoint(loss.model.eval(), tokenizer, plan.people, settled.cells)
    began = time.monotonic()
    if tilting:
        tilt(trained, TargetMoments(**np.load(work / _MOMENTS)), began + 60 * tilting)
    fitted.seconds += time.monotonic() - began
    log.info(f"Trained for {fitted.seconds:.0f} s.")
    return trained, reference, fitted, privacy

"""Spend one privacy budget on all that a model is made of: statistics for its tokenizer and strata, then DP-SGD."""

import copy
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file

from synthehr.cohort.profile import Profile
from synthehr.cohort.read import TRAIN, Cohort
from synthehr.errors import InputError
from synthehr.generate.corpora import people_of, write_corpora
from synthehr.generate.headers import POOLED, cells_of
from synthehr.generate.moments import Moments
from synthehr.generate.pretrain import PUBLISHED_SHAPE, shape_of
from synthehr.generate.private.descent import (
    FEWEST_WINDOWS,
    MOST_WINDOWS,
    Plan,
    pretrain_privately,
    private_shape,
    schedule,
)
from synthehr.generate.private.loss import PersonLoss
from synthehr.generate.private.rates import Rates, private_moments, private_rates
from synthehr.generate.settle import work_folder
from synthehr.generate.tilting import tilt, tilting_minutes
from synthehr.generate.trained import TOKENIZER, Trained
from synthehr.model.corpus import open_corpus
from synthehr.model.device import ranks
from synthehr.model.dp import Gaussian, calibrate, epsilon_spent
from synthehr.model.fit import Fitted
from synthehr.model.generator import Generator
from synthehr.model.tokens import Timelines
from synthehr.model.transformer import Shape
from synthehr.run import Run
from synthehr.storage import whole_folder
from synthehr.timeline.grammar import lexicon_of
from synthehr.timeline.summary.facts import summarise
from synthehr.timeline.summary.gates import Noisy
from synthehr.timeline.summary.merge import tokenizer_of
from synthehr.timeline.summary.values import SELECTIONS
from synthehr.timeline.tokenizer import LENGTH_BASE, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

# Gaussian mechanisms compose by adding 1/σ². These are the statistics' shares of that sum; DP-SGD gets the rest.
SHARES = {
    "people": 0.002,
    "codes": 0.08,
    "facts": 0.03,
    **dict.fromkeys(SELECTIONS, 0.018),
    "values": 0.025,
    "strata": 0.02,
    "rates": 0.04,
    "moments": 0.1,
}
_TILTING = 0.3  # of the time. Clipping skews what DP-SGD learns, so there is much to correct.
_SETTLED, _MOMENTS = "settled.json", "moments.npz"
_THRESHOLDS = 0.25  # the share of δ that goes to the chance of naming a key at the edge of being rare


@dataclass(frozen=True)
class Allowance:
    epsilon: float
    delta: float

    @property
    def noise_delta(self) -> float:
        return self.delta * (1 - _THRESHOLDS)

    @property
    def threshold_epsilon(self) -> float:
        """What it costs that a threshold may hold a key back, where otherwise there would be no key at all."""
        return -math.log1p(-self.delta * _THRESHOLDS)

    def gate(self) -> Noisy:
        return Noisy(calibrate(self.epsilon, self.noise_delta).noise, SHARES, self.delta * _THRESHOLDS)


@dataclass(frozen=True)
class Settled:
    """What is fixed before the first step, so that a resumed training neither asks nor plans again."""

    shape: Shape
    cells: dict[int, float]
    rates: Rates
    statistics: Gaussian
    plan: Plan


_JSON = TypeAdapter(Settled)


def private_tokenizer(
    train: Cohort, profile: Profile, conditions: Sequence[str], gate: Noisy, scratch: Path
) -> tuple[Tokenizer, int]:
    """Return the tokenizer and a noisy count of people."""
    summary = summarise(train, profile, gate, scratch)
    tokenizer = tokenizer_of([summary], conditions)
    known = set(tokenizer.names)
    descriptions = {code: text for code, text in train.descriptions().items() if code in known}
    log.info(f"Vocabulary: {len(summary.codes):,} codes are common enough to be named within the privacy budget.")
    return replace(tokenizer, descriptions=descriptions), summary.people


def _cells(cells: np.ndarray, person: np.ndarray, people: int, gate: Noisy) -> dict[int, float]:
    """Do what `headers.cell_shares` does, with noise. A person counts once, in the cell of their first timeline."""
    table = pl.DataFrame({"person": person, "family": 0, "cell": cells, "amount": 1}).unique("person", keep="first")
    counts = dict(gate.select("strata", [table]).select("cell", "count").iter_rows())
    counts[POOLED] = max(people - sum(counts.values()), 1)
    return {cell: count / sum(counts.values()) for cell, count in counts.items()}


def _person_loss(tokenizer: Tokenizer, shape: Shape, rates: Rates, device: torch.device) -> PersonLoss:
    discharges = tokenizer.with_role(tokenizer.profile.stays["hospital"].end)
    return PersonLoss(Generator(lexicon_of(tokenizer), shape).on(device), rates, discharges)


def _typical_steps(tokenizer: Tokenizer) -> float:
    lengths = tokenizer.entries[tokenizer.index["length", ""]].bins
    assert lengths  # a summary has them
    return float(LENGTH_BASE ** np.average(lengths.common or lengths.edges, weights=lengths.shares or None))


def _prepare(run: Run, real: Cohort, allowance: Allowance, device: torch.device) -> None:
    manifest, gate = run.manifest(), allowance.gate()
    options, profile = manifest["training"]["options"], Profile(**manifest["profile"])
    tokenizer, people = private_tokenizer(real.split(TRAIN), profile, options["condition_on"], gate, run.private)
    if people * allowance.delta > 0.2:
        log.warning(f"δ = {allowance.delta:g} is large for about {people:,} people; lower it with --delta.")
    if size := options.get("size"):
        shape = PUBLISHED_SHAPE if size == "published" else shape_of(int(size))
    else:
        shape = private_shape(people, device)
    with whole_folder(work_folder(run)) as work:
        write_corpora(work, real, tokenizer)
        train, typical = open_corpus(work / TRAIN), _typical_steps(tokenizer)
        windows = int(np.clip(math.ceil(typical / shape.context), FEWEST_WINDOWS, MOST_WINDOWS))
        person = people_of(train, real)
        lexicon, timelines = lexicon_of(tokenizer), Timelines(train.steps, train.records)
        cells = _cells(cells_of(train, lexicon), person, people, gate)
        rates = private_rates(timelines, person, lexicon, typical, gate)
        np.savez(work / _MOMENTS, **vars(private_moments(timelines, person, lexicon, rates, typical, gate)))
        minutes = options["train_minutes"] - tilting_minutes(options["train_minutes"], _TILTING)
        rate, steps = schedule(_person_loss(tokenizer, shape, rates, device), windows, people, minutes)
        epsilon = allowance.epsilon - allowance.threshold_epsilon
        plan = Plan(calibrate(epsilon, allowance.noise_delta, rate, steps, [gate.mechanism]), windows, people)
        (work / _SETTLED).write_bytes(_JSON.dump_json(Settled(shape, cells, rates, gate.mechanism, plan)))


def _statement(allowance: Allowance, settled: Settled, unit: str) -> dict[str, Any]:
    """Return the manifest's `privacy`. It counts every planned step, even if time ran out before the last."""
    descent = settled.plan.mechanism
    return {
        "epsilon": epsilon_spent([settled.statistics, descent], allowance.noise_delta) + allowance.threshold_epsilon,
        "delta": allowance.delta,
        "unit": unit,
        "accountant": "PRV",
        "statistics_noise": settled.statistics.noise,
        "noise_multiplier": descent.noise,
        "sampling_rate": descent.rate,
        "steps": descent.steps,
    }


def train_privately(run: Run, real: Cohort, device: torch.device) -> tuple[Trained, Generator, Fitted, dict[str, Any]]:
    """Return the generator, an early checkpoint of it, how the training went, and what it guarantees."""
    if ranks() > 1:
        raise InputError("--epsilon trains in one process; start it without torchrun.")
    work, training = work_folder(run), run.manifest()["training"]
    options = training["options"]
    allowance, minutes = Allowance(options["epsilon"], options["delta"]), options["train_minutes"]
    if not work.exists():
        _prepare(run, real, allowance, device)
    settled, tokenizer = _JSON.validate_json((work / _SETTLED).read_bytes()), load_tokenizer(work / TOKENIZER)
    plan, train, early = settled.plan, open_corpus(work / TRAIN), work / "reference.safetensors"
    privacy = _statement(allowance, settled, real.unit)
    log.info(
        f"Training with ε = {privacy['epsilon']:.3g} and δ = {allowance.delta:g}, for up to {minutes:g} minutes: "
        f"{plan.mechanism.steps:,} steps of about {plan.mechanism.rate * plan.people:,.0f} people."
    )
    torch.manual_seed(training["seed"])  # of the first weights, which are no secret
    loss = _person_loss(tokenizer, settled.shape, settled.rates, device)
    person, tilting = people_of(train, real), tilting_minutes(minutes, _TILTING)
    fitted = pretrain_privately(loss, train, person, plan, minutes - tilting, early, work / "checkpoint.safetensors")
    reference = copy.deepcopy(loss.model)
    reference.load_state_dict(load_file(early))
    trained = Trained(loss.model.eval(), tokenizer, plan.people, settled.cells)
    began = time.monotonic()
    if tilting:
        tilt(trained, Moments(**np.load(work / _MOMENTS)), began + 60 * tilting)
    fitted.seconds += time.monotonic() - began
    log.info(f"Trained for {fitted.seconds:.0f} s.")
    return trained, reference, fitted, privacy

"""`synthehr train` and `synthehr generate`."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import synthehr
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError

from .. import options
from ..command import changed_options
from ..options import Device, PeopleOptions, Retrain, RunData, RunFolder, Seed
from ..result import Result, suggest


@dataclass(frozen=True)
class ModelOptions:
    train_minutes: options.TrainMinutes = None
    condition_on: options.ConditionOn = None
    epsilon: options.Epsilon = None
    delta: options.Delta = None
    size: options.Size = None
    bins: Annotated[
        str | None,
        Option(metavar="fitted|published", help="Published bins are deciles and 19 intervals.  [default: fitted]"),
    ] = None
    profile: options.ProfileFile = None
    allow_code: options.AllowCode = None
    policy: options.PolicyFile = None
    tokenizer: options.Tokenizer = None
    start_from: Annotated[Path | None, Option(metavar="PACK", help="Train this generator further.")] = None
    generator: Annotated[Path | None, Option(metavar="PACK", help="Use this generator as it is.")] = None
    synthetic: Annotated[
        list[Path] | None, Option(metavar="MEDS|PACK", help="Train on these synthetic patients too. Repeatable.")
    ] = None


def _shares(mix: list[str]) -> dict[str, float]:
    """Parse the STRATUM=SHARE items of --mix. A stratum may hold `=` itself, so each is split at its last one."""
    shares: dict[str, float] = {}
    for item in mix:
        stratum, _, text = item.rpartition("=")
        try:
            share = float(text)
        except ValueError:
            stratum = ""
        if not stratum:
            raise InputError(f"--mix {item}: write STRATUM=SHARE, such as MEDS_DEATH=0.5.")
        if stratum in shares and shares[stratum] != share:
            raise InputError(f"--mix gives {stratum} two different shares.")
        shares[stratum] = share
    return shares


def _first_rank_only(result: Result) -> Result | None:
    """Under torchrun every rank has the result, and one prints it."""
    return result if os.environ.get("RANK", "0") == "0" else None


def train(
    *,
    data: RunData = None,
    run: RunFolder = DEFAULT_RUN,
    retrain: Retrain = False,
    people: PeopleOptions,
    fitting: ModelOptions,
    seed: Seed = 0,
    device: Device = "auto",
) -> Result | None:
    """Train a generator without sampling from it.

    The same command finishes a training that was interrupted. --retrain keeps the run's splits and earlier releases,
    and its old model until the new one is whole.
    """
    training = synthehr.Training(data=data, **changed_options(people, fitting))
    model = synthehr.train_generator(run, training, seed=seed, device=device, retrain=retrain)
    lines = [f"Model, as private as the records: {model}"]
    step = suggest("federate pack", run=run, out="pack") if fitting.tokenizer else suggest("generate", run=run)
    return _first_rank_only(Result({"model": model}, lines, [step]))


def generate(
    *,
    data: RunData = None,
    run: RunFolder = DEFAULT_RUN,
    temp: Annotated[float, Option(metavar="T", help="Sampling temperature; `sweep` recommends one.")] = 1.0,
    patients: Annotated[
        int | None, Option(metavar="N", help="Patients to sample.  [default: as many as were trained on]")
    ] = None,
    where: Annotated[
        list[str] | None, Option(metavar="STRATUM", help="Only such patients: GENDER//F, age=60-79. Repeatable.")
    ] = None,
    mix: Annotated[
        list[str] | None, Option(metavar="STRATUM=SHARE", help="An exact share: MEDS_DEATH=0.5. Repeatable.")
    ] = None,
    people: PeopleOptions,
    fitting: ModelOptions,
    seed: Seed = 0,
    device: Device = "auto",
) -> Result | None:
    """Sample a candidate cohort, training first if need be.

    The options from --person-map to --synthetic shape the model, so a trained run needs none of them, nor --data.
    The candidate stays private until `audit` passes it.
    """
    request = synthehr.Request(
        temperature=temp, patients=patients, seed=seed, where=where or (), mix=_shares(mix or []), device=device
    )
    training = synthehr.Training(data=data, **changed_options(people, fitting))
    sampled = synthehr.generate_cohort(run, training, request)
    kind = "demo patients" if sampled.demo else "patients"
    lines = [
        f"Sampled {sampled.patients:,} {kind} with {sampled.events:,} events in {sampled.sample_seconds:.0f} s.",
        f"Candidate, not yet cleared: {sampled.path}",
    ]
    return _first_rank_only(Result(asdict(sampled), lines, [suggest("audit", run=run)]))

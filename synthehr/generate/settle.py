"""Settle what a run is to train: compare the options with those it has, and take in whatever is new."""

import shutil
from pathlib import Path
from typing import Any

from synthehr.cohort.profile import Profile, load_profile
from synthehr.errors import InputError
from synthehr.generate.borrowed import Borrowed, check_borrowed
from synthehr.generate.settings import BASES, DEFAULT_MINUTES, DEMO_MINUTES, Training, check_together, flag
from synthehr.generate.source import DATA_OPTIONS, fingerprint, take_in
from synthehr.model.dp import DEFAULT_DELTA, check_budget
from synthehr.run import Run

_DEFAULTS = {"resplit": False, "exclude_code": [], "condition_on": [], "bins": "fitted"}


def work_folder(run: Run) -> Path:
    """Return the folder of an unfinished training."""
    return run.private / "training"


def _check_same_data(run: Run, stored: dict[str, Any], asked: dict[str, Any]) -> None:
    if run.manifest()["attempts"] or ("data" in stored and "data" not in asked):
        raise InputError(f"{run.path} holds other data, or data prepared otherwise; use a new --run folder.")
    if dropped := [name for name in DATA_OPTIONS if stored.get(name) and name not in asked]:
        raise InputError(f"{run.path} was begun with {flag(dropped[0])}; repeat it, or use a new --run folder.")


def _check_privacy(run: Run, options: dict[str, Any]) -> None:
    """Keep the report's ε true of everything that the run has let out."""
    manifest = run.manifest()
    if "privacy" in manifest:
        raise InputError(
            f"{run.path} has spent its privacy budget, so it cannot be trained again. A new --run folder can, but "
            "the budgets of all models trained on the same people add up."
        )
    if "epsilon" not in options:
        if "delta" in options:
            raise InputError("--delta needs --epsilon.")
        return
    check_budget(options["epsilon"], options.setdefault("delta", DEFAULT_DELTA))
    if "site" in manifest or any(attempt["verdict"] == "PASS" for attempt in manifest["attempts"]):
        raise InputError(f"{run.path} has let out results with no privacy budget; give --epsilon a new --run folder.")


def _merged(kept: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """Lay the asked options over those kept. A new tokenizer or pack takes the place of the old one."""
    replaced = {*BASES, "size"} if asked.keys() & {*BASES} else set()
    options = {name: value for name, value in kept.items() if name not in replaced} | asked
    if "generator" in kept and not replaced and asked.keys() - kept.keys():
        raise InputError("This run uses a pack as it is; pass --start-from PACK to train it further.")
    check_together({name for name, value in options.items() if value != _DEFAULTS.get(name)} - {"train_minutes"})
    if "data" not in options and (borrowing := options.keys() & {"start_from", "generator", "synthetic"}):
        raise InputError(f"{flag(min(borrowing))} needs --data: your own patients, to train on and to audit against.")
    options.setdefault("train_minutes", DEFAULT_MINUTES if "data" in options else DEMO_MINUTES)
    return options


def settle(run: Run, training: Training, seed: int, retrain: bool = False) -> None:
    """Make the manifest say what is to be trained, starting over only if the options ask for something else."""
    manifest, asked = run.manifest(), fingerprint(training)
    stored = manifest.get("training", {}).get("options")
    differing = [name for name, value in asked.items() if stored is None or stored.get(name) != value]
    if "model" in manifest and not retrain:
        if differing:
            raise InputError(
                f"{flag(differing[0])} differs from what the model in {run.path} was trained with; "
                "leave it out, or use a new --run folder."
            )
        return
    # A refused --condition-on must not outlive the command that names the data again without it.
    afresh = stored is not None and "data" in asked and "model" not in manifest and not retrain
    if afresh and stored["condition_on"] != asked.setdefault("condition_on", []):
        differing.append("condition_on")
    if stored is not None and not differing and "model" not in manifest:
        return
    new_data = stored is None or any(name in DATA_OPTIONS for name in differing)
    if new_data and stored is not None:
        _check_same_data(run, stored, asked)
    options = _merged(_DEFAULTS if new_data else stored, asked)
    _check_privacy(run, options)
    profile = load_profile(training.profile).model_dump() if training.profile or new_data else manifest["profile"]
    check_borrowed(training, Profile(**profile))
    run.retire()
    run.forget("model", "candidate", "sources", *["training", "site"] * new_data)
    for stale in (work_folder(run), run.candidate, run.model, *[run.private / "borrowed"] * new_data):
        shutil.rmtree(stale, ignore_errors=True)
    source = take_in(training, Profile(**profile), run) if new_data else {}
    Borrowed(run).take_in(training)
    # Earlier attempts change the seed, so that retraining a barred model cannot bring it back.
    run.record(training={"options": options, "seed": seed + len(manifest["attempts"])}, profile=profile, **source)

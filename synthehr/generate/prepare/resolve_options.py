"""Settle what a run is to train: compare the options with those it has, and take in whatever is new."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from synthehr.audit.policy import as_policy, non_default_keys
from synthehr.cohort.identifiers.screening import Screening
from synthehr.cohort.profile import load_profile
from synthehr.errors import InputError
from synthehr.generate.prepare.external_inputs import ExternalInputs, validate_external_inputs
from synthehr.generate.prepare.real_data import DATA_OPTIONS, fingerprint, ingest_real_data
from synthehr.generate.settings import (
    DEFAULT_MINUTES,
    DEMO_MINUTES,
    STARTING_POINT_OPTIONS,
    Training,
    option_flag,
    validate_combination,
)
from synthehr.privacy.accounting import DEFAULT_DELTA, validate_budget
from synthehr.run.folder import Run
from synthehr.run.manifest import Manifest, Options, TrainingEntry


def _differing(manifest: Manifest, asked: dict[str, Any]) -> list[str]:
    return [name for name, value in asked.items() if getattr(manifest.options, name) != value]


def _is_new_data(manifest: Manifest, asked: dict[str, Any]) -> bool:
    """Say whether the data must be taken in: it differs, or it is given again to be split as --epsilon needs."""
    if manifest.training is None or any(name in DATA_OPTIONS for name in _differing(manifest, asked)):
        return True
    return {"data", "epsilon"} <= asked.keys() and not manifest.source.private_splits


def _check_same_data(run: Run, asked: dict[str, Any]) -> None:
    manifest = run.manifest()
    audited = any(attempt.kind != "sweep" or attempt.barred for attempt in manifest.attempts)
    if audited or (manifest.options.data is not None and "data" not in asked):
        raise InputError(f"{run.path} holds other data, or data prepared otherwise; use a new --run folder.")
    if dropped := [name for name in DATA_OPTIONS if getattr(manifest.options, name) and name not in asked]:
        raise InputError(f"{run.path} was begun with {option_flag(dropped[0])}; repeat it, or use a new --run folder.")


def _check_privacy(run: Run, options: Options, new_data: bool) -> None:
    """Keep the report's ε true of everything that the run has let out."""
    manifest = run.manifest()
    if options.epsilon is None or options.delta is None:
        if options.delta is not None:
            raise InputError("--delta needs --epsilon.")
        return
    validate_budget(options.epsilon, options.delta)
    if manifest.has_shared_anything:
        raise InputError(f"{run.path} has let out results with no privacy budget; give --epsilon a new --run folder.")
    if not new_data and not manifest.source.private_splits:
        raise InputError(
            f"In the splits of {run.path}, one person's presence may have moved others, so ε would not hold; give "
            "--epsilon a new --run folder."
        )


def _merged(kept: Options, asked: dict[str, Any]) -> Options:
    """Lay the asked options over those kept. A new tokenizer or pack takes the place of the old one."""
    replaced = {*STARTING_POINT_OPTIONS, "size"} if asked.keys() & {*STARTING_POINT_OPTIONS} else set()
    options = kept.model_dump(exclude=replaced, exclude_defaults=True) | asked
    given = Options(**options).model_dump(exclude_defaults=True).keys()
    if kept.generator and not replaced and given & {"synthetic", "bins", "size", "condition_on", "epsilon"}:
        raise InputError("This run uses a pack as it is; pass --start-from PACK to train it further.")
    validate_combination(given - {"train_minutes"})
    if "data" not in options and (borrowing := options.keys() & {"start_from", "generator", "synthetic"}):
        raise InputError(
            f"{option_flag(min(borrowing))} needs --data: your own patients, to train on and to audit against."
        )
    options.setdefault("train_minutes", DEFAULT_MINUTES if "data" in options else DEMO_MINUTES)
    if "epsilon" in options:
        options.setdefault("delta", DEFAULT_DELTA)
    return Options(**options)


def checked_options(run: Run, training: Training) -> Options:
    """Return the options of a new model for this run, or refuse them. The run is not changed."""
    manifest = run.manifest()
    if manifest.privacy:
        raise InputError(
            f"{run.path} has spent its privacy budget, so it cannot be trained again. A new --run folder can, but "
            "the budgets of all models trained on the same people add up."
        )
    asked = fingerprint(training)
    new_data = _is_new_data(manifest, asked)
    if new_data and manifest.training:
        _check_same_data(run, asked)
    # What protects the patients outlives a change of data; what shapes the model does not.
    protective = manifest.options.model_dump(include={"min_people", "epsilon", "delta"})
    options = _merged(Options(**protective) if new_data else manifest.options, asked)
    _check_privacy(run, options, new_data)
    return options


def _check_fits_model(run: Run, training: Training) -> None:
    manifest = run.manifest()
    if differing := _differing(manifest, fingerprint(training)):
        can_retrain = not manifest.privacy and differing[0] not in DATA_OPTIONS
        other_way = "give it to `synthehr train --retrain`" if can_retrain else "use a new --run folder"
        raise InputError(
            f"{option_flag(differing[0])} differs from what the model in {run.path} was trained with; "
            f"leave it out, or {other_way}."
        )


def _begin(run: Run, training: Training, seed: int) -> None:
    """Drop any unfinished training, and take in what the options bring."""
    manifest = run.manifest()
    options = checked_options(run, training)
    new_data = _is_new_data(manifest, fingerprint(training))
    profile = load_profile(training.profile) if training.profile or new_data else run.profile()
    validate_external_inputs(training, profile, manifest.barred, options.min_people)
    source = ingest_real_data(training, profile, run, private=options.epsilon is not None) if new_data else {}
    shutil.rmtree(run.training, ignore_errors=True)
    if new_data:
        shutil.rmtree(run.external_inputs, ignore_errors=True)
        run.external_inputs.mkdir()  # so that a retraining's swap replaces the old one
    ExternalInputs(run).take_in(training)
    # Earlier attempts change the seed, so that retraining a barred model cannot bring it back.
    entry = TrainingEntry(options=options, seed=seed + len(manifest.attempts))
    run.record(training=entry, profile=profile, screening=Screening(), **source)


def asks_for_another(run: Run, training: Training) -> bool:
    """Say whether these options ask for another training than the one that the run has begun."""
    manifest = run.manifest()
    return manifest.training is None or bool(_differing(manifest, fingerprint(training)))


def resolve_training(run: Run, training: Training, seed: int, afresh: bool = False) -> None:
    """Make the manifest say what is to be trained, starting over only if `afresh` or if the options differ.

    A run that has its model is not changed, except that it takes a policy which the model can meet.
    """
    manifest = run.manifest()
    if training.data is not None and not manifest.model and not run.training.exists():
        training = replace(training, condition_on=training.condition_on or ())  # a stored one may have been refused
    if manifest.model:
        _check_fits_model(run, training)
    elif afresh or asks_for_another(run, training):
        _begin(run, training, seed)
    if training.policy is not None:
        run.record(policy=non_default_keys(as_policy(training.policy)))


@contextmanager
def restore_codes_on_refusal(run: Run, before: Options) -> Iterator[None]:
    """On a refusal, put back the codes that the options named before, so that a misspelt one is not kept."""
    try:
        yield
    except InputError:
        entry = run.manifest().training
        if entry and not run.training.exists():
            options = entry.options.model_copy(update=before.model_dump(include={"condition_on", "allow_code"}))
            run.record(training=entry.model_copy(update={"options": options}))
        raise

"""Resolve a command's training options against those that its run has stored, and record the result.

An option that the command leaves out keeps its stored value. What happens to the others depends on the run:

    the run has             the options are     result
    no training yet         any                 a training begins, and the data is ingested
    a training, no model    the same            nothing changes, so the training resumes
    a training, no model    different           a new training begins; if the data differs, it is ingested anew
    a model                 the same            nothing changes
    a model                 different           refused: that takes a retraining, or a new run

Throughout, `requested` holds the command's options as `fingerprint_options` returns them.
"""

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
from synthehr.generate.prepare.fingerprint import fingerprint_options
from synthehr.generate.prepare.real_data import DATA_OPTIONS, ingest_real_data
from synthehr.generate.settings import (
    DEMO_MINUTES,
    STARTING_POINT_OPTIONS,
    Training,
    option_flag,
    validate_combination,
)
from synthehr.privacy.accounting import DEFAULT_DELTA, validate_budget
from synthehr.run.folder import Run
from synthehr.run.manifest import Manifest, Options, TrainingEntry

_KEPT_ON_NEW_DATA = {"min_people", "epsilon", "delta"}  # they protect the patients, whereas the others shape the model
_NEED_TRAINING = {"synthetic", "bins", "size", "condition_on", "epsilon"}  # so they cannot apply to a --generator
_NEED_OWN_DATA = {"start_from", "generator", "synthetic"}  # so they cannot apply to the demo


def _changed_options(manifest: Manifest, requested: dict[str, Any]) -> list[str]:
    """Return the names of the requested options that differ from the stored ones."""
    return [name for name, value in requested.items() if getattr(manifest.options, name) != value]


def _needs_ingestion(manifest: Manifest, requested: dict[str, Any]) -> bool:
    """Say whether the data must be ingested: the run has none, it differs, or --epsilon needs it split anew."""
    if manifest.training is None:
        return True
    if any(name in DATA_OPTIONS for name in _changed_options(manifest, requested)):
        return True
    return "data" in requested and "epsilon" in requested and not manifest.source.private_splits


def _validate_data_replacement(run: Run, requested: dict[str, Any]) -> None:
    """Refuse to replace a run's data once it has been audited, or if the command omits an earlier data option."""
    manifest = run.manifest()
    audited = any(attempt.kind != "sweep" or attempt.barred for attempt in manifest.attempts)
    omits_data = manifest.options.data is not None and "data" not in requested
    if audited or omits_data:
        raise InputError(f"{run.path} holds other data, or data prepared otherwise; use a new --run folder.")
    omitted = [name for name in DATA_OPTIONS if getattr(manifest.options, name) and name not in requested]
    if omitted:
        raise InputError(f"{run.path} was begun with {option_flag(omitted[0])}; repeat it, or use a new --run folder.")


def _validate_dp_options(run: Run, options: Options, new_data: bool) -> None:
    """Refuse an ε or δ that is out of range, or that would not hold for all that the run has shared."""
    manifest = run.manifest()
    if options.delta is None:
        return
    if options.epsilon is None:
        raise InputError("--delta needs --epsilon.")
    validate_budget(options.epsilon, options.delta)
    if manifest.has_shared_anything:
        raise InputError(f"{run.path} has let out results with no privacy budget; give --epsilon a new --run folder.")
    if not new_data and not manifest.source.private_splits:
        raise InputError(
            f"In the splits of {run.path}, one person's presence may have moved others, so ε would not hold; give "
            "--epsilon a new --run folder."
        )


def _merge_options(stored: Options, requested: dict[str, Any]) -> Options:
    """Lay the requested options over the stored ones, refuse those that clash, and fill in the defaults.

    A new base (a shared tokenizer or a pack) replaces the stored base of any kind, and the stored size.
    """
    has_new_base = any(name in requested for name in STARTING_POINT_OPTIONS)
    dropped = {*STARTING_POINT_OPTIONS, "size"} if has_new_base else set()
    merged = stored.model_dump(exclude=dropped, exclude_defaults=True) | requested

    non_default = set(Options(**merged).model_dump(exclude_defaults=True))
    if stored.generator and not has_new_base and non_default & _NEED_TRAINING:
        raise InputError("This run uses a pack as it is; pass --start-from PACK to train it further.")
    validate_combination(non_default - {"train_minutes"})  # in format 1, even a --generator's run has minutes
    needing_data = merged.keys() & _NEED_OWN_DATA
    if needing_data and "data" not in merged:
        raise InputError(
            f"{option_flag(min(needing_data))} needs --data: your own patients, to train on and to audit against."
        )

    if "data" not in merged:
        merged.setdefault("train_minutes", DEMO_MINUTES)
    if "epsilon" in merged:
        merged.setdefault("delta", DEFAULT_DELTA)
    return Options(**merged)


def options_for_new_model(run: Run, training: Training) -> Options:
    """Return the full options with which this run would train a new model, or refuse them. The run is not changed."""
    manifest = run.manifest()
    if manifest.privacy:
        raise InputError(
            f"{run.path} has spent its privacy budget, so it cannot be trained again. A new --run folder can, but "
            "the budgets of all models trained on the same people add up."
        )
    requested = fingerprint_options(training)
    stored = manifest.options
    new_data = _needs_ingestion(manifest, requested)
    if new_data:
        if manifest.training:
            _validate_data_replacement(run, requested)
        stored = Options(**stored.model_dump(include=_KEPT_ON_NEW_DATA))
    options = _merge_options(stored, requested)
    _validate_dp_options(run, options, new_data)
    return options


def _require_same_as_model(run: Run, training: Training) -> None:
    """Refuse options that differ from those of the run's finished model, and say how to get such a model."""
    manifest = run.manifest()
    changed = _changed_options(manifest, fingerprint_options(training))
    if not changed:
        return
    can_retrain = not manifest.privacy and changed[0] not in DATA_OPTIONS
    remedy = "give it to `synthehr train --retrain`" if can_retrain else "use a new --run folder"
    raise InputError(
        f"{option_flag(changed[0])} differs from what the model in {run.path} was trained with; "
        f"leave it out, or {remedy}."
    )


def _begin_training(run: Run, training: Training, seed: int) -> None:
    """Record a new training in the manifest, with its data and external inputs, and drop any unfinished one.

    The options are validated first, so a refusal leaves the run as it was.
    """
    manifest = run.manifest()
    options = options_for_new_model(run, training)
    new_data = _needs_ingestion(manifest, fingerprint_options(training))
    profile = load_profile(training.profile) if training.profile or new_data else run.profile()
    validate_external_inputs(training, profile, manifest.barred, options.min_people)

    data_entries: dict[str, Any] = {}
    if new_data:
        data_entries = ingest_real_data(training, profile, run, dp=options.epsilon is not None)
    shutil.rmtree(run.training, ignore_errors=True)
    if new_data:
        shutil.rmtree(run.external_inputs, ignore_errors=True)
        run.external_inputs.mkdir()  # even if it stays empty, so that a retraining's swap replaces the old one
    ExternalInputs(run).copy_in(training)

    # Earlier audits change the seed, so that retraining a barred model cannot bring it back.
    entry = TrainingEntry(options=options, seed=seed + len(manifest.attempts))
    run.record(training=entry, profile=profile, screening=Screening(), **data_entries)


def asks_for_new_training(run: Run, training: Training) -> bool:
    """Say whether the run has begun no training, or one with other options than these."""
    manifest = run.manifest()
    return manifest.training is None or bool(_changed_options(manifest, fingerprint_options(training)))


def resolve_training(run: Run, training: Training, seed: int, restart: bool = False) -> None:
    """Record in the manifest what is to be trained. A new training begins only if the options differ, or on `restart`.

    A run that has its model is not changed, except that it takes a policy which the model can meet.
    """
    manifest = run.manifest()
    has_tokenized = manifest.model or run.training.exists()
    if training.data is not None and not has_tokenized:
        # Stored conditions are not inherited here, since they may be the reason why the last try got no further.
        training = replace(training, condition_on=training.condition_on or ())
    if manifest.model:
        _require_same_as_model(run, training)
    elif restart or asks_for_new_training(run, training):
        _begin_training(run, training, seed)
    if training.policy is not None:
        run.record(policy=non_default_keys(as_policy(training.policy)))


@contextmanager
def restore_codes_on_refusal(run: Run, before: Options) -> Iterator[None]:
    """If the block raises an InputError before tokenizing, reset the stored `condition_on` and `allow_code`.

    They go back to their values in `before`. A misspelt code shows only once the data is read, by when it is stored,
    and later commands would inherit it.
    """
    try:
        yield
    except InputError:
        entry = run.manifest().training
        if entry and not run.training.exists():
            earlier_codes = before.model_dump(include={"condition_on", "allow_code"})
            options = entry.options.model_copy(update=earlier_codes)
            run.record(training=entry.model_copy(update={"options": options}))
        raise

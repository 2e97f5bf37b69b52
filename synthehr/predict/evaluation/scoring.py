"""Assemble the report of `synthehr predict`: how the predictions were made, and their scores on unseen patients."""

from collections.abc import Sequence

import polars as pl

from synthehr.cohort.read import ID, TRAIN, Cohort
from synthehr.fidelity.result import OUTSIDE_BUDGET
from synthehr.predict.cases import seen_in_training
from synthehr.predict.context import PredictionContext
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.evaluation.baselines import Baselines
from synthehr.predict.evaluation.evaluate import Evaluation, PredictionReport, evaluate, scorable_cases
from synthehr.progress import track
from synthehr.run.shortfall import shortfall_notes


def unscored_report(
    context: PredictionContext,
    tables: dict[str, pl.DataFrame],
    method: str,
    estimator: str | None,
    seconds: float,
    notes: list[str],
) -> PredictionReport:
    """Return a report that says how the predictions were made, with no task's scores yet. Warnings join `notes`."""
    mean_futures = None
    unfinished = None
    if estimator:
        futures, unfinished_futures = pl.concat(t.select("futures", "unfinished") for t in tables.values()).to_numpy().T
        mean_futures = round(float(futures.mean()), 1)
        unfinished = int(unfinished_futures.sum())
        if unfinished:
            notes.append(
                f"{unfinished:,} futures ({unfinished / futures.sum():.2%}) reached --max-events, or ended with no "
                "stop. They count as having no outcome, and raise the top of their risk's interval."
            )
    manifest = context.run.manifest()
    notes += shortfall_notes(manifest.cut_short_at)
    if manifest.demo and not context.demo:
        notes.append("The model was trained on the built-in simulated hospital, so it knows nothing of real patients.")
    return PredictionReport(
        method=method,
        estimator=estimator,
        model=manifest.model_id,
        unit=context.cohort.unit,
        demo=context.demo,
        seconds=round(seconds, 3),
        futures=mean_futures,
        unfinished_futures=unfinished,
        tasks=[],
        notes=notes,
    )


def _baseline_patients(context: PredictionContext, labels: pl.DataFrame | None, seen: pl.DataFrame) -> Cohort:
    """Return whom the baselines train on: the run's training patients, or those of them that a label file is about."""
    if labels is None:
        return context.real.split(TRAIN)
    return context.cohort.only(seen.filter(pl.col("seen_in") == TRAIN)["subject_id"])


def score_predictions(
    context: PredictionContext,
    tasks: Sequence[EncodedTask],
    tables: dict[str, pl.DataFrame],
    labels: pl.DataFrame | None,
    split: str | None,
    notes: list[str],
) -> list[Evaluation]:
    """Score each task beside its baselines, on the patients whom the models never saw unless a `split` was named."""
    predicted_subjects = pl.concat(table["subject_id"] for table in tables.values())
    subjects = predicted_subjects if labels is None else labels["subject_id"]
    seen = seen_in_training(context.cohort.only(subjects), context.real)
    seen_subjects = seen["subject_id"].implode()
    if predicted_subjects.is_in(seen_subjects).any():
        notes.append(
            "The scored patients include ones that the models were trained on, so the figures flatter them."
            if split
            else "Patients that the models were trained or tuned on got predictions, but are not scored."
        )
    if context.run.manifest().privacy:
        notes.append(OUTSIDE_BUDGET)

    baselines = Baselines(_baseline_patients(context, labels, seen), context.tokenizer.profile, labels)
    # A race may be named only if it is in the vocabulary, which holds no rare code.
    static_codes = [entry.name for entry in context.tokenizer.entries if entry.kind == "static"]
    evaluations = []
    with track("Scoring, and training baselines", len(tasks)) as update:
        for encoded in tasks:
            task = encoded.task
            table = tables[task.name]
            cases = scorable_cases(table if split else table.filter(~ID.is_in(seen_subjects)), task)
            baseline_predictions = {} if cases is None else baselines.predict(task, context.cohort, cases)
            evaluations.append(evaluate(task, cases, baseline_predictions, static_codes))
            update(len(evaluations))
    return evaluations

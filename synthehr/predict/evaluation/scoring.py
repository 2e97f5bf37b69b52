"""The report of one prediction job: how its answers were made, whom they are scored on, and beside what."""

from collections.abc import Sequence

import polars as pl

from synthehr.cohort.read import ID, TRAIN
from synthehr.fidelity.result import OUTSIDE_BUDGET
from synthehr.predict.cases import seen_in_training
from synthehr.predict.encoded_task import EncodedTask
from synthehr.predict.evaluation.baselines import Baselines
from synthehr.predict.evaluation.evaluate import Evaluation, PredictionReport, evaluate, scorable_cases
from synthehr.predict.task_selection import Setting
from synthehr.progress import track


def unscored_report(
    setting: Setting,
    tables: dict[str, pl.DataFrame],
    method: str,
    estimator: str | None,
    seconds: float,
    notes: list[str],
) -> PredictionReport:
    """Say how the answers were made. Their scores are still to be added."""
    manifest, futures, unfinished = setting.run.manifest(), None, None
    if estimator:
        spent = pl.concat(table.select("futures", "unfinished") for table in tables.values()).to_numpy()
        futures, unfinished = round(float(spent[:, 0].mean()), 1), int(spent[:, 1].sum())
        if unfinished:
            notes.append(
                f"{unfinished:,} futures ({unfinished / spent[:, 0].sum():.2%}) reached --max-events, or ended with no "
                "stop. They count as having no outcome, and raise the top of their risk's interval."
            )
    if manifest.demo and not setting.demo:
        notes.append("The model was trained on the built-in simulated hospital, so it knows nothing of real patients.")
    about = manifest.model_id, setting.cohort.unit, setting.demo
    return PredictionReport(method, estimator, *about, round(seconds, 3), futures, unfinished, [], notes)


def score_answers(
    setting: Setting,
    questions: Sequence[EncodedTask],
    tables: dict[str, pl.DataFrame],
    labels: pl.DataFrame | None,
    split: str | None,
    notes: list[str],
) -> list[Evaluation]:
    """Score the patients whom the models never saw, unless a split was asked for by name."""
    cohort, tokenizer = setting.cohort, setting.tokenizer
    predicted = pl.concat(table["subject_id"] for table in tables.values())
    seen = seen_in_training(cohort.only(predicted if labels is None else labels["subject_id"]), setting.real)
    if labels is None:
        training = setting.real.split(TRAIN)
    else:
        training = cohort.only(seen.filter(pl.col("seen_in") == TRAIN)["subject_id"])
    if predicted.is_in(seen["subject_id"].implode()).any():
        notes.append(
            "The scored patients include ones that the models were trained on, so the figures flatter them."
            if split
            else "Patients that the models were trained or tuned on got predictions, but are not scored."
        )
    if setting.run.manifest().privacy:
        notes.append(OUTSIDE_BUDGET)
    baselines = Baselines(training, tokenizer.profile, labels)
    races = [entry.name for entry in tokenizer.entries if entry.kind == "static"]
    evaluations = []
    with track("Scoring, and training baselines", len(questions)) as update:
        for task in (question.task for question in questions):
            table = tables[task.name]
            cases = scorable_cases(table if split else table.filter(~ID.is_in(seen["subject_id"].implode())), task)
            theirs = {} if cases is None else baselines.predict(task, cohort, cases)
            evaluations.append(evaluate(task, cases, theirs, races))
            update(len(evaluations))
    return evaluations

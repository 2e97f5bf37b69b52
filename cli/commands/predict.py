"""`synthehr predict` and `synthehr explain`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import synthehr
from synthehr.conventions import DEFAULT_RUN

from .. import options
from ..command import changed_options
from ..options import Device, Futures, RunFolder, Seed
from ..result import Result, suggest


@dataclass(frozen=True)
class QuestionOptions:
    task: options.Tasks = None
    code: options.Codes = None
    within: options.Within = None
    data: options.Histories = None


@dataclass(frozen=True)
class CaseOptions:
    after: options.After = None
    at: Annotated[Path | None, Option(metavar="LABELS", help="Predict at the times of a MEDS label file.")] = None
    split: Annotated[
        str | None, Option(metavar="all|train|tuning|held_out", help="Whom to predict for.  [default: held_out]")
    ] = None


@dataclass(frozen=True)
class MethodOptions:
    method: Annotated[str, Option(metavar="futures|query", help="Sample futures, or ask a query model.")] = "futures"
    futures: Futures = 20
    estimator: Annotated[str, Option(metavar="auto|count|scope|reach", help="How futures become a risk.")] = "auto"
    threshold: Annotated[
        float | None, Option(metavar="RISK", help="The decision threshold; risks near it get more futures.")
    ] = None
    max_futures: Annotated[int, Option(metavar="N", help="Most futures for a risk near --threshold.")] = 160
    max_events: Annotated[int, Option(metavar="N", help="Most events in one future.")] = 10_000
    train_minutes: options.TrainMinutes = None
    retrain: options.Retrain = False
    embeddings: Annotated[Path | None, Option(metavar="FILE", help="Also write each history's embedding.")] = None


def predict(
    *,
    out: Annotated[Path, Option(metavar="FILE", help="Parquet file to write; a folder for several tasks.")],
    run: RunFolder = DEFAULT_RUN,
    question: QuestionOptions,
    cases: CaseOptions,
    method: MethodOptions,
    no_score: Annotated[bool, Option("--no-score", help="Skip the evaluation and its baselines.")] = False,
    seed: Seed = 0,
    device: Device = "auto",
) -> Result:
    """Predict outcomes with no task-specific training.

    A research tool, not a medical device. --train-minutes, --retrain and --embeddings belong to --method query, and
    leave the generator as it is.

    \b
    synthehr predict --task hospital-mortality --out risks.parquet
    synthehr predict --task all --out risks/
    synthehr predict --code MEDS_DEATH --after 24h --within 30d --out risks.parquet
    """
    from synthehr.report.predict import summary_table

    found = synthehr.predict_outcomes(
        run, out=out, score=not no_score, seed=seed, device=device, **changed_options(question, cases, method)
    )
    report = found.report
    lines = [f"Predictions, as private as the records: {out}"]
    lines.append("Beside each file of predictions, a .details.parquet has every case and every column.")
    if method.embeddings:
        lines.append(f"Embeddings, as private as the records: {method.embeddings}")
    if report.tasks:
        lines.append(f"Report: {run / 'report/prediction.html'}")
    asked = changed_options(question) | ({"task": None} if "all" in (question.task or ()) else {})
    explain_command = suggest("explain", run=run, **asked, out="patient.html", subject="ID")
    has_risks = any("predicted_boolean_probability" in table.columns for table in found.tables.values())
    step = f"for one patient's risks and what lies behind them: {explain_command}"
    return Result(
        report.to_json() | {"files": found.files},
        lines,
        [step if has_risks else "read the predictions."],
        tables=[summary_table(report)] if report.tasks else [],
        warnings=[*report.notes, *(f"{task.task}: {note}" for task in report.tasks for note in task.notes)],
        demo=report.demo,
    )


def explain(
    *,
    subject: Annotated[int, Option(metavar="ID", help="The patient's subject_id, as in the output of `predict`.")],
    out: Annotated[Path, Option(metavar="FILE", help="HTML page to write.")],
    run: RunFolder = DEFAULT_RUN,
    question: QuestionOptions,
    stay: Annotated[int | None, Option(metavar="N", help="Which stay, from 1.  [default: the last]")] = None,
    futures: Futures = 100,
    seed: Seed = 0,
    device: Device = "auto",
) -> Result:
    """Show one patient's risks, and the events behind them.

    A research tool, not a medical device. With no --task or --code, it follows the risks of a hospital stay.
    """
    found = synthehr.explain(
        run, subject=subject, out=out, stay=stay, futures=futures, seed=seed, device=device, **changed_options(question)
    )
    content = {"page": out, "tasks": [course.task.name for course in found.courses], "notes": found.notes}
    lines = [f"Page, as private as the record: {out}"]
    return Result(content, lines, ["open it in a browser."], warnings=found.notes, demo=found.demo)

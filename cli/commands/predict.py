"""`synthehr predict` and `synthehr explain`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import synthehr

from .. import options
from ..command import given
from ..options import DEFAULT_RUN, Device, Futures, RunFolder, Seed
from ..result import Result, suggest


@dataclass(frozen=True)
class Question:
    task: options.Tasks = None
    code: options.Codes = None
    within: options.Within = None
    data: options.Histories = None


@dataclass(frozen=True)
class Cases:
    after: options.After = None
    at: Annotated[Path | None, Option(metavar="LABELS", help="Predict at the times of a MEDS label file.")] = None
    split: Annotated[
        str | None, Option(metavar="all|train|tuning|held_out", help="Whom to predict for.  [default: held_out]")
    ] = None


@dataclass(frozen=True)
class Method:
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
    question: Question,
    cases: Cases,
    method: Method,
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
        run, out=out, score=not no_score, seed=seed, device=device, **given(question, cases, method)
    )
    report = found.report
    lines = [f"Predictions, as private as the records: {out}"]
    lines.append("Beside each file of predictions, a .details.parquet has every case and every column.")
    if method.embeddings:
        lines.append(f"Embeddings, as private as the records: {method.embeddings}")
    if report.tasks:
        lines.append(f"Report: {run / 'report/prediction.html'}")
    asked = given(question) | ({"task": None} if "all" in (question.task or ()) else {})
    closer = suggest("explain", run=run, **asked, out="patient.html", subject="ID")
    risks = any("predicted_boolean_probability" in table.columns for table in found.tables.values())
    return Result(
        report.to_json() | {"files": found.files},
        lines,
        [f"for one patient's risks and what lies behind them: {closer}" if risks else "read the predictions."],
        tables=[summary_table(report)] if report.tasks else [],
        warnings=[*report.notes, *(f"{own.task}: {note}" for own in report.tasks for note in own.notes)],
        demo=report.demo,
    )


def explain(
    *,
    subject: Annotated[int, Option(metavar="ID", help="The patient's subject_id, as in the output of `predict`.")],
    out: Annotated[Path, Option(metavar="FILE", help="HTML page to write.")],
    run: RunFolder = DEFAULT_RUN,
    question: Question,
    stay: Annotated[int | None, Option(metavar="N", help="Which stay, from 1.  [default: the last]")] = None,
    futures: Futures = 100,
    seed: Seed = 0,
    device: Device = "auto",
) -> Result:
    """Show one patient's risks, and the events behind them.

    A research tool, not a medical device. With no --task or --code, it follows the risks of a hospital stay.
    """
    found = synthehr.explain(
        run, subject=subject, out=out, stay=stay, futures=futures, seed=seed, device=device, **given(question)
    )
    content = {"page": out, "tasks": [course.task.name for course in found.courses], "notes": found.notes}
    lines = [f"Page, as private as the record: {out}"]
    return Result(content, lines, ["open it in a browser."], warnings=found.notes, demo=found.demo)

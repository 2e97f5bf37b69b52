"""`synthehr fidelity` and `synthehr sweep`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

import synthehr
from synthehr.conventions import DEFAULT_RUN

from ..command import changed_options
from ..options import Device, OutsideCohortOptions, PolicyFile, RunFolder, Seed, UsefulnessOptions
from ..result import Result, Styled, suggest


@dataclass(frozen=True)
class SweepOptions:
    temperatures: Annotated[str, Option("--temps", metavar="T,T,...", help="Temperatures to try.")] = "0.7,0.9,1.0,1.1"
    patients: Annotated[
        int | None,
        Option(metavar="N", help="Patients to sample at each.  [default: as many as were trained on, up to 2000]"),
    ] = None
    seed: Seed = 0
    device: Device = "auto"
    policy: PolicyFile = None


def fidelity(*, run: RunFolder = DEFAULT_RUN, usefulness: UsefulnessOptions, outside: OutsideCohortOptions) -> Result:
    """Measure how like the real patients a cohort is.

    It scores the run's candidate or, with --real and --synthetic, any generator's output.
    """
    from synthehr.report import fidelity_tables as tables

    report = synthehr.score_fidelity(run, **changed_options(usefulness, outside))
    lines = [
        f"Giveaway ({row.share:.0%}): `{row.feature}` is {row.synthetic_is} in synthetic patients."
        for row in (report.classifier.by_source[:3] if report.classifier else [])
    ]
    if report.usefulness:
        lines.append(tables.outcome_sentence(report))
    done = report.released and not outside.real
    return Result(
        report.to_json(),
        [*lines, f"Report: {run / 'report/fidelity.html'}"],
        ["pass that report on with the release." if done else suggest("audit", run=run, **changed_options(outside))],
        tables=[tables.brief_token_table(report), tables.brief_figures_table(report)],
        warnings=report.notes,
        demo=report.demo,
    )


def sweep(
    *,
    run: RunFolder = DEFAULT_RUN,
    trials: SweepOptions,
    no_grammar: Annotated[
        bool, Option("--no-grammar", help="Sample without the grammar, to show the raw glitches.")
    ] = False,
    usefulness: UsefulnessOptions,
) -> Result:
    """Try several temperatures, and recommend one.

    It sets fidelity, glitches and privacy side by side. The candidate is left as it is. A leak at any temperature
    bars the model, as in an audit.
    """
    from synthehr.report import sweep as tables

    report = synthehr.sweep_temperatures(run, grammar=not no_grammar, **changed_options(trials, usefulness))
    makers = tables.token_table, tables.figures_table, tables.glitch_table, tables.privacy_table
    return Result(
        report.to_json(),
        [Styled(report.reason, "bold"), f"Report: {run / 'report/sweep.html'}"],
        [suggest("generate", run=run, temp=report.recommended) if report.recommended else "read that report."],
        tables=[make(report) for make in makers],
        warnings=report.notes,
        demo=report.demo,
    )

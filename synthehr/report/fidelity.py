"""Write fidelity.html."""

from collections.abc import Sequence
from pathlib import Path

from synthehr.conventions import MIN_PEOPLE
from synthehr.fidelity.examples import ExampleTimeline
from synthehr.fidelity.result import COUNT_STEP, FidelityReport
from synthehr.report import fidelity_plots as plots
from synthehr.report import fidelity_tables as tables
from synthehr.report.page import write_page
from synthehr.report.plots import plain_style


def write_fidelity_page(path: Path, report: FidelityReport, examples: Sequence[ExampleTimeline]) -> None:
    with plain_style():
        pictures = {
            "scatter": report.codes and plots.scatter(report.codes),
            "records": report.distributions and plots.distributions(report.distributions, report.survival, 3),
            "measured": report.value_distributions and plots.distributions(report.value_distributions, None, 4),
            "timelines": examples and plots.timelines(examples),
        }
    limits = {"min_people": MIN_PEOPLE, "count_step": COUNT_STEP}
    write_page(path, "fidelity.html", demo=report.demo, report=report, tables=tables, pictures=pictures, **limits)

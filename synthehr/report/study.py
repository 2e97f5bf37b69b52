"""A federation study as tables, a chart and a page."""

from pathlib import Path

import polars as pl
from matplotlib.figure import Figure

from synthehr.federate.synthesis.study_score import DownstreamScores, StudyReport, total_megabytes
from synthehr.report.page import REAL_COLOUR, SYNTHETIC_COLOUR, data_url, write_page
from synthehr.report.plots import panels, plain_style
from synthehr.report.tables import BLANK, Table, format_count, format_interval
from synthehr.stats.bootstrap import Estimate
from synthehr.storage import write_json

TITLES = {"futures": "Zero-shot, by each generator's futures", "boosting": "Gradient boosting, trained for each task"}
_NAMES = {"auroc": "AUC", "top_1": "Accuracy", "mae": "MAE"}
_COLOURS = {"real": REAL_COLOUR, "synthetic": SYNTHETIC_COLOUR, "mixed": "#3c8d5a"}


def _figures(downstream: DownstreamScores) -> dict[str, dict[str, Estimate]]:
    """Return each arm's estimate, by figure. A figure's name puts the task second, so that it is never a formula."""
    figures = {f"{_NAMES[metric.name]}: {metric.task}": metric.arms for metric in downstream.metrics}
    return figures | ({"Overall score": downstream.overall} if downstream.overall else {})


def score_tables(report: StudyReport) -> list[Table]:
    tables = []
    for name, downstream in report.downstream.items():
        figures = _figures(downstream)
        rows = [
            [arm, kind, *(format_interval(own.get(arm)) for own in figures.values())]
            for arm, kind in report.arms.items()
        ]
        tables.append(Table(TITLES[name], ["Arm", "Data", *figures], rows))
    return tables


def recovery_table(report: StudyReport) -> Table:
    rows = []
    for name, downstream in report.downstream.items():
        for metric in downstream.metrics:
            if metric.name == "auroc":
                share = metric.recovered
                closed = f"{share.value:.0%} ({share.low:.0%} to {share.high:.0%})" if share else BLANK
                rows.append([metric.task, name, closed])
    return Table("Little's gap in AUC to big that the Global Generator closes", ["Task", "Model", "Closed"], rows)


def bytes_table(report: StudyReport) -> Table:
    kinds = list(dict.fromkeys(kind for files in report.bytes_sent.values() for kind in files))
    rows = [
        [sender, *(format_count(files[kind]) if kind in files else BLANK for kind in kinds)]
        for sender, files in report.bytes_sent.items()
    ]
    return Table(f"Bytes sent: {total_megabytes(report.bytes_sent):.2f} MB in all", ["Sender", *kinds], rows)


def _chart(report: StudyReport) -> Figure:
    """Draw a forest plot of the arms for each figure."""
    drawn = [(name, *figure) for name, own in report.downstream.items() for figure in _figures(own).items()]
    figure, all_axes = panels(len(drawn), 2, 2.1)
    for axes, (name, title, estimates) in zip(all_axes, sorted(drawn, key=lambda panel: panel[1]), strict=True):
        for arm, estimate in estimates.items():
            row = list(report.arms).index(arm)
            colour = _COLOURS[report.arms[arm]]
            axes.plot([estimate.low, estimate.high], [row, row], color=colour)
            axes.plot(estimate.value, row, "o", color=colour)
        axes.set_yticks(range(len(report.arms)), list(report.arms))
        axes.set(title=f"{title} ({name})", ylim=(len(report.arms) - 0.5, -0.5))
    return figure


def write_study(folder: Path, report: StudyReport) -> None:
    """Write the study as JSON, CSV, a chart and a page."""
    write_json(folder / "study.json", report.to_json())
    rows = [
        {"model": name, "figure": title, "arm": arm, "data": report.arms[arm], **vars(estimate)}
        for name, downstream in report.downstream.items()
        for title, estimates in _figures(downstream).items()
        for arm, estimate in estimates.items()
    ]
    pl.DataFrame(rows).write_csv(folder / "study.csv")
    with plain_style():
        chart = _chart(report)
        chart.savefig(folder / "study.png", dpi=130)
        tables = [*score_tables(report), recovery_table(report), bytes_table(report)]
        write_page(
            folder / "study.html", "study.html", report=report, demo=report.demo, tables=tables, chart=data_url(chart)
        )

"""One patient's page: risks over a stay, and the events that they hang on. It is as private as the record."""

from datetime import datetime, timedelta
from pathlib import Path

from matplotlib.axes import Axes

from synthehr.predict.estimates import RISK
from synthehr.predict.explanation import Explanation, RiskTrajectory
from synthehr.report.page import REAL_COLOUR, SYNTHETIC_COLOUR, data_url, write_page
from synthehr.report.plots import panels, plain_style
from synthehr.report.tables import BLANK, Table
from synthehr.storage import temporary_path


def _draw(axes: Axes, course: RiskTrajectory, explanation: Explanation) -> None:
    """Plot one task's risk over the stay, with its interval."""
    long = explanation.ended - explanation.began > timedelta(days=3)

    def place(time: datetime) -> float:
        return (time - explanation.began) / timedelta(hours=24 if long else 1)

    # A risk holds until the next reading, and ends where its event happens.
    end = min(course.happened or explanation.ended, explanation.ended)
    times = [place(time) for time in (*course.risks["prediction_time"], end)]
    risk, low, high = ([*course.risks[name], course.risks[name][-1]] for name in (RISK, "low", "high"))
    axes.fill_between(times, low, high, step="post", color=REAL_COLOUR, alpha=0.2, linewidth=0)
    axes.step(times, risk, where="post", color=REAL_COLOUR)
    axes.plot(times[:-1], risk[:-1], ".", color=REAL_COLOUR)
    if course.happened == end:
        axes.axvline(place(end), color=SYNTHETIC_COLOUR, label="happened; risk retired")
        axes.legend()
    span = max(place(explanation.ended), 1e-3)
    axes.set(
        title=course.task.name, xlabel=f"{'Days' if long else 'Hours'} into the stay", xlim=(-0.02 * span, 1.02 * span)
    )
    axes.set_ylim(0, min(1.02, max(0.05, 1.15 * max(high))))
    axes.yaxis.set_major_formatter("{x:.0%}")


def influence_table(course: RiskTrajectory) -> Table:
    rows = [
        [
            row["code"],
            row["description"] or "",
            f"{row['latest']:%Y-%m-%d %H:%M}",
            BLANK if row["value"] is None else f"{row['value']:g}",
            f"{row['events']:,}",
            f"{row['risk_without']:.1%}",
            f"{100 * row['effect']:+.1f} ({100 * row['low']:+.1f} to {100 * row['high']:+.1f})",
        ]
        for row in course.influences.iter_rows(named=True)
    ]
    columns = ["Code", "Description", "Latest", "Value", "Events", "Risk without", "Points (95%)"]
    return Table(f"{course.task.name}, at {course.peak:%Y-%m-%d %H:%M}", columns, rows)


def write_risk_page(path: Path, explanation: Explanation) -> None:
    courses = explanation.courses
    with plain_style():
        figure, grid = panels(len(courses), min(2, len(courses)), 2.8)
        for axes, course in zip(grid, courses, strict=True):
            _draw(axes, course, explanation)
        plot = data_url(figure)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path(path).touch(0o600)  # the page is written into this file, so it is owner-only from the first byte
    sections = [(course, influence_table(course)) for course in courses]
    write_page(path, "risk.html", patient=explanation, plot=plot, sections=sections, demo=explanation.demo)

"""The pictures of the fidelity page. They are drawn from the report, so they show nothing that it does not hold."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import NullLocator

from synthehr.conventions import HOUR, YEAR
from synthehr.fidelity.examples import ExampleTimeline
from synthehr.fidelity.result import CodeShare, Histogram, SurvivalCurves
from synthehr.report.page import REAL_COLOUR, SYNTHETIC_COLOUR, data_url
from synthehr.report.plots import panels


def _clipped(text: str, length: int) -> str:
    """Shorten a text to about `length` characters, by cutting out its middle."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2) :]}"


def _plain_ticks(axis: Axis) -> None:
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def _scatter(axes: Axes, title: str, real: np.ndarray, synthetic: np.ndarray) -> None:
    """Plot each code's synthetic share against its real one. Absent codes are crosses along the foot."""
    absent = synthetic == 0
    low = min(real.min(), synthetic[~absent].min(initial=1)) / 2
    high = max(real.max(), synthetic.max()) * 1.5
    axes.plot([low, high], [low, high], color="#9aa3af", linewidth=0.8, zorder=0)
    axes.scatter(real[~absent], synthetic[~absent], s=12, color=SYNTHETIC_COLOUR, alpha=0.6, linewidths=0)
    if absent.any():
        axes.scatter(real[absent], np.full(absent.sum(), low * 1.15), s=14, marker="x", color="black", label="absent")
        axes.legend(loc="upper left")
    axes.set(title=title, xlabel="real", ylabel="synthetic", xscale="log", yscale="log")
    axes.set(xlim=(low, high), ylim=(low, high))
    _plain_ticks(axes.xaxis)
    _plain_ticks(axes.yaxis)


def scatter(codes: Sequence[CodeShare]) -> str:
    figure, (left, right) = panels(2, 2, 4.4)
    _scatter(left, "Share of events", *np.array([(row.real_share, row.synthetic_share) for row in codes]).T)
    _scatter(right, "Share of patients", *np.array([(c.real_prevalence, c.synthetic_prevalence) for c in codes]).T)
    return data_url(figure)


def _histogram(axes: Axes, histogram: Histogram) -> None:
    real, synthetic = (np.array(bars, dtype=float) for bars in (histogram.real, histogram.synthetic))
    axes.stairs(real, histogram.edges, fill=True, color=REAL_COLOUR, alpha=0.35)
    axes.stairs(synthetic, histogram.edges, color=SYNTHETIC_COLOUR, linewidth=1.4)
    axes.set_title(_clipped(histogram.name, 32))
    if histogram.logarithmic:
        axes.set_xscale("log")
        axes.set_xticks(histogram.edges[:: math.ceil(len(histogram.edges) / 6)])
        _plain_ticks(axes.xaxis)


def _survival(axes: Axes, survival: SurvivalCurves) -> None:
    axes.plot(survival.days, survival.real, "o-", markersize=3, color=REAL_COLOUR)
    axes.plot(survival.days, survival.synthetic, "o-", markersize=3, color=SYNTHETIC_COLOUR)
    axes.set(title="Survival (Kaplan-Meier) by day", xscale="log")
    _plain_ticks(axes.xaxis)


def distributions(histograms: Sequence[Histogram], survival: SurvivalCurves | None, columns: int) -> str:
    figure, axes = panels(len(histograms) + bool(survival), columns, 7.5 / columns)
    # Fitting the layout to the labels would draw every panel twice, and most of a drawing's time goes to its ticks.
    figure.set_layout_engine("none")
    margin = 0.3 / figure.get_figheight()
    figure.subplots_adjust(0.05, margin, 0.98, 1 - margin, wspace=0.26, hspace=0.11 * columns)
    for panel in axes:
        panel.locator_params(nbins=4)
    for panel, histogram in zip(axes, histograms, strict=False):
        _histogram(panel, histogram)
    if survival:
        _survival(axes[-1], survival)
    return data_url(figure)


def _elapsed(hours: float) -> str:
    """Write a length of time in hours, days or years."""
    if hours < 48:
        return f"{hours:.3g} h"
    if hours < 730 * 24:
        return f"{hours / 24:.3g} d"
    return f"{hours / (YEAR / HOUR):.3g} y"


def _timeline(axes: Axes, example: ExampleTimeline) -> None:
    """Draw one record, with a lane for each code. Gaps are drawn on a log scale, so that hours and years both show."""
    instants = np.unique(np.concatenate([[0], *example.lanes.values()]))
    places = np.cumsum(np.log1p(np.diff(instants, prepend=0)))
    for lane, hours in enumerate(example.lanes.values()):
        across = np.interp(hours, instants, places)
        axes.plot(across, np.full(len(hours), lane), "|", color=SYNTHETIC_COLOUR, markersize=7, markeredgewidth=1.4)
    _, marked = np.unique(np.searchsorted(np.linspace(0, places[-1], 8), places, "right"), return_index=True)
    marked = marked[np.diff(places[marked], append=np.inf) > places[-1] / 14]  # so that no labels collide
    axes.set_xticks(places[marked], list(map(_elapsed, instants[marked])))
    axes.set_yticks(range(len(example.lanes)), [_clipped(code, 42) for code in example.lanes], fontsize=7.5)
    axes.set(title=_clipped(example.title, 90), ylim=(len(example.lanes), -1))
    axes.grid(color="#e6e9ee")


def timelines(examples: Sequence[ExampleTimeline]) -> str:
    figure, axes = panels(len(examples), 1, 3.4)
    for panel, example in zip(axes, examples, strict=True):
        _timeline(panel, example)
    return data_url(figure)

"""A sweep as tables with one column a temperature, and sweep.html."""

from collections.abc import Callable
from pathlib import Path

from synthehr.audit.verdict import Check, CheckGroup, Verdict
from synthehr.fidelity.result import FIGURES, TokenGroup
from synthehr.generate.temperatures import PRIVACY_GROUPS, SweepReport, TemperatureTrial
from synthehr.report.page import REAL_COLOUR, SYNTHETIC_COLOUR, data_url, write_page
from synthehr.report.plots import panels, plain_style
from synthehr.report.tables import BLANK, Table, format_count, format_interval, format_number, format_percent
from synthehr.stats.bootstrap import Estimate

_DRAWN = ("unigram_r2", "dimwise_r2", "value_ks", "events_ks", "distinguish_auc", "auc_loss")


def _headings(report: SweepReport) -> list[str]:
    return [f"T={trial.temperature:g}" for trial in report.trials]


def _estimates(report: SweepReport, name: str) -> tuple[Estimate | None, list[Estimate | None]]:
    """Return the unseen patients' figure, and each temperature's."""
    figures = [trial.figures.get(name) for trial in report.trials]
    return next((f.unseen for f in figures if f), None), [f.synthetic if f else None for f in figures]


def figures_table(report: SweepReport, intervals: bool = False) -> Table:
    rows = []
    for name, (label, _) in FIGURES.items():
        unseen, sampled = _estimates(report, name)
        if any(sampled):
            cells = (
                format_interval(e, name) if intervals else format_number(e.value if e else None, name)
                for e in (unseen, *sampled)
            )
            rows.append([label, *cells])
    return Table("Fidelity", ["Figure", "Unseen", *_headings(report)], rows)


def token_table(report: SweepReport, shares: bool = True) -> Table:
    """Give each group's share of all tokens, or else its tokens and, in brackets, distinct tokens."""

    def cell(tokens: int | None, distinct: int | None, share: float | None) -> str:
        return format_percent(share) if shares else format_count(tokens) + (f" ({distinct:,})" if distinct else "")

    by_name: list[dict[str, TokenGroup]] = [{row.group: row for row in t.token_groups} for t in report.trials]
    rows = []
    for name, real in {name: row for groups in by_name for name, row in groups.items()}.items():
        sampled = (groups.get(name) for groups in by_name)
        cells = [cell(g.synthetic, g.synthetic_distinct, g.synthetic_share) if g else cell(0, 0, 0) for g in sampled]
        rows.append([name, cell(real.real, real.real_distinct, real.real_share), *cells])
    return Table("Token groups", ["Group", "Real", *_headings(report)], rows)


def _check_rows(
    report: SweepReport, groups: tuple[CheckGroup, ...], shown: Callable[[Check], str]
) -> dict[str, list[str]]:
    """Return each check's cell at every temperature."""

    def cell(check: Check | None) -> str:
        if check is None:
            return BLANK
        if not shown(check):
            return check.verdict.value
        return f"{shown(check)} FAIL" if check.verdict is Verdict.FAIL else shown(check)

    by_name = [{check.name: check for check in trial.checks if check.group in groups} for trial in report.trials]
    return {name: [cell(checks.get(name)) for checks in by_name] for each in by_name for name in each}


def _verdicts(trials: list[TemperatureTrial], *groups: CheckGroup) -> list[str]:
    return [trial.verdict(*groups).value for trial in trials]


def glitch_table(report: SweepReport) -> Table:
    """Give the share of patients with each glitch that any cohort has."""
    real = {check.name: check.figures.get("real", BLANK) for trial in report.trials for check in trial.checks}
    found = _check_rows(report, (CheckGroup.GLITCHES,), lambda check: check.figures.get("synthetic", ""))
    rows = [[name, real[name], *cells] for name, cells in found.items() if {real[name], *cells} != {"none"}]
    overall = ["all glitch checks", BLANK, *_verdicts(report.trials, CheckGroup.GLITCHES)]
    return Table("Patients with a glitch", ["Glitch", "Real", *_headings(report)], [*rows, overall])


def privacy_table(report: SweepReport) -> Table:
    def shown(check: Check) -> str:
        auc = check.figures.get("auc")
        return f"AUC {auc['value']:.2f}" if auc else check.figures.get("copied", "")

    rows = [[name, *cells] for name, cells in _check_rows(report, PRIVACY_GROUPS, shown).items()]
    overall = ["all privacy checks", *_verdicts(report.trials, *PRIVACY_GROUPS)]
    return Table("Privacy", ["Check", *_headings(report)], [*rows, overall])


def _plot(report: SweepReport) -> str:
    """Plot the main figures against temperature, with the unseen patients' interval as a band."""
    names = [name for name in _DRAWN if any(_estimates(report, name)[1])]
    figure, axes = panels(len(names), 3, 2.5)
    for panel, name in zip(axes, names, strict=True):
        unseen, sampled = _estimates(report, name)
        points = [(t.temperature, e.value, e.low, e.high) for t, e in zip(report.trials, sampled, strict=True) if e]
        temperatures, values, lows, highs = zip(*points, strict=True)
        panel.plot(temperatures, values, "o-", color=SYNTHETIC_COLOUR, markersize=4)
        panel.vlines(temperatures, lows, highs, color=SYNTHETIC_COLOUR)
        if unseen:
            panel.axhspan(unseen.low, unseen.high, color=REAL_COLOUR, alpha=0.2)
        panel.set(title=FIGURES[name][0], xticks=temperatures, xlabel="temperature")
        panel.ticklabel_format(useOffset=False)
    return data_url(figure)


def write_sweep_page(path: Path, report: SweepReport) -> None:
    with plain_style():
        plot = _plot(report)
    tables = {
        "figures": figures_table(report),
        "intervals": figures_table(report, intervals=True),
        "privacy": privacy_table(report),
        "glitches": glitch_table(report),
        "shares": token_table(report),
        "counts": token_table(report, shares=False),
    }
    write_page(path, "sweep.html", demo=report.demo, report=report, plot=plot, **tables)

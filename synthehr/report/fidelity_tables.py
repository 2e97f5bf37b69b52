"""The fidelity report as tables of text."""

from synthehr.fidelity.result import FIGURES, FeatureImportance, FidelityReport, Figure
from synthehr.report.tables import BLANK, Table, format_count, format_interval, format_number, format_percent

_WORST_CODES = 15


def _figure_row(name: str, figure: Figure) -> list[str]:
    label, ideal = FIGURES[name]
    comparable = figure.unseen or name in ("distinguish_auc", "auc_loss")
    reading = BLANK
    if comparable and figure.synthetic:
        reading = "yes" if figure.falls_short(ideal) else "no sign"
    unseen = "0 by definition" if name == "auc_loss" else format_interval(figure.unseen, name)
    return [label, format_interval(figure.synthetic, name), format_number(figure.at_unseen_size, name), unseen, reading]


_FIGURE_COLUMNS = ["Figure", "Synthetic (95%)", "At unseen size", "Unseen real (95%)", "Worse than real?"]


def figures_table(report: FidelityReport) -> Table:
    rows = [_figure_row(name, figure) for name, figure in report.figures.items()]
    return Table("Agreement with the training patients", _FIGURE_COLUMNS, rows)


def brief_figures_table(report: FidelityReport) -> Table:
    """Return `figures_table` in a form narrow enough for a terminal."""
    rows = []
    for name, figure in report.figures.items():
        label, synthetic, _, unseen, reading = _figure_row(name, figure)
        value, _, bounds = synthetic.partition(" ")
        rows.append([label, value, bounds.strip("()"), unseen.split()[0], reading])
    return Table(
        "Agreement with the training patients", ["Figure", "Synthetic", "95% interval", "Unseen", "Worse?"], rows
    )


def brief_token_table(report: FidelityReport) -> Table:
    rows = [
        [
            row.group,
            *map(format_count, (row.real, row.synthetic)),
            f"{row.synthetic_share / row.real_share:.2f}" if row.real_share else BLANK,
            f"{format_count(row.real_distinct)} / {format_count(row.synthetic_distinct)}",
        ]
        for row in report.token_groups
    ]
    return Table("Token groups", ["Group", "Real", "Synthetic", "Share ratio", "Distinct"], rows)


def token_table(report: FidelityReport) -> Table:
    rows = [
        [
            row.group,
            *map(format_count, (row.real, row.synthetic)),
            *map(format_percent, (row.real_share, row.synthetic_share)),
            *map(format_count, (row.real_distinct, row.synthetic_distinct)),
        ]
        for row in report.token_groups
    ]
    columns = ["Group", "Real tokens", "Synthetic tokens", "Real share", "Synthetic share"]
    return Table("Token groups", [*columns, "Real distinct", "Synthetic distinct"], rows)


def values_table(report: FidelityReport) -> Table:
    rows = [
        [row.code, *map(format_number, (row.value_ks, row.unseen_value_ks, row.change_ks, row.unseen_change_ks))]
        for row in report.values[:_WORST_CODES]
    ]
    columns = ["Code", "Values", "Values, unseen real", "Change", "Change, unseen real"]
    return Table("Codes whose values differ most (KS)", columns, rows)


def reliance_table(title: str, ranked: list[FeatureImportance]) -> Table:
    rows = [[row.name, f"{row.share:.0%}", row.feature, row.synthetic_is, f"{row.auc_alone:.2f}"] for row in ranked]
    return Table(title, ["Features", "Reliance", "Most telling one", "Synthetic is", "AUC alone"], rows)


def strata_table(report: FidelityReport) -> Table:
    """Tabulate the strata, one to a row, with each figure as synthetic / unseen."""
    names = list(dict.fromkeys(name for stratum in report.strata for name in stratum.figures))

    def pair(name: str, figure: Figure | None) -> str:
        if not figure or not figure.synthetic:
            return BLANK
        return " / ".join(format_number(part.value, name) for part in (figure.synthetic, figure.unseen) if part)

    rows = [
        [row.name, f"{row.synthetic_share:.0%} / {row.real_share:.0%}", *(pair(n, row.figures.get(n)) for n in names)]
        for row in report.strata
    ]
    return Table("Strata (synthetic / real)", ["Stratum", "Share", *(FIGURES[name][0] for name in names)], rows)


def stratum_tables(report: FidelityReport) -> list[Table]:
    return [
        Table(stratum.name, _FIGURE_COLUMNS, [_figure_row(name, figure) for name, figure in stratum.figures.items()])
        for stratum in report.strata
    ]


def outcome_sentence(report: FidelityReport) -> str:
    """Give the result of training on synthetic patients and testing on real ones, if that was done."""
    test = report.usefulness
    if not test:
        return ""
    return (
        f"Predicting {test.outcome} from the first {test.after_hours:g} hours, tested on unseen real patients: AUC "
        f"{format_interval(test.trained_on_real)} trained on real, "
        f"{format_interval(test.trained_on_synthetic)} trained on synthetic."
    )

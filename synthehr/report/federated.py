"""A federated outcome study as tables, and federated.html."""

from pathlib import Path

import numpy as np

from synthehr.audit.verdict import overall
from synthehr.federate.outcome.evaluate import ClassifierScores
from synthehr.federate.outcome.simulation.result import ArmResult, OutcomeStudy
from synthehr.report.page import REAL_COLOUR, SYNTHETIC_COLOUR, data_url, write_page
from synthehr.report.plots import panels, plain_style
from synthehr.report.tables import BLANK, Table, format_count, format_interval, format_number

RULE_NAMES = {
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "median": "Median",
    "trimmed-mean": "Trimmed mean",
    "krum": "Krum",
}
_COLOURS = ("#1c2430", REAL_COLOUR, SYNTHETIC_COLOUR)
_GREY = "#a5adb8"


def results_table(study: OutcomeStudy) -> Table:
    def row(arm: ArmResult) -> list[str]:
        scores = [format_interval(arm.scores.auc), format_number(arm.scores.accuracy), format_number(arm.scores.f1)]
        sent = f"{arm.megabytes:.1f}" if arm.megabytes else BLANK
        attack = overall(arm.attacks).value if arm.attacks else BLANK
        return [arm.name, *scores, sent, f"{max(arm.epsilons):.2f}" if arm.epsilons else BLANK, attack]

    columns = ["Model", "AUC (95%)", "Accuracy", "F1", "MB", "ε", "Attack"]
    return Table("Held-out patients of all sites", columns, [row(arm) for arm in study.arms])


def details_table(study: OutcomeStudy) -> Table:
    def row(arm: ArmResult) -> list[str]:
        gap = BLANK if arm is study.central else format_interval(arm.auc_gap)
        return [
            arm.name,
            gap,
            *map(format_number, (arm.scores.brier, arm.scores.calibration_error)),
            format_count(arm.rounds_to_converge),
        ]

    columns = ["Model", "AUC below central (95%)", "Brier score", "Calibration error", "Rounds to converge"]
    return Table("Details", columns, [row(arm) for arm in study.arms])


def sites_table(study: OutcomeStudy) -> Table:
    def cell(scores: ClassifierScores | None) -> str:
        return f"{scores.auc.value:.2f} / {scores.accuracy:.2f} / {scores.f1:.2f}" if scores else "fewer than 11 cases"

    shared = study.arms[:3]  # central, federated and private
    rows = []
    for site, (people, alone) in enumerate(zip(study.site_people, study.local, strict=True)):
        cells = [cell(arm.by_site[site]) for arm in (alone, *shared)]
        rows.append([f"Site {site + 1}", format_count(people), *cells, f"{study.private.epsilons[site]:.2f}"])
    return Table("By site", ["Site", "Training people", "Alone", *(arm.name for arm in shared), "ε"], rows)


def attacks_table(study: OutcomeStudy) -> Table:
    rows = [[arm.name, c.name, c.finding, c.verdict.value] for arm in study.arms for c in arm.attacks]
    return Table("Membership attacks", ["Model", "Attack", "Finding", "Verdict"], rows)


def _curves(study: OutcomeStudy) -> str:
    """Plot each model's AUC on the tuning split, round by round."""
    figure, (panel,) = panels(1, 1, 3.6)
    for index, arm in enumerate(study.arms):
        if index < len(_COLOURS):
            colour, order, label = _COLOURS[index], 3, arm.name
        else:  # the lone sites are drawn behind, and share one entry in the legend
            colour, order, label = _GREY, 2, "Each site alone" if arm is study.local[0] else ""
        panel.plot(1 + np.arange(len(arm.curve)), np.array(arm.curve, float), ".-", c=colour, label=label, zorder=order)
    panel.set(xlabel="round", ylabel="AUC on the tuning split")
    panel.locator_params(axis="x", integer=True)
    panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
    return data_url(figure)


def write_federated_page(path: Path, study: OutcomeStudy) -> None:
    with plain_style():
        plot = _curves(study)
    tables = {"results": results_table, "details": details_table, "sites": sites_table, "attacks": attacks_table}
    made = {name: make(study) for name, make in tables.items()}
    write_page(path, "federated.html", demo=study.demo, study=study, plot=plot, **made)

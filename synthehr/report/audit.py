"""The audit's HTML page, and the data card that goes with a release."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from synthehr.audit.checks.copy_controls import describe_copy_sensitivity
from synthehr.audit.result import AuditReport
from synthehr.audit.verdict import Check, CheckGroup
from synthehr.report.page import data_url, write_page
from synthehr.run.shortfall import shortfall_notes

FIDELITY = {"unigram_r2": "Unigram R²", "dimwise_r2": "DimWise R²"}
LIMITS = "A PASS is evidence that these attacks failed. It is not a legal opinion or a formal guarantee."


def _roc(panels: dict[str, Sequence[Check]]) -> Figure:
    """Draw the attacks' ROC curves on log-log axes, which show the low false-positive rates that matter."""
    figure = Figure(figsize=(4.7 * len(panels), 4.2), layout="constrained")
    for axes, (title, checks) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        lowest_fpr = min(check.figures["roc"][0][0] for check in checks)
        least = 10 ** -len(str(int(1 / lowest_fpr)))  # the power of ten below it
        axes.plot([least, 1], [least, 1], color="#8a93a0", linestyle=":", label="guessing")
        for check in checks:
            together = "earlier releases" in check.name
            axes.plot(*zip(*check.figures["roc"], strict=True), linestyle="--" if together else "-", label=check.name)
        axes.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.05), title=title)
        axes.set(xlabel="Non-members wrongly named", ylabel="Members named")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
        axes.legend(fontsize=7.5, loc="lower right", frameon=False)
    return figure


def _history(report: AuditReport) -> list[str]:
    """Say what the run had been through before this audit, and what screening took out of its data."""
    attempts = ", ".join(f"{count} {verdict}" for verdict, count in sorted(report.earlier_attempts.items()))
    lines = [f"Earlier audits in this run, those of sweeps included: {attempts or 'none'}."]
    if report.earlier_releases:
        lines.append(f"The candidate was also attacked together with {report.earlier_releases} earlier release(s).")
    if report.identifiers:
        lines.append(f"Before training, identifiers were withheld or pooled: {'; '.join(report.identifiers)}.")
    return lines


def _choices(report: AuditReport) -> list[str]:
    """Say what the steward chose. No real record bears on these lines."""
    lines = []
    if report.steered:
        lines.append("The cohort was steered, so it is compared with the real patients of matching strata.")
    if report.exclusions:
        lines.append(f"Some {' and '.join(report.exclusions)} were excluded from the real data before training.")
    if report.allowed_codes:
        lines.append(
            f"The steward allowed {report.allowed_codes:,} code(s) by name. They were not screened, and may hold "
            "identifiers, real dates or ages over 89."
        )
    if privacy := report.privacy:
        lines.append(
            f"The model was trained with differential privacy: ε = {privacy['epsilon']:.3g}, "
            f"δ = {privacy['delta']:.3g}, for each {privacy['unit']}. That guarantee does not cover the audit's own "
            "verdict and figures, which are computed from the real data. The release holds the verdict alone."
        )
        if not privacy["covers_splits"]:
            lines.append(
                "This ε does not hide whether a person was in the data: it takes the splits as given, and the "
                "version that drew them let one person's presence move others."
            )
    return lines


def provenance(report: AuditReport) -> list[str]:
    """Say how the cohort came to be."""
    return [*_history(report), *_choices(report)]


def smallest_leaks(report: AuditReport) -> list[str]:
    """Say what this audit could have found, and so what it could not."""
    lines = describe_copy_sensitivity(report.sensitivity)
    auc = report.sensitivity["smallest_auc"]
    if auc:
        return [*lines, f"A membership attack with an AUC of {auc:.2f} would have been failed 4 times in 5."]
    return [*lines, "There are too few non-members to measure any membership attack."]


def write_audit_page(path: Path, report: AuditReport) -> None:
    """Write audit.html."""
    groups = {group.value: [check for check in report.checks if check.group is group] for group in CheckGroup}
    attacked = {"Attacks on the cohort": groups[CheckGroup.MEMBERSHIP], "Attacks on the model": report.weights or []}
    curves = {title: [check for check in checks if check.figures.get("roc")] for title, checks in attacked.items()}
    panels: dict[str, Sequence[Check]] = {title: checks for title, checks in curves.items() if checks}
    write_page(
        path,
        "audit.html",
        report=report,
        demo=report.demo,
        shortfall=shortfall_notes(report.cut_short_at),
        groups=groups,
        facts=provenance(report),
        smallest_leaks=smallest_leaks(report),
        limits=LIMITS,
        fidelity=FIDELITY,
        roc=data_url(_roc(panels)) if panels else None,
        roc_panels=len(panels),
    )


def _figures(report: AuditReport) -> list[str]:
    """Return the card's lines that are computed from the real data."""
    size = report.population
    return [
        f"Compared with {size['members']} training and {size['non_members']} held-out people. Unit: {size['unit']}.",
        *smallest_leaks(report),
        *_history(report),
        *(f"{FIDELITY[name]}: {value:.4f}." for name, value in report.fidelity.items() if value is not None),
    ]


def data_card(report: AuditReport) -> str:
    """Return the card as Markdown. It holds no text that came from the data."""
    size = report.population
    demo = (
        "**Demo output: made from the built-in simulated hospital, with no real patients.**\n\n" if report.demo else ""
    )
    verdict = f"Verdict: **{report.headline}**" + (f" ({', '.join(report.loosened)})." if report.loosened else ".")
    audit = [verdict, *([] if report.privacy else _figures(report)), *_choices(report)]
    limits = "".join(f"- {note}\n" for note in shortfall_notes(report.cut_short_at))
    bullets = "\n".join(f"- {line}" for line in audit)
    return f"""# Synthetic patient cohort

{demo}{size["synthetic_patients"]:,} synthetic patients and {size["synthetic_events"]:,} events in MEDS format, written
by a model and audited by synthehr {report.synthehr_version} on {report.created[:10]}.

## Use

- The patients are generated, not real. Ids and calendar dates are made up.
- Ages over 89 are pooled as 90, and follow-up is censored at the 91st birthday.
- Codes that fewer than {report.policy["min_people"]} training people have were withheld, so rare conditions are absent.
{limits}- Confirm any finding on real data. Do not use this cohort for decisions about patients.

## Audit

{bullets}

{LIMITS}
audit.json has the verdicts, the policy, and the hash of each file. To check them: `synthehr verify THIS_FOLDER`.
"""

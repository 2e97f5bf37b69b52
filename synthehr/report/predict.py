"""The evaluation of predictions as tables and as a page. Both are drawn from the report alone."""

from pathlib import Path

from matplotlib.figure import Figure

from synthehr.predict.evaluation.baselines import BOOSTING, LINEAR
from synthehr.predict.evaluation.evaluate import ZERO_SHOT, Evaluation, PredictionReport, Subgroup
from synthehr.report.page import REAL_COLOUR, data_url, write_page
from synthehr.report.plots import plain_style
from synthehr.report.tables import BLANK, Table, format_count, format_interval

_METRICS = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
    "mean_risk": "Mean risk",
    "top_1": "Top-1 accuracy",
    "top_3": "Top-3 accuracy",
    "top_5": "Top-5 accuracy",
    "mae": "Mean absolute error",
}


def _cell(group: Subgroup, model: str, metric: str) -> str:
    score = group.scores.get(model, {}).get(metric)
    return score if isinstance(score, str) else format_interval(score)


def summary_table(report: PredictionReport) -> Table:
    rows = []
    for task in report.tasks:
        if group := task.everyone:
            lead = next(iter(group.scores[ZERO_SHOT]))
            cells = (_cell(group, model, lead) for model in (ZERO_SHOT, LINEAR, BOOSTING))
            rows.append([task.task, _METRICS[lead], format_count(group.cases), *cells])
        else:
            rows.append([task.task, "not scored", *[BLANK] * 4])
    columns = ["Task", "Figure", "Cases, about", f"By {report.method} (95%)", "Linear model", "Gradient boosting"]
    return Table("Zero-shot answers beside models trained for the task", columns, rows)


def _scores_table(task: Evaluation, group: Subgroup) -> Table:
    linear = "Ridge regression" if task.answer == "number" else "Logistic regression"
    rows = [
        [_METRICS[name], *(_cell(group, m, name) for m in (ZERO_SHOT, LINEAR, BOOSTING))]
        for name in group.scores[ZERO_SHOT]
    ]
    return Table("Scores", ["Figure", "Zero-shot (95%)", linear, "Gradient boosting"], rows)


def _groups_table(task: Evaluation) -> Table:
    metrics = list(task.groups[0].scores[ZERO_SHOT])
    rows = [
        [
            *(group.name, format_count(group.cases), BLANK if group.observed is None else f"{group.observed:g}"),
            *(_cell(group, ZERO_SHOT, metric) for metric in metrics),
            *(_cell(group, model, metrics[0]) for model in (LINEAR, BOOSTING)),
        ]
        for group in task.groups
    ]
    names = [_METRICS[metric] for metric in metrics]
    return Table(
        "By sex and race",
        ["Group", "Cases, about", "Observed", *names, f"Linear {names[0]}", f"Boosting {names[0]}"],
        rows,
    )


def _calibration_plot(task: Evaluation) -> str:
    predicted, observed = zip(*((part.predicted, part.observed) for part in task.calibration), strict=True)
    with plain_style():
        figure = Figure((4, 3.6), layout="tight")
        axes = figure.add_subplot(xlabel="Predicted risk", ylabel="Observed rate (95%)")
        top = 1.05 * max(*predicted, *(rate.high for rate in observed))
        axes.plot([0, top], [0, top], color="grey", linestyle=":")
        axes.vlines(predicted, [rate.low for rate in observed], [rate.high for rate in observed], REAL_COLOUR)
        axes.plot(predicted, [rate.value for rate in observed], "o-", color=REAL_COLOUR)
        return data_url(figure)


def write_prediction_page(path: Path, report: PredictionReport) -> None:
    sections = [
        {
            "task": task,
            "scores": task.everyone and _scores_table(task, task.everyone),
            "groups": task.groups and _groups_table(task),
            "calibration": task.calibration and _calibration_plot(task),
        }
        for task in report.tasks
    ]
    write_page(path, "predict.html", report=report, summary=summary_table(report), sections=sections, demo=report.demo)

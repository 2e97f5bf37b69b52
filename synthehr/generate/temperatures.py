"""What a sweep finds at each temperature, and which one it recommends."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.stats import rankdata

from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import Check, CheckGroup, Verdict, overall
from synthehr.fidelity.result import FIGURES, Figure, TokenGroup
from synthehr.stats.bootstrap import Estimate

FORMAT_VERSION = 1
PRIVACY_GROUPS = (CheckGroup.COPIES, CheckGroup.MEMBERSHIP)


@dataclass(frozen=True)
class TemperatureTrial:
    """The fidelity figures and the audit's checks for a cohort sampled at one temperature."""

    temperature: float
    figures: dict[str, Figure]
    token_groups: list[TokenGroup]
    checks: list[Check]

    def verdict(self, *groups: CheckGroup) -> Verdict:
        """Return the worst verdict among the checks of these groups."""
        return overall(check for check in self.checks if check.group in groups)

    def estimate(self, name: str) -> Estimate | None:
        """Return the synthetic cohort's figure of this name, if the data supported it."""
        figure = self.figures.get(name)
        return figure.synthetic if figure else None

    def value(self, name: str) -> float | None:
        estimate = self.estimate(name)
        return estimate.value if estimate else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "unigram_r2": self.value("unigram_r2"),
            "dimwise_r2": self.value("dimwise_r2"),
            "privacy": self.verdict(*PRIVACY_GROUPS).value,
            "glitches": self.verdict(CheckGroup.GLITCHES).value,
            "checks": [check.as_json() for check in self.checks],
        }


@dataclass(frozen=True)
class SweepReport:
    """The trials of a sweep, and the temperature that it recommends, if any."""

    trials: list[TemperatureTrial]
    recommended: float | None
    reason: str
    model: str  # its id
    patients: int  # sampled at each temperature
    seed: int
    grammar: bool
    notes: list[str]
    demo: bool

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self), "trials": [trial.to_json() for trial in self.trials]}


def _hardest_to_tell_from_real(trials: Sequence[TemperatureTrial]) -> list[TemperatureTrial]:
    """Keep the trial with the lowest real-or-synthetic AUC and those within its interval; all if any lacks an AUC."""
    aucs = [auc for trial in trials if (auc := trial.estimate("distinguish_auc"))]
    if len(aucs) < len(trials):
        return list(trials)
    lowest = min(aucs, key=lambda auc: auc.value)
    return [trial for trial, auc in zip(trials, aucs, strict=True) if auc.value <= lowest.high]


def _badness(value: float | None, ideal: float) -> float:
    """Turn a figure into a number for which lower is better. A missing figure is the worst."""
    if value is None:
        return np.inf
    higher_is_better = ideal == 1
    return -value if higher_is_better else value


def _best_by_mean_rank(trials: Sequence[TemperatureTrial]) -> TemperatureTrial:
    """Return the trial with the best mean rank over all figures; on a tie, the one whose temperature is nearest 1."""
    badness = [[_badness(trial.value(name), ideal) for trial in trials] for name, (_, ideal) in FIGURES.items()]
    mean_ranks = rankdata(badness, axis=1).mean(0)
    best = min(range(len(trials)), key=lambda index: (mean_ranks[index], abs(trials[index].temperature - 1)))
    return trials[best]


def recommend(trials: Sequence[TemperatureTrial], grammar: bool = True) -> tuple[float | None, str]:
    """Return the most faithful temperature among those that fail no check, and the reason in words.

    A leak at any temperature bars the model, so then there is none.
    Without the grammar glitches are to be expected, so they rule nothing out.
    """
    leaking = [f"{trial.temperature:g}" for trial in trials if trial.verdict(*PRIVACY_GROUPS) is Verdict.FAIL]
    if leaking:
        return None, f"A privacy check fails at {', '.join(leaking)}, so this model is barred from release. {RETRAIN}"
    eligible = [trial for trial in trials if not grammar or trial.verdict(CheckGroup.GLITCHES) is not Verdict.FAIL]
    if not eligible:
        return None, "Every temperature fails a glitch check. Try others, or train a new model."
    finalists = _hardest_to_tell_from_real(eligible)
    best = _best_by_mean_rank(finalists)

    if len(trials) == 1:
        why = "is the only one tried"
    elif len(eligible) == 1:
        why = "is the only one that the checks do not rule out"
    elif len(finalists) == 1:
        why = "gives the patients that are hardest to tell from real ones"
    else:
        why = f"ranks best over all figures, among the {len(finalists)} that are about equally hard to tell from real"
    reason = f"Temperature {best.temperature:g} {why}."
    if best.verdict(*PRIVACY_GROUPS) is Verdict.INCONCLUSIVE:
        reason += " The privacy checks were inconclusive."
    return best.temperature, reason

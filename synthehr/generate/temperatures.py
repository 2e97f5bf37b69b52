"""What a sweep finds at each temperature, and which one it recommends."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.stats import rankdata

from synthehr.audit.remedies import RETRAIN
from synthehr.audit.verdict import Check, CheckGroup, Verdict, overall
from synthehr.fidelity.result import FIGURES, Figure, TokenGroup

FORMAT_VERSION = 1
PRIVACY_GROUPS = (CheckGroup.COPIES, CheckGroup.MEMBERSHIP)


@dataclass(frozen=True)
class TemperatureTrial:
    temperature: float
    figures: dict[str, Figure]
    token_groups: list[TokenGroup]
    checks: list[Check]

    def verdict(self, *groups: CheckGroup) -> Verdict:
        return overall(check for check in self.checks if check.group in groups)

    def value(self, name: str) -> float | None:
        figure = self.figures.get(name)
        return figure.synthetic.value if figure and figure.synthetic else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            **{name: self.value(name) for name in ("unigram_r2", "dimwise_r2")},
            "privacy": self.verdict(*PRIVACY_GROUPS).value,
            "glitches": self.verdict(CheckGroup.GLITCHES).value,
            "checks": [check.as_json() for check in self.checks],
        }


@dataclass(frozen=True)
class SweepReport:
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


def _hardest_to_tell(trials: Sequence[TemperatureTrial]) -> list[TemperatureTrial]:
    """Keep the trial with the lowest real-or-synthetic AUC, and those within its interval."""
    told = [figure.synthetic if (figure := trial.figures.get("distinguish_auc")) else None for trial in trials]
    if not all(told):
        return list(trials)
    best = min(filter(None, told), key=lambda auc: auc.value)
    return [trial for trial, auc in zip(trials, told, strict=True) if auc and auc.value <= best.high]


def _mean_ranks(trials: Sequence[TemperatureTrial]) -> np.ndarray:
    """Rank the trials on each figure, best first; one that lacks a figure comes last on it."""
    shortfalls = [
        [np.inf if (value := trial.value(name)) is None else -value if ideal == 1 else value for trial in trials]
        for name, (_, ideal) in FIGURES.items()
    ]
    return rankdata(shortfalls, axis=1).mean(0)


def recommend(trials: Sequence[TemperatureTrial], grammar: bool = True) -> tuple[float | None, str]:
    """Return the most faithful temperature among those that fail no check, and the reason in words.

    A leak at any temperature bars the model, so then there is none.
    Without the grammar glitches are to be expected, so they rule nothing out.
    """
    if leaking := [f"{trial.temperature:g}" for trial in trials if trial.verdict(*PRIVACY_GROUPS) is Verdict.FAIL]:
        return None, f"A privacy check fails at {', '.join(leaking)}, so this model is barred from release. {RETRAIN}"
    sound = [trial for trial in trials if not grammar or trial.verdict(CheckGroup.GLITCHES) is not Verdict.FAIL]
    if not sound:
        return None, "Every temperature fails a glitch check. Try others, or train a new model."
    close = _hardest_to_tell(sound)
    _, best = min(zip(_mean_ranks(close), close, strict=True), key=lambda p: (p[0], abs(p[1].temperature - 1)))
    if len(sound) == 1:
        why = "is the only one tried" if len(trials) == 1 else "is the only one that the checks do not rule out"
    elif len(close) == 1:
        why = "gives the patients that are hardest to tell from real ones"
    else:
        why = f"ranks best over all figures, among the {len(close)} that are about equally hard to tell from real"
    reason = f"Temperature {best.temperature:g} {why}."
    if best.verdict(*PRIVACY_GROUPS) is Verdict.INCONCLUSIVE:
        reason += " The privacy checks were inconclusive."
    return best.temperature, reason

"""What a simulated outcome study found. It holds no count under 11 people, and is safe to pass on.

As in a clinical trial, an "arm" is one of the alternatives that the study compares: here, one way to train.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

from synthehr.audit.verdict import Check
from synthehr.federate.outcome.evaluate import ClassifierScores, LearningCurve, membership_json
from synthehr.federate.outcome.plan import FORMAT_VERSION, Federation
from synthehr.stats.bootstrap import Estimate

_CONVERGENCE_TOLERANCE = 0.005  # in AUC


@dataclass(frozen=True)
class ArmResult:
    """One way to train, scored on held-out patients."""

    name: str
    scores: ClassifierScores  # of all sites together
    by_site: list[ClassifierScores | None]  # None where a site has too few held-out people with one of the labels
    auc_gap: Estimate  # the central model's AUC minus this one's, with a paired interval
    curve: LearningCurve
    megabytes: float = 0.0  # sent in both directions
    epsilons: list[float] = field(default_factory=list)  # spent by each site; empty without DP
    attacks: list[Check] = field(default_factory=list)  # membership attacks on the model

    @property
    def rounds_to_converge(self) -> int | None:
        """The first round from which the tuning AUC never falls more than the tolerance below its last value."""
        curve = [score for score in self.curve if score is not None]
        if not curve:
            return None
        lowest_converged = curve[-1] - _CONVERGENCE_TOLERANCE
        rounds_below = [number for number, score in enumerate(curve, start=1) if score < lowest_converged]
        return max(rounds_below, default=0) + 1

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        del content["attacks"]
        return content | {
            "rounds": len(self.curve),
            "rounds_to_converge": self.rounds_to_converge,
            "membership": membership_json(self.attacks) if self.attacks else None,
        }


@dataclass(frozen=True)
class OutcomeStudy:
    """The result of `simulate_outcomes`."""

    task: str
    federation: Federation  # of the private arm
    unit: str  # of privacy
    demo: bool  # the data are simulated
    parameters: int  # in the classifier
    site_people: list[int]  # in each site's training split
    central: ArmResult  # trained on the pooled data
    fedavg: ArmResult  # federated under the chosen rule, with neither DP nor secure aggregation
    private: ArmResult  # federated with DP
    local: list[ArmResult]  # each site on its own
    notes: list[str]

    @property
    def arms(self) -> list[ArmResult]:
        return [self.central, self.fedavg, self.private, *self.local]

    @property
    def epsilon(self) -> float:
        """The most that any site spent in the private arm."""
        return max(self.private.epsilons)

    @property
    def megabytes(self) -> float:
        """Sent by both federated arms together."""
        return round(self.fedavg.megabytes + self.private.megabytes, 2)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "auc": {
                "central": self.central.scores.auc.value,
                "fedavg": self.fedavg.scores.auc.value,
                "private": self.private.scores.auc.value,
                "local": [arm.scores.auc.value for arm in self.local],
            },
            "epsilon": self.epsilon,
            "delta": self.federation.delta,
            "megabytes": self.megabytes,
            "task": self.task,
            "unit": self.unit,
            "demo": self.demo,
            "parameters": self.parameters,
            "site_people": self.site_people,
            "notes": self.notes,
            "settings": self.federation.model_dump(),
            "arms": {
                "central": self.central.to_json(),
                "fedavg": self.fedavg.to_json(),
                "private": self.private.to_json(),
                "local": [arm.to_json() for arm in self.local],
            },
        }

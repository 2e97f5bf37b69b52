"""What a simulated study found. It holds no count under 11 people, and is safe to pass on."""

from dataclasses import asdict, dataclass, field
from typing import Any

from synthehr.audit.verdict import Check
from synthehr.federate.outcome.evaluate import ClassifierScores, membership_json
from synthehr.federate.outcome.plan import FORMAT_VERSION, Federation
from synthehr.stats.bootstrap import Estimate


@dataclass(frozen=True)
class ArmResult:
    """One way to train, scored on held-out patients."""

    name: str
    scores: ClassifierScores  # of all sites together
    by_site: list[ClassifierScores | None]  # None where a site has too few held-out people with one of the answers
    auc_gap: Estimate  # the central model's AUC minus this one's, with a paired interval
    curve: list[float | None]  # AUC on the tuning split after each round
    megabytes: float = 0.0
    epsilons: list[float] = field(default_factory=list)  # one a site
    attacks: list[Check] = field(default_factory=list)

    @property
    def rounds_to_converge(self) -> int | None:
        """The first round from which the tuning AUC stays within 0.005 of its last value."""
        if not (curve := [score for score in self.curve if score is not None]):
            return None
        return 1 + max((at + 1 for at, score in enumerate(curve) if score < curve[-1] - 0.005), default=0)

    def to_json(self) -> dict[str, Any]:
        content = {name: entry for name, entry in asdict(self).items() if name != "attacks"}
        rounds = {"rounds": len(self.curve), "rounds_to_converge": self.rounds_to_converge}
        return content | rounds | {"membership": membership_json(self.attacks) if self.attacks else None}


@dataclass(frozen=True)
class OutcomeStudy:
    task: str
    federation: Federation
    unit: str
    demo: bool
    parameters: int
    site_people: list[int]  # in training
    central: ArmResult
    fedavg: ArmResult  # under the chosen rule, with neither DP nor secure aggregation
    private: ArmResult
    local: list[ArmResult]
    notes: list[str]

    @property
    def arms(self) -> list[ArmResult]:
        return [self.central, self.fedavg, self.private, *self.local]

    @property
    def epsilon(self) -> float:
        return max(self.private.epsilons)

    @property
    def megabytes(self) -> float:
        """Sent by both federated arms together."""
        return round(self.fedavg.megabytes + self.private.megabytes, 2)

    def to_json(self) -> dict[str, Any]:
        shared = {"central": self.central, "fedavg": self.fedavg, "private": self.private}
        aucs = {name: arm.scores.auc.value for name, arm in shared.items()}
        return {
            "format_version": FORMAT_VERSION,
            "auc": aucs | {"local": [arm.scores.auc.value for arm in self.local]},
            "epsilon": self.epsilon,
            "delta": self.federation.delta,
            "megabytes": self.megabytes,
            **{name: getattr(self, name) for name in ("task", "unit", "demo", "parameters", "site_people", "notes")},
            "settings": self.federation.model_dump(),
            "arms": {name: arm.to_json() for name, arm in shared.items()}
            | {"local": [arm.to_json() for arm in self.local]},
        }

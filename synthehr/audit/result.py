"""The outcome of an audit, as it is published."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from synthehr.audit.verdict import ENOUGH_NON_MEMBERS, Check, CheckGroup, Verdict, overall

FORMAT_VERSION = 1
_UNPUBLISHED = ("release", "page")
# The fields that hold what the steward chose or the cohort itself shows. No real record bears on them.
_DATA_INDEPENDENT = (
    "loosened",
    "demo",
    "cut_short_at",
    "privacy",
    "exclusions",
    "allowed_codes",
    "steered",
    "files",
    "created",
)


@dataclass(frozen=True)
class AuditReport:
    """An audit's checks and verdict. It is safe to pass on: it names no patient or rare code, and no small count."""

    checks: list[Check]
    not_tested: list[Check]  # the checks that the data left nothing to test; each finding says why
    weights: list[Check] | None  # the attack on the model, which decides only whether its weights may be shared
    advice: list[str]
    population: dict[str, Any]  # how many people and events were compared
    sensitivity: dict[str, Any]  # the smallest leaks that would have been found
    fidelity: dict[str, float | None]
    policy: dict[str, Any]
    loosened: list[str]  # the policy's keys that are looser than their defaults
    earlier_attempts: dict[str, int]  # by verdict
    earlier_releases: int
    demo: bool
    privacy: dict[str, Any] | None  # epsilon, delta and unit, if the model was trained with differential privacy
    exclusions: list[str]
    identifiers: list[str]  # the reasons for which codes were withheld or pooled before training
    allowed_codes: int  # how many the steward allowed although they may be identifiers
    steered: bool  # whether the candidate was compared with matching strata only
    files: dict[str, str]  # SHA-256 by name
    created: str
    synthehr_version: str
    cut_short_at: float | None = None  # the share of its planned steps at which --train-minutes ended the training
    release: Path | None = None  # not published
    page: Path | None = None  # this report as HTML; not published

    @property
    def verdict(self) -> Verdict:
        return overall(self.checks)

    @property
    def headline(self) -> str:
        """The verdict as it must be quoted."""
        if self.verdict is Verdict.PASS and self.loosened:
            return f"{self.verdict} under a looser policy than the default"
        return str(self.verdict)

    @property
    def reasons(self) -> list[Check]:
        """The checks that decided a verdict other than PASS."""
        if self.verdict is Verdict.PASS:
            return []
        return [check for check in self.checks if check.verdict is self.verdict]

    @property
    def remedies(self) -> list[str]:
        """What to do next. Too few non-members is said even on a FAIL, since no retraining would cure it."""
        too_small = [
            check for check in self.checks if check.name == ENOUGH_NON_MEMBERS and check.verdict is not Verdict.PASS
        ]
        explains_verdict = too_small and self.verdict is Verdict.INCONCLUSIVE
        checks = too_small if explains_verdict else self.reasons + too_small
        return list(dict.fromkeys(check.remedy for check in checks if check.remedy))

    @property
    def weights_verdict(self) -> Verdict | None:
        """Whether the weights may be shared. They can write any number of cohorts, so the candidate must pass too."""
        if self.weights is None:
            return None
        verdict = overall(self.weights)
        if verdict is Verdict.PASS and self.verdict is not Verdict.PASS:
            return Verdict.INCONCLUSIVE
        return verdict

    def as_json(self) -> dict[str, Any]:
        """Return the content of audit.json."""
        content = {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict.value,
            "headline": self.headline,
            "next_steps": self.remedies,
            **{field.name: getattr(self, field.name) for field in fields(self) if field.name not in _UNPUBLISHED},
        }
        content["checks"] = [check.as_json() for check in self.checks]
        content["not_tested"] = [
            {"name": check.name, "group": check.group.value, "why": check.finding} for check in self.not_tested
        ]
        if self.weights is not None:
            on_weights = [check.as_json() for check in self.weights]
            content["weights"] = {"verdict": self.weights_verdict, "checks": on_weights}
        return content

    def without_figures(self) -> dict[str, Any]:
        """Return audit.json with only a verdict for each group, for the release of a differentially private model.

        Its ε covers no figure that the audit measures on the real data.
        """
        content = self.as_json()
        verdicts = {group: overall(check for check in self.checks if check.group is group) for group in CheckGroup}
        kept = ("format_version", "verdict", "headline", *_DATA_INDEPENDENT, "synthehr_version")
        return {key: content[key] for key in kept} | {
            "checks": [{"name": group, "group": group, "verdict": verdict} for group, verdict in verdicts.items()],
            "population": {key: self.population[key] for key in ("synthetic_patients", "synthetic_events")},
            "policy": {key: value for key, value in self.policy.items() if key != "sensitive_codes"},
        }

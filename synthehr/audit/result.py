"""The outcome of an audit, as it is published."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from synthehr.audit.verdict import ENOUGH, Check, CheckGroup, Verdict, overall

FORMAT_VERSION = 1
# What the steward chose or the cohort itself shows. No real record bears on these.
_FREE_OF_DATA = ("loosened", "demo", "privacy", "exclusions", "allowed_codes", "steered", "files", "created")


@dataclass(frozen=True)
class AuditReport:
    """Safe to pass on: it names no patient and no rare code, and reveals no small count."""

    checks: list[Check]
    not_tested: list[Check]  # the checks that the data left nothing to test; each finding says why
    weights: list[Check] | None  # the attack on the model, which decides only whether its weights may be shared
    advice: list[str]
    population: dict[str, Any]
    sensitivity: dict[str, Any]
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
    release: Path | None = None  # not published
    page: Path | None = None  # this report as HTML; not published

    @property
    def verdict(self) -> Verdict:
        return overall(self.checks)

    @property
    def headline(self) -> str:
        """The verdict as it must be quoted."""
        looser = self.verdict is Verdict.PASS and self.loosened
        return f"{self.verdict} under a looser policy than the default" if looser else str(self.verdict)

    @property
    def reasons(self) -> list[Check]:
        """The checks that decided a verdict other than PASS."""
        return [check for check in self.checks if check.verdict is self.verdict is not Verdict.PASS]

    @property
    def remedies(self) -> list[str]:
        """What to do next. Too few non-members is said even on a FAIL, since no retraining would cure it."""
        too_small = [c for c in self.checks if c.name == ENOUGH and c.verdict is not Verdict.PASS]
        checks = too_small if too_small and self.verdict is Verdict.INCONCLUSIVE else self.reasons + too_small
        return list(dict.fromkeys(check.remedy for check in checks if check.remedy))

    @property
    def weights_verdict(self) -> Verdict | None:
        """Weights can write any number of cohorts, so they pass only if the candidate does too."""
        if self.weights is None:
            return None
        alone = overall(self.weights)
        return Verdict.INCONCLUSIVE if alone is Verdict.PASS and self.verdict is not Verdict.PASS else alone

    def as_json(self) -> dict[str, Any]:
        content = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("release", "page")}
        content["checks"] = [check.as_json() for check in self.checks]
        content["not_tested"] = [{"name": c.name, "group": c.group.value, "why": c.finding} for c in self.not_tested]
        if self.weights is not None:
            content["weights"] = {"verdict": self.weights_verdict, "checks": [c.as_json() for c in self.weights]}
        head = {"format_version": FORMAT_VERSION, "verdict": self.verdict.value, "headline": self.headline}
        return head | {"next_steps": self.remedies} | content

    def without_figures(self) -> dict[str, Any]:
        """Return the verdicts alone, for a private model's release: ε covers no figure that the audit measures."""
        content = self.as_json()
        verdicts = {group: overall(check for check in self.checks if check.group is group) for group in CheckGroup}
        kept = ("format_version", "verdict", "headline", *_FREE_OF_DATA, "synthehr_version")
        return {key: content[key] for key in kept} | {
            "checks": [{"name": group, "group": group, "verdict": verdict} for group, verdict in verdicts.items()],
            "population": {key: self.population[key] for key in ("synthetic_patients", "synthetic_events")},
            "policy": {key: value for key, value in self.policy.items() if key != "sensitive_codes"},
        }

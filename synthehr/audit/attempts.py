"""Keep every attempt in the manifest, so that no one can sample until luck gives a PASS."""

from datetime import UTC, datetime
from typing import Any

from synthehr.audit.attack import RETRAIN
from synthehr.audit.rare import RARE_VALUES
from synthehr.audit.verdict import Check, Group, Verdict, fail_if
from synthehr.run import Run


def _exposes_members(check: Check) -> bool:
    """Say whether a check measures a leak of the model, which another sample could hide by chance."""
    return check.group in (Group.COPIES, Group.MEMBERSHIP, Group.ANONYMETER) or check.name.startswith(RARE_VALUES)


def record_attempt(run: Run, model: str | None, verdict: Verdict, checks: list[Check], **details: Any) -> None:
    """Enter an attempt in the manifest. This comes before anything that tells the verdict."""
    failed = [check for check in checks if check.verdict is Verdict.FAIL]
    attempt = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": model,
        "verdict": verdict.value,
        "failed": sorted({check.group.value for check in failed}),
        **({"barred": True} if any(map(_exposes_members, failed)) else {}),
    }
    run.record(attempts=[*run.manifest()["attempts"], attempt | details])


def check_bar(attempts: list[dict[str, Any]], model: str | None) -> Check:
    """A model that has leaked once stays barred."""
    barred = any(attempt["model"] == model and attempt.get("barred") for attempt in attempts)
    finding = f"{'An' if barred else 'No'} earlier audit found this model copying or exposing its members."
    remedy = f"This model is barred from release. {RETRAIN}"
    return Check("model's earlier attempts", Group.MEMBERSHIP, fail_if(barred), finding, remedy)

"""`synthehr sweep`: sample at several temperatures, and set fidelity, glitches and privacy side by side.

A choice is made here, so the unseen patients and non-members are the tuning split. held_out is left to the audit.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from synthehr.audit.attempts import AuditContext, run_audit
from synthehr.audit.checklist import CHECKLIST
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import GivenPolicy, Policy, policy_for
from synthehr.audit.remedies import adapt_remedy
from synthehr.audit.verdict import Check, CheckGroup
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING, Cohort, open_cohort
from synthehr.conventions import DEFAULT_RUN, MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.fidelity.compare import DEFAULT_AFTER, compare, prepare_reference
from synthehr.fidelity.result import OUTSIDE_BUDGET
from synthehr.generate.sample.cohort import write_synthetic
from synthehr.generate.settings import TEMPERATURE_RANGE, Request
from synthehr.generate.temperatures import PRIVACY_GROUPS, SweepReport, TemperatureTrial, recommend
from synthehr.report.sweep import write_sweep_page
from synthehr.run.folder import Run, open_run
from synthehr.storage import write_json

log = logging.getLogger(__name__)

PUBLISHED_TEMPERATURES = (0.7, 0.9, 1.0, 1.1)
_MOST_PATIENTS = 2000  # by default; the classifier takes no more
MOST_TEMPERATURES = 12
_JUDGED = (*PRIVACY_GROUPS, CheckGroup.GLITCHES)


def _temperatures(given: str | Iterable[float]) -> list[float]:
    try:
        numbers = sorted({float(part) for part in (given.split(",") if isinstance(given, str) else given)})
    except ValueError:
        numbers = []
    low, high = TEMPERATURE_RANGE
    if not (0 < len(numbers) <= MOST_TEMPERATURES and all(low <= number <= high for number in numbers)):
        raise InputError(f"--temps takes 1 to {MOST_TEMPERATURES} numbers from {low:g} to {high:g}, such as 0.9,1.0.")
    return numbers


def _checks(run: Run, synthetic: Cohort, policy: Policy) -> list[Check]:
    """Run and record the audit's copy, membership and glitch checks, with `tuning` in the place of held_out."""
    occasion = AuditContext("sweep", run.manifest().model_id, policy)
    real = run.cohort().split(TRAIN, TUNING)
    real = replace(real, subjects=real.subjects.with_columns(pl.col("split").replace(TUNING, HELD_OUT)))
    evidence = Evidence(real, synthetic, run.profile(), policy, scratch=run.private)
    checks = run_audit(run, occasion, evidence, [name for name, (group, _) in CHECKLIST.items() if group in _JUDGED])
    # The audit's remedies speak of its own files and of the held-out people.
    return [replace(check, remedy="") for check in checks if check.group in _JUDGED]


def sweep_temperatures(
    run: str | Path = DEFAULT_RUN,
    *,
    temperatures: str | Iterable[float] = PUBLISHED_TEMPERATURES,
    patients: int | None = None,
    seed: int = 0,
    grammar: bool = True,
    outcome: str | None = None,
    after: str = DEFAULT_AFTER,
    device: str = "auto",
    policy: GivenPolicy = None,
) -> SweepReport:
    """Try the run's model at each temperature, and write report/sweep.json and sweep.html.

    By default each cohort is as large as the training split, up to 2,000 patients.
    The cohorts are deleted once scored: none becomes the candidate. Each is recorded as an attempt, and one that
    exposes its members bars the model, as in an audit.
    """
    if patients is not None and patients < MIN_PEOPLE:
        raise InputError(f"A sweep needs at least {MIN_PEOPLE} patients at each temperature.")
    requests = [
        Request(temperature=temperature, seed=seed, grammar=grammar, device=device)
        for temperature in _temperatures(temperatures)
    ]
    with open_run(run) as folder:
        manifest = folder.manifest()
        if not (folder.model.exists() and manifest.model):
            raise InputError(f"{folder.path} has no trained model; make one with `synthehr train`.")
        rules = policy_for(manifest, policy)
        real = folder.cohort()
        profile = folder.profile()
        patients = patients or min(_MOST_PATIENTS, len(real.split(TRAIN)))
        reference = prepare_reference(
            real.split(TRAIN), real.split(TUNING), outcome=outcome, after=after, profile=profile
        )
        trials, notes = [], [OUTSIDE_BUDGET] if manifest.privacy else []
        for number, request in enumerate(requests, 1):
            log.info("Temperature %g (%d of %d).", request.temperature, number, len(requests))
            with TemporaryDirectory(prefix=".scratch-", dir=folder.private) as name:
                scratch = Path(name)
                write_synthetic(folder, scratch / "cohort", replace(request, patients=patients))
                cohort = open_cohort(scratch / "cohort")
                scored = compare(reference, cohort, brief=True)
                checks = _checks(folder, cohort, rules)
            trials.append(TemperatureTrial(request.temperature, scored.figures, scored.token_groups, checks))
            notes += [note for note in scored.notes if note not in notes]
        recommended, reason = recommend(trials, grammar)
        reason = adapt_remedy(manifest, reason)
        report = SweepReport(
            trials, recommended, reason, manifest.model_id, patients, seed, grammar, notes, manifest.demo
        )
        write_json(folder.report / "sweep.json", report.to_json())
        write_sweep_page(folder.report / "sweep.html", report)
    return report

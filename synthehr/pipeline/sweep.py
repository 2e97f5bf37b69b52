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
from synthehr.audit.checklist import checks_in_groups
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import GivenPolicy, Policy, policy_for
from synthehr.audit.remedies import adapt_remedy
from synthehr.audit.verdict import Check, CheckGroup
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING, Cohort, open_cohort
from synthehr.conventions import DEFAULT_RUN, MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.fidelity.compare import DEFAULT_AFTER, Reference, compare, prepare_reference
from synthehr.fidelity.metrics.classifier import MAX_PATIENTS_A_SIDE
from synthehr.fidelity.result import OUTSIDE_BUDGET
from synthehr.generate.sample.cohort import write_synthetic
from synthehr.generate.settings import TEMPERATURE_RANGE, Request
from synthehr.generate.temperatures import PRIVACY_GROUPS, SweepReport, TemperatureTrial, recommend
from synthehr.report.sweep import write_sweep_page
from synthehr.run.folder import Run, open_run
from synthehr.run.shortfall import shortfall_notes
from synthehr.storage import write_json

log = logging.getLogger(__name__)

PUBLISHED_TEMPERATURES = (0.7, 0.9, 1.0, 1.1)
MAX_TEMPERATURES = 12
_CHECKED_GROUPS = (*PRIVACY_GROUPS, CheckGroup.GLITCHES)


def _parse_temperatures(given: str | Iterable[float]) -> list[float]:
    """Return the distinct temperatures, ascending. A string holds them separated by commas."""
    parts = given.split(",") if isinstance(given, str) else given
    try:
        numbers = sorted({float(part) for part in parts})
    except ValueError:
        numbers = []
    low, high = TEMPERATURE_RANGE
    if not (0 < len(numbers) <= MAX_TEMPERATURES and all(low <= number <= high for number in numbers)):
        raise InputError(f"--temps takes 1 to {MAX_TEMPERATURES} numbers from {low:g} to {high:g}, such as 0.9,1.0.")
    return numbers


def _audit_against_tuning(run: Run, synthetic: Cohort, policy: Policy) -> list[Check]:
    """Run and record the audit's copy, membership and glitch checks, with `tuning` in the place of held_out."""
    context = AuditContext("sweep", run.manifest().model_id, policy)
    real = run.cohort().split(TRAIN, TUNING)
    real = replace(real, subjects=real.subjects.with_columns(pl.col("split").replace(TUNING, HELD_OUT)))
    evidence = Evidence(real, synthetic, run.profile(), policy, scratch=run.private)
    checks = run_audit(run, context, evidence, checks_in_groups(_CHECKED_GROUPS))
    # The audit's remedies speak of its own files and of the held-out people.
    return [replace(check, remedy="") for check in checks if check.group in _CHECKED_GROUPS]


def _try_temperature(
    run: Run, request: Request, reference: Reference, policy: Policy
) -> tuple[TemperatureTrial, list[str]]:
    """Sample a cohort into a scratch folder, score it and audit it. Return the trial and any notes on it."""
    with TemporaryDirectory(prefix=".scratch-", dir=run.private) as scratch:
        folder = Path(scratch) / "cohort"
        write_synthetic(run, folder, request)
        cohort = open_cohort(folder)
        fidelity = compare(reference, cohort, brief=True)
        checks = _audit_against_tuning(run, cohort, policy)
    return TemperatureTrial(request.temperature, fidelity.figures, fidelity.token_groups, checks), fidelity.notes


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
        for temperature in _parse_temperatures(temperatures)
    ]
    with open_run(run) as opened:
        manifest = opened.manifest()
        if not (opened.model.exists() and manifest.model):
            raise InputError(f"{opened.path} has no trained model; make one with `synthehr train`.")
        audit_policy = policy_for(manifest, policy)
        real = opened.cohort()
        training = real.split(TRAIN)
        patients = patients or min(MAX_PATIENTS_A_SIDE, len(training))  # the classifier would use no more
        reference = prepare_reference(
            training, real.split(TUNING), outcome=outcome, after=after, profile=opened.profile()
        )

        trials = []
        notes = [OUTSIDE_BUDGET] if manifest.privacy else []
        for number, request in enumerate(requests, 1):
            log.info("Temperature %g (%d of %d).", request.temperature, number, len(requests))
            trial, trial_notes = _try_temperature(opened, replace(request, patients=patients), reference, audit_policy)
            trials.append(trial)
            notes += [note for note in trial_notes if note not in notes]

        recommended, reason = recommend(trials, grammar)
        report = SweepReport(
            trials=trials,
            recommended=recommended,
            reason=adapt_remedy(manifest, reason),
            model=manifest.model_id,
            patients=patients,
            seed=seed,
            grammar=grammar,
            notes=[*shortfall_notes(manifest.cut_short_at), *notes],
            demo=manifest.demo,
        )
        write_json(opened.report / "sweep.json", report.to_json())
        write_sweep_page(opened.report / "sweep.html", report)
    return report

"""`synthehr fidelity`: score a run's candidate, or any generator's cohort, and write the report."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from synthehr.cohort.people.person_map import apply_person_map
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.durations import parse_duration
from synthehr.errors import InputError
from synthehr.fidelity.compare import DEFAULT_AFTER
from synthehr.fidelity.examples import example_timelines, is_released
from synthehr.fidelity.job import measure_fidelity
from synthehr.fidelity.result import OUTSIDE_BUDGET, FidelityReport
from synthehr.report.fidelity import write_fidelity_page
from synthehr.run.folder import open_run
from synthehr.storage import write_json


def score_fidelity(
    run: str | Path = DEFAULT_RUN,
    *,
    real: str | Path | None = None,
    synthetic: str | Path | None = None,
    outcome: str | None = None,
    after: str | timedelta = DEFAULT_AFTER,
    profile: str | Path | None = None,
    person_map: str | Path | None = None,
) -> FidelityReport:
    """Score the run's candidate, or `synthetic` against `real`, and write report/fidelity.json and fidelity.html.

    `outcome` is the code, by default death, that models predict from the first `after` of each record.
    """
    if bool(real) != bool(synthetic):
        raise InputError("Pass --real and --synthetic together, or neither to score the run's own candidate.")
    if not real and (profile or person_map):
        raise InputError("A run keeps the profile and person map that it was trained with; they go with --real only.")
    after, roles = parse_duration(after), load_profile(profile)
    given = [open_cohort(real), open_cohort(synthetic, use_splits=False)] if real and synthetic else []
    with open_run(run, create=bool(given)) as folder:
        if given:
            if folder.model.exists() or folder.candidate.exists():
                raise InputError(f"{folder.path} holds a model, whose report this would replace; pass a new --run.")
            source, cohort = apply_person_map(given[0], person_map) if person_map else given[0], given[1]
        elif folder.candidate.exists():
            roles = folder.profile()
            source, cohort = folder.cohort(), open_cohort(folder.candidate)
        else:
            raise InputError(f"{folder.path} has no candidate to score; make one with `synthehr generate`.")
        conditions = folder.manifest().options.condition_on
        report = measure_fidelity(source, cohort, outcome=outcome, after=after, profile=roles, conditions=conditions)
        notes = [*report.notes, *([OUTSIDE_BUDGET] if folder.manifest().privacy else [])]
        report = replace(report, notes=notes, released=not given and is_released(folder))
        write_json(folder.report / "fidelity.json", report.to_json())
        write_fidelity_page(
            folder.report / "fidelity.html", report, example_timelines(cohort, roles) if report.released else []
        )
    return report

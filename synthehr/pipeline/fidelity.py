"""`synthehr fidelity`: score a run's candidate, or any generator's cohort, and write the report."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from synthehr.cohort.people.person_map import apply_person_map
from synthehr.cohort.profile import Profile, load_profile
from synthehr.cohort.read import Cohort, open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.durations import parse_duration
from synthehr.errors import InputError
from synthehr.fidelity.compare import DEFAULT_AFTER
from synthehr.fidelity.examples import example_timelines
from synthehr.fidelity.job import measure_fidelity
from synthehr.fidelity.result import OUTSIDE_BUDGET, FidelityReport
from synthehr.pipeline.outside_cohorts import outside_paths, require_no_model
from synthehr.report.fidelity import write_fidelity_page
from synthehr.run.folder import Run, open_run
from synthehr.storage import sha256, write_json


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
    outside = outside_paths(real or None, synthetic or None, profile=profile, person_map=person_map)
    after = parse_duration(after)
    if outside is None:
        with open_run(run) as opened:
            if not opened.candidate.exists():
                raise InputError(f"{opened.path} has no candidate to score; make one with `synthehr generate`.")
            roles = opened.profile()
            real_cohort = opened.cohort()
            candidate = open_cohort(opened.candidate)
            return _score(opened, real_cohort, candidate, roles, outcome, after, released=is_released(opened))

    roles = load_profile(profile)
    real_cohort = open_cohort(outside.real)
    synthetic_cohort = open_cohort(outside.synthetic, use_splits=False)
    with open_run(run, create=True) as opened:
        require_no_model(opened)
        if person_map:
            real_cohort = apply_person_map(real_cohort, person_map)
        return _score(opened, real_cohort, synthetic_cohort, roles, outcome, after, released=False)


def is_released(run: Run) -> bool:
    """Say whether the candidate's event files are byte for byte those of the release."""

    def hashes(root: Path) -> dict[Path, str]:
        return {file.relative_to(root): sha256(file) for file in (root / "data").rglob("*.parquet")}

    released = hashes(run.release)
    return bool(released) and released == hashes(run.candidate)


def _score(
    run: Run, real: Cohort, synthetic: Cohort, profile: Profile, outcome: str | None, after: timedelta, released: bool
) -> FidelityReport:
    """Compare the cohorts and write the run's report. Synthetic timelines are drawn in it only if `released`."""
    manifest = run.manifest()
    conditions = manifest.options.condition_on
    report = measure_fidelity(real, synthetic, outcome=outcome, after=after, profile=profile, conditions=conditions)
    notes = [*report.notes, OUTSIDE_BUDGET] if manifest.privacy else report.notes
    report = replace(report, notes=notes, released=released)
    write_json(run.report / "fidelity.json", report.to_json())
    examples = example_timelines(synthetic, profile) if released else []
    write_fidelity_page(run.report / "fidelity.html", report, examples)
    return report

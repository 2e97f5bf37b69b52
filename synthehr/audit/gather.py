"""Gather what an audit within a run compares: the run's real data, a cohort, and the run's earlier releases."""

from collections.abc import Mapping
from dataclasses import replace

from synthehr.audit import release
from synthehr.audit.evidence import Evidence
from synthehr.audit.policy import Policy
from synthehr.cohort.identifiers.screening import screened
from synthehr.cohort.people.repeats import group_repeats
from synthehr.cohort.read import Cohort, open_cohort
from synthehr.run.folder import Run


def evidence_in(run: Run, synthetic: Cohort, policy: Policy, files: Mapping[str, str] | None = None) -> Evidence:
    """Set a cohort against the run's real people. Given its `files`, earlier releases are attacked together with it."""
    manifest = run.manifest()
    people = open_cohort(run.real)
    # A private intake may not look for one person under many ids, and that of format version 1 did not.
    if manifest.options.epsilon is not None or manifest.source.shares is None:
        people = group_repeats(people, run.profile(), move=False)
    real = screened(people, manifest.screening)
    evidence = Evidence(real, synthetic, run.profile(), policy, scratch=run.private, vouched=manifest.sources.codes)
    if files is None:
        return evidence
    earlier = [open_cohort(folder, use_splits=False) for folder in release.earlier_releases(run, files)]
    return replace(evidence, earlier=earlier)

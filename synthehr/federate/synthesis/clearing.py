"""An audit protects only the people that it can see, so each site behind a cohort audits it against its own."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from synthehr.audit import contents, release
from synthehr.audit.attempts import check_bar, record_attempt
from synthehr.audit.evidence import Evidence, sampling_of
from synthehr.audit.examine import STEPS, examine, guarded
from synthehr.audit.verdict import Check, Group, Verdict, overall
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import open_cohort
from synthehr.errors import InputError
from synthehr.federate.synthesis.clearance import Clearance
from synthehr.messages import vacant, write_message
from synthehr.run import DEFAULT_RUN, open_run


def check_leaks(evidence: Evidence, skip: Collection[str] = ()) -> list[Check]:
    """Run the audit's steps and their controls, but for glitches, which expose no one."""
    return examine(evidence, [name for name in STEPS if name not in {"glitches", *skip}])


def clear_cohort(cohort: str | Path, out: str | Path, run: str | Path = DEFAULT_RUN) -> tuple[Clearance, list[Check]]:
    """Audit a cohort that this site's pack stands behind, and write the verdict for the site that sampled it."""
    out, sampling = vacant(out), sampling_of(open_cohort(cohort, use_splits=False))
    with open_run(run) as opened, release.snapshot(opened, Path(cohort)) as audited:
        manifest, files = opened.manifest(), release.hashes(audited)
        if not (own := sorted(manifest.get("packed", {}).keys() & set(sampling.get("packs", ())))):
            raise InputError(f"No generator that {opened.path} has packed is behind {cohort}; check --run.")
        model = str(sampling.get("model"))
        earlier = [open_cohort(folder, use_splits=False) for folder in release.earlier_releases(opened, files)]
        real, synthetic = open_cohort(opened.real), open_cohort(audited, use_splits=False)
        evidence = Evidence(real, synthetic, Profile(**manifest["profile"]), earlier=earlier, scratch=opened.private)
        # This site withheld its rare codes from its summary and its pack, so any that are here came from elsewhere.
        evidence = replace(evidence, vouched=evidence.synthetic_codes.to_list())
        checks = [check_bar(manifest["attempts"], model), *check_leaks(evidence)]
        checks += guarded("the files", Group.RARE, partial(contents.check_contents, evidence))
        verdict = overall(checks)
        record_attempt(opened, model, verdict, checks)
        if verdict is Verdict.PASS:
            release.remember(opened, audited, files)
    clearance = Clearance(manifest["packed"][own[0]], own[0], model, files, verdict, [c.as_json() for c in checks])
    write_message(out, clearance)
    return clearance, checks

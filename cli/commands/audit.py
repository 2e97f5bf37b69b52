"""`synthehr audit` and `synthehr verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import synthehr
from synthehr.conventions import DEFAULT_RUN
from synthehr.run.shortfall import shortfall_notes

from ..command import changed_options
from ..options import AllowCode, OutsideCohortOptions, PolicyFile, RunFolder
from ..result import Result, Status, Styled, for_run, suggest, verdict_lines


def audit(
    *,
    run: RunFolder = DEFAULT_RUN,
    policy: PolicyFile = None,
    outside: OutsideCohortOptions,
    allow_code: AllowCode = None,
) -> Result:
    """Look for leaks in a cohort, and release it on a PASS.

    With --real and --synthetic, judge any generator's output instead, and write only the report.
    Exit status: 0 PASS, 1 FAIL, 3 INCONCLUSIVE.
    """
    from synthehr.audit.verdict import CheckGroup, overall
    from synthehr.report.audit import provenance, smallest_leaks
    from synthehr.report.tables import Table

    report = synthehr.audit_cohort(run, policy=policy, allow_code=allow_code, **changed_options(outside))
    groups = {group: [check for check in report.checks if check.group is group] for group in CheckGroup}
    rows = [[group, str(len(checks)), overall(checks)] for group, checks in groups.items()]
    lines: list[str | Styled] = [*smallest_leaks(report), *provenance(report)]
    if report.not_tested:
        lines += [f"Not tested, for the reasons in the report: {'; '.join(c.name for c in report.not_tested)}."]
    if report.weights_verdict:
        lines += [
            f"The model's weights {'may be shared' if report.weights_verdict == 'PASS' else 'must stay private'}."
        ]
    lines += verdict_lines(report.headline, report.verdict, report.checks)
    lines += [f"Report: {report.page}"]
    lines += [f"Release: {report.release}" if report.release else "Nothing was released."]
    steps = for_run(report.remedies, run)
    if report.release:
        steps += [f"read the report, then get the release's fingerprint: {suggest('verify', report.release)}"]
    return Result(
        report.as_json(),
        lines,
        steps,
        tables=[Table("Privacy audit", ["Group", "Checks", "Verdict"], rows)],
        warnings=[*shortfall_notes(report.cut_short_at), *(f"Advice: {line}" for line in report.advice)],
        demo=report.demo,
        status=Status[report.verdict],
    )


def verify(
    release: Annotated[Path, Argument(metavar="RELEASE")],
    report: Annotated[Path | None, Option(metavar="FILE", help="An audit.json that came by another way.")] = None,
) -> Result:
    """Check that a release is exactly what passed its audit.

    RELEASE is the folder that `audit` wrote. Exit status: 0 if it is, 1 if not.
    """
    found = synthehr.verify_release(release, report)
    if found.intact:
        lines = [Styled(f"All {found.files} files match the audit, whose verdict was {found.headline}.", "green")]
        lines += [Styled(f"Fingerprint: {found.fingerprint}", "bold")]
        step, status = "sender and recipient compare that fingerprint, by another way than the files went.", Status.PASS
    else:
        lines = [Styled(line, "red") for line in (*found.problems, "This is not the release that was audited.")]
        step, status = "ask the sender for it again.", Status.FAIL
    return Result(found.as_json(), lines, [step], demo=found.demo, status=status)

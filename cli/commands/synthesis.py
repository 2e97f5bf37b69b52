"""`synthehr federate`: hospitals share one generator. A study, then the steps of Federated Timeline Synthesis."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import synthehr
from synthehr.conventions import DEFAULT_RUN

from .. import options
from ..command import changed_options
from ..options import Device, OutFile, OutFolder, PeopleOptions, ProfileFile, RunData, RunFolder, Seed, Size
from ..result import Result, Status, deciding_checks, for_run, suggest, verdict_lines

_SITE = "What the other sites know this one as."


@dataclass(frozen=True)
class StudyOptions:
    task: options.Tasks = None
    code: options.Codes = None
    after: options.After = None
    within: options.Within = None
    futures: options.Futures = 20
    seed: Seed = 0
    device: Device = "auto"


def study(
    *,
    out: OutFolder,
    data: RunData = None,
    by: options.By = None,
    design: StudyOptions,
    train_minutes: Annotated[
        float | None, Option(metavar="M", help="Most minutes to spend fitting each of six models.  [default: 3]")
    ] = None,
    size: Size = None,
    people: PeopleOptions,
    profile: ProfileFile = None,
) -> Result:
    """Try a shared generator on one data set.

    What would a small site gain? With no --task or --code, every shipped task that fits is scored. Each --code is a
    task of its own; with no --within, the rest of the record counts.
    """
    from synthehr.report.study import bytes_table, recovery_table, score_tables

    training = synthehr.Training(
        data=data, profile=profile, size=size, train_minutes=train_minutes, **changed_options(people)
    )
    report = synthehr.study(out, training, by=by, **changed_options(design))
    first = suggest("federate summarise", data="MEDS", site="NAME", out="NAME.json")
    return Result(
        report.to_json(),
        [f"Report: {out / 'study.html'}"],
        [f"to do it with real sites, each starts with: {first}"],
        tables=[*score_tables(report), recovery_table(report), bytes_table(report)],
        demo=report.demo,
    )


def summarise(
    *,
    site: Annotated[str, Option(metavar="NAME", help=_SITE)],
    out: OutFile,
    data: RunData = None,
    run: RunFolder = DEFAULT_RUN,
    people: PeopleOptions,
    profile: ProfileFile = None,
    allow_code: options.AllowCode = None,
    policy: options.PolicyFile = None,
) -> Result:
    """At a site: summarise its codes and values.

    Small counts are suppressed, so the summary may leave the site.
    """
    training = synthehr.Training(
        data=data, profile=profile, allow_code=allow_code, policy=policy, **changed_options(people)
    )
    codes = len(synthehr.summarise_site(site, out, run, training).codes)
    steps = [
        f"send it to the coordinator. When the tokenizer comes back: {suggest('train', run=run, tokenizer='FILE')}"
    ]
    return Result({"summary": out, "codes": codes}, [f"Summary of {codes:,} codes: {out}"], steps)


def merge(
    summaries: Annotated[list[Path], Argument(metavar="SUMMARY...")],
    out: OutFile,
    condition_on: options.ConditionOn = None,
) -> Result:
    """At the coordinator: merge summaries into a tokenizer.

    Give every site's SUMMARY, from `summarise`.
    """
    synthehr.merge_summaries(summaries, out, condition_on or ())
    then = suggest("federate distil", "PACK...", tokenizer=out, out="global")
    steps = [f"send it to every site. When their packs come back: {then}"]
    return Result({"tokenizer": out}, [f"Tokenizer: {out}"], steps)


def _verdict_result(
    verdict: "synthehr.Verdict", checks: "list[synthehr.Check]", run: Path, written: str, steps: list[str]
) -> Result:
    """Return the result of a command that audits: the verdict, its reasons, the line `written`, and what to do next."""
    remedies = dict.fromkeys(check.remedy for check in deciding_checks(verdict, checks))
    return Result(
        {"verdict": verdict, "checks": [check.as_json() for check in checks]},
        [*verdict_lines(f"{verdict} on {len(checks)} checks.", verdict, checks), written],
        [*for_run(remedies, run), *steps],
        status=Status[verdict],
    )


def pack(
    out: OutFolder,
    run: RunFolder = DEFAULT_RUN,
    site: Annotated[str | None, Option(metavar="NAME", help=f"{_SITE}  [default: as in its summary]")] = None,
    device: Device = "auto",
    policy: options.PolicyFile = None,
) -> Result:
    """At a site: audit the generator, and pack it on a PASS.

    Exit status: 0 PASS, 1 FAIL, 3 INCONCLUSIVE.
    """
    packed = synthehr.pack_generator(out, run, site, device, policy)
    if not packed.path:
        return _verdict_result(packed.verdict, packed.checks, run, "Nothing was packed.", [])
    return _verdict_result(packed.verdict, packed.checks, run, f"Pack: {packed.path}", ["send it to the coordinator."])


def distil(
    packs: Annotated[list[Path], Argument(metavar="PACK...")],
    tokenizer: options.RequiredTokenizer,
    out: OutFolder,
    train_minutes: options.TrainMinutes = None,
    size: Annotated[
        str | None,
        Option(metavar="N|published", help="The layers of a new model.  [default: continue the largest site's]"),
    ] = None,
    scale: Annotated[float, Option(metavar="X", help="Synthetic patients to sample for each real one.")] = 1.0,
    seed: Seed = 0,
    device: Device = "auto",
) -> Result:
    """At the coordinator: train the Global Generator on packs.

    Give every site's PACK, from `pack`.
    """
    synthehr.distil(
        packs, tokenizer, out, train_minutes=train_minutes, size=size, scale=scale, seed=seed, device=device
    )
    use = suggest("generate", data="MEDS", run="NEW_RUN", generator=out.name)
    steps = [f"send it to every site, to use as it is or with --start-from: {use}"]
    return Result({"pack": out}, [f"Global Generator: {out}"], steps)


def clear(
    cohort: Annotated[Path, Argument(metavar="MEDS")],
    out: OutFile,
    run: RunFolder = DEFAULT_RUN,
    policy: options.PolicyFile = None,
) -> Result:
    """At each site: audit a Global Generator's cohort.

    MEDS is the candidate that the sampling site sent. It is attacked with the patients of --run, the run that this site
    packed. Exit status: 0 PASS, 1 FAIL, 3 INCONCLUSIVE.
    """
    clearance, checks = synthehr.clear_cohort(cohort, out, run, policy)
    steps = ["send the clearance, whatever its verdict, to the sampling site for `synthehr federate accept`."]
    return _verdict_result(clearance.verdict, checks, run, f"Clearance: {out}", steps)


def accept(
    clearances: Annotated[list[Path], Argument(metavar="CLEARANCE...")],
    run: RunFolder = DEFAULT_RUN,
) -> Result:
    """At the sampling site: enter the sites' verdicts.

    Give every site's CLEARANCE, from `clear`.
    """
    waiting = synthehr.accept_clearances(clearances, run)
    state = f"No PASS yet from: {', '.join(waiting)}." if waiting else "Every site passed the candidate."
    step = "get their clearances, and accept those too." if waiting else suggest("audit", run=run)
    return Result({"waiting": waiting}, [f"Entered in {run}. {state}"], [step])


COMMANDS = study, summarise, merge, pack, distil, clear, accept

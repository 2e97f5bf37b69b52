"""`synthehr federate`: hospitals train one outcome model. A simulation, then the steps of a deployment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import synthehr

from .. import options
from ..command import changed_options
from ..options import By, Data, Epsilon, OutFolder, PeopleOptions, ProfileFile
from ..result import Result, suggest

SiteFolder = Annotated[Path, Option(metavar="DIR", help="The site's own folder, with its key and its studies.")]
Wait = Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for the other side to connect.")]


@dataclass(frozen=True)
class OutcomeOptions:
    task: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help="A shipped task such as hospital-mortality, or a TOML file.")
    ] = None
    code: options.Codes = None
    after: options.After = None
    within: options.Within = None


@dataclass(frozen=True)
class StartOptions:
    tokenizer: options.Tokenizer = None
    pretrained: Annotated[
        Path | None, Option(metavar="PACK|RUN", help="Start the transformer from this generator.")
    ] = None


@dataclass(frozen=True)
class FederationOptions:
    network: Annotated[str, Option(metavar="lstm|transformer", help="The classifier.")] = "lstm"
    rule: Annotated[
        str, Option(metavar="NAME", help="How updates are combined: fedavg, fedprox, median, trimmed-mean or krum.")
    ] = "fedavg"
    rounds: Annotated[int, Option(metavar="N", help="Rounds of training.")] = 20
    local_steps: Annotated[
        int | None, Option(metavar="N", help="A site's steps in a round.  [default: 20; 5 with DP]")
    ] = None
    batch_share: Annotated[
        float | None, Option(metavar="SHARE", help="A site's patients in one step.  [default: 0.05; 0.3 with DP]")
    ] = None
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="Of SGD.  [default: 0.3; 0.35 with DP]")] = None
    mu: Annotated[float, Option(metavar="PULL", help="FedProx's pull towards the shared model.")] = 0.1
    faulty: Annotated[int, Option(metavar="N", help="Sites that median, trimmed-mean and krum must withstand.")] = 1
    secure: Annotated[bool, Option(help="Let the coordinator see only the sum of the updates.")] = True
    delta: options.Delta = None
    seed: options.Seed = 0


def simulate(
    *,
    data: Data,
    out: OutFolder,
    outcome: OutcomeOptions,
    sites: Annotated[int, Option(metavar="N", help="Sites to form: one large, the others medium or small.")] = 5,
    by: By = None,
    poisoned: Annotated[int, Option(metavar="N", help="Make the last N sites send poisoned updates.")] = 0,
    epsilon: Epsilon = 3.0,
    rules: FederationOptions,
    start: StartOptions,
    people: PeopleOptions,
    profile: ProfileFile = None,
) -> Result:
    """Try a shared outcome model on one data set.

    It compares central, lone, federated and private training. With no --within, the rest of the record counts.

    \b
    synthehr federate simulate --data meds --code MEDS_DEATH --after 24h --out study
    """
    from synthehr.report.federated import results_table

    task = synthehr.outcome_task(**changed_options(outcome))
    federation = synthehr.Federation(epsilon=epsilon, **changed_options(rules))
    study = synthehr.simulate_outcomes(
        data, task, out, sites, federation, by=by, poisoned=poisoned, profile=profile, **changed_options(start, people)
    )
    return Result(
        study.to_json(),
        [f"Models: {out / 'private'}", f"Report: {out / 'federated.html'}"],
        [f"to train with real sites, each starts with: {suggest('federate keygen', site_folder='DIR')}"],
        tables=[results_table(study)],
        warnings=study.notes,
    )


def keygen(site_folder: SiteFolder) -> Result:
    """At a site: make the key with which it joins."""
    key = synthehr.make_site_key(site_folder)
    join = suggest("federate join", "invitation.json", site_folder=site_folder, data="MEDS")
    steps = [f"send it to the coordinator. When the invitation comes: {join}"]
    return Result({"public_key": key}, [f"Public key: {key}"], steps)


def _training_result(report: dict[str, Any], folder: Path, lines: list[str], data: object) -> Result:
    """Return the result of a federated training: its rounds and ε, these `lines`, and where the model is."""
    model = folder / report["model"]
    spent = f", at ε = {report['epsilon']:.2f}" if report["epsilon"] else ""
    lines = [f"Trained for {report['rounds']} rounds{spent}.", *lines, f"Model: {model}"]
    return Result(report, lines, [suggest("federate score", model, data=data, out="risks.parquet")])


def coordinate(
    *,
    site_key: Annotated[list[Path], Option(metavar="FILE", help="A site's public key. Repeat for every site.")],
    out: OutFolder,
    outcome: OutcomeOptions,
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Where to accept sites.")] = "127.0.0.1:9092",
    address: Annotated[str | None, Option(metavar="HOST:PORT", help="What sites dial.  [default: as --listen]")] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="Go on without a site that takes longer.")] = 600,
    wait: Wait = 3600,
    epsilon: Epsilon = None,
    rules: FederationOptions,
    start: StartOptions,
) -> Result:
    """At the coordinator: invite sites and run the rounds.

    It needs --tokenizer or --pretrained. With no --within, the rest of the record counts. Run it again to resume.
    """
    task = synthehr.outcome_task(**changed_options(outcome))
    federation = synthehr.Federation(epsilon=epsilon, **changed_options(rules))
    report = synthehr.coordinate_outcomes(
        task,
        site_key,
        out,
        federation,
        listen=listen,
        address=address,
        timeout=timeout,
        wait=wait,
        **changed_options(start),
    )
    return _training_result(report, out, [], "MEDS")


def join(
    *,
    invitation: Annotated[Path, Argument(metavar="INVITATION")],
    data: Data,
    site_folder: SiteFolder,
    epsilon: Epsilon = None,
    people: PeopleOptions,
    wait: Wait = 3600,
) -> Result:
    """At a site: train under a coordinator's invitation.

    INVITATION is the coordinator's invitation.json. With --epsilon, a plan without differential privacy or with a
    larger budget is refused. Run it again to resume.
    """
    report = synthehr.join_outcomes(
        invitation, data, site_folder, epsilon=epsilon, wait=wait, **changed_options(people)
    )
    lines = [f"Membership attack with this site's patients: {report['membership']['verdict']}."]
    if report["scores"]:
        lines.insert(0, f"AUC on this site's held-out patients: {report['scores']['auc']['value']:.3f}.")
    return _training_result(report, site_folder, lines, data)


def score(
    model: Annotated[Path, Argument(metavar="MODEL")],
    data: Data,
    out: Annotated[Path, Option(metavar="FILE", help="Parquet file to write.")],
) -> Result:
    """Give patients their risk under a shared outcome model.

    MODEL is the folder that `join`, `coordinate` or `simulate` wrote.
    """
    count = synthehr.score_outcomes(model, data, out).height
    lines = [f"{count:,} predictions, as private as the records: {out}"]
    return Result({"predictions": count, "files": [out]}, lines, ["to score them, give that file to meds-evaluation."])


COMMANDS = simulate, keygen, coordinate, join, score

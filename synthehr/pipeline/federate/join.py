"""A site's side of a deployment."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from synthehr.cohort.people.intake import group_and_split
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING
from synthehr.errors import InputError
from synthehr.federate.outcome import evaluate
from synthehr.federate.outcome.client import SiteClient, client_app
from synthehr.federate.outcome.examples import OutcomeExamples, build_examples
from synthehr.federate.outcome.invitation import load_invitation
from synthehr.federate.outcome.local_training import mechanisms
from synthehr.federate.outcome.plan import FORMAT_VERSION, FederatedPlan, Federation, save_classifier
from synthehr.federate.outcome.transport.keys import held, site_key
from synthehr.federate.outcome.transport.supernode import SuperNode
from synthehr.privacy.accounting import DEFAULT_DELTA, epsilon_spent
from synthehr.storage import read_versioned, write_json

log = logging.getLogger(__name__)


def terms(federation: Federation) -> str:
    seen = "only the sum of the sites' updates" if federation.secure else "this site's own updates"
    privacy = f"ε = {federation.epsilon:g} at δ = {federation.delta:g}" if federation.epsilon else "not used"
    return f"{federation.rounds} rounds. The coordinator sees {seen}. Differential privacy: {privacy}."


def _cost(federation: Federation) -> float:
    """Return the plan's ε at no more than the usual δ, since a larger δ would buy less noise for the same ε."""
    if federation.epsilon is None:
        return np.inf
    return (
        epsilon_spent(mechanisms(federation), DEFAULT_DELTA) if federation.delta > DEFAULT_DELTA else federation.epsilon
    )


def _assess(plan: FederatedPlan, weights: np.ndarray, examples: OutcomeExamples) -> dict[str, Any]:
    """Score the final model on this site's held-out patients, and attack it with this site's members."""
    model = plan.classifier(weights)
    scores = evaluate.scores_of(model, examples.split(HELD_OUT), evaluate.threshold_of(model, examples.split(TUNING)))
    checks = evaluate.membership_checks(model, examples, evaluate.reference_model(plan, examples))
    return {"scores": asdict(scores) if scores else None, "membership": evaluate.membership_json(checks)}


def join_outcomes(
    invitation: str | Path,
    data: str | Path,
    site: str | Path,
    *,
    epsilon: float | None = None,
    person_map: str | Path | None = None,
    exclude_code: Sequence[str] = (),
    exclude_patients: str | Path | None = None,
    resplit: bool = False,
    encoding: str | None = None,
    wait: float = 3600,
) -> dict[str, Any]:
    """Train on this site's data under an invitation's plan, and return the site's report. The same call resumes.

    `site` is the folder that holds the site's key. `epsilon` is the most that the site will spend.
    """
    invited, site = load_invitation(Path(invitation)), Path(site)
    plan, key, federation = invited.plan, site_key(site), invited.plan.federation
    if epsilon is not None and not _cost(federation) <= epsilon:
        raise InputError(f"The invitation exceeds --epsilon {epsilon:g} at δ = {DEFAULT_DELTA:g}. {terms(federation)}")
    log.info(
        "Task: %s. %d sites, of which a round needs %d. %s", plan.task.name, plan.sites, plan.quorum, terms(federation)
    )
    with held(site) as private:
        folder, report = private / invited.study, site / f"outcome-{invited.study}.json"
        if report.exists():
            return read_versioned(report, FORMAT_VERSION)
        if others := sum(ledger.parent != folder for ledger in private.glob("*/ledger.safetensors")):
            log.warning("This site has trained in %d other studies; for a patient in several, their ε add up.", others)
        cohort = group_and_split(
            data,
            profile=plan.tokenizer.profile,
            person_map=person_map,
            exclude_patients=exclude_patients,
            resplit=resplit,
            encoding=encoding,
            dp=federation.epsilon is not None,
        ).cohort
        examples = build_examples(cohort, plan.tokenizer, plan.task, exclude_code)
        train = examples.split(TRAIN)
        if train.labels.all() or not train.labels.any():  # a code spelt otherwise here would teach "never"
            raise InputError(f"In {data}, no training patient has the outcome `{plan.task.name}`, or none lacks it.")
        member = SiteClient(plan, train, folder / "ledger.safetensors")

        def finish(weights: np.ndarray) -> dict[str, float]:
            save_classifier(folder / "outcome-model", plan, weights)
            found = _assess(plan, weights, examples)
            about = {"task": plan.task.name, "rounds": member.rounds_trained, "epsilon": member.epsilon}
            where = {"model": f"private/{invited.study}/outcome-model"}
            write_json(report, {"format_version": FORMAT_VERSION, **about, **found, **where})
            if federation.epsilon or not (scores := found["scores"]):  # ε does not cover scores, so they stay here
                return {}
            return {"auc": round(scores["auc"]["value"], 3), "accuracy": scores["accuracy"], "f1": scores["f1"]}

        SuperNode(invited.address, invited.certificate, key, client_app(member, finish)).serve(wait)
    return read_versioned(report, FORMAT_VERSION)

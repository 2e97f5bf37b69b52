"""`federate join`: a real site trains an outcome model on its own records, under a coordinator's invitation."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from synthehr.cohort.people.intake import group_and_split
from synthehr.cohort.read import TRAIN
from synthehr.errors import InputError
from synthehr.federate.outcome.client import SiteClient, build_client_app
from synthehr.federate.outcome.dp import epsilon_at_default_delta
from synthehr.federate.outcome.evaluate import evaluate_at_site
from synthehr.federate.outcome.examples import build_examples
from synthehr.federate.outcome.invitation import load_invitation
from synthehr.federate.outcome.plan import FORMAT_VERSION, FederatedPlan, Federation, save_classifier
from synthehr.federate.outcome.state import locked_private_folder
from synthehr.federate.outcome.transport.keys import load_private_key
from synthehr.federate.outcome.transport.supernode import SuperNode
from synthehr.privacy.accounting import DEFAULT_DELTA
from synthehr.storage import read_versioned, write_json

log = logging.getLogger(__name__)

_LEDGER_FILE = "ledger.safetensors"  # in a study's folder: the rounds that this site has trained for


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
    invited = load_invitation(Path(invitation))
    plan = invited.plan
    site_folder = Path(site)
    key = load_private_key(site_folder)
    _accept_plan(plan, max_epsilon=epsilon)

    with locked_private_folder(site_folder) as private:
        study_folder = private / invited.study
        report_file = site_folder / f"outcome-{invited.study}.json"
        if report_file.exists():
            return read_versioned(report_file, FORMAT_VERSION)
        _warn_of_other_studies(private, study_folder)

        cohort = group_and_split(
            data,
            profile=plan.tokenizer.profile,
            person_map=person_map,
            exclude_patients=exclude_patients,
            resplit=resplit,
            encoding=encoding,
            dp=plan.federation.epsilon is not None,
        ).cohort
        examples = build_examples(cohort, plan.tokenizer, plan.task, exclude_code)
        train = examples.split(TRAIN)
        # If this site spelt the outcome's code differently, it would teach the model that the outcome never happens.
        if train.labels.all() or not train.labels.any():
            raise InputError(f"In {data}, no training patient has the outcome `{plan.task.name}`, or none lacks it.")
        client = SiteClient(plan, train, study_folder / _LEDGER_FILE)

        def on_final_model(weights: np.ndarray) -> dict[str, float]:
            """Keep the final model, write the site's report on it, and return the scores for the coordinator."""
            save_classifier(study_folder / "outcome-model", plan, weights)
            report = {
                "format_version": FORMAT_VERSION,
                "task": plan.task.name,
                "rounds": client.rounds_trained,
                "epsilon": client.epsilon,
                **evaluate_at_site(plan, weights, examples),
                "model": f"private/{invited.study}/outcome-model",
            }
            write_json(report_file, report)
            return _scores_for_coordinator(report, plan.federation)

        SuperNode(invited.address, invited.certificate, key, build_client_app(client, on_final_model)).serve(wait)
    return read_versioned(report_file, FORMAT_VERSION)


def _accept_plan(plan: FederatedPlan, max_epsilon: float | None) -> None:
    """Log what the site is agreeing to, or refuse a plan that would spend more than `max_epsilon`."""
    terms = _describe_privacy_terms(plan.federation)
    # Not `>`, which would let a limit of NaN accept any plan.
    if max_epsilon is not None and not epsilon_at_default_delta(plan.federation) <= max_epsilon:
        raise InputError(f"The invitation exceeds --epsilon {max_epsilon:g} at δ = {DEFAULT_DELTA:g}. {terms}")
    log.info("Task: %s. %d sites, of which a round needs %d. %s", plan.task.name, plan.sites, plan.quorum, terms)


def _describe_privacy_terms(federation: Federation) -> str:
    seen = "only the sum of the sites' updates" if federation.secure else "this site's own updates"
    privacy = f"ε = {federation.epsilon:g} at δ = {federation.delta:g}" if federation.epsilon else "not used"
    return f"{federation.rounds} rounds. The coordinator sees {seen}. Differential privacy: {privacy}."


def _warn_of_other_studies(private: Path, study_folder: Path) -> None:
    """Warn if the site has trained in other studies, which it can tell by their ledgers."""
    others = [ledger for ledger in private.glob(f"*/{_LEDGER_FILE}") if ledger.parent != study_folder]
    if others:
        log.warning("This site has trained in %d other studies; for a patient in several, their ε add up.", len(others))


def _scores_for_coordinator(report: dict[str, Any], federation: Federation) -> dict[str, float]:
    """Return the scores in a site's report that may leave the site. Under DP none may, as ε does not cover them."""
    scores = report["scores"]
    if federation.epsilon or not scores:
        return {}
    return {"auc": round(scores["auc"]["value"], 3), "accuracy": scores["accuracy"], "f1": scores["f1"]}

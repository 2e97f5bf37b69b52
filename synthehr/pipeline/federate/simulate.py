"""The study of Mavire et al. (2025) on one data set: central, each site alone, federated, and private."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from synthehr.audit.verdict import Verdict, overall
from synthehr.cohort.people.intake import group_and_split
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import HELD_OUT, TRAIN, TUNING
from synthehr.conventions import MIN_PEOPLE
from synthehr.errors import InputError
from synthehr.federate.outcome import evaluate
from synthehr.federate.outcome.client import SiteClient, client_app, vector_of
from synthehr.federate.outcome.coordinator import Coordinator, GlobalModel
from synthehr.federate.outcome.examples import OutcomeExamples, build_examples
from synthehr.federate.outcome.initialise import fresh_start, given_start, pooled_tokenizer
from synthehr.federate.outcome.local_training import ModelUpdate
from synthehr.federate.outcome.network import OutcomeClassifier
from synthehr.federate.outcome.plan import FederatedPlan, Federation, save_classifier
from synthehr.federate.outcome.simulation.result import ArmResult, OutcomeStudy
from synthehr.federate.outcome.simulation.sites import assign_sites
from synthehr.federate.outcome.transport.flower import RecordDict
from synthehr.federate.outcome.transport.keys import private_folder
from synthehr.federate.outcome.transport.local_grid import LocalGrid
from synthehr.predict.task import Task
from synthehr.progress import track
from synthehr.report.federated import RULE_NAMES, write_federated_page
from synthehr.stats.bootstrap import auc_gap
from synthehr.storage import write_json

log = logging.getLogger(__name__)

DEFAULT_EPSILON = 3.0
_FIRST_NODE = 2  # Flower keeps 0 and 1 for itself
_POISON = 20


class PoisonedSite(SiteClient):
    """Sends the opposite of its step, many times over."""

    def update(self, content: RecordDict) -> ModelUpdate:
        honest, shared = super().update(content), vector_of(content)
        return honest._replace(weights=shared - _POISON * (honest.weights - shared)) if self.round else honest


def federate(
    plan: FederatedPlan, start: np.ndarray, sites: Sequence[SiteClient], tuning: OutcomeExamples, name: str = "Training"
) -> tuple[OutcomeClassifier, list[float | None], float]:
    """Run every round in this process. Return the last model, each round's AUC on `tuning`, and the megabytes sent."""
    grid = LocalGrid({node: client_app(site) for node, site in enumerate(sites, _FIRST_NODE)})
    model, curve = plan.classifier(start), []
    with track(name, plan.federation.rounds) as update:
        for progress in Coordinator(grid, plan).rounds(GlobalModel(start)):
            curve.append(evaluate.auc_of(model.with_weights(progress.weights), tuning))
            update(progress.round)
    return model, curve[1:], round(grid.bytes_sent / 1e6, 2)


@dataclass(frozen=True)
class _Study:
    plan: FederatedPlan
    start: np.ndarray
    examples: OutcomeExamples
    sites: list[OutcomeExamples]
    poisoned: int

    @cached_property
    def tuning(self) -> OutcomeExamples:
        return self.examples.split(TUNING)

    @cached_property
    def central(self) -> tuple[OutcomeClassifier, list[float | None]]:
        return evaluate.train_alone(self.plan, self.start, self.examples.split(TRAIN), self.tuning, "Central")

    @cached_property
    def reference(self) -> OutcomeClassifier | None:
        return evaluate.reference_model(self.plan, self.examples)

    def arm(self, name: str, model: OutcomeClassifier, curve: list[float | None]) -> ArmResult:
        test, threshold = self.examples.split(HELD_OUT), evaluate.threshold_of(model, self.tuning)
        gap = auc_gap(test.labels, self.central[0].logits(test), model.logits(test), test.people)
        scores, *by_site = (
            evaluate.scores_of(model, part.split(HELD_OUT), threshold) for part in (self.examples, *self.sites)
        )
        assert scores
        log.info("%s: AUC %.3f.", name, scores.auc.value)
        return ArmResult(name, scores, by_site, gap, curve)

    def attacked(self, arm: ArmResult, model: OutcomeClassifier) -> ArmResult:
        return replace(arm, attacks=evaluate.membership_checks(model, self.examples, self.reference))

    def alone(self, number: int) -> ArmResult:
        name, train = f"Site {number + 1} alone", self.sites[number].split(TRAIN)
        return self.arm(name, *evaluate.train_alone(self.plan, self.start, train, self.tuning, name))

    def together(self, name: str, federation: Federation, folder: Path) -> ArmResult:
        plan, kinds = replace(self.plan, federation=federation), [SiteClient] * len(self.sites)
        kinds[len(kinds) - self.poisoned :] = [PoisonedSite] * self.poisoned
        sites = [kind(plan, examples.split(TRAIN)) for kind, examples in zip(kinds, self.sites, strict=True)]
        model, curve, megabytes = federate(plan, self.start, sites, self.tuning, name)
        save_classifier(folder, plan, model.weights())
        epsilons = [site.epsilon for site in sites if site.epsilon]
        return replace(self.attacked(self.arm(name, model, curve), model), megabytes=megabytes, epsilons=epsilons)


def _check_cases(examples: OutcomeExamples, sites: Sequence[OutcomeExamples], task: Task) -> list[int]:
    """Return each site's number of training people."""
    for name in (TRAIN, HELD_OUT):
        if not examples.split(name).has_both_answers():
            raise InputError(
                f"In the {name} split, fewer than {MIN_PEOPLE} people have the outcome `{task.name}` after the "
                "prediction time, or fewer lack it; check the code's spelling and the times."
            )
    people = [len(np.unique(site.split(TRAIN).people)) for site in sites]
    if min(people) < MIN_PEOPLE:
        raise InputError(f"A site would have fewer than {MIN_PEOPLE} training people; pass fewer --sites.")
    return people


def simulate_outcomes(
    data: str | Path,
    task: Task,
    out: str | Path,
    sites: int = 5,
    federation: Federation | None = None,
    *,
    by: str | None = None,
    poisoned: int = 0,
    tokenizer: str | Path | None = None,
    pretrained: str | Path | None = None,
    profile: str | Path | None = None,
    person_map: str | Path | None = None,
    exclude_code: Sequence[str] = (),
    exclude_patients: str | Path | None = None,
    resplit: bool = False,
    encoding: str | None = None,
) -> OutcomeStudy:
    """Write federated.json and federated.html to `out`, and the two federated models under its `private`.

    `federation` describes the private arm, with ε = 3 unless it says otherwise. The open arm is the same without DP
    and secure aggregation.
    """
    options = (federation or Federation()).model_dump()
    private = Federation(**options | {"epsilon": options["epsilon"] or DEFAULT_EPSILON})
    private.quorum(sites)
    if not 0 <= poisoned < sites:
        raise InputError("--poisoned must leave at least one honest site.")
    if profile and (tokenizer or pretrained):
        raise InputError("A tokenizer has its own profile; leave --profile out.")
    given = given_start(tokenizer, pretrained, task, private, sites) if tokenizer or pretrained else None
    roles = given[0].tokenizer.profile if given else load_profile(profile)
    cohort = group_and_split(
        data,
        profile=roles,
        person_map=person_map,
        exclude_patients=exclude_patients,
        resplit=resplit,
        encoding=encoding,
        dp=True,  # every arm has the people and the splits of the private one
    ).cohort
    dealt = assign_sites(cohort, sites, by, private.seed)
    models = private_folder(out := Path(out))
    plan, start = given or fresh_start(pooled_tokenizer(cohort, roles, exclude_code, models), task, private, sites)
    examples = build_examples(cohort, plan.tokenizer, task, exclude_code)
    homes = (dealt.filter(site=site)["person"].implode() for site in range(sites))
    parts = [examples.where(pl.col("person").is_in(people)) for people in homes]
    people, study = _check_cases(examples, parts, task), _Study(plan, start, examples, parts, poisoned)

    central = study.attacked(study.arm("Central", *study.central), study.central[0])
    local, rule = [study.alone(number) for number in range(sites)], RULE_NAMES[private.rule]
    fedavg = study.together(rule, Federation(**options | {"epsilon": None, "secure": False}), models / "fedavg")
    name = f"{rule} with DP" + " and secure aggregation" * private.secure
    guarded = study.together(name, private, models / "private")

    source = "the pretrained generator" if pretrained else "the tokenizer"
    notes = [f"ε covers all that a site sends. It does not cover this report or {source}."]
    if pretrained:
        notes.append("If the generator was trained on patients who are held out here, every score is too high.")
    if by:
        notes.append("Nor does ε cover the cut into sites by a code, which depends on who else is there.")
    if poisoned:
        notes.append(f"In the federated arms, the last {poisoned} site(s) sent poisoned updates.")
    notes += [
        f"The membership attack on `{arm.name}` is {overall(arm.attacks)}: keep that model private."
        for arm in (fedavg, guarded)
        if overall(arm.attacks) is not Verdict.PASS
    ]
    demo = any(map(cohort.metadata().get("synthehr", {}).get, ("demo", "simulated")))
    result = OutcomeStudy(
        task.name, private, cohort.unit, demo, len(start), people, central, fedavg, guarded, local, notes
    )
    write_json(out / "federated.json", result.to_json())
    write_federated_page(out / "federated.html", result)
    return result

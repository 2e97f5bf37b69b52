"""`federate simulate`: on one data set, compare central, single-site, federated and DP federated outcome models.

It repeats the study of Mavire et al. (2025).
"""

from collections.abc import Sequence
from pathlib import Path

from synthehr.audit.verdict import Verdict, overall
from synthehr.cohort.people.intake import group_and_split
from synthehr.cohort.profile import load_profile
from synthehr.cohort.read import TRAIN, Cohort
from synthehr.errors import InputError
from synthehr.federate.outcome.examples import build_examples
from synthehr.federate.outcome.initialise import fit_pooled_tokenizer, plan_from_files, plan_from_tokenizer
from synthehr.federate.outcome.plan import Federation
from synthehr.federate.outcome.simulation.arms import OutcomeArms
from synthehr.federate.outcome.simulation.result import ArmResult, OutcomeStudy
from synthehr.federate.outcome.simulation.sites import assign_sites, examples_by_site, require_enough_people
from synthehr.federate.outcome.state import make_private_folder
from synthehr.predict.task import Task
from synthehr.report.federated import RULE_NAMES, write_federated_page
from synthehr.storage import write_json

DEFAULT_EPSILON = 3.0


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

    `federation` describes the arm with DP, at ε = 3 unless it says otherwise. The other federated arm is the same
    without DP and secure aggregation.
    """
    out = Path(out)
    with_dp, without_dp = _with_and_without_dp(federation or Federation())
    with_dp.validate_site_count(sites)
    if not 0 <= poisoned < sites:
        raise InputError("--poisoned must leave at least one honest site.")
    plan = None
    if tokenizer or pretrained:
        if profile:
            raise InputError("A tokenizer has its own profile; leave --profile out.")
        plan, initial_weights = plan_from_files(tokenizer, pretrained, task, with_dp, sites)
    code_profile = plan.tokenizer.profile if plan else load_profile(profile)

    cohort = group_and_split(
        data,
        profile=code_profile,
        person_map=person_map,
        exclude_patients=exclude_patients,
        resplit=resplit,
        encoding=encoding,
        dp=True,  # every arm has the people and the splits of the one with DP
    ).cohort
    assignment = assign_sites(cohort, sites, by, with_dp.seed)
    private = make_private_folder(out)
    if plan is None:
        pooled_tokenizer = fit_pooled_tokenizer(cohort, code_profile, exclude_code, private)
        plan, initial_weights = plan_from_tokenizer(pooled_tokenizer, task, with_dp, sites)
    examples = build_examples(cohort, plan.tokenizer, task, exclude_code)
    site_examples = examples_by_site(examples, assignment, sites)
    require_enough_people(examples, site_examples, task)

    arms = OutcomeArms(plan, initial_weights, examples, site_examples, poisoned)
    central = arms.central_arm()
    local = [arms.local_arm(site) for site in range(sites)]
    rule = RULE_NAMES[with_dp.rule]
    federated = arms.federated_arm(rule, without_dp, private / "fedavg")
    dp_name = f"{rule} with DP and secure aggregation" if with_dp.secure else f"{rule} with DP"
    dp_federated = arms.federated_arm(dp_name, with_dp, private / "private")

    result = OutcomeStudy(
        task=task.name,
        federation=with_dp,
        unit=cohort.unit,
        demo=_is_demo(cohort),
        parameters=len(initial_weights),
        site_people=[site.split(TRAIN).count_people() for site in site_examples],
        central=central,
        fedavg=federated,
        private=dp_federated,
        local=local,
        notes=_caveats([federated, dp_federated], bool(pretrained), by, poisoned),
    )
    write_json(out / "federated.json", result.to_json())
    write_federated_page(out / "federated.html", result)
    return result


def _with_and_without_dp(federation: Federation) -> tuple[Federation, Federation]:
    """Return the options of the two federated arms: one with DP, and one with neither DP nor secure aggregation."""
    options = federation.model_dump()
    with_dp = Federation(**options | {"epsilon": federation.epsilon or DEFAULT_EPSILON})
    without_dp = Federation(**options | {"epsilon": None, "secure": False})
    return with_dp, without_dp


def _is_demo(cohort: Cohort) -> bool:
    """Say whether the cohort is the built-in simulated hospital, or was generated from it."""
    metadata = cohort.metadata().get("synthehr", {})
    return bool(metadata.get("demo") or metadata.get("simulated"))


def _caveats(federated_arms: Sequence[ArmResult], pretrained: bool, by: str | None, poisoned: int) -> list[str]:
    """Return the report's notes: what ε does not cover, what may distort the scores, and which models leak."""
    source = "the pretrained generator" if pretrained else "the tokenizer"
    notes = [f"ε covers all that a site sends. It does not cover this report or {source}."]
    if pretrained:
        notes.append("If the generator was trained on patients who are held out here, every score is too high.")
    if by:
        notes.append("Nor does ε cover the cut into sites by a code, which depends on who else is there.")
    if poisoned:
        notes.append(f"In the federated arms, the last {poisoned} site(s) sent poisoned updates.")
    for arm in federated_arms:
        verdict = overall(arm.attacks)
        if verdict is not Verdict.PASS:
            notes.append(f"The membership attack on `{arm.name}` is {verdict}: keep that model private.")
    return notes

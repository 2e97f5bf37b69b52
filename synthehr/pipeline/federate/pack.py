"""Audit a site's generator, and pack it only on a PASS."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from synthehr.audit.attempts import AuditContext, run_audit
from synthehr.audit.checklist import check_files, inconclusive_on_crash
from synthehr.audit.checks.weights import check_model_weights
from synthehr.audit.evidence import evidence_for_run
from synthehr.audit.policy import GivenPolicy, Policy, never_looser, policy_for
from synthehr.audit.verdict import Check, CheckGroup, Verdict, overall
from synthehr.cohort.read import TRAIN, open_cohort
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.generate.checkpoint import WEIGHTS, load_checkpoint
from synthehr.generate.pack import Contribution, PackLabel, write_pack
from synthehr.generate.sample.cohort import write_synthetic
from synthehr.generate.settings import Request
from synthehr.messages import require_vacant, validate_site_name
from synthehr.model.device import pick_device
from synthehr.pipeline.federate.clear import LEAK_STEPS
from synthehr.run.folder import Run, open_run
from synthehr.run.manifest import Manifest
from synthehr.storage import sha256

OVERSAMPLING = 10  # whoever holds the weights can sample without end
_STEPS = [name for name in LEAK_STEPS if not name.startswith("anonymeter")]


@dataclass(frozen=True)
class PackResult:
    checks: list[Check]
    path: Path | None  # only on a PASS

    @property
    def verdict(self) -> Verdict:
        return overall(self.checks)


def _check_packable(run: Run, manifest: Manifest) -> None:
    if not manifest.model or not manifest.sources.tokenizer:
        raise InputError(
            f"{run.path} has no generator of a shared tokenizer; make one with `synthehr train --tokenizer FILE`."
        )
    if manifest.sources.packs or manifest.sources.unaudited:
        raise InputError("This generator has learned from patients whom this site cannot audit, so it stays here.")
    if sha256(run.model / WEIGHTS) != manifest.model_id:
        raise InputError(f"The weights in {run.model} are not those that this run trained; train again.")


def _audit_generator(run: Run, policy: Policy, device: str) -> list[Check]:
    """Attack the weights and, if they hold up, a large sample."""
    manifest = run.manifest()
    occasion = AuditContext("pack", manifest.model_id, policy)
    real = run.cohort()
    on_weights = inconclusive_on_crash(
        "the weights", CheckGroup.MEMBERSHIP, partial(check_model_weights, run, real, policy)
    )
    if overall(on_weights) is not Verdict.PASS or manifest.model_id in manifest.barred:
        return run_audit(run, occasion, None, on_weights=on_weights)
    with TemporaryDirectory(prefix=".scratch-", dir=run.private) as scratch:
        sample = Path(scratch) / "sample"
        write_synthetic(run, sample, Request(patients=OVERSAMPLING * len(real.split(TRAIN)), device=device))
        evidence = evidence_for_run(run, open_cohort(sample), policy)
        further = check_files(evidence, open_cohort(run.real), manifest.options.allow_code)
        return run_audit(run, occasion, evidence, _STEPS, further, on_weights)


def pack_generator(
    out: str | Path,
    run: str | Path = DEFAULT_RUN,
    site: str | None = None,
    device: str = "auto",
    policy: GivenPolicy = None,
) -> PackResult:
    """Attack the weights by their losses, then search a sample ten times the cohort's size for copies and members."""
    out = require_vacant(out, folder=True)
    with open_run(run) as opened:
        manifest = opened.manifest()
        _check_packable(opened, manifest)
        if not (site := site or manifest.site):
            raise InputError("This run has sent no summary, so it has no name yet; pass --site.")
        site = validate_site_name(site)
        trained = load_checkpoint(opened.model, pick_device(device))
        rules = never_looser(policy_for(manifest, policy))
        if trained.tokenizer.min_people < rules.min_people:
            raise InputError(
                f"A pack holds the model's bins and rules, which rest on fewer than the policy's {rules.min_people} "
                "people; give that --policy to `synthehr train --retrain`."
            )
        checks = _audit_generator(opened, rules, device)
        if overall(checks) is not Verdict.PASS:
            return PackResult(checks, None)
        opened.record(packed=manifest.packed | {manifest.model_id: site})
        own = Contribution(site, manifest.model_id, trained.patients, Verdict.PASS, [c.as_json() for c in checks])
        write_pack(out, trained, PackLabel(site, str(manifest.sources.tokenizer), [own], {}))
    return PackResult(checks, out)

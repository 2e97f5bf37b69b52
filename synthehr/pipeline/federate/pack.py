"""`federate pack`: a site audits its generator, and packs it for the coordinator only on a PASS."""

from dataclasses import dataclass
from pathlib import Path

from synthehr.audit.policy import GivenPolicy, never_looser, policy_for
from synthehr.audit.verdict import Check, Verdict, overall
from synthehr.conventions import DEFAULT_RUN
from synthehr.errors import InputError
from synthehr.federate.synthesis.pack_audit import audit_generator, require_packable
from synthehr.generate.checkpoint import load_checkpoint
from synthehr.generate.pack import Contribution, PackLabel, write_pack
from synthehr.messages import require_vacant, validate_site_name
from synthehr.model.device import pick_device
from synthehr.run.folder import open_run


@dataclass(frozen=True)
class PackResult:
    checks: list[Check]
    path: Path | None  # of the pack; None unless the verdict is PASS

    @property
    def verdict(self) -> Verdict:
        return overall(self.checks)


def pack_generator(
    out: str | Path,
    run: str | Path = DEFAULT_RUN,
    site: str | None = None,
    device: str = "auto",
    policy: GivenPolicy = None,
) -> PackResult:
    """Audit the run's generator, and write it to `out` as a pack if it passes.

    The audit attacks the weights by their losses, then searches a sample ten times the cohort's size for copies and
    members. `site` is needed only if the run has sent no summary.
    """
    out = require_vacant(out, folder=True)
    with open_run(run) as opened:
        manifest = opened.manifest()
        require_packable(opened, manifest)
        site = site or manifest.site
        if not site:
            raise InputError("This run has sent no summary, so it has no name yet; pass --site.")
        site = validate_site_name(site)
        checkpoint = load_checkpoint(opened.model, pick_device(device))
        audit_policy = never_looser(policy_for(manifest, policy))
        if checkpoint.tokenizer.min_people < audit_policy.min_people:
            raise InputError(
                "A pack holds the model's bins and rules, which rest on fewer than the policy's "
                f"{audit_policy.min_people} people; give that --policy to `synthehr train --retrain`."
            )

        checks = audit_generator(opened, audit_policy, device)
        if overall(checks) is not Verdict.PASS:
            return PackResult(checks, None)

        opened.record(packed=manifest.packed | {manifest.model_id: site})
        checks_json = [check.as_json() for check in checks]
        contribution = Contribution(site, manifest.model_id, checkpoint.patients, Verdict.PASS, checks_json)
        write_pack(out, checkpoint, PackLabel(site, str(manifest.sources.tokenizer), [contribution], {}))
    return PackResult(checks, out)

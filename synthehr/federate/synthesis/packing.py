"""Audit a site's generator, and pack it only on a PASS."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from synthehr.audit.attempts import check_bar, record_attempt
from synthehr.audit.evidence import Evidence
from synthehr.audit.examine import guarded
from synthehr.audit.policy import load_policy
from synthehr.audit.verdict import Check, Group, Verdict, overall
from synthehr.audit.weights import check_model
from synthehr.cohort.profile import Profile
from synthehr.cohort.read import TRAIN, open_cohort
from synthehr.errors import InputError
from synthehr.federate.synthesis.clearing import check_leaks
from synthehr.generate.job import write_synthetic
from synthehr.generate.pack import Contribution, Label, write_pack
from synthehr.generate.settings import Request
from synthehr.generate.trained import WEIGHTS, load_trained
from synthehr.messages import site_name, vacant
from synthehr.model.device import pick_device
from synthehr.run import DEFAULT_RUN, Run, open_run
from synthehr.storage import sha256

OVERSAMPLING = 10  # whoever holds the weights can sample without end


@dataclass(frozen=True)
class Packed:
    checks: list[Check]
    path: Path | None  # only on a PASS

    @property
    def verdict(self) -> Verdict:
        return overall(self.checks)


def _check_packable(run: Run, manifest: dict[str, Any]) -> None:
    sources = manifest.get("sources", {})
    if "model" not in manifest or not sources.get("tokenizer"):
        raise InputError(
            f"{run.path} has no generator of a shared tokenizer; make one with `synthehr train --tokenizer FILE`."
        )
    if sources["packs"] or sources["unaudited"]:
        raise InputError("This generator has learned from patients whom this site cannot audit, so it stays here.")


def _check_sample(run: Run, device: str) -> list[Check]:
    manifest, real = run.manifest(), open_cohort(run.real)
    with TemporaryDirectory(prefix=".scratch-", dir=run.private) as scratch:
        sample = Path(scratch) / "sample"
        write_synthetic(run, sample, Request(patients=OVERSAMPLING * len(real.split(TRAIN)), device=device))
        evidence = Evidence(real, open_cohort(sample), Profile(**manifest["profile"]), scratch=Path(scratch))
        return check_leaks(evidence, skip={"anonymeter", "anonymeter's controls"})


def pack_generator(
    out: str | Path, run: str | Path = DEFAULT_RUN, site: str | None = None, device: str = "auto"
) -> Packed:
    """Attack the weights by their losses, then search a sample ten times the cohort's size for copies and members."""
    out = vacant(out, folder=True)
    with open_run(run) as opened:
        manifest = opened.manifest()
        _check_packable(opened, manifest)
        if not (site := site or manifest.get("site")):
            raise InputError("This run has sent no summary, so it has no name yet; pass --site.")
        site, model, trained = site_name(site), manifest["model"]["id"], load_trained(opened.model, pick_device(device))
        if sha256(opened.model / WEIGHTS) != model:
            raise InputError(f"The weights in {opened.model} are not those that this run trained; train again.")
        attack = partial(check_model, opened, open_cohort(opened.real), load_policy())
        checks = [check_bar(manifest["attempts"], model), *guarded("the weights", Group.MEMBERSHIP, attack)]
        # Weights that show their members may still write safe cohorts, so only the sample can bar the model.
        on_sample = _check_sample(opened, device) if overall(checks) is Verdict.PASS else []
        checks += on_sample
        record_attempt(opened, model, overall(checks), on_sample)
        if overall(checks) is not Verdict.PASS:
            return Packed(checks, None)
        opened.record(packed=manifest.get("packed", {}) | {model: site})
        own = Contribution(site, model, trained.patients, Verdict.PASS, [check.as_json() for check in checks])
        write_pack(out, trained, Label(site, manifest["sources"]["tokenizer"], [own], {}))
    return Packed(checks, out)

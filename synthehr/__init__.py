"""Audited synthetic patient cohorts from MEDS records.

Each name is imported on first use, so that the command line starts at once and an audit never loads torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# The threads of torch and scikit-learn spin for milliseconds while they wait for each other. If another program takes
# one core, that makes small steps a hundred times slower. This is read when they load.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

_HOMES = {
    "AuditReport": "audit.result.AuditReport",
    "Check": "audit.verdict.Check",
    "Cohort": "cohort.read.Cohort",
    "Federation": "federate.outcome.plan.Federation",
    "FidelityReport": "fidelity.result.FidelityReport",
    "ImportSummary": "cohort.importer.job.ImportSummary",
    "InputError": "errors.InputError",
    "Policy": "audit.policy.Policy",
    "Request": "generate.settings.Request",
    "Sampled": "generate.job.Sampled",
    "Training": "generate.settings.Training",
    "Verdict": "audit.verdict.Verdict",
    "Verification": "audit.release.Verification",
    "accept_clearances": "federate.synthesis.clearance.accept_clearances",
    "audit_cohort": "audit.job.audit",
    "clear_cohort": "federate.synthesis.clearing.clear_cohort",
    "coordinate_outcomes": "federate.outcome.coordinate.coordinate_outcomes",
    "distil": "federate.synthesis.distil.distil",
    "embed_codes": "predict.query.job.embed_codes",
    "embed_patients": "predict.query.job.embed_patients",
    "explain": "predict.explain.explain",
    "generate_cohort": "generate.job.generate",
    "import_tables": "cohort.importer.job.import_tables",
    "join_outcomes": "federate.outcome.join.join_outcomes",
    "make_site_key": "federate.outcome.keys.make_site_key",
    "merge_summaries": "federate.synthesis.summary.merge_summaries",
    "open_cohort": "cohort.read.open_cohort",
    "outcome_task": "federate.outcome.sources.outcome_task",
    "pack_generator": "federate.synthesis.packing.pack_generator",
    "predict_outcomes": "predict.job.predict",
    "query": "predict.query.job.query",
    "score_fidelity": "fidelity.job.fidelity",
    "score_outcomes": "federate.outcome.score.score_outcomes",
    "show_progress": "cli.console.show_progress",
    "simulate_outcomes": "federate.outcome.simulate.simulate_outcomes",
    "study": "federate.synthesis.study.study",
    "summarise_site": "federate.synthesis.summary.summarise_site",
    "sweep_temperatures": "sweep.sweep",
    "train_generator": "generate.job.train",
    "verify_release": "audit.release.verify",
    "what_if": "predict.influence.what_if",
    "write_hospital": "cohort.hospital.write_hospital",
}

if TYPE_CHECKING:
    from synthehr.audit.job import audit as audit_cohort
    from synthehr.audit.policy import Policy
    from synthehr.audit.release import Verification
    from synthehr.audit.release import verify as verify_release
    from synthehr.audit.result import AuditReport
    from synthehr.audit.verdict import Check, Verdict
    from synthehr.cli.console import show_progress
    from synthehr.cohort.hospital import write_hospital
    from synthehr.cohort.importer.job import ImportSummary, import_tables
    from synthehr.cohort.read import Cohort, open_cohort
    from synthehr.errors import InputError
    from synthehr.federate.outcome.coordinate import coordinate_outcomes
    from synthehr.federate.outcome.join import join_outcomes
    from synthehr.federate.outcome.keys import make_site_key
    from synthehr.federate.outcome.plan import Federation
    from synthehr.federate.outcome.score import score_outcomes
    from synthehr.federate.outcome.simulate import simulate_outcomes
    from synthehr.federate.outcome.sources import outcome_task
    from synthehr.federate.synthesis.clearance import accept_clearances
    from synthehr.federate.synthesis.clearing import clear_cohort
    from synthehr.federate.synthesis.distil import distil
    from synthehr.federate.synthesis.packing import pack_generator
    from synthehr.federate.synthesis.study import study
    from synthehr.federate.synthesis.summary import merge_summaries, summarise_site
    from synthehr.fidelity.job import fidelity as score_fidelity
    from synthehr.fidelity.result import FidelityReport
    from synthehr.generate.job import Sampled
    from synthehr.generate.job import generate as generate_cohort
    from synthehr.generate.job import train as train_generator
    from synthehr.generate.settings import Request, Training
    from synthehr.predict.explain import explain
    from synthehr.predict.influence import what_if
    from synthehr.predict.job import predict as predict_outcomes
    from synthehr.predict.query.job import embed_codes, embed_patients, query
    from synthehr.sweep import sweep as sweep_temperatures
else:
    __all__ = [*_HOMES]

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, _, attribute = _HOMES[name].rpartition(".")
        return getattr(import_module(f"{__name__}.{module}"), attribute)

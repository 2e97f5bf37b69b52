"""`federate coordinate`: invite real sites, and train an outcome model with them. No patient's record is read."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from synthehr.errors import InputError
from synthehr.federate.outcome.coordinator import Coordinator, load_global_model, save_global_model
from synthehr.federate.outcome.dp import epsilon_after_rounds
from synthehr.federate.outcome.initialise import plan_from_files
from synthehr.federate.outcome.invitation import ensure_invitation, load_invitation
from synthehr.federate.outcome.plan import FORMAT_VERSION, Federation, save_classifier
from synthehr.federate.outcome.state import locked_private_folder
from synthehr.federate.outcome.transport.address import open_listener
from synthehr.federate.outcome.transport.keys import load_distinct_public_keys
from synthehr.federate.outcome.transport.superlink import run_superlink
from synthehr.predict.task import Task
from synthehr.storage import read_versioned, write_json

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1:9092"
MAX_TIMEOUT = 36_000  # seconds; Flower's messages expire after 12 hours
_RECONNECT_SECONDS = 10  # enough after a restart, since a site that outlived its coordinator dials again every second
_MODEL_FOLDER = "private/outcome-model"


def coordinate_outcomes(
    task: Task,
    site_keys: Sequence[str | Path],
    out: str | Path,
    federation: Federation | None = None,
    *,
    tokenizer: str | Path | None = None,
    pretrained: str | Path | None = None,
    listen: str = LOOPBACK,
    address: str | None = None,
    timeout: float = 600,
    wait: float = 3600,
) -> dict[str, Any]:
    """Invite the sites that hold these keys, train with them, and return the report. The same call resumes a run.

    A site has `timeout` seconds to answer a request, and `wait` seconds to connect.
    """
    federation = federation or Federation()
    out = Path(out)
    federation.validate_site_count(len(site_keys))
    if not (0 < timeout <= MAX_TIMEOUT and wait >= 0):
        raise InputError(f"--timeout must be above 0 and at most {MAX_TIMEOUT:,} seconds, and --wait at least 0.")
    keys = load_distinct_public_keys(site_keys)
    plan, initial_weights = plan_from_files(tokenizer, pretrained, task, federation, len(keys), sent_to_sites=True)

    with locked_private_folder(out) as private:
        invitation_file = out / "invitation.json"
        report_file = out / "outcome.json"
        progress_file = private / "progress.safetensors"
        tls_file = private / "tls.pem"
        if invitation_file.exists() and load_invitation(invitation_file).plan.digest != plan.digest:
            raise InputError(f"{out} holds a study with other options; repeat those to resume it, or pass a new --out.")
        if report_file.exists():
            return read_versioned(report_file, FORMAT_VERSION)
        model, earlier_bytes = load_global_model(progress_file, initial_weights)

        listener, address = open_listener(listen, address)
        with listener:
            ensure_invitation(invitation_file, tls_file, plan, address)
            with run_superlink(listener, tls_file, keys) as grid:
                log.info("Waiting at %s for %d sites.", address, plan.sites)
                coordinator = Coordinator(grid, plan, grid.site_names, timeout, wait)
                is_resuming = model.round >= 0
                coordinator.await_sites(grace=_RECONNECT_SECONDS if is_resuming else wait)
                rounds = coordinator.run_rounds(model)
                for model in rounds:
                    save_global_model(progress_file, model, earlier_bytes + grid.bytes_sent)
                    log.info("Round %d of %d is done.", model.round, federation.rounds)
                save_classifier(out / _MODEL_FOLDER, plan, model.weights)
                scores_by_node = coordinator.send_final_model(model.weights)
                bytes_sent = earlier_bytes + grid.bytes_sent

        scores = {grid.site_names[node]: site_scores for node, site_scores in scores_by_node.items()}
        report = {
            "format_version": FORMAT_VERSION,
            "task": task.name,
            "settings": federation.model_dump(),
            "rounds": model.round,
            "megabytes": round(bytes_sent / 1e6, 2),
            "epsilon": epsilon_after_rounds(federation, model.round),
            "sites": {name: scores.get(name) for name in keys},  # null for a site that did not get the final model
            "model": _MODEL_FOLDER,
        }
        write_json(report_file, report)
    return report

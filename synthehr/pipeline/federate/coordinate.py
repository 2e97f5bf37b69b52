"""The coordinator's side of a deployment. It never reads a patient's record."""

import ipaddress
import logging
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from synthehr.errors import InputError
from synthehr.federate.outcome.client import EVALUATE, as_arrays, load_state, save_state
from synthehr.federate.outcome.coordinator import Coordinator, GlobalModel
from synthehr.federate.outcome.initialise import given_start
from synthehr.federate.outcome.invitation import Invitation, host_and_port, load_invitation
from synthehr.federate.outcome.local_training import epsilon_after
from synthehr.federate.outcome.plan import FORMAT_VERSION, FederatedPlan, Federation, save_classifier
from synthehr.federate.outcome.transport.flower import RecordDict
from synthehr.federate.outcome.transport.keys import held, make_certificate, public_key
from synthehr.federate.outcome.transport.superlink import superlink
from synthehr.predict.task import Task
from synthehr.storage import read_versioned, write_json

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1:9092"
INVITATION, REPORT = "invitation.json", "outcome.json"
_RECONNECT_SECONDS = 10  # a site that outlived its coordinator dials again every second
MAX_TIMEOUT = 36_000  # Flower's messages expire after 12 hours


def _invite(out: Path, tls_file: Path, plan: FederatedPlan, address: str) -> None:
    """Write the invitation, or keep the one that sites already hold."""
    earlier = load_invitation(out / INVITATION) if (out / INVITATION).exists() else None
    if not (earlier and earlier.address == address and tls_file.exists()):
        certificate = make_certificate(tls_file, host_and_port(address)[0])
        Invitation(earlier.study if earlier else secrets.token_hex(6), address, certificate, plan).save(
            out / INVITATION
        )
        log.info("Send %s to every site.", out / INVITATION)


def _listen(listen: str, address: str | None) -> tuple[socket.socket, str]:
    """Open the port, and return it with the address that sites are to dial."""
    host, port = host_and_port(listen)
    if address:
        host_and_port(address)
    with suppress(ValueError):  # a name, not a number
        if not address and ipaddress.ip_address(host).is_unspecified:
            raise InputError(f"With --listen {listen}, say with --address HOST:PORT where the sites find this machine.")
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return listener, address or f"{listen.rpartition(':')[0]}:{listener.getsockname()[1]}"


def _figures(content: RecordDict) -> dict[str, Any]:
    return {name: x for name, x in content.metric_records["metrics"].items() if isinstance(x, float) and np.isfinite(x)}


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
    """Invite the sites that hold these keys, train with them, and return the report. The same call resumes a run."""
    federation, out = federation or Federation(), Path(out)
    federation.quorum(len(site_keys))
    if not (0 < timeout <= MAX_TIMEOUT and wait >= 0):
        raise InputError(f"--timeout must be above 0 and at most {MAX_TIMEOUT:,} seconds, and --wait at least 0.")
    keys = {str(path): public_key(Path(path)) for path in site_keys}
    if len({key.public_numbers() for key in keys.values()}) < len(site_keys):
        raise InputError("Two of the --site-key files hold the same key; every site needs its own.")
    plan, start = given_start(tokenizer, pretrained, task, federation, len(keys), leaves=True)

    with held(out) as private:
        if (out / INVITATION).exists() and load_invitation(out / INVITATION).plan.digest != plan.digest:
            raise InputError(f"{out} holds a study with other options; repeat those to resume it, or pass a new --out.")
        if (out / REPORT).exists():
            return read_versioned(out / REPORT, FORMAT_VERSION)
        progress, earlier_bytes, checkpoint = GlobalModel(start), 0, private / "progress.safetensors"
        if checkpoint.exists():
            weights, state = load_state(checkpoint)
            progress, earlier_bytes = GlobalModel(weights, state["round"], state["examples"]), state["bytes"]
            log.info("Resuming after round %d.", progress.round)
        listener, address = _listen(listen, address)
        with listener:
            _invite(out, private / "tls.pem", plan, address)
            with superlink(listener, private / "tls.pem", keys) as grid:
                log.info("Waiting at %s for %d sites.", address, plan.sites)
                coordinator = Coordinator(grid, plan, grid.names, timeout, wait)
                coordinator.await_sites(wait if progress.round < 0 else _RECONNECT_SECONDS)
                for progress in coordinator.rounds(progress):  # noqa: B020
                    numbers = {"round": progress.round, "examples": progress.examples}
                    save_state(checkpoint, progress.weights, **numbers, bytes=earlier_bytes + grid.bytes_sent)
                    log.info("Round %d of %d is done.", progress.round, federation.rounds)
                save_classifier(private / "outcome-model", plan, progress.weights)
                final = {site: {"arrays": as_arrays(progress.weights)} for site in grid.get_node_ids()}
                answers = coordinator.ask(EVALUATE, final, lambda _, content: "metrics" in content.metric_records, 0)
                sent = earlier_bytes + grid.bytes_sent
        figures = {grid.names[site]: _figures(reply.content) for site, reply in answers.items()}
        report = {
            "format_version": FORMAT_VERSION,
            "task": task.name,
            "settings": federation.model_dump(),
            "rounds": progress.round,
            "megabytes": round(sent / 1e6, 2),
            "epsilon": epsilon_after(federation, progress.round),
            "sites": {name: figures.get(name) for name in keys},  # null for a site that did not get the final model
            "model": "private/outcome-model",
        }
        write_json(out / REPORT, report)
    return report

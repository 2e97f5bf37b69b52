"""Flower, made quiet and kept offline. Import Flower through this module, or after it."""

import logging
import os

from synthehr.errors import InputError

# Flower reads these when it is imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
)
try:
    from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.common.constant import SUPERLINK_NODE_ID
    from flwr.serverapp import Grid, strategy
    from flwr.supercore.task_identity import TaskIdentity
except ImportError:
    raise InputError("Federated outcome models need the `federated` extra: pip install '.[federated]'.") from None

logging.getLogger("flwr").setLevel(logging.ERROR)

__all__ = [
    "Array",
    "ArrayRecord",
    "ClientApp",
    "ConfigRecord",
    "Context",
    "Error",
    "Grid",
    "Message",
    "MetricRecord",
    "RecordDict",
    "speak_as_coordinator",
    "strategy",
]


def speak_as_coordinator(run_id: int, task_id: int) -> None:
    """Flower stamps each new message with the identity of the process that makes it."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, task_id, SUPERLINK_NODE_ID

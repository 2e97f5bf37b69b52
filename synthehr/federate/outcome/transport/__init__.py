"""Carry messages between the sites and the coordinator. Nothing outside this package imports Flower.

The modules here reach into Flower's private interfaces, which is why its version is pinned. This file runs before any
of them, so it is where Flower is kept offline and quiet, and where a missing extra is reported.
"""

import logging
import os

from synthehr.errors import InputError

# Flower reads these when it is imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
)
try:
    import flwr.supercore.task_identity  # noqa: F401
except ImportError:
    raise InputError("Federated outcome models need the `federated` extra: pip install '.[federated]'.") from None

logging.getLogger("flwr").setLevel(logging.ERROR)  # after the import, which sets a level of its own

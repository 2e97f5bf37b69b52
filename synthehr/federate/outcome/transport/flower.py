"""The Flower types that the rest of synthehr uses, and the handling of messages that all the transports share."""

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid, strategy
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, no_object_id_recompute
from flwr.supercore.task_identity import TaskIdentity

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
    "call_client_app",
    "serialise_message",
    "set_coordinator_identity",
    "set_message_id",
    "strategy",
]


def set_coordinator_identity(run_id: int, task_id: int) -> None:
    """Mark this process as the coordinator. Flower stamps each new message with the identity of its process."""
    TaskIdentity.run_id = run_id
    TaskIdentity.task_id = task_id
    TaskIdentity.node_id = SUPERLINK_NODE_ID


def set_message_id(message: Message, message_id: str) -> None:
    """Set a message's id, for which Flower has no public setter."""
    message.metadata.__dict__["_message_id"] = message_id


def serialise_message(message: Message) -> dict[str, bytes]:
    """Give a message its id, and return its wire format: the bytes of each object within it, by object id.

    Flower sends a message as a tree of objects, each named by its hash. It calls serialising them "deflating".
    """
    with no_object_id_recompute():
        set_message_id(message, message.object_id)
        return {object_id: part.deflate() for object_id, part in get_all_nested_objects(message).items()}


def call_client_app(app: ClientApp, message: Message, run_id: int, node_id: int) -> Message:
    """Return the app's reply. Its context is empty, because a `SiteClient` keeps its own state."""
    return app(message, Context(run_id=run_id, node_id=node_id, node_config={}, state=RecordDict(), run_config={}))

"""A Flower Grid whose sites live in this process. It stands in for Flower's simulation, which needs Ray."""

from collections.abc import Iterable, Mapping
from typing import Any

from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run

from synthehr.federate.outcome.transport.flower import (
    ClientApp,
    Grid,
    Message,
    RecordDict,
    call_client_app,
    serialise_message,
    set_coordinator_identity,
    set_message_id,
)


class LocalGrid(Grid):
    """Delivers a message by calling the ClientApp with that node id. The public methods are those of Flower's Grid."""

    def __init__(self, apps: Mapping[int, ClientApp]) -> None:
        self.apps = apps
        self.bytes_sent = 0  # in both directions
        self._replies: dict[str, Message] = {}  # by the id of the request
        self._run = Run.create_empty(run_id=1)
        set_coordinator_identity(run_id=1, task_id=1)

    def _transmit(self, message: Message) -> Message:
        """Turn a message into Flower's wire format and back, and count the bytes that would have travelled."""
        objects = serialise_message(message)
        self.bytes_sent += sum(len(content) for content in objects.values())
        received: Any = inflate_object_from_contents(message.metadata.message_id, objects)
        set_message_id(received, message.metadata.message_id)
        return received

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.apps)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Have each site answer at once, keep the replies for `pull_messages`, and return the requests' ids."""
        requests = [self._transmit(message) for message in messages]
        for request in requests:
            site = request.metadata.dst_node_id
            reply = call_client_app(self.apps[site], request, self._run.run_id, site)
            self._replies[request.metadata.message_id] = self._transmit(reply)
        return [request.metadata.message_id for request in requests]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(message_id) for message_id in message_ids]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

"""A Flower Grid whose sites live in this process. It stands in for Flower's simulation, which needs Ray."""

from collections.abc import Iterable, Mapping
from typing import Any

from synthehr.federate.outcome.transport.flower import (
    ClientApp,
    Context,
    Grid,
    Message,
    RecordDict,
    speak_as_coordinator,
)

# isort: split
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run


def deflated(message: Message) -> dict[str, bytes]:
    """Give a message its id, and return the objects that Flower sends for it."""
    with no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id
        return {name: part.deflate() for name, part in get_all_nested_objects(message).items()}


class LocalGrid(Grid):
    """Every message is turned into Flower's wire format and back, so `bytes_sent` counts what would travel."""

    def __init__(self, apps: Mapping[int, ClientApp]) -> None:
        self.apps, self.bytes_sent = apps, 0
        self._replies: dict[str, Message] = {}
        self._run = Run.create_empty(run_id=1)
        speak_as_coordinator(run_id=1, task_id=1)

    def _carried(self, message: Message) -> Message:
        objects = deflated(message)
        self.bytes_sent += sum(map(len, objects.values()))
        arrived: Any = inflate_object_from_contents(message.metadata.message_id, objects)
        arrived.metadata.__dict__["_message_id"] = message.metadata.message_id
        return arrived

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
        sent = list(map(self._carried, messages))
        for message in sent:
            site = message.metadata.dst_node_id
            reply = self.apps[site](message, Context(self._run.run_id, site, {}, RecordDict(), {}))
            self._replies[message.metadata.message_id] = self._carried(reply)
        return [message.metadata.message_id for message in sent]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(name) for name in message_ids]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

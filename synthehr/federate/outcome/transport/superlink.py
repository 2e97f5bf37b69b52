"""Flower's SuperLink, run inside the coordinator's process, over TLS and for registered sites only.

A stock SuperLink serves its Control API, which has no authentication, on the port that sites must reach: anyone there
could register a key or submit code. So only the Fleet API is served, and the rounds use the SuperLink's state directly.
"""

import logging
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

from synthehr.federate.outcome.transport.flower import Message, speak_as_coordinator
from synthehr.federate.outcome.transport.local_grid import deflated

# isort: split
import uvicorn
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app.message import remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectUnavailableError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.object_store import NoObjectInStoreError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.grid.inmemory_grid import InMemoryGrid
from flwr.superlink.main import create_app
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

POLL_SECONDS = 0.05


class LinkGrid(InMemoryGrid):
    """The SuperLink's queue of messages, with their content in the object store that SuperNodes read and write."""

    def __init__(self, states: LinkStateFactory, keys: Mapping[str, ec.EllipticCurvePublicKey]) -> None:
        super().__init__(states, POLL_SECONDS)
        self.names = {
            self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key_to_bytes(key), 0): name
            for name, key in keys.items()
        }
        self.run_id = self.state.create_run("", "", "", {}, NOOP_FEDERATION_ID, None, None, TaskType.SERVER_APP)
        self.set_run(self.state.get_run_info(run_ids=[self.run_id])[0])
        task: Any = self.run.primary_task_id
        self.state.claim_task(task)
        self.state.activate_task(task)
        self.heartbeat = HeartbeatSender(lambda: self.state.acknowledge_task_heartbeat(task))
        speak_as_coordinator(self.run_id, task)
        self._deadline = 0.0

    @property
    def bytes_sent(self) -> int:
        run = self.state.get_run_info(run_ids=[self.run_id])[0]
        return run.bytes_sent + run.bytes_recv

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = []
        for message in messages:
            objects, session = deflated(message), self.state.start_session(self.run_id)
            envelope, tree = remove_content_from_message(message), get_object_tree(message)
            stored, missing = self.state.store_message_and_object_tree(envelope, tree, session)
            for name in missing:
                self.state.store_object(self.run_id, session, name, objects[name])
            pushed += [message.metadata.message_id] * stored
        return pushed

    def _object(self, name: str) -> bytes:
        if content := self.state.get_object(self.run_id, name):
            return content
        raise ObjectUnavailableError(name)

    def _opened(self, envelope: Message) -> Message:
        """Wait for a reply's content. If the site died while sending it, the reply stays empty."""
        store, patience = self.state.object_store, max(self._deadline - time.monotonic(), 1)
        try:
            tree = store.get_object_tree(envelope.metadata.message_id)
            reply = pull_and_inflate_object_from_tree(
                tree, self._object, store.delete, return_type=Message, max_time=patience, initial_backoff=POLL_SECONDS
            )
        except (NoObjectInStoreError, ObjectPullError, ValueError, TypeError):
            return envelope
        # The SuperLink has checked who sent the envelope, but not what the content claims.
        return reply if reply.metadata.src_node_id == envelope.metadata.src_node_id else envelope

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._opened(envelope) for envelope in super().pull_messages(message_ids)]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        self._deadline, messages = time.monotonic() + (timeout or 0), list(messages)
        replies = list(super().send_and_receive(messages, timeout=timeout))
        self.state.delete_messages({message.metadata.message_id for message in messages})  # too late to be of use
        return replies


def _fleet_only(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if scope["path"].startswith("/v1/fleet/") else Response(status_code=404))(scope, receive, send)

    return guarded


@contextmanager
def superlink(
    listener: socket.socket, tls_file: Path, keys: Mapping[str, ec.EllipticCurvePublicKey]
) -> Iterator[LinkGrid]:
    """Serve the sites that hold these keys. `tls_file` has the certificate and its key."""
    app = create_app()
    app.state.enable_supernode_auth = True
    grid = LinkGrid(app.state.linkstate_factory, keys)
    config = uvicorn.Config(
        _fleet_only(app),
        ssl_certfile=tls_file,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=logging.CRITICAL,
        timeout_graceful_shutdown=2,
    )
    config.load()  # here, so that a damaged TLS file stops the command and not just the thread
    server = uvicorn.Server(config)
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    with ExitStack() as running:
        thread.start()
        running.callback(thread.join)
        running.callback(setattr, server, "should_exit", True)
        grid.heartbeat.start()
        running.callback(grid.heartbeat.stop)
        yield grid

"""Flower's server, the SuperLink, run inside the coordinator's process, over TLS and for registered sites only.

A stock SuperLink serves its Control API, which has no authentication, on the port that sites must reach: anyone there
could register a key or submit code. So only the Fleet API, which sites use, is served, and the rounds use the
SuperLink's state directly.
"""

import logging
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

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

from synthehr.federate.outcome.transport.flower import Message, serialise_message, set_coordinator_identity

_POLL_SECONDS = 0.05


class SuperLinkGrid(InMemoryGrid):
    """The Grid through which the coordinator reaches real sites.

    A message's envelope goes in the SuperLink's queue, and its content in the object store that sites read and write.
    """

    def __init__(self, states: LinkStateFactory, site_keys: Mapping[str, ec.EllipticCurvePublicKey]) -> None:
        """Register each site's key, and start the Flower run and task that every message must belong to."""
        super().__init__(states, _POLL_SECONDS)
        self.site_names: dict[int, str] = {}  # by node id
        for name, key in site_keys.items():
            node_id = self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key_to_bytes(key), 0)
            self.site_names[node_id] = name
        # The empty arguments would describe an app for the sites to fetch, and there is none.
        self.run_id = self.state.create_run("", "", "", {}, NOOP_FEDERATION_ID, None, None, TaskType.SERVER_APP)
        self.set_run(self.state.get_run_info(run_ids=[self.run_id])[0])
        task_id: Any = self.run.primary_task_id
        self.state.claim_task(task_id)
        self.state.activate_task(task_id)
        self.heartbeat = HeartbeatSender(lambda: self.state.acknowledge_task_heartbeat(task_id))
        set_coordinator_identity(self.run_id, task_id)
        self._deadline = 0.0  # for the replies now awaited, by time.monotonic()

    @property
    def bytes_sent(self) -> int:
        """The traffic so far, in both directions."""
        run = self.state.get_run_info(run_ids=[self.run_id])[0]
        return run.bytes_sent + run.bytes_recv

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue messages for the sites to fetch, and return the ids of those that the SuperLink accepted."""
        accepted_ids = []
        for message in messages:
            objects = serialise_message(message)
            session = self.state.start_session(self.run_id)
            envelope = remove_content_from_message(message)
            accepted, missing = self.state.store_message_and_object_tree(envelope, get_object_tree(message), session)
            for object_id in missing:
                self.state.store_object(self.run_id, session, object_id, objects[object_id])
            if accepted:
                accepted_ids.append(message.metadata.message_id)
        return accepted_ids

    def _read_object(self, object_id: str) -> bytes:
        """Return a stored object, or raise the error on which Flower waits and tries again."""
        content = self.state.get_object(self.run_id, object_id)
        if not content:
            raise ObjectUnavailableError(object_id)
        return content

    def _fetch_content(self, envelope: Message) -> Message:
        """Wait for a reply's content, and return the whole reply.

        Return the empty envelope if the site died while sending, or if the content names another sender.
        """
        store = self.state.object_store
        seconds_left = max(self._deadline - time.monotonic(), 1)
        try:
            reply = pull_and_inflate_object_from_tree(
                store.get_object_tree(envelope.metadata.message_id),
                self._read_object,
                store.delete,
                return_type=Message,
                max_time=seconds_left,
                initial_backoff=_POLL_SECONDS,
            )
        except (NoObjectInStoreError, ObjectPullError, ValueError, TypeError):
            return envelope
        # The SuperLink has checked who sent the envelope, but not what the content claims.
        if reply.metadata.src_node_id != envelope.metadata.src_node_id:
            return envelope
        return reply

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._fetch_content(envelope) for envelope in super().pull_messages(message_ids)]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Return the replies that come within `timeout` seconds, and withdraw the requests that are left."""
        self._deadline = time.monotonic() + (timeout or 0)
        requests = list(messages)
        replies = list(super().send_and_receive(requests, timeout=timeout))
        self.state.delete_messages({request.metadata.message_id for request in requests})
        return replies


def _fleet_api_only(app: ASGIApp) -> ASGIApp:
    """Wrap the SuperLink's web app so that every path outside the Fleet API gives a 404."""

    async def restricted(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith("/v1/fleet/"):
            await app(scope, receive, send)
        else:
            await Response(status_code=404)(scope, receive, send)

    return restricted


@contextmanager
def _serve_in_thread(app: ASGIApp, listener: socket.socket, tls_file: Path) -> Iterator[None]:
    """Serve a web app over TLS for as long as the block runs."""
    config = uvicorn.Config(
        app,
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
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def run_superlink(
    listener: socket.socket, tls_file: Path, site_keys: Mapping[str, ec.EllipticCurvePublicKey]
) -> Iterator[SuperLinkGrid]:
    """Serve the sites that hold these keys, and yield the Grid to them. `tls_file` has the certificate and its key."""
    app = create_app()
    app.state.enable_supernode_auth = True
    grid = SuperLinkGrid(app.state.linkstate_factory, site_keys)
    with _serve_in_thread(_fleet_api_only(app), listener, tls_file):
        grid.heartbeat.start()
        try:
            yield grid
        finally:
            grid.heartbeat.stop()

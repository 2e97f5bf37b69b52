"""A site as a SuperNode: Flower's Fleet client, with its node authentication, answering through our ClientApp.

A stock SuperNode runs whatever code the coordinator sends it, which would void every promise made to the site. This
one never fetches code, and listens on no port.
"""

import logging
import ssl
import time
from contextlib import suppress
from threading import Event, Thread

from synthehr.errors import InputError
from synthehr.federate.outcome.client import EVALUATE
from synthehr.federate.outcome.transport.flower import ClientApp, Context, Message, RecordDict
from synthehr.federate.outcome.transport.local_grid import deflated

# isort: split
import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, pull_and_inflate_object_from_tree
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

log = logging.getLogger(__name__)

_BUSY_POLL, _IDLE_POLL = 0.05, 1.0  # seconds


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


class SuperNode:
    def __init__(self, address: str, certificate: str, key: ec.EllipticCurvePrivateKey, app: ClientApp) -> None:
        self.address, self.public_key, self.app = address, public_key_to_bytes(key.public_key()), app
        signers = RuntimeVersionHttpInterceptor("SuperNode"), NodeAuthHttpInterceptor(key, key.public_key())
        self.fleet = FleetHttpClient.from_server_address(address, False, certificate.encode(), signers)
        self.node: Node | None = None

    def _activate(self) -> Node:
        request = fleet_pb2.ActivateNodeRequest(public_key=self.public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        try:
            node = Node(node_id=self.fleet.ActivateNode(request).node_id)
        except httpx.HTTPStatusError:
            raise InputError(
                "The coordinator refused this site: its key is not registered, it was still connected 20 seconds "
                "ago, or its clock is wrong."
            ) from None
        log.info("Connected to the coordinator at %s.", self.address)
        return node

    def _beat(self, stop: Event) -> None:
        while not stop.wait(HEARTBEAT_MIN_INTERVAL / 2):
            beat = heartbeat_pb2.SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
            with suppress(httpx.HTTPError):  # `serve` notices a lost coordinator
                self.fleet.SendNodeHeartbeat(beat)

    def _answer_next(self, node: Node) -> str | None:
        """Answer one message, if there is any, and return its type."""
        waiting = self.fleet.PullMessages(fleet_pb2.PullMessagesRequest(node=node))
        if not waiting.messages_list:
            return None
        tree, run_id = waiting.message_object_trees[0], waiting.messages_list[0].metadata.run_id
        pull = calls.make_pull_object_fn_protobuf(self.fleet.PullObject, node, run_id)
        confirm = calls.make_confirm_message_received_fn_protobuf(self.fleet.ConfirmMessageReceived, node, run_id)
        message = pull_and_inflate_object_from_tree(tree, pull, confirm, return_type=Message, initial_backoff=0.05)
        message.metadata.__dict__["_message_id"] = tree.object_id

        reply = self.app(message, Context(run_id, node.node_id, {}, RecordDict(), {}))
        objects, envelope = deflated(reply), message_to_proto(remove_content_from_message(reply))
        pushed = self.fleet.PushMessages(
            fleet_pb2.PushMessagesRequest(
                node=node, messages_list=[envelope], message_object_trees=[get_object_tree(reply)]
            )
        )
        push = calls.make_push_object_fn_protobuf(self.fleet.PushObject, node, run_id, pushed.session_id)
        for name in pushed.objects_to_push:
            push(name, objects[name])
        return message.metadata.message_type

    def _answer_all(self, wait: float) -> None:
        reached, pause = time.monotonic(), _BUSY_POLL
        while True:
            try:
                self.node = self.node or self._activate()
                if (answered := self._answer_next(self.node)) == EVALUATE:
                    return
                reached, pause = time.monotonic(), _BUSY_POLL if answered else min(1.2 * pause, _IDLE_POLL)
            except (httpx.HTTPError, ObjectPullError) as error:
                if _is_untrusted(error):
                    raise InputError(
                        f"The server at {self.address} lacks the invitation's certificate; ask for a current one."
                    ) from None
                if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.UNAUTHORIZED:
                    self.node = None  # the coordinator has restarted, and numbered its sites anew
                if time.monotonic() - reached > wait:
                    raise InputError(
                        f"No coordinator has answered at {self.address} for {wait:g} s; run the same command again."
                    ) from None
                pause = _IDLE_POLL
            time.sleep(pause)

    def serve(self, wait: float) -> None:
        """Answer until the final model has come. Outlast a coordinator that is away for up to `wait` seconds."""
        stop = Event()
        heartbeat = Thread(target=self._beat, args=(stop,), daemon=True)
        with self.fleet:
            heartbeat.start()
            try:
                self._answer_all(wait)
            finally:
                stop.set()
                heartbeat.join()

"""A site's connection to the coordinator, as a Flower SuperNode: it polls for requests, and posts our app's replies.

It uses Flower's Fleet client and node authentication. A stock SuperNode runs whatever code the coordinator sends it,
which would void every promise made to the site. This one never fetches code, and listens on no port.
"""

import logging
import ssl
import time
from contextlib import suppress
from threading import Event, Thread

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, pull_and_inflate_object_from_tree
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from synthehr.errors import InputError
from synthehr.federate.outcome.protocol import EVALUATE
from synthehr.federate.outcome.transport.flower import (
    ClientApp,
    Message,
    call_client_app,
    serialise_message,
    set_message_id,
)

log = logging.getLogger(__name__)

# The pause between polls is shortest just after a request, as the next tends to follow soon, and then grows.
_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 1.0
_POLL_BACKOFF = 1.2


def _is_certificate_error(error: BaseException | None) -> bool:
    """Say whether a failed check of the server's certificate is anywhere in an exception's chain of causes."""
    while error:
        if isinstance(error, ssl.SSLCertVerificationError):
            return True
        error = error.__cause__ or error.__context__
    return False


def _is_unauthorised(error: Exception) -> bool:
    return isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.UNAUTHORIZED


class SuperNode:
    """Connects to the server at `address` if it has this `certificate`, signs with `key`, and answers through `app`."""

    def __init__(self, address: str, certificate: str, key: ec.EllipticCurvePrivateKey, app: ClientApp) -> None:
        self.address = address
        self.public_key = public_key_to_bytes(key.public_key())
        self.app = app
        interceptors = RuntimeVersionHttpInterceptor("SuperNode"), NodeAuthHttpInterceptor(key, key.public_key())
        insecure = False
        self.fleet = FleetHttpClient.from_server_address(address, insecure, certificate.encode(), interceptors)
        self.node: Node | None = None  # this site's identity at the coordinator, once it has logged in

    def serve(self, wait: float) -> None:
        """Answer until the final model has come. Outlast a coordinator that is away for up to `wait` seconds."""
        stop = Event()
        heartbeat = Thread(target=self._send_heartbeats, args=(stop,), daemon=True)
        with self.fleet:
            heartbeat.start()
            try:
                self._poll_until_final_model(wait)
            finally:
                stop.set()
                heartbeat.join()

    def _send_heartbeats(self, stop: Event) -> None:
        """Keep telling the coordinator that this site is alive, even while it trains, until `stop` is set."""
        while not stop.wait(HEARTBEAT_MIN_INTERVAL / 2):
            request = heartbeat_pb2.SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
            with suppress(httpx.HTTPError):  # the polling loop notices a lost coordinator
                self.fleet.SendNodeHeartbeat(request)

    def _poll_until_final_model(self, wait: float) -> None:
        last_contact = time.monotonic()
        pause = _MIN_POLL_SECONDS
        while True:
            try:
                self.node = self.node or self._log_in()
                answered_type = self._answer_next_request(self.node)
            except (httpx.HTTPError, ObjectPullError) as error:
                if _is_certificate_error(error):
                    raise InputError(
                        f"The server at {self.address} lacks the invitation's certificate; ask for a current one."
                    ) from None
                if _is_unauthorised(error):
                    self.node = None  # the coordinator has restarted, and numbered its sites anew
                if time.monotonic() - last_contact > wait:
                    raise InputError(
                        f"No coordinator has answered at {self.address} for {wait:g} s; run the same command again."
                    ) from None
                pause = _MAX_POLL_SECONDS
            else:
                if answered_type == EVALUATE:
                    return
                last_contact = time.monotonic()
                pause = _MIN_POLL_SECONDS if answered_type else min(_POLL_BACKOFF * pause, _MAX_POLL_SECONDS)
            time.sleep(pause)

    def _log_in(self) -> Node:
        """Present this site's key to the coordinator, and return the node id that it has for that key."""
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

    def _answer_next_request(self, node: Node) -> str | None:
        """Fetch one request and answer it. Return its message type, or None if no request was waiting."""
        waiting = self.fleet.PullMessages(fleet_pb2.PullMessagesRequest(node=node))
        if not waiting.messages_list:
            return None
        tree = waiting.message_object_trees[0]
        run_id = waiting.messages_list[0].metadata.run_id
        pull_object = make_pull_object_fn_protobuf(self.fleet.PullObject, node, run_id)
        confirm_receipt = make_confirm_message_received_fn_protobuf(self.fleet.ConfirmMessageReceived, node, run_id)
        request = pull_and_inflate_object_from_tree(
            tree, pull_object, confirm_receipt, return_type=Message, initial_backoff=_MIN_POLL_SECONDS
        )
        set_message_id(request, tree.object_id)
        self._send_reply(call_client_app(self.app, request, run_id, node.node_id), node, run_id)
        return request.metadata.message_type

    def _send_reply(self, reply: Message, node: Node, run_id: int) -> None:
        """Post a reply's envelope, and then each object of its content that the coordinator asks for."""
        objects = serialise_message(reply)
        envelope = message_to_proto(remove_content_from_message(reply))
        response = self.fleet.PushMessages(
            fleet_pb2.PushMessagesRequest(
                node=node, messages_list=[envelope], message_object_trees=[get_object_tree(reply)]
            )
        )
        push_object = make_push_object_fn_protobuf(self.fleet.PushObject, node, run_id, response.session_id)
        for object_id in response.objects_to_push:
            push_object(object_id, objects[object_id])

"""The coordinator's HOST:PORT address, and the socket on which it listens."""

import ipaddress
import re
import socket

from synthehr.errors import InputError

# Three groups: an IPv6 host in brackets, or else a name or an IPv4 host; then the port.
ADDRESS_PATTERN = r"(?:\[([0-9A-Fa-f:]+)\]|([A-Za-z0-9][A-Za-z0-9.-]*)):([0-9]{1,5})"
_MAX_PORT = 65535


def parse_address(address: str) -> tuple[str, int]:
    """Return the host, without any brackets, and the port."""
    match = re.fullmatch(ADDRESS_PATTERN, address)
    if not match or int(match[3]) > _MAX_PORT:
        raise InputError(f"`{address}` is no address; write HOST:PORT, with an IPv6 host in brackets.")
    ipv6_host, other_host, port = match.groups()
    return ipv6_host or other_host, int(port)


def _is_wildcard(host: str) -> bool:
    """Say whether a host stands for every interface, as 0.0.0.0 does. No site can dial such a host."""
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:  # a name, not a number
        return False


def open_listener(listen: str, public_address: str | None) -> tuple[socket.socket, str]:
    """Listen at `listen`, and return the socket with the address that the sites are to dial.

    That is `public_address` if there is one, and otherwise the socket's own.
    """
    host, port = parse_address(listen)
    if public_address:
        parse_address(public_address)  # refuse a bad one before the port is opened
    elif _is_wildcard(host):
        raise InputError(f"With --listen {listen}, say with --address HOST:PORT where the sites find this machine.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    host_as_written = listen.rpartition(":")[0]
    bound_port = listener.getsockname()[1]  # for port 0, the system chooses one
    return listener, public_address or f"{host_as_written}:{bound_port}"

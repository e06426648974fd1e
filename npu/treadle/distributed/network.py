"""Where a rank is, and by which address the others reach it."""

import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from treadle_common.errors import TreadleError
from treadle_common.schedulers import LOOPBACK

_FAMILIES = (socket.AF_INET, socket.AF_INET6)
_CONNECT_SECONDS = 60


def machine() -> str:
    """Equal for the processes of one running kernel and one network namespace, whatever their hosts are called."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")


def route_to(host: str) -> tuple[str, str]:
    """The address from which this machine reaches that host, and the host's own. Nothing is sent."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0], probe.getpeername()[0]
    raise OSError(f"there is no route to {host}")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (each.address for each in own)), None)


def own_address(is_local: bool) -> str:
    """Where gloo listens, and so where the other ranks can reach this one."""
    if is_local:
        return LOOPBACK
    own = psutil.net_if_addrs().get(os.getenv("GLOO_SOCKET_IFNAME", "").partition(",")[0], ())
    return next((each.address for each in own if each.family in _FAMILIES), socket.gethostname())


def connect_to_first(rank: int, size: int, host: str, announce: Callable[[Any], Any]) -> dict[int, socket.socket]:
    """Rank 0 listens at `host` until it has a connection from each other rank. Returns this rank's, by rank."""
    try:
        if rank:
            address, token = announce(None)
            connection = socket.create_connection(address, _CONNECT_SECONDS)
            connection.sendall(token.encode() + rank.to_bytes(4))
            return {0: connection}
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family, backlog=size) as listener:
            listener.settimeout(_CONNECT_SECONDS)
            _, token = announce([listener.getsockname()[:2], secrets.token_hex()])
            return _accept(listener, size - 1, token.encode())
    except OSError as error:
        raise TreadleError(
            f"the ranks cannot connect to rank 0 ({error}); GLOO_SOCKET_IFNAME chooses another network interface"
        ) from error


def _accept(listener: socket.socket, count: int, token: bytes) -> dict[int, socket.socket]:
    connections: dict[int, socket.socket] = {}
    while len(connections) < count:
        connection, _ = listener.accept()
        connection.settimeout(_CONNECT_SECONDS)
        if (greeting := connection.recv(len(token) + 4, socket.MSG_WAITALL))[:-4] == token:
            connections[int.from_bytes(greeting[-4:])] = connection
        else:
            connection.close()
    return connections

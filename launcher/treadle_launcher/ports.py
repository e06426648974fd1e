"""Reserving the port on which a job meets.

Seconds pass between the choice of a port and the moment when rank 0, having imported torch, listens on it. The port
cannot be held meanwhile, because the script may bind it in any way it likes. So launchers keep out of each other's way
with a lock for each port, and choose below the range from which the kernel hands ports to everybody else.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from treadle_common.errors import TreadleError, UserError

# Above the ports derived from scheduler jobs, and below Fabric's and torchrun's defaults.
_CANDIDATES = range(25000, 29400)


@contextlib.contextmanager
def reserved(port: int) -> Iterator[int]:
    """Yields `port`, or a free one for 0. No other launcher takes it until the block ends."""
    start = os.getpid() % len(_CANDIDATES)
    for candidate in [port] if port else [*_CANDIDATES[start:], *_CANDIDATES[:start]]:
        with socket.socket(socket.AF_UNIX) as lock:
            try:
                # An abstract address has a port's scope, the network namespace, and vanishes with its process.
                lock.bind(f"\0treadle-port-{candidate}")
                _probe(candidate)
            except OSError as error:
                if not port:
                    continue
                problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
                raise UserError(f"port {port} {problem}; choose another with --main-port or --master-port") from error
            yield candidate
            return
    raise TreadleError(f"no port from {_CANDIDATES[0]} to {_CANDIDATES[-1]} is free; name one with --main-port")


def _probe(port: int) -> None:
    """Binds as torch's store will: on every address, and over connections that an earlier job left in TIME_WAIT."""
    both = socket.has_dualstack_ipv6()
    socket.create_server(("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both).close()

"""Rendezvous ports that no other stage on the node has."""

import random
import socket
from contextlib import suppress

from farm.util.errors import Lost

# These lie above Ray's worker ports, and below torch's default and the kernel's ephemeral ports.
_PORTS = range(20_000, 29_400, 2)


def reserve_port() -> tuple[int, socket.socket]:
    """Reserves a port, and the one above it, against other stages until the returned socket is closed."""
    for port in random.SystemRandom().sample(_PORTS, 64):
        # An abstract socket name works as a lock that the kernel releases when its holder dies.
        lock = socket.socket(socket.AF_UNIX)
        with suppress(OSError), socket.socket() as trial:
            lock.bind(f"\0regression-farm-port-{port}")
            trial.bind(("", port))
            return port, lock
        lock.close()
    raise Lost(f"no free port between {_PORTS[0]} and {_PORTS[-1]}")

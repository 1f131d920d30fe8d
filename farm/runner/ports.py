"""Rendezvous ports that no other stage on the node has."""

from __future__ import annotations

import random
import socket

from farm.util.errors import Lost

# Below the kernel's own range and torch's default, above Ray's workers.
_PORTS = range(20_000, 29_400, 2)


def reserve_port() -> tuple[int, socket.socket]:
    """The port is this stage's until the socket is closed. The one above it is free of other stages too."""
    for port in random.SystemRandom().sample(_PORTS, 64):
        # An abstract name is a lock that the kernel lifts when its holder dies.
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0regression-farm-port-{port}")
            with socket.socket() as trial:
                trial.bind(("", port))
        except OSError:
            claim.close()
        else:
            return port, claim
    raise Lost(f"no free port between {_PORTS[0]} and {_PORTS[-1]}")

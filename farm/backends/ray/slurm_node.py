"""Runs on each of an allocation's other nodes, and keeps a Ray node there until its input ends or a signal comes."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

from farm.backends.ray.embedded import OBJECT_STORE_BYTES, start_embedded
from farm.backends.ray.slurm_steps import MESSAGE_PREFIX, file_stamp
from farm.driver.allocation import Allocation
from farm.driver.interruption import Interruption
from farm.util.environment import OWN_THREADS_VARIABLE, QUIET_RAY, changed_environment
from farm.util.errors import FarmError

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Slurm kills the rest of the step when this process ends, and the runners' janitors must finish first.
_JANITOR_SECONDS = 1.0


def _tell(**message: Any) -> None:
    os.write(1, f"{MESSAGE_PREFIX}{json.dumps(message | {'node': os.environ['SLURMD_NODENAME']})}\n".encode())


def _leave(number: int, frame: object) -> None:
    for each in _SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    _tell(signal=signal.Signals(number).name)
    sys.exit(0)


def _address_toward(gcs: str) -> str:
    host, _, port = gcs.rpartition(":")
    family, kind, _, _, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    # Connecting a datagram socket only chooses the route.
    with socket.socket(family, kind) as route:
        route.connect(target)
        return str(route.getsockname()[0])


def _serve() -> None:
    _tell(driver=os.environ["SLURM_LAUNCH_NODE_IPADDR"])
    # Ray is imported while the driver starts the head.
    os.environ.update(QUIET_RAY)
    from ray._private import node, parameter

    if not (line := sys.stdin.readline()):
        return
    order, own, home = json.loads(line), Allocation.current(), {"HOME": os.path.expanduser("~")}
    assert own
    os.environ.update(order["env"])
    if "OMP_NUM_THREADS" in os.environ:
        os.environ[OWN_THREADS_VARIABLE] = "1"
    shares = order["stamp"] is not None and file_stamp(Path(order["suite"])) == order["stamp"]
    if shares and os.path.isdir(order["home"]):
        # The default is in the user's home, whose quota on a cluster is too small for checkpoints.
        os.environ.setdefault("FARM_SCRATCH", order["home"])
    sizes = {"num_cpus": own.cpus, "num_gpus": own.gpus} | order["sizes"]
    started: list[Any] = []

    def init(_temp_dir: str) -> None:
        settings = {"gcs_address": order["gcs"], "temp_dir": _temp_dir, "object_store_memory": OBJECT_STORE_BYTES}
        # Stages here get the raylet's variables, and only the head has a process that needs another HOME.
        with changed_environment(home):
            started.append(node.Node(parameter.RayParams(**settings, **sizes), shutdown_at_exit=False))

    with start_embedded(init, Interruption(), _address_toward(order["gcs"])):
        _tell(id=started[0].node_id, shares=shares)
        sys.stdin.read()


if __name__ == "__main__":
    for _number in _SIGNALS:
        signal.signal(_number, _leave)
    try:
        _serve()
    except FarmError as error:
        _tell(error=str(error))
    finally:
        time.sleep(_JANITOR_SECONDS)

"""Starts a node of a test cluster: `start_ray.py start FLAGS...` for the head, or `start_ray.py ADDRESS` for a worker.

The raylet is told its agents' ports. It would otherwise give them only 15 s to start, which a loaded machine misses.
"""

import socket
import sys

from ray._private import parameter, services
from ray._private.node import Node
from ray.scripts.scripts import main

NAMES = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
holders = {name: socket.socket() for name in NAMES}
for holder in holders.values():
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
ports = {name: holder.getsockname()[1] for name, holder in holders.items()}
ray_params, start_process = parameter.RayParams, services.start_ray_process


def start_with_port(command, kind, **settings):
    flag = [f"--dashboard_agent_listen_port={ports['dashboard_agent_listen_port']}"] if kind == "raylet" else []
    return start_process([*command, *flag], kind, **settings)


parameter.RayParams = lambda **given: ray_params(**given | ports)
services.start_ray_process = start_with_port
if sys.argv[1] == "start":
    main()
else:
    # `ray start --address` refuses to run with the setting that keeps Ray on loopback.
    size = {"num_cpus": 4, "num_gpus": 2, "object_store_memory": 200_000_000}
    settings = ray_params(gcs_address=sys.argv[1], min_worker_port=0, max_worker_port=0, **size, **ports)
    settings.dashboard_port = None
    Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)

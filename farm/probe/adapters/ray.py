"""Gives a job that calls `ray.init()` a private Ray. In the farm's, it would wait for GPUs that its own stage holds."""

from __future__ import annotations

import functools
import math
import os
import socket
from typing import Any

from ..hooks import Hook
from ..stage import STAGE, has_own_thread_count

_LISTEN_PORT = "dashboard_agent_listen_port"
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "runtime_env_agent_port", _LISTEN_PORT)
_held_ports: dict[str, socket.socket] = {}
_WATCH = Hook("ray.demands")
_watches: list[Any] = []


def attach(ray: Any) -> None:
    hook = Hook("ray.init")
    hook.wrap(ray, "init", functools.partial(_init, ray))
    # This is the name that Ray calls when a first remote call starts it implicitly.
    hook.run(lambda: setattr(ray._private.worker, "init", ray.init))
    hook = Hook("ray.ports")
    hook.wrap(ray, "_private.services.start_raylet", functools.partial(_start_raylet, hook))
    hook.wrap(ray, "_private.services.start_ray_process", _start_process)
    _WATCH.wrap(ray, "_private.worker.disconnect", _disconnect)


def _watch_demands(ray: Any) -> None:
    from ._ray_demands import DemandWatch

    _watches.append(DemandWatch(ray._private.worker.global_worker.gcs_client))


def _disconnect(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    while _watches:
        _watches.pop().stop()
    return original(*args, **kwargs)


def _start_raylet(hook: Hook, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A raylet that is not told its agents' ports aborts unless they start within 15 s, as on a loaded machine."""
    _held_ports.clear()
    # The variable is set only while the private Ray starts. A Ray that the job starts in another way is its own.
    for name in _AGENT_PORTS if "FARM_REAL_HOME" in os.environ else ():
        if name in kwargs and (not kwargs[name] or name == _LISTEN_PORT):
            kwargs[name] = hook.run(_hold_port, name) or kwargs[name]
    return original(*args, **kwargs)


def _hold_port(name: str) -> int:
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _held_ports[name] = holder
    return int(holder.getsockname()[1])


def _start_process(original: Any, /, command: list[str], *args: Any, **kwargs: Any) -> Any:
    if args[:1] == ("raylet",) and _LISTEN_PORT in _held_ports:
        # Ray gives this port only to the agent. `undefok` is for an older raylet, which does not know the flag.
        command = [
            *command,
            f"--{_LISTEN_PORT}={_held_ports[_LISTEN_PORT].getsockname()[1]}",
            f"--undefok={_LISTEN_PORT}",
        ]
    return original(command, *args, **kwargs)


def _init(ray: Any, original: Any, /, address: str | None = None, **kwargs: Any) -> Any:
    folder = os.environ.get("RAY_TMPDIR", "")
    started_by_the_stage = os.path.exists(os.path.join(folder, "ray", "ray_current_cluster"))
    asked = os.environ.get("RAY_ADDRESS") if address in (None, "auto") else address
    if ray.is_initialized() or started_by_the_stage or asked not in (None, "", "auto", "local"):
        return original(address, **kwargs)
    if STAGE["nodes"] > 1:
        raise SystemExit(
            "farm: ray.init() in a stage with several nodes is not supported: the farm forms a private Ray on one "
            "node only. Use `nodes: 1`, or start a Ray in the command and give ray.init its address"
        )
    limits = {"num_cpus": math.ceil(STAGE["cpus"]), "num_gpus": len(STAGE["devices"])}
    for name, limit in limits.items():
        kwargs[name] = limit if kwargs.get(name) is None else kwargs[name]
    kwargs["num_gpus"] = min(kwargs["num_gpus"], limits["num_gpus"])
    kwargs.setdefault("include_dashboard", False)
    # Without this file in its HOME, Ray's dashboard asks cloud metadata addresses.
    with open(os.path.join(folder, "ray_bootstrap_config.yaml"), "w") as file:
        file.write("{}")
    # Workers get the real HOME back, so they could not find a token file in this one.
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
    home = os.environ["FARM_REAL_HOME"] = os.path.expanduser("~")
    os.environ.setdefault("PYTHONUSERBASE", os.path.join(home, ".local"))
    os.environ["HOME"] = folder
    # Ray gives each worker as many threads as it has CPUs, but only if the variable is not set.
    threads = {} if has_own_thread_count() else {"OMP_NUM_THREADS": os.environ.pop("OMP_NUM_THREADS")}
    try:
        context = original("local", **kwargs)
    finally:
        os.environ.update(threads, HOME=os.environ.pop("FARM_REAL_HOME"))
    _WATCH.run(_watch_demands, ray)
    return context

"""Starts the embedded Ray so that a loaded machine, or another Ray that starts beside it, cannot make it fail.

`ray.init` has no arguments for most of this, so four of Ray's own functions are wrapped while it runs.
"""

import logging
import os
import re
import site
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from farm.driver.interruption import Interruption
from farm.util.cleanup import marked_processes, temporary_folder
from farm.util.disks import TEMPORARY, describe_error, full_disk
from farm.util.environment import RAY_MARK_VARIABLE, changed_environment
from farm.util.errors import FarmError
from farm.util.masking import shorten

log = logging.getLogger(__name__)
TRIES = 3
RAY_PARENT = Path("/tmp")
"""Where Ray's folder goes, whatever TMPDIR says: Ray's socket paths leave only 40 bytes for that folder's path."""
OBJECT_STORE_BYTES = 512 << 20
_RAYLET_SECONDS = 120
TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": "90",
    "RAY_gcs_rpc_server_connect_timeout_s": "30",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
}
"""Ray's own limits, of 5 to 60 s, are too short for a loaded machine."""
# A fatal line of Ray's own log, or an uncaught C++ exception.
_FATAL = re.compile(r"^(?:\[[^]\n]* C \d+ \d+\]| *what\(\):)(.+)", re.MULTILINE)
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")


def full_ray_disk(folder: Path = RAY_PARENT) -> str:
    """Ray's processes die if they cannot write their logs. Their deaths free a little room, so the trial is large."""
    return full_disk({TEMPORARY: folder}, files=32)


def quiet_home(folder: Path) -> str:
    """Makes a HOME for Ray's own processes. Without this file in it, Ray's dashboard asks cloud metadata addresses."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return str(folder)


def start_embedded(init: Callable[..., None], interruption: Interruption, address: str | None = None) -> ExitStack:
    """Calls `init` until Ray is up. Closing the result stops Ray, and leaves none of its processes or files.

    Ray listens on loopback, unless it is given the `address` at which other nodes reach this one.
    """
    for number in range(1, TRIES + 1):
        with ExitStack() as stack:
            start = _Start(stack, interruption, address)
            try:
                start.run(init)
                return stack.pop_all()
            except ValueError as error:
                # Ray refuses its settings, and would do so again.
                raise FarmError(f"cannot start Ray: {start.explain(error)}") from None
            except Exception as error:
                reason = start.explain(error)
        if interruption.reason:
            raise KeyboardInterrupt
        log.info("try %d of %d to start Ray failed: %s", number, TRIES, reason)
    load = f"the load average is {os.getloadavg()[0]:.0f}, on {len(os.sched_getaffinity(0))} CPUs"
    raise FarmError(f"cannot start Ray, in {TRIES} tries: {reason} ({load})")


class _Start:
    """One try. All that it makes is put on `stack`."""

    def __init__(self, stack: ExitStack, interruption: Interruption, address: str | None) -> None:
        self._stack, self._interruption, self._address = stack, interruption, address
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._folder = stack.enter_context(temporary_folder(parent=str(RAY_PARENT)))
        stack.callback(self._reap)
        self._mark = stack.enter_context(marked_processes(RAY_MARK_VARIABLE))
        # A raylet that is not told its agents' ports gives them a fixed 15 s to start, and then aborts. One of those
        # ports would also be the same for every Ray on the machine.
        self._ports = {name: self._reserve_port() for name in _AGENT_PORTS}

    def run(self, init: Callable[..., None]) -> None:
        import ray
        from ray._private import parameter, services

        self._stack.callback(ray.shutdown)
        # The autoscaler, log forwarding and the dashboard are not used here, and each would be a process to start.
        settings = {**self._ports, "no_monitor": True, "include_log_monitor": False}
        listening = {"node_ip_address": self._address} if self._address else {}
        with (
            # PYTHONUSERBASE keeps packages that were installed with --user in reach while HOME is changed.
            changed_environment({"HOME": quiet_home(self._folder), "PYTHONUSERBASE": site.getuserbase()}),
            _wrapped(parameter, "RayParams", lambda original, **given: original(**given | settings | listening)),
            _wrapped(services, "start_ray_process", self._start_process),
            _wrapped(services, "start_api_server", lambda *_, **__: (None, None)),
            _wrapped(services, "get_node", self._await_raylet),
        ):
            # Ray opens its folder to every user, so that folder lies inside a private one.
            init(_temp_dir=str(self._folder / "ray"))

    def _reserve_port(self) -> int:
        """The kernel gives a bound port to nobody else, but an agent that asks for it by number may listen on it."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("" if self._address else "127.0.0.1", 0))
        return int(holder.getsockname()[1])

    def _start_process(self, original: Callable[..., Any], command: list[str], kind: str, **settings: Any) -> Any:
        if kind == "raylet":
            # Ray gives this port only to the agent. `undefok` is for an older raylet, which does not know the flag.
            flag = "dashboard_agent_listen_port"
            command = [*command, f"--{flag}={self._ports[flag]}", f"--undefok={flag}"]
        # Without SPT_NOENV, a process that changes its title would overwrite the mark.
        marks = {RAY_MARK_VARIABLE: self._mark, "SPT_NOENV": "1"}
        started = original(command, kind, **settings | {"env_updates": (settings.get("env_updates") or {}) | marks})
        self._processes[kind] = started.process
        return started

    def _await_raylet(self, get_node: Callable[..., Any], *arguments: Any) -> Any:
        """Ray would wait for a fixed 30 s, whether the raylet is slow or dead."""
        deadline = time.monotonic() + _RAYLET_SECONDS
        while not (self._deaths() or self._interruption.reason or time.monotonic() > deadline):
            # `get_node` blocks for long, so it is not called until the raylet is nearly up.
            if (self._folder / "ray/session_latest/sockets/raylet").exists():
                with suppress(RuntimeError):
                    return get_node(*arguments)
            time.sleep(0.02)
        raise TimeoutError(f"its raylet did not come up within {_RAYLET_SECONDS} s")

    def _deaths(self) -> list[str]:
        deaths = []
        for kind in ("gcs_server", "raylet"):
            if kind in self._processes and (code := self._processes[kind].poll()) is not None:
                how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
                deaths.append(f"its {kind} {how}{self._last_words(kind)}")
        return deaths

    def _last_words(self, kind: str) -> str:
        logs = sorted(self._folder.glob(f"ray/session_latest/logs/{kind}.*"))
        fatal = _FATAL.search("\n".join(each.read_text(errors="replace") for each in logs))
        return f": {fatal[1].rpartition('Check failed:')[2]}" if fatal else ""

    def explain(self, error: Exception) -> str:
        folder = self._folder
        reason = full_ray_disk(folder) or "; ".join(self._deaths()) or describe_error(error, {TEMPORARY: folder})
        return shorten(" ".join(reason.split()), 400) or type(error).__name__

    def _reap(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.wait()


@contextmanager
def _wrapped(module: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, partial(wrapper, original))
    try:
        yield
    finally:
        setattr(module, name, original)

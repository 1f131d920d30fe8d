"""Starts an embedded Ray that talks only on loopback, or joins a cluster."""

from __future__ import annotations

import logging
import math
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from farm.driver.options import Options
from farm.model.plan import Plan
from farm.util.errors import FarmError, InputError

QUIET_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
"""Keeps a one-node Ray on loopback, with no usage reports. Ray reads the first when it is imported."""
# Ray reads its token once in the life of a process.
_TOKEN = secrets.token_hex(32)
_OBJECT_STORE_BYTES = 512 << 20


@contextmanager
def changed_environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def quiet_home(folder: Path) -> str:
    """A HOME for Ray's own processes. Without this file, its dashboard asks cloud metadata addresses."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return str(folder)


@contextmanager
def _away_from_the_users_code(folder: Path) -> Iterator[None]:
    """Ray puts the driver's folder on its workers' import path, where a user's `farm.py` would win."""
    cwd, path = os.getcwd(), list(sys.path)
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(cwd)
        sys.path[:] = path


@contextmanager
def connected(options: Options, plan: Plan) -> Iterator[None]:
    """Uses the Ray that this process already has, if any."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    if sys.platform != "linux":
        raise FarmError("stages run on Linux only; from here, use `farm check` or --address http://...")
    with ExitStack() as stack:
        # Ray's socket paths leave 40 bytes for this.
        folder = Path(tempfile.mkdtemp(prefix="farm", dir="/tmp"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        if options.address:
            _expect_an_answer(options.address)
            stack.enter_context(changed_environment({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}))
        else:
            own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN, "RAY_worker_niceness": "0"}
            stack.enter_context(changed_environment(QUIET_RAY | own))
        import ray

        stack.callback(ray.shutdown)
        with _away_from_the_users_code(folder):
            try:
                _join(options.address) if options.address else _embed(options, plan, folder)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                what = f"join the Ray at {options.address}" if options.address else "start Ray"
                raise FarmError(f"cannot {what}: {' '.join(str(error).split())[:400]}") from None
        yield


def _expect_an_answer(address: str) -> None:
    """Ray would try a dead address for minutes."""
    host, _, port = address.rpartition(":")
    if address == "auto":
        return
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--address takes auto, HOST:PORT of a Ray head, or http://HOST:8265; not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise FarmError(f"no Ray answers at {address}: {error.strerror or error}") from None


def _join(address: str) -> None:
    import ray

    ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)


def _embed(options: Options, plan: Plan, folder: Path) -> None:
    import ray

    cpus = options.num_cpus
    if cpus is None and options.num_gpus:
        # Logical GPUs that CPUs could not feed would stand idle.
        stages = [stage.resources for job in plan.jobs for stage in job.stages if stage.resources.gpus]
        needed = max((math.ceil(each.cpus * (options.num_gpus // each.gpus)) for each in stages), default=0)
        cpus = needed if needed > len(os.sched_getaffinity(0)) else None
    with changed_environment({"HOME": quiet_home(folder), "PYTHONUSERBASE": _user_base()}):
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=options.num_gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=str(folder),
        )


def _user_base() -> str:
    """Packages installed with --user must stay in reach when HOME changes."""
    import site

    return site.getuserbase()

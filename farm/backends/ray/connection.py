"""Starts an embedded Ray that talks only on loopback, or joins a cluster."""

import logging
import math
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from farm.backends.ray.embedded import OBJECT_STORE_BYTES, TIMEOUTS, start_embedded
from farm.backends.ray.slurm_steps import SlurmSteps
from farm.driver.allocation import Allocation
from farm.driver.options import Options
from farm.model.plan import Plan
from farm.util.environment import QUIET_RAY, changed_environment
from farm.util.errors import FarmError, InputError
from farm.util.masking import shorten

log = logging.getLogger(__name__)
# Ray reads its token only once in the life of a process, so every embedded Ray here must use the same one.
# It begins with no digit, because output that could be the start of a secret is held back until more follows.
_TOKEN = f"Ray{secrets.token_hex(32)}"
_EMBEDDED = QUIET_RAY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN, "RAY_worker_niceness": "0"}
# Ray's crash handler would replace the calling program's handler for SIGTERM.
_ALWAYS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
# Ray would end the driver, with the status of a regression, after a minute without its GCS. See health.py.
_ALWAYS["RAY_gcs_rpc_server_reconnect_timeout_s"] = "1000000"


@contextmanager
def connected(options: Options, plan: Plan) -> Iterator[bool]:
    """If this process is already connected to a Ray, that one is used and left running.

    Yields True if the other nodes are known to see the suite's folder, and so need no copy of it.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        log.info("using the Ray that this process is already connected to")
        yield False
        return
    if sys.platform != "linux":
        raise FarmError("stages run on Linux only; from here, use `farm check` or --address http://...")
    if options.address:
        _check_address(options.address)
    with ExitStack() as stack:
        steps, shared = None, False
        # `farm watch` and `farm init` have no suite, and run their command as it would run without them.
        allocation = options.allocation if plan.path and not options.address else None
        if allocation and allocation.has_other_nodes:
            steps = stack.enter_context(closing(SlurmSteps(allocation, options.interruption)))
        timeouts = {name: os.environ.get(name, value) for name, value in TIMEOUTS.items()}
        settings = _ALWAYS | ({} if options.address else _EMBEDDED | timeouts)
        stack.enter_context(changed_environment(settings))
        # Ray sets these when it is imported, and the first would take over the calling program's `breakpoint()`.
        stack.enter_context(changed_environment({}, also_restore=("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")))
        import ray

        log.info("about to %s", f"join the Ray at {options.address}" if options.address else "start Ray")
        if options.address:
            stack.callback(ray.shutdown)
            try:
                _init(address=options.address)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                reason = shorten(" ".join(str(error).split()), 400)
                raise FarmError(f"cannot join the Ray at {options.address}: {reason}") from None
        else:
            stack.enter_context(_embed(options, plan, allocation, steps.own_address() if steps else None))
        if steps and plan.path:
            # The nodes leave before the head does.
            stack.callback(steps.close)
            gcs = ray.get_runtime_context().gcs_address
            shared = steps.join(gcs, settings, _chosen_sizes(options), plan.path)
        yield shared


def _check_address(address: str) -> None:
    """Fails at once for an address that nothing answers, which Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if address == "auto":
        return
    if address.startswith(("http://", "https://")):
        raise InputError("only `farm run` goes through the jobs API; run this on a node, with --address auto")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--address takes auto, HOST:PORT of a Ray head, or http://HOST:8265; not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise FarmError(f"no Ray answers at {address}: {error.strerror or error}") from None


def _init(**settings: Any) -> None:
    import ray

    class JobConfig(ray.job_config.JobConfig):
        """Ray would put the driver's folder on its workers' import path, where a user's `farm.py` would hide ours."""

        _py_driver_sys_path: Any = property(lambda self: [], lambda self, folders: None)

    ray.init(job_config=JobConfig(), logging_level=logging.ERROR, log_to_driver=False, **settings)


def _chosen_sizes(options: Options) -> dict[str, int | None]:
    sizes = {"num_cpus": options.num_cpus, "num_gpus": options.num_gpus}
    return {name: size for name, size in sizes.items() if size is not None}


def _embed(options: Options, plan: Plan, own: Allocation | None, address: str | None) -> ExitStack:
    cpus = options.num_cpus
    if cpus is None and options.num_gpus:
        # Every stage also holds CPUs, so without enough of them some logical GPUs would stand idle.
        stages = [stage.resources for job in plan.jobs for stage in job.stages if stage.resources.gpus]
        needed = max((math.ceil(each.cpus * (options.num_gpus // each.gpus)) for each in stages), default=0)
        cpus = needed if needed > len(os.sched_getaffinity(0)) else None
    sizes = {"num_cpus": cpus, "num_gpus": options.num_gpus, "object_store_memory": OBJECT_STORE_BYTES}
    if own and own.node:
        sizes |= {"num_cpus": own.cpus or cpus, "num_gpus": own.gpus, "_memory": own.memory} | _chosen_sizes(options)
    elif own:
        # No stage may run on a login node.
        sizes |= {"num_cpus": 0, "num_gpus": 0}
    init = partial(_init, address="local", include_dashboard=False, **sizes)
    # Slurm sends SIGTERM to all of a job's processes, and a GCS that shuts down during a call makes Ray abort the
    # driver. Ray's processes inherit this thread's mask, and so stay until the driver has stopped its stages.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if options.allocation else [])
    try:
        return start_embedded(init, options.interruption, address)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

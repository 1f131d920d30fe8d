"""Gives a job that calls `ray.init()` a private Ray. In the farm's, it would wait for GPUs that its own stage holds."""

from __future__ import annotations

import functools
import math
import os
from typing import Any

from ..hooks import Hook
from ..stage import STAGE


def attach(ray: Any) -> None:
    hook = Hook("ray.init")
    hook.wrap(ray, "init", functools.partial(_init, ray))
    # This is the name that Ray calls when a first remote call starts it implicitly.
    hook.run(lambda: setattr(ray._private.worker, "init", ray.init))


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
    try:
        return original("local", **kwargs)
    finally:
        os.environ["HOME"] = os.environ.pop("FARM_REAL_HOME")

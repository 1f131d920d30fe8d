"""Gives a job that calls `ray.init()` a Ray of its own. In the farm's it would wait for GPUs that its stage holds."""

from __future__ import annotations

import math
import os
from typing import Any

from .guard import wrap
from .stage import STAGE


def restore_home() -> None:
    """Ray's own processes keep the HOME that silences them; its workers run the user's code, and get the real one."""
    with open("/proc/self/cmdline", "rb") as file:
        if b"default_worker.py" in file.read():
            os.environ["HOME"] = os.environ.pop("FARM_REAL_HOME")


def attach(ray: Any) -> None:
    wrap(ray, "init", _init)
    # Ray's implicit start, on a first remote call, goes through `ray.init` too.
    ray._private.worker.init = ray.init


def _init(original: Any, /, address: str | None = None, **keywords: Any) -> Any:
    import ray

    folder = os.environ.get("RAY_TMPDIR", "")
    started_by_the_stage = os.path.exists(os.path.join(folder, "ray", "ray_current_cluster"))
    asked = os.environ.get("RAY_ADDRESS") if address in (None, "auto") else address
    if ray.is_initialized() or started_by_the_stage or asked not in (None, "", "auto", "local"):
        return original(address, **keywords)
    if STAGE["nodes"] > 1:
        raise SystemExit(
            "farm: ray.init() in a stage with several nodes is not supported: the farm forms a private Ray on one "
            "node only. Use `nodes: 1`, or start a Ray in the command and give ray.init its address"
        )
    limits = {"num_cpus": math.ceil(STAGE["cpus"]), "num_gpus": len(STAGE["devices"])}
    for name, limit in limits.items():
        keywords[name] = limit if keywords.get(name) is None else keywords[name]
    keywords["num_gpus"] = min(keywords["num_gpus"], limits["num_gpus"])
    keywords.setdefault("include_dashboard", False)
    # Without this file in its HOME, Ray's dashboard asks cloud metadata addresses.
    with open(os.path.join(folder, "ray_bootstrap_config.yaml"), "w") as file:
        file.write("{}")
    # A token file in that HOME would be out of the workers' reach.
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
    home = os.environ["FARM_REAL_HOME"] = os.path.expanduser("~")
    os.environ.setdefault("PYTHONUSERBASE", os.path.join(home, ".local"))
    os.environ["HOME"] = folder
    try:
        return original("local", **keywords)
    finally:
        os.environ["HOME"] = os.environ.pop("FARM_REAL_HOME")

"""The stage's settings, as the runner passes them, and what each of its processes must do to follow them."""

import faulthandler
import json
import os
from contextlib import suppress
from typing import Any

from .. import channel

STAGE: dict[str, Any] = json.loads(os.environ["FARM_STAGE"])
# torchrun and Accelerate set the first of these, DeepSpeed the second, and Open MPI and MPICH the others.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def confine_gpus() -> None:
    """Keeps the process on the stage's GPUs. `deepspeed --num_gpus 2` asks for 0,1, and means the stage's first two."""
    own: list[str] = sorted(STAGE["devices"], key=lambda name: (len(name), name))
    asked = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in (asked or "").split(",") if name.strip() not in ("", "-1")]
    if asked is None or not set(names) <= set(own):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(_meant(names, own) or own)


def _meant(names: list[str], own: list[str]) -> list[str]:
    if not own or not all(name in own or name.isdecimal() for name in names):
        return []
    if len(set(names)) >= len(own):
        places = sorted(set(names), key=lambda name: (len(name), name))[: len(own)]
        return [own[places.index(name)] for name in dict.fromkeys(names) if name in places]
    # Another rank may ask for one of the stage's own numbers, and keeps it. So the others get the GPUs that are left.
    counted = list(map(str, range(len(own))))
    left = dict(zip((name for name in counted if name not in own), (name for name in own if name not in counted)))
    places = [name if name in own else counted[int(name) % len(own)] for name in names]
    meant = [left.get(name, name) for name in places]
    return meant if len(set(meant)) == len(set(names)) else own[: len(set(names))]


def has_own_thread_count() -> bool:
    """True if the job or its user chose OMP_NUM_THREADS, and not the farm."""
    return not STAGE.get("threads") or os.environ.get("OMP_NUM_THREADS") != str(STAGE["threads"])


def share_threads() -> None:
    """Divides the stage's threads among the ranks that a launcher has started on this node."""
    sizes = [int(text) for name in _LOCAL_SIZES if (text := os.environ.get(name, "")).isdecimal()]
    if any(sizes) and not has_own_thread_count():
        os.environ["OMP_NUM_THREADS"] = str(max(min(STAGE["threads"], int(STAGE["cpus"]) // max(sizes)), 1))


def restore_home() -> None:
    """A job's private Ray starts with a stand-in HOME. Its workers run the user's code, so they get the real one."""
    if "FARM_REAL_HOME" in os.environ:
        with open("/proc/self/cmdline", "rb") as file:
            if b"default_worker.py" in file.read():
                os.environ["HOME"] = os.environ.pop("FARM_REAL_HOME")


def enable_stack_dumps() -> None:
    """Lets the runner ask for this process's stacks. Call it again after a fork, or once the rank is known."""
    with suppress(KeyError, OSError, RuntimeError):
        path = os.path.join(os.environ[channel.FOLDER_VARIABLE], channel.STACKS_FOLDER, str(os.getpid()))
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(file, f"rank={channel.rank()}\n".encode())
        faulthandler.register(channel.STACKS_SIGNAL, file, all_threads=True)

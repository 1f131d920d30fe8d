"""Real faults of a machine: processes that stand still, and small disks that fill up."""

import itertools
import os
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

OWN_MOUNTS = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
"""Put before a command, this lets it mount disks that nothing else sees, and that go when it ends."""


def require_own_mounts(folder):
    tried = subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", folder], capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"needs a mount namespace: {tried.stderr.strip()}")


@contextmanager
def paused(find):
    """Stops the processes that `find` returns. It is asked until it finds no more, since some may be forking."""
    stopped = []
    try:
        while new := [process for process in find() if process not in stopped]:
            stopped += new
            for process in new:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
        yield
    finally:
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def small_disk(folder):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m,nr_inodes=1000", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(folder, inodes=False):
    """Takes all the space, or all the inodes, of the folder's disk."""
    with open(folder / "filler", "wb", buffering=0) as file:
        os.unlink(file.name)
        names = []
        with suppress(OSError):
            for number in itertools.count():
                if inodes:
                    (name := folder / f"filler-{number}").touch()
                    names.append(name)
                else:
                    file.write(bytes(1 << 20))
        try:
            yield
        finally:
            for name in names:
                name.unlink()

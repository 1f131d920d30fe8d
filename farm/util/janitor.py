"""A process that cleans up after another one has been killed. It runs as a script, and imports nothing of the farm.

Its owner sends it a line of JSON whenever the list of things to clean up changes. The end of that input means that
the owner is gone, so the last list is carried out. An owner that ends in order has emptied the list by then.
"""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

# A process that is stuck in the kernel cannot be killed, and must not hold up the rest.
_PATIENCE_SECONDS = 10


def kill_marked(mark: str) -> None:
    """Kills the processes that have `mark`, a NAME=VALUE, in their environment, and waits until they are gone."""
    deadline, found = time.monotonic() + _PATIENCE_SECONDS, True
    # The search is repeated, since a process may fork while the list is being read.
    while found and time.monotonic() < deadline:
        found = False
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
                if mark.encode() in environment.read().split(b"\0"):
                    os.kill(int(pid), signal.SIGKILL)
                    found = True
        time.sleep(0.05 * found)


def remove_folder(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    # Whatever is left lies in folders that a job made read-only.
    for parent, names, _ in os.walk(path):
        for folder in (parent, *(os.path.join(parent, name) for name in names)):
            with suppress(OSError):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
    shutil.rmtree(path, ignore_errors=True)


def _serve() -> None:
    duties = []
    for line in sys.stdin:
        # The owner may have been killed in the middle of a line.
        with suppress(ValueError):
            duties = json.loads(line)
    # Processes go first, or they could write new files into a folder that has been removed.
    for mark in (duty["mark"] for duty in duties if "mark" in duty):
        kill_marked(mark)
    for duty in (duty for duty in duties if "argv" in duty):
        with suppress(OSError):
            os.posix_spawn(duty["argv"][0], duty["argv"], duty["env"])
    folders, deadline = [duty["folder"] for duty in duties if "folder" in duty], time.monotonic() + _PATIENCE_SECONDS
    # A child without a mark, such as git, may still be filling a folder.
    while any(map(os.path.exists, folders)) and time.monotonic() < deadline:
        for folder in folders:
            remove_folder(folder)
        time.sleep(0.5)


# Ray kills the children of a dead actor, so the work is done by a grandchild.
if __name__ == "__main__" and os.fork() == 0:
    # Slurm ends a job by signalling all of its processes at once, the owner among them.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _serve()

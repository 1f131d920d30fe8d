"""`farm`, with trouble in each try to start Ray: troubled_start.py TROUBLE,TROUBLE ARGUMENTS..."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil

from farm.backends.ray.embedded import _Start
from farm.cli import main

troubles, start_process = sys.argv.pop(1).split(","), _Start._start_process


def agent_of(raylet):
    while True:
        for child in psutil.Process(raylet.pid).children():
            with suppress(psutil.Error):
                if any(word.endswith(("dashboard/agent.py", "ray::DashboardAgent")) for word in child.cmdline()):
                    return child
        time.sleep(0.01)


def troubled(self, original, command, kind, **settings):
    trouble = troubles.pop(0) if kind == "raylet" and troubles else ""
    if trouble == "no-room":
        with open("/dev/full", "wb", buffering=0) as full:
            full.write(b"x")
    started = start_process(
        self, original, command + ["--object_store_memory=0"] * (trouble == "refuses"), kind, **settings
    )
    with open(f"made-{os.environ['MARK']}", "a") as file:
        print(self._folder, file=file)
    if trouble == "killed":
        started.process.kill()
    elif trouble in ("slow-agent", "driver-killed"):
        agent_of(started.process).suspend()
    if trouble == "driver-killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return started


_Start._start_process = troubled
main()

"""Joins the other nodes of a Slurm allocation to the embedded Ray, with srun steps that run `slurm_node`.

A step's standard input and output carry a few lines of JSON. So the token is on no command line and in no file, and
the nodes leave when the driver does, however it ends.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from farm.driver.allocation import Allocation, NodeShare, without_allocation
from farm.driver.interruption import Interruption
from farm.model.paths import farm_home
from farm.util.environment import IMPORT_FOLDER
from farm.util.errors import FarmError, InputError
from farm.util.masking import shorten
from farm.util.text import show_names

log = logging.getLogger(__name__)
MESSAGE_PREFIX = "farm-node:"
_START_SECONDS, _STOP_SECONDS = 600, 15
# One task has all that the job has on its node, whatever the site's defaults and the job's other steps.
_STEP = ("--ntasks-per-node=1", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL")
# A node that cannot start fails the step at once, but one that goes down later does not take the others along.
_STEP_ENDS = ("--kill-on-bad-exit=1", "--wait=0", "--no-kill")


def file_stamp(path: Path) -> list[int] | None:
    """Is equal on two nodes if they see the same file."""
    with suppress(OSError):
        return [path.stat().st_size, path.stat().st_mtime_ns]
    return None


class SlurmSteps:
    def __init__(self, allocation: Allocation, interruption: Interruption) -> None:
        if allocation.task:
            raise InputError(f"this is task {allocation.task} of an srun; start the farm once, and it uses every node")
        self._job, self._interruption = allocation.job, interruption
        self._messages: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._output: list[str] = []
        groups = allocation.other_nodes()
        self._count = sum(map(len, groups.values()))
        self._sruns = {share: self._start(share, names) for share, names in groups.items()}

    def _start(self, share: NodeShare, names: list[str]) -> "subprocess.Popen[str]":
        log.info("starting Ray on %s, of Slurm job %s", show_names(names), self._job)
        where = [f"--jobid={self._job}", f"--nodelist={','.join(names)}", f"--nodes={len(names)}"]
        # Left to itself, a step gets only the GPUs that the job asked for a task, or none under --exclusive.
        where += [f"--ntasks={len(names)}", *([f"--gres=gpu:{share.gpus}"] if share.gpus else [])]
        srun = subprocess.Popen(
            ["srun", *where, *_STEP, *_STEP_ENDS, sys.executable, "-m", "farm.backends.ray.slurm_node"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=IMPORT_FOLDER,
            env=without_allocation(os.environ),
            text=True,
            errors="replace",
            # Ctrl-C is for the driver, which still needs the nodes to stop its stages.
            start_new_session=True,
        )
        threading.Thread(target=self._read, args=[srun.stdout], daemon=True).start()
        return srun

    def _read(self, output: Iterable[str]) -> None:
        for line in output:
            if MESSAGE_PREFIX not in line:
                log.info("srun: %s", line.strip().removeprefix("srun: "))
                self._output.append(line.strip())
            elif "signal" in (message := json.loads(line.partition(MESSAGE_PREFIX)[2])):
                # A warning of preemption or of the time limit goes to the steps alone, and not to the batch script.
                self._interruption.request(f"interrupted by {message['signal']}")
            else:
                self._messages.put(message)
        self._messages.put(None)

    def _answers(self) -> list[dict[str, Any]]:
        answers: list[dict[str, Any]] = []
        deadline = time.monotonic() + _START_SECONDS
        while len(answers) < self._count and time.monotonic() < deadline:
            if self._interruption.reason:
                raise KeyboardInterrupt
            with suppress(queue.Empty):
                if (message := self._messages.get(timeout=0.1)) is None:
                    break
                if "error" in message:
                    raise FarmError(f"on Slurm's node {message['node']}: {message['error']}")
                answers.append(message)
        if len(answers) < self._count:
            said = shorten(" ".join(self._output), 600) or f"no answer within {_START_SECONDS} s"
            raise FarmError(f"cannot start Ray on the allocation's nodes (do they all have {sys.executable}?): {said}")
        return answers

    def own_address(self) -> str:
        """The address at which the nodes see this machine."""
        addresses = [answer["driver"] for answer in self._answers()]
        return str(min(addresses, key=lambda address: ip_address(address).is_loopback))

    def join(self, gcs: str, env: dict[str, str], sizes: dict[str, int | None], suite: Path) -> bool:
        """Waits until every node is in the Ray at `gcs`. Returns True if all of them see the suite's own folder."""
        order = {"gcs": gcs, "env": env, "home": str(farm_home()), "suite": str(suite), "stamp": file_stamp(suite)}
        for share, srun in self._sruns.items():
            # If srun has ended, its output says why.
            with suppress(BrokenPipeError):
                print(json.dumps(order | {"sizes": sizes | {"memory": share.memory}}), file=srun.stdin, flush=True)
        answers = self._answers()
        for answer in answers:
            how = "shares" if answer["shares"] else "needs a copy of"
            log.info("Slurm's node %s is node %s, and %s the suite's folder", answer["node"], answer["id"][:6], how)
        return all(answer["shares"] for answer in answers)

    def close(self) -> None:
        for srun in self._sruns.values():
            assert srun.stdin
            with suppress(BrokenPipeError):
                srun.stdin.close()
        for srun in self._sruns.values():
            with suppress(subprocess.TimeoutExpired):
                srun.wait(_STOP_SECONDS)
            # srun's own helper then has Slurm kill the step.
            srun.kill()
            srun.wait()

"""Joins the other nodes of a Slurm allocation to the embedded Ray, with one srun step that runs `slurm_node`.

The step's standard input and output carry a few lines of JSON. So the token is on no command line and in no file, and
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
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from farm.driver.allocation import Allocation, without_allocation
from farm.driver.interruption import Interruption
from farm.model.paths import farm_home
from farm.util.errors import FarmError, InputError
from farm.util.masking import shorten
from farm.util.text import plural

log = logging.getLogger(__name__)
MESSAGE_PREFIX = "farm-node:"
_START_SECONDS, _STOP_SECONDS = 600, 15
# One task has all that the job has on its node, whatever the site's defaults and the job's other steps.
_STEP = ("--ntasks-per-node=1", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--chdir=/")
# A node that cannot start fails the step at once, but one that goes down later does not take the others along.
_STEP_ENDS = ("--kill-on-bad-exit=1", "--wait=0", "--no-kill")


def file_stamp(path: Path) -> list[int] | None:
    """Is equal on two nodes if they see the same file."""
    with suppress(OSError):
        return [path.stat().st_size, path.stat().st_mtime_ns]
    return None


class SlurmStep:
    def __init__(self, allocation: Allocation, interruption: Interruption) -> None:
        if allocation.task:
            raise InputError(f"this is task {allocation.task} of an srun; start the farm once, and it uses every node")
        self._count, self._interruption = allocation.other_nodes, interruption
        self._messages: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._output: list[str] = []
        where = [f"--jobid={allocation.job}", f"--nodes={self._count}", f"--ntasks={self._count}"]
        where += [f"--exclude={allocation.node}"] if allocation.node else []
        log.info("starting Ray on %s of Slurm job %s", plural(self._count, "more node"), allocation.job)
        try:
            self._srun = subprocess.Popen(
                ["srun", *where, *_STEP, *_STEP_ENDS, sys.executable, "-m", "farm.backends.ray.slurm_node"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=without_allocation(os.environ),
                text=True,
                errors="replace",
                # Ctrl-C is for the driver, which still needs the nodes to stop its stages.
                start_new_session=True,
            )
        except OSError as error:
            raise FarmError(f"srun is needed for the nodes of Slurm job {allocation.job}: {error.strerror}") from None
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._srun.stdout
        for line in self._srun.stdout:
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
        assert self._srun.stdin
        order = {"gcs": gcs, "env": env, "sizes": sizes, "suite": str(suite), "stamp": file_stamp(suite)}
        # If srun has ended, its output says why.
        with suppress(BrokenPipeError):
            print(json.dumps(order | {"home": str(farm_home())}), file=self._srun.stdin, flush=True)
        answers = self._answers()
        for answer in answers:
            how = "shares" if answer["shares"] else "needs a copy of"
            log.info("Slurm's node %s is node %s, and %s the suite's folder", answer["node"], answer["id"][:6], how)
        return all(answer["shares"] for answer in answers)

    def close(self) -> None:
        assert self._srun.stdin
        with suppress(BrokenPipeError):
            self._srun.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._srun.wait(_STOP_SECONDS)
        # srun's own helper then has Slurm kill the step.
        self._srun.kill()
        self._srun.wait()

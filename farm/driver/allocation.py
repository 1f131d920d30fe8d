"""The Slurm allocation that this process runs in, and what Slurm says of a job."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from farm.util.errors import FarmError

_CLIENT_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_ANSWER_SECONDS = 10
_ENDINGS = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "reached its deadline",
    "PREEMPTED": "was preempted",
}
_FINAL_STATES = {*_ENDINGS, "COMPLETED", "FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "UNKNOWN"}


def without_allocation(env: Mapping[str, str]) -> dict[str, str]:
    """srun and sbatch would take the variables that describe one job or step for the options of the next."""
    prefixes = ("SLURM_", "SLURMD_", "SRUN_")
    return {name: value for name, value in env.items() if name in _CLIENT_SETTINGS or not name.startswith(prefixes)}


def ask_slurm(*words: str, cluster: str = "") -> subprocess.CompletedProcess[str]:
    # A user's defaults for these commands are filters, which could hide the job.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    command = [*words, f"--clusters={cluster}"] if cluster else words
    try:
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FarmError(f"Slurm's {words[0]} failed: {getattr(error, 'strerror', 'it did not answer')}") from None


@dataclass(frozen=True)
class JobState:
    name: str = "UNKNOWN"
    """As squeue has it. Slurm forgets a job some minutes after its end."""
    preempted: bool = False
    reason: str = ""

    @classmethod
    def of(cls, job: str, cluster: str = "") -> "JobState":
        columns = "--Format=JobID:30,State:30,PreemptTime:30,Reason:200"
        done = ask_slurm("squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", columns, cluster=cluster)
        if done.returncode and "Invalid job id" not in done.stderr:
            raise FarmError(f"Slurm's squeue failed: {done.stderr.strip()}")
        return cls.parse(job, done.stdout)

    @classmethod
    def parse(cls, job: str, listing: str) -> "JobState":
        # The last job of an array has the array's id, so its siblings are listed too.
        for words in map(str.split, listing.splitlines()):
            if words[:1] == [job]:
                return cls(words[1], words[2][0].isdigit(), " ".join(words[3:]).removeprefix("None"))
        return cls()

    @property
    def is_over(self) -> bool:
        return self.name in _FINAL_STATES

    @property
    def ending(self) -> str:
        """How Slurm has cut the job short, if it has. The state changes before any signal is sent."""
        # A preempted job is still RUNNING during its grace time.
        if self.preempted:
            return _ENDINGS["PREEMPTED"]
        if self.name == "COMPLETING":
            return _ENDINGS["TIMEOUT"] if self.reason == "TimeLimit" else "was cancelled or requeued"
        return _ENDINGS.get(self.name, "")


@dataclass(frozen=True)
class NodeShare:
    gpus: int
    memory: int | None


def parse_shares(job: str, details: str) -> list[tuple[str, NodeShare]]:
    """Reads what `scontrol --details show job` says that the job has on each range of nodes."""
    own = next((each for each in re.split(r"(?m)^(?=JobId=)", details) if each.startswith(f"JobId={job} ")), "")
    shares = []
    for nodes, megabytes, gres in re.findall(r"(?m)^ +Nodes=(\S+) .* Mem=(\d+) GRES=(.*)", own):
        counts = re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?![^(,])", gres)
        shares.append((nodes, NodeShare(sum(map(int, counts)), int(megabytes) << 20 or None)))
    return shares


@dataclass(frozen=True, kw_only=True)
class Allocation:
    job: str
    nodes: int
    node: str | None
    """Slurm's name for this node. Under salloc, the shell may be on a login node, outside the allocation."""
    task: int
    cpus: int
    """What the job has on this node, as are `gpus` and `memory`."""
    gpus: int
    memory: int | None

    @classmethod
    def current(cls, env: Mapping[str, str] = os.environ) -> "Allocation | None":
        def number(name: str) -> int:
            return int(env[name]) if env.get(name, "").isdecimal() else 0

        def length(name: str) -> int:
            return len([each for each in env.get(name, "").split(",") if each.strip()])

        node, cpus = env.get("SLURMD_NODENAME"), number("SLURM_CPUS_ON_NODE")
        nodes = number("SLURM_JOB_NUM_NODES") or number("SLURM_STEP_NUM_NODES")
        # A shell that came by ssh may be told the job's id, and nothing of what the job has.
        if not (env.get("SLURM_JOB_ID") and nodes):
            return None
        gpus = number("SLURM_GPUS_ON_NODE") or length("SLURM_STEP_GPUS") or length("SLURM_JOB_GPUS")
        if "CUDA_VISIBLE_DEVICES" in env:
            gpus = min(gpus, length("CUDA_VISIBLE_DEVICES"))
        megabytes = number("SLURM_MEM_PER_NODE") or cpus * number("SLURM_MEM_PER_CPU")
        megabytes = megabytes or gpus * number("SLURM_MEM_PER_GPU")
        return cls(
            job=env["SLURM_JOB_ID"],
            nodes=nodes,
            node=node,
            task=number("SLURM_PROCID"),
            cpus=cpus,
            gpus=gpus,
            memory=megabytes << 20 or None,
        )

    @property
    def has_other_nodes(self) -> bool:
        return self.nodes > 1 or not self.node

    def other_nodes(self) -> dict[NodeShare, list[str]]:
        """Their names, by what the job has on them."""
        done = ask_slurm("scontrol", "--details", "show", "job", self.job)
        groups: dict[NodeShare, list[str]] = {}
        for nodes, share in parse_shares(self.job, done.stdout):
            for name in ask_slurm("scontrol", "show", "hostnames", nodes).stdout.split():
                if name != self.node:
                    groups.setdefault(share, []).append(name)
        if not groups:
            said = done.stderr.strip() or "it has none"
            raise FarmError(f"cannot find the nodes of Slurm job {self.job}, which SLURM_JOB_ID names: {said}")
        return groups

    def why_ending(self) -> str:
        """Says why Slurm is taking the allocation away, or returns an empty string."""
        # A controller that cannot be reached is ending no job either.
        with suppress(FarmError):
            if ending := JobState.of(self.job).ending:
                return f"Slurm job {self.job} {ending}"
        return ""

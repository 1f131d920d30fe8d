"""The environment that a stage's command sees."""

import json
import math
import os
from pathlib import Path

import farm
from farm import channel
from farm.runner.messages import AttemptSpec
from farm.runner.stop_control import RECORD_SHARE
from farm.runner.workspace import Workspace
from farm.suite.template import render_text
from farm.util.environment import OWN_THREADS_VARIABLE, QUIET_RAY

Env = dict[str, str]
BOOT_FOLDER = Path(farm.__file__).with_name("probe") / "boot"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK", "CROSS_RANK")
# Lightning, Accelerate and JAX would take the ranks of a Slurm job, or of its MPI plugin, for their own.
_SCHEDULER_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_")


def inherited(spec: AttemptSpec) -> Env:
    """The driver's variables, or on other nodes the node's, without Ray's, a launcher's or others' secrets."""
    withheld = holders_of_secrets(spec)
    return {name: value for name, value in _candidates(spec).items() if name not in withheld} | spec.secrets


def holders_of_secrets(spec: AttemptSpec) -> list[str]:
    """The ordinary variables that a job does not get, because they hold a secret that is not its own."""
    secrets = [each for each in spec.hidden.values if not any(each in own for own in spec.secrets.values())]
    # A folder that is called secret may well be the start of an entry in PATH.
    return [
        name
        for name, value in _candidates(spec).items()
        if any(secret in value and (secret == value or not os.path.isdir(secret)) for secret in secrets)
    ]


def _candidates(spec: AttemptSpec) -> Env:
    source = spec.local.environment if spec.local else os.environ
    names = {*_RANK_VARIABLES, *spec.hidden.names}
    prefixes = ("RAY_", "FARM_", "TORCHELASTIC_", *_SCHEDULER_PREFIXES)
    return {name: value for name, value in source.items() if not name.startswith(prefixes) and name not in names}


def placeholders(spec: AttemptSpec, workspace: Workspace, address: str, port: int) -> dict[str, str]:
    resources = spec.stage.resources
    return {
        **{f"matrix.{name}": value for name, value in spec.job.matrix.items()},
        "job.name": spec.job.name,
        "job.dir": str(workspace.job_dir),
        "stage.port": str(port),
        "stage.master_addr": address,
        "stage.gpus": str(math.ceil(spec.stage.gpus_written)),
        "stage.nodes": str(resources.nodes),
        "node.rank": str(spec.node_rank),
    }


def stage_variables(spec: AttemptSpec, workspace: Workspace, values: Env, devices: list[str], path: list[str]) -> Env:
    stage, resources = spec.stage, spec.stage.resources
    env = inherited(spec)
    # Thread pools would otherwise size themselves by the whole node.
    threads = str(max(int(resources.cpus) // (stage.processes or 1), 1))
    inherits_threads = "OMP_NUM_THREADS" in env and bool(spec.local or OWN_THREADS_VARIABLE in os.environ)
    sets_threads = "OMP_NUM_THREADS" in stage.env or inherits_threads
    env["OMP_NUM_THREADS"] = env["OMP_NUM_THREADS"] if inherits_threads else threads
    env |= QUIET_RAY | {"RAY_TMPDIR": str(workspace.channel), "RAY_DEDUP_LOGS": "0", "PYTHONUNBUFFERED": "1"}
    env |= {"MASTER_ADDR": values["stage.master_addr"], "MASTER_PORT": values["stage.port"]}
    env["PET_MASTER_PORT"] = values["stage.port"]
    if resources.nodes > 1:
        env |= {"PET_NNODES": str(resources.nodes), "PET_NODE_RANK": str(spec.node_rank)}
        env["PET_MASTER_ADDR"] = values["stage.master_addr"]
    if 0 < resources.gpus < 1 or (resources.gpus and (stage.processes or 1) > 1):
        # JAX takes three quarters of each GPU that it sees as it starts, and TensorFlow, for its data, nearly all.
        env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"} | env
    if stage.seed is not None:
        # The order of a set of strings, and so of many a vocabulary, depends on it.
        env["PYTHONHASHSEED"] = str(stage.seed)
    env |= {name: render_text(value, values) for name, value in stage.env.items()}
    env["PATH"] = os.pathsep.join([*path, env.get("PATH", os.defpath)])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOT_FOLDER), env.get("PYTHONPATH")]))
    env["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    info = stage.info
    env["FARM_STAGE"] = json.dumps(
        {
            "probe": stage.probe and (info.kind not in ("command", "convert") or bool(stage.checks or info.steps)),
            "from_step": info.from_step if info.kind == "resume" else None,
            "resumes": stage.resumes is not None,
            "is_resumed": info.is_resumed,
            "resumed_at": info.resumed_at,
            "seed": stage.seed,
            "record_seconds": RECORD_SHARE * stage.grace,
            "folder": os.path.realpath(workspace.cwd),
            "devices": devices,
            "cpus": resources.cpus,
            "threads": None if sets_threads else int(threads),
            "nodes": resources.nodes,
            "copy": spec.original and [spec.original, str(workspace.root)],
        }
    )
    env[channel.FOLDER_VARIABLE] = str(workspace.channel)
    for name, number in ((channel.EXIT_AFTER_VARIABLE, info.exit_after), (channel.FROM_STEP_VARIABLE, info.from_step)):
        if number is not None:
            env[name] = str(number)
    return env


def rank_variables(spec: AttemptSpec) -> list[Env]:
    """Each process's variables. A single one gets none, since LOCAL_RANK puts Accelerate in distributed mode."""
    processes, nodes = spec.stage.processes, spec.stage.resources.nodes
    if processes is None and nodes == 1:
        return [{}]
    count = processes or 1
    numbers = [
        (spec.node_rank * count + local, local, nodes * count, count, *[spec.node_rank] * 3) for local in range(count)
    ]
    return [dict(zip(_RANK_VARIABLES, map(str, row), strict=True)) for row in numbers]

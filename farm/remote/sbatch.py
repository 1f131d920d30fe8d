"""Asks sbatch for an allocation that fits a plan."""

import math
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.driver.options import Options
from farm.model.plan import Plan
from farm.util.environment import IMPORT_FOLDER
from farm.util.errors import InputError

# The driver, Ray and its object store share the job's memory with the stages.
_OWN_MEGABYTES = 2048
_REFUSED = {
    r"--array|-a": "the sweep is one job, and a `matrix` varies it",
    r"--wrap": "the farm gives sbatch its script",
    r"--wait(?!-)|-W|--test-only|--quiet|-Q": "the farm needs the job's id at once, and follows the job itself",
    r"--requeue": "a run that was cut short has ended; use --rerun-failed",
    r"--export[= ](?!ALL)|--export-file": "secrets and the history's URL reach the job in its environment",
}


def request(
    plan: Plan, options: Options, nodes: int | None, given: Sequence[str], env: Mapping[str, str] = os.environ
) -> list[str]:
    """The user's options, after those that ask for what the largest stage needs and the user has not named."""
    for pattern, reason in _REFUSED.items():
        if found := re.search(rf"(?:^|\0)({pattern})", "\0".join(given).replace("--export\0", "--export=")):
            raise InputError(f"sbatch's {found[1].rstrip('=')} does not go with --slurm: {reason}")
    # SBATCH_GRES stands for --gres, and so on.
    named = [*given, *(name.replace("SBATCH_", "--").lower() for name in env if name.startswith("SBATCH_"))]
    needs = [stage.resources for job in plan.jobs for stage in job.stages]
    cpus = options.num_cpus or math.ceil(max(each.cpus for each in needs))
    gpus = math.ceil(max(each.gpus for each in needs)) if options.num_gpus is None else 0
    memory = math.ceil(max(each.memory for each in needs) / (1 << 20))
    defaults = {
        r"--nodes|-N|--nodelist|-w|--nodefile|-F": f"--nodes={max(each.nodes for each in needs)}" * (nodes is None),
        r"--cpus|-c|--ntasks|-n|--mincpus|--exclusive": f"--mincpus={cpus}",
        r"--gres(?!.flags)|--gpus|-G|--tres.per": f"--gres=gpu:{gpus}" * bool(gpus),
        r"--mem(?!.bind)": f"--mem={memory + _OWN_MEGABYTES}M" * bool(memory),
    }
    own = [word for pattern, word in defaults.items() if word and not any(re.match(pattern, each) for each in named)]
    return [*own, *([f"--nodes={nodes}"] if nodes else []), *given]


def sbatch(name: str, wanted: Sequence[str], command: Sequence[str], log: Path, env: dict[str, str]) -> tuple[str, str]:
    """Returns the job's id, and its cluster if sbatch names one. In the name of `log`, `%j` stands for that id."""
    # Slurm expands `%` in the whole path, and nothing in a path that has a backslash.
    output = os.devnull if "\\" in str(log) else f"{str(log.parent).replace('%', '%%')}/{log.name}"
    own = ["--parsable", f"--job-name={name}", f"--output={output}", "--open-mode=append", "--export=ALL"]
    # The user's --output gets only Slurm's messages.
    target = shlex.quote(str(log.parent)) + "/" + log.name.replace("%j", '"$SLURM_JOB_ID"')
    script = f"cd {shlex.quote(str(IMPORT_FOLDER))} && exec {shlex.join(command)} >> {target} 2>&1"
    try:
        words = ["sbatch", *own, "--no-requeue", f"--wrap={script}", *wanted]
        done = subprocess.run(words, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError("--slurm needs Slurm's sbatch, which is not on PATH") from None
    # A site's plugin may print lines of its own.
    if done.returncode or not (found := re.search(r"^(\d+)(?:;(\S+))?$", done.stdout, re.MULTILINE)):
        raise InputError(f"`sbatch {shlex.join(wanted)}` was refused:\n{(done.stderr or done.stdout).strip()}")
    return found[1], found[2] or ""

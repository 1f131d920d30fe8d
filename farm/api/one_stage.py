"""Plans one command as a train stage, for `farm watch` and `farm init`."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.model.plan import JobPlan, Plan, Resources, StagePlan
from farm.runner.interpreters import installed_packages
from farm.suite.template import literal

_FRAMEWORKS = {"torch", "jax", "tensorflow"}


def one_stage_plan(
    name: str, command: Sequence[str], sources: dict[str, str], python: str | None = None, **settings: Any
) -> Plan:
    """The stage gets the whole machine, as the command would have without the farm."""
    resources = Resources(cpus=len(os.sched_getaffinity(0)), gpus=visible_gpus())
    stage = StagePlan(name="train", run=_command_line(command), resources=resources, **settings)
    job = JobPlan(name=name, stages=(stage,), python=python)
    return Plan(name=name, folder=Path.cwd(), jobs=(job,), custom_checks=sources)


def shell_python(command: Sequence[str]) -> str | None:
    """Returns the shell's `python` if it belongs to a training environment other than the farm's.

    A job's `python` is the farm's own by default, which lacks the user's packages if the farm is installed apart.
    """
    found = shutil.which("python")
    if found is None or any(re.search(r"/python[\d.]*(?: |$)", word) for word in command[:1]):
        return None
    python = Path(found).absolute()
    is_another = not python.parent.samefile(Path(sys.executable).parent)
    return str(python) if is_another and _FRAMEWORKS & installed_packages(python).keys() else None


def _command_line(words: Sequence[str]) -> str:
    """One word with spaces in it is taken for a shell command, unless it names a program."""
    if len(words) == 1 and " " in words[0] and not shutil.which(words[0]):
        return literal(words[0])
    assigned = [re.fullmatch(r"(\w+=)(.*)", word, re.DOTALL) for word in words]
    count = next((index for index, match in enumerate(assigned) if not match), len(words))
    settings = [match[1] + shlex.quote(match[2]) for match in assigned[:count] if match]
    return literal(" ".join([*settings, shlex.join(words[count:])]))


def visible_gpus() -> int:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and Path("/proc/driver/nvidia").exists():
        return len([name for name in listed.split(",") if name.strip() not in ("", "-1")])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))

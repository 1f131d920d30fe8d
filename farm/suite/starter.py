"""Writes a first suite from a trial run of a command."""

import json
import math
import os
import re
import shlex
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from farm.events import Event, Metrics
from farm.model.plan import JobPlan
from farm.model.result import StageResult
from farm.util.excerpts import printable


def _scalar(text: str) -> str:
    """Quotes text for YAML, where it needs quotes."""
    plain = re.fullmatch(r"[\w/][\w/. =-]*[\w/]", text) and text != "null"
    return text if plain else json.dumps(text, ensure_ascii=False)


def _sure_step(last: int, reward: str | None, events: Iterable[Event]) -> int:
    """A step that every whole run logs. A script that logs when an episode ends has a different last step each time."""
    rewards = (each for each in events if isinstance(each, Metrics) and reward in each.values) if reward else ()
    steps = sorted({each.step for each in rewards if each.step is not None})
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    # The first and the last line are often off the interval.
    return max(last - 3 * max(gaps), last // 2, 1) if len(set(gaps[1:-1])) > 1 else last


def starter_suite(path: Path, job: JobPlan, trial: StageResult, timed_out: bool, events: Iterable[Event]) -> str:
    stage = job.stages[0]
    to_cwd = os.path.relpath(Path.cwd(), path.absolute().parent)
    command = stage.run if to_cwd == "." else f"cd {shlex.quote(to_cwd)} && {stage.run}"
    script = re.search(r"(\w+)\.(?:py|sh)\b", stage.run)
    last, bound = trial.last_step or 1, trial.exit_after or 1
    if trial.bounded or timed_out or trial.stopped_early:
        length = [f"exit_after: {min(last, bound) if timed_out else bound}    # more steps give more reliable checks"]
    else:
        length = [
            f"steps: {_sure_step(last, trial.series.get('reward'), events)}    # the last step that it must reach"
        ]
    if stage.info.profile != "auto":
        profile = [f"profile: {stage.info.profile}"]
    else:
        profile = ["# profile: rl    # recognised, so the reward is judged and not the loss"] * (
            "reward" in trial.series
        )
    named = ", ".join(
        f"{kind}: {_scalar(name)}" for kind, name in trial.series.items() if not name.startswith("probe/")
    )
    failed = [finding for finding in trial.findings if finding.check != "timeout"]
    lines = [
        "kind: train",
        f"run: {_scalar(command)}",
        *length,
        *profile,
        f"seed: {stage.seed}"
        if stage.seed is not None
        else "# seed: 0    # if the script seeds nothing; its runs then repeat, and small changes show",
        f"timeout: {max(10, math.ceil(trial.seconds * 10 / 60))}m",
        *([f"# series: {{{named}}}    # the metrics that the farm chose; set this to choose others"] if named else []),
        "# checkpoint: ${{ job.dir }}/final    # make the command save here to have the checkpoint checked",
        *(f"# The trial failed {each.check}: {' '.join(printable(each.message).split())}" for each in failed),
        "# checks:    # in addition to those that are on by default",
        "#   grad_sync: {every: 4}",
        '#   assert: ["loss < 2.0"]',
    ]
    head = [
        "# Give this file to `farm run`. `farm schema` prints a JSON Schema of its keys, for your editor.",
        f"name: {_scalar(Path.cwd().name or 'suite')}",
        "jobs:",
        f"  - name: {_scalar(script[1] if script else 'train')}",
        *([f"    python: {_scalar(job.python)}    # the one that your shell had on its PATH"] if job.python else []),
        f"    resources: {{gpus: {stage.resources.gpus:g}, cpus: {stage.resources.cpus:g}}}"
        "    # as in the trial run; ask for less to run more jobs at once",
        "    stages:",
    ]
    return "\n".join([*head, "      - " + "\n        ".join(lines)]) + "\n"

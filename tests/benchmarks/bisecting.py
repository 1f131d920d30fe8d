"""`farm bisect` beside `git bisect run` with whole runs, on 64 commits: python -m tests.benchmarks.bisecting"""

import json
import os
import tempfile
import time
from pathlib import Path

from tests.helpers.commands import FARM, farm
from tests.revisions.repository import sixty_four_commits, toy

STEPS = 200

if __name__ == "__main__":
    os.environ.update(STEPS=str(STEPS), PACE="0.05", PYTHONDONTWRITEBYTECODE="1")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARM_HOME"] = f"{scratch}/home"
        repository = toy(Path(scratch, "toy"))
        first, culprit = repository.git("rev-parse", "HEAD"), sixty_four_commits(repository)

        began = time.monotonic()
        done = farm(
            "bisect", "suite.yaml", "--good", first, "--json", "--num-cpus", 7, "--num-gpus", 4, cwd=repository.path
        )
        found, ours = json.loads(done.stdout), time.monotonic() - began

        # The peer is spared confirming the ends, and needs only one good run to compare with.
        began = time.monotonic()
        repository.git("checkout", "--quiet", first)
        os.system(f"{repository.path}/env/bin/toy-train > {scratch}/good.log")
        repository.git("bisect", "start", "main", first)
        judge = f"{FARM} check {scratch}/log " + f"--baseline {scratch}/good.log " * 3
        repository.git(
            "bisect",
            "run",
            "bash",
            "-c",
            f"env/bin/toy-train > {scratch}/log || exit 125; echo >> {scratch}/runs; {judge}",
        )
        theirs, runs = time.monotonic() - began, len(Path(scratch, "runs").read_text()) + 1
        named = repository.git("rev-parse", "refs/bisect/bad")

    print(
        f"farm bisect:    right={found['first_bad'] == culprit} {ours:.0f} s, {found['steps']} steps, {found['trials']} runs, {found['rounds']} rounds"
    )
    print(f"git bisect run: right={named == culprit} {theirs:.0f} s, {runs * STEPS} steps, {runs} runs")
    print(f"ratios: wall time {ours / theirs:.2f}, steps {found['steps'] / (runs * STEPS):.2f}")

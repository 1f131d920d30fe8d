"""Kills one part of a running sweep, and says what came of it."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers.commands import marked, result_in, start_farm, wait_for

VICTIMS = ("node", "runner", "monitor", "driver")
SUITE = """
name: chaos
defaults: {resources: {gpus: 1}, env: {PACE: 0.1, CHILDREN: 1}, checks: {baseline: false, speed: false}}
jobs:
  - name: pipeline
    stages:
      - {kind: train, run: "python fake.py && echo kept > ${{ job.dir }}/state", steps: 30, checks: {progress: {values: 30}}}
      - {kind: resume, run: "grep kept ${{ job.dir }}/state && python fake.py first=11", from_step: 10, steps: 30}
  - name: nan
    stages: [{kind: train, run: python fake.py steps=600 nan=45}, {kind: command, run: "true"}]
  - name: crash
    stages: [{kind: train, run: python fake.py steps=60 crash=40}]
  - name: two-nodes
    resources: {nodes: 2}
    stages: [{kind: train, run: python fake.py steps=40, steps: 40}]
"""
UNDISTURBED = {
    "pipeline": [("passed", []), ("passed", [])],
    "nan": [("regressed", [("finite", 45)]), ("skipped", [])],
    "crash": [("crashed", [("exit", 39)])],
    "two-nodes": [("passed", [])],
}


def verdicts(result):
    return {
        job["name"]: [
            (stage["status"], [(each["check"], each["step"]) for each in stage["findings"]]) for stage in job["stages"]
        ]
        for job in result["jobs"]
    }


def disturb(cluster, folder, victim, chance):
    """Gives the faults found: none, if the sweep ended as an undisturbed one does and left nothing behind."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).parents[1] / "programs/fake.py", folder)
    (folder / "suite.yaml").write_text(SUITE)
    env = cluster.env | {"FARM_HOME": str(folder / "home")}
    driver = start_farm("run", "suite.yaml", "--out", "out", "--address", cluster.address, cwd=folder, env=env)
    wait_for(lambda: cluster.processes("fake.py"))
    time.sleep(chance.uniform(0, 4))
    if victim == "node":
        cluster.kill_node(chance.choice(list(cluster.nodes)[1:]))
        cluster.add_worker()
    elif victim:
        with suppress(psutil.NoSuchProcess):
            (driver if victim == "driver" else chance.choice(cluster.processes(f"ray::{victim.title()}"))).kill()
    output = driver.communicate()[0]
    result, faults = result_in(folder / "out"), []
    if victim == "driver" and result["status"] == "passed":
        faults.append("result.json says passed")
    if victim != "driver" and (verdicts(result), driver.returncode) != (UNDISTURBED, 1):
        faults.append(f"other verdicts:\n{output}")
    for what, left in (("processes", lambda: stage_processes(cluster)), ("placement groups", cluster.placement_groups)):
        try:
            wait_for(lambda left=left: not left(), 30)
        except AssertionError:
            faults.append(f"{what} were left: {left()}")
    return faults, sum(max(stage["attempts"] - 1, 0) for job in result["jobs"] for stage in job["stages"])


def stage_processes(cluster):
    found = cluster.processes("supervisor.py")
    for process in (each for mark in cluster.marks for each in marked(mark)):
        with suppress(psutil.Error):
            found += [process] * ("FARM_SUPERVISOR" in process.environ())
    return found

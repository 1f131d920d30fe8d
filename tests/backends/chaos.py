"""Runs a small sweep with planted regressions while one fault strikes, and lists what went wrong."""

import re
import shutil
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from tests.helpers.commands import marked, result_in, start_farm, wait_for

SUITE = """
name: chaos
defaults: {resources: {gpus: 1}, env: {PACE: 0.05}, stall: 3s, timeout: 30s}
jobs:
  - name: pipeline
    stages:
      - kind: train
        run: python fake.py children=1 && { head -c 99K /dev/zero > ${{ job.dir }}/state || true; }
        steps: 30
        checks: {progress: {values: 30}}
      - kind: resume
        run: test $(wc -c < ${{ job.dir }}/state) = 101376 && python fake.py first=11
        from_step: 10
        steps: 30
  - name: shifted
    stages: [{kind: train, run: python fake.py steps=40 shift=$(cat shift)}]
  - name: nan
    stages: [{kind: train, run: python fake.py children=1 steps=400 nan=35}, {kind: command, run: "true"}]
  - name: crash
    stages: [{kind: train, run: python fake.py steps=60 crash=30}]
  - name: hang
    stages: [{kind: train, run: python fake.py hang=10}]
  - name: two-nodes
    resources: {nodes: 2}
    stages: [{kind: train, run: python lockstep.py 30 6, steps: 30}]
"""
UNDISTURBED = {
    "pipeline": [("passed", []), ("passed", [])],
    "shifted": [("regressed", ["above-band"])],
    "nan": [("regressed", ["not-finite"]), ("skipped", [])],
    "crash": [("crashed", ["exception"])],
    "hang": [("regressed", ["stalled"])],
    "two-nodes": [("passed", [])],
}


def write_project(folder, shift):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("fake.py", "lockstep.py"):
        shutil.copy(Path(__file__).parents[1] / "programs" / name, folder)
    (folder / "suite.yaml").write_text(SUITE)
    (folder / "shift").write_text(str(shift))


class Scene:
    """The sweeps of one fault. They join `cluster`, or without one each starts an embedded Ray."""

    def __init__(self, folder, chance, cluster=None, history=None, pause=None):
        self.folder, self.chance, self.cluster = folder, chance, cluster
        self.pause = pause or chance.uniform(4, 9)
        self.home, self.history, self._seeded = folder / "home", folder / "history/history.db", history
        self.mark, self.drivers, self.cleanup = str(folder), {}, ExitStack()
        self.cause = None
        """A pattern for the message of an `error`. With None, the fault must cause no error."""
        self.kills_driver = False
        self.note = ""
        self.jobs = [
            name for name in UNDISTURBED if (history or name != "shifted") and (cluster or name != "two-nodes")
        ]
        self.stages, self._stored = [], None
        write_project(folder, 1.2)

    def copy_history(self):
        self.history.parent.mkdir(exist_ok=True)
        if self._seeded and not self.history.exists():
            shutil.copy(self._seeded, self.history)

    def start(self, out="out"):
        self.copy_history()
        if self._stored is None:
            self._stored = self._rows()
        where = ["--address", self.cluster.address] if self.cluster else ["--num-cpus", 2, "--num-gpus", 2]
        env = (self.cluster.env if self.cluster else {}) | {"FARM_HOME": str(self.home), "MARK": self.mark}
        flags = ["--out", out, "--history", self.history, *where, *(f"-k{name}" for name in self.jobs)]
        driver = self.drivers[out] = start_farm("run", "suite.yaml", *flags, cwd=self.folder, env=env)
        return driver

    def start_and_wait(self):
        """Returns the driver at a seeded moment after the first stage has begun."""
        driver = self.start()
        wait_for(lambda: driver.poll() is not None or any(self.folder.glob("out/stages/*/*")), 300)
        time.sleep(self.chance.uniform(0, 4))
        return driver

    def own_processes(self):
        return marked(self.mark)

    def finish(self):
        """Waits for the sweeps, so that a fault can last until their end."""
        for driver in self.drivers.values():
            if not hasattr(driver, "output"):
                try:
                    driver.output = driver.communicate(timeout=400)[0]
                except subprocess.TimeoutExpired:
                    driver.kill()
                    driver.output = "the sweep hung\n" + driver.communicate()[0]

    def _rows(self):
        if not self.history.exists():
            return []
        with closing(sqlite3.connect(self.history)) as store:
            store.row_factory, store.text_factory = sqlite3.Row, bytes
            assert store.execute("PRAGMA integrity_check").fetchone()[0] == b"ok"
            has_table = store.execute("SELECT 1 FROM sqlite_master WHERE name = 'farm_stages'").fetchone()
            return list(map(dict, store.execute("SELECT * FROM farm_stages"))) if has_table else []

    def problems(self):
        self.finish()
        left = self._leftovers()
        rows = self._rows()
        found = [f"lost: the stored stage {row['id']} is gone or changed" for row in self._stored if row not in rows]
        for out, driver in self.drivers.items():
            (self.folder / f"{Path(out).name}.txt").write_text(driver.output)
            found += self._wrong_verdicts(self.folder / out, driver, rows)
        return found + left

    def _wrong_verdicts(self, out, driver, rows):
        found = [
            f"verdict: the output has {words!r}" for words in ("internal error", "sweep hung") if words in driver.output
        ]
        result = result_in(out) if (out / "result.json").exists() else {"status": None, "jobs": [], "run": ""}
        is_dead = self.kills_driver and driver.returncode == -9
        stored = {
            (row["job"].decode(), row["stage"].decode()): row for row in rows if row["run"].decode() == result["run"]
        }
        for job in result["jobs"]:
            for stage, expected in zip(job["stages"], UNDISTURBED[job["name"]], strict=True):
                self.stages.append(stage)
                name, status, row = (
                    f"{job['name']}/{stage['name']}",
                    stage["status"],
                    stored.get((job["name"], stage["name"])),
                )
                said = " ".join([stage["reason"], *(each["message"] for each in stage["findings"])])
                codes = [each["code"] for each in stage["findings"] if each["check"] != "farm"]
                if codes == ["stalled", "timeout"]:
                    # While the monitor is paused, nothing stops a job that hangs before its timeout does.
                    codes.pop()
                named = self.cause and re.search(self.cause, said)
                excused = (status == "error" and named) or (status == "skipped" and job["status"] != "passed")
                if (status, codes) != expected and not excused:
                    found.append(f"verdict: {name} is {status}: {said}")
                if status in ("passed", "regressed", "crashed") and not (row or named or is_dead):
                    found.append(f"lost: {name} is not in the history")
                if row and row["trusted"] and (expected[0] != "passed" or status in ("regressed", "crashed")):
                    found.append(f"verdict: {name} is trusted")
        statuses = {stage["status"] for job in result["jobs"] for stage in job["stages"]}
        if result["status"] in ("passed", "running"):
            found.append(f"verdict: result.json says {result['status']}")
        explained = driver.returncode == 3 and self.cause and re.search(self.cause, driver.output)
        if not (is_dead or explained or (driver.returncode == 1 and statuses & {"regressed", "crashed"})):
            found.append(f"verdict: the exit status is {driver.returncode}: {driver.output[-300:]}")
        return found

    def _leftovers(self):
        found, kinds = [], {"processes": self.own_processes}
        if self.cluster:
            kinds |= {
                "stage processes": lambda: stage_processes(self.cluster),
                "placement groups": self.cluster.placement_groups,
            }
        for what, left in kinds.items():
            try:
                wait_for(lambda left=left: not left(), 30)
            except AssertionError:
                found.append(f"left: {what}: {left()}")
        return found


def stage_processes(cluster):
    found = cluster.processes("supervisor.py")
    for process in cluster.processes(""):
        with suppress(psutil.Error):
            found += [process] * ("FARM_SUPERVISOR" in process.environ())
    return found


def disturb(fault, scene):
    """Returns the problems: none, if every verdict is right, no stored run is lost, and nothing is left running."""
    with scene.cleanup:
        try:
            fault(scene)
            return scene.problems()
        finally:
            for process in scene.own_processes():
                with suppress(psutil.Error):
                    process.kill()

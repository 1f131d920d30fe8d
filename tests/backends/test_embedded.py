import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from farm.history import open_history
from tests.helpers.commands import marked, result_in, wait_for


class Sweep:
    def __init__(self, troubles):
        self.mark = self.out = uuid.uuid4().hex
        words = [sys.executable, f"{os.environ['PROGRAMS']}/troubled_start.py", troubles, "run", "s.yaml"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = subprocess.Popen([*words, "--out", self.out], env=os.environ | {"MARK": self.mark}, **pipes)

    def wait(self):
        self.output = self.process.communicate()[0]
        return self.process.returncode

    def read(self, name):
        return Path(self.out, name).read_text()

    @property
    def folders(self):
        return set(map(Path, Path(f"made-{self.mark}").read_text().split()))

    def left_nothing(self):
        return not marked(self.mark) and not any(folder.exists() for folder in self.folders)


@pytest.fixture(autouse=True)
def suite(write):
    write("s.yaml", "jobs: [{name: j, stages: [{kind: command, run: 'true'}]}]")


def stored():
    with open_history(None) as history:
        assert not history.running()
        return [(stage.status, stage.reason) for stage in history.recent(9)]


def test_sweeps_that_start_together_pass_despite_a_dead_raylet_and_an_agent_that_never_answers():
    retried, slow = Sweep("killed"), Sweep("slow-agent")
    assert (retried.wait(), slow.wait()) == (0, 0), retried.output + slow.output
    assert "try 1 of 3 to start Ray failed: its raylet was ended by signal 9" in retried.read("farm.log")
    assert (len(retried.folders), len(slow.folders), stored()) == (2, 1, [("passed", "")] * 2)
    wait_for(lambda: retried.left_nothing() and slow.left_nothing(), 30)


def test_a_ray_that_never_starts_gives_its_reason_everywhere():
    sweep = Sweep("killed,killed,refuses")
    assert sweep.wait() == 3
    [(status, reason)] = stored()
    texts = [sweep.output, reason, *map(sweep.read, ("result.json", "report.html", "junit.xml", "farm.log"))]
    assert all(
        "in 3 tries: its raylet exited with status 1" in text and "store memory should be" in text for text in texts
    )
    assert status == "error" and len(sweep.folders) == 3 and sweep.left_nothing()


def test_a_ray_that_has_no_room_to_start_names_the_disk():
    sweep = Sweep("no-room,no-room,no-room")
    assert sweep.wait() == 3
    assert "the disk is full" in sweep.output and "which holds the temporary folder" in sweep.output


def test_a_driver_that_is_killed_while_ray_starts_leaves_nothing():
    sweep = Sweep("driver-killed")
    assert sweep.process.wait() == -9
    wait_for(lambda: result_in(sweep.out)["status"] == "error" and sweep.left_nothing(), 60)
    assert stored() == [("error", "its driver died")]
    sweep.wait()

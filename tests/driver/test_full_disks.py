"""Each sweep runs in a mount namespace of its own, where small disks really fill up."""

import json
import os
import sqlite3
import subprocess

import pytest

from tests.conftest import PROGRAMS
from tests.helpers.commands import FARM, result_in
from tests.helpers.machine import OWN_MOUNTS, require_own_mounts

FILL = "cat /dev/zero > $DIR/filler 2> /dev/null"
SAVE = "import os, torch; torch.save(torch.ones(10**6), os.environ['DIR'] + '/last.pt')"
CASES = {
    "torch": (f'python fake.py && python -c "{SAVE}" || {{ rm $DIR/*; exit 1; }}', "error"),
    "cut-short": ("python fake.py; head -c 9M /dev/zero > $DIR/last.pt || true", "error"),
    "inodes": ("touch $DIR/{1..99} || true; python fake.py", "error"),
    "for-a-while": (f"{FILL} || true; sleep 3; rm $DIR/filler; python fake.py", "error"),
    "lost-report": ("ln -sf /dev/full $FARM_CHANNEL/events; python -c 'import farm; farm.report(1, loss=1)'", "error"),
    "nan": (f"{FILL} || true; python fake.py nan=9", "regressed"),
    "bug": (f"{FILL} || true; python fake.py crash=9", "crashed"),
    "words": ("python fake.py; echo 'OSError: [Errno 28] No space left on device'; exit 1", "crashed"),
    "roomy": ("python fake.py; echo 'No space left on device'; head -c 99K /dev/zero > $DIR/state", "passed"),
}


@pytest.fixture
def in_own_mounts(tmp_path, fake):
    require_own_mounts(tmp_path)

    def run(script):
        done = subprocess.run([*OWN_MOUNTS, "bash", "-c", script, FARM], capture_output=True, text=True)
        assert "Traceback" not in done.stderr and "internal error" not in done.stderr, done.stderr
        return done

    return run


def trusted(history):
    return sqlite3.connect(history).execute("SELECT job FROM farm_stages WHERE trusted").fetchall()


def test_a_full_job_dir_is_an_error_and_the_jobs_own_faults_stand(in_own_mounts, write):
    mount = {"kind": "command", "run": "mount -t tmpfs -o size=1m,nr_inodes=50 none $DIR"}
    jobs = [{"name": name, "stages": [mount, {"kind": "train", "run": run}]} for name, (run, _) in CASES.items()]
    jobs[1]["stages"][1]["checkpoint"] = "${{ job.dir }}/last.pt"
    write("s.yaml", json.dumps({"defaults": {"env": {"DIR": "${{ job.dir }}"}}, "jobs": jobs}))
    done = in_own_mounts('"$0" run s.yaml --out out --num-cpus 2')
    stages = {job["name"]: job["stages"][1] for job in result_in("out")["jobs"]}
    assert [each["status"] for each in stages.values()] == [status for _, status in CASES.values()], done.stdout
    for name in ("torch", "cut-short", "inodes", "for-a-while"):
        (finding,) = stages[name]["findings"]
        assert finding["code"] == "disk-full" and f"/{name}/dir, which holds job.dir" in finding["message"]
    assert "no inodes" in stages["inodes"]["findings"][0]["message"]
    assert "the temporary folder" in stages["lost-report"]["findings"][0]["message"]
    assert len(trusted("home/history.db")) == len(CASES) + 1


def test_a_full_home_still_gets_its_result_and_keeps_its_history(in_own_mounts, write, tmp_path):
    write(
        "s.yaml",
        """
        jobs:
          - name: j
            stages:
              - {kind: train, run: python fake.py}
              - {kind: train, name: fills, run: "cat /dev/zero > ${{ job.dir }}/filler; python fake.py steps=999"}
        """,
    )
    done = in_own_mounts("""
        mkdir home && mount -t tmpfs -o size=8m none home
        "$0" run s.yaml; echo "status $?"
        cp -r home/history.db home/runs/* .
        cat /dev/zero > home/more
        "$0" run s.yaml --out out 2>&1; echo "then $?"
        cmp history.db home/history.db && echo unchanged
    """)
    assert "status 3" in done.stdout and "then 3" in done.stdout and "unchanged" in done.stdout, done.stdout
    assert "/home, which holds the history" in done.stdout.partition("status 3")[2]
    (result,) = (result_in(each.parent) for each in tmp_path.glob("2*/result.json"))
    first, fills = result["jobs"][0]["stages"]
    assert (result["status"], first["status"], fills["findings"][0]["code"]) == ("error", "passed", "disk-full")
    assert trusted("history.db") == [("j",)]


@pytest.mark.parametrize("lack", ["space", "inodes"])
def test_a_tmp_that_fills_up_after_ray_has_started_is_named(in_own_mounts, write, monkeypatch, lack):
    write("s.yaml", "jobs: [{name: j, stages: [{kind: train, run: python fake.py}]}]")
    monkeypatch.setenv("SHARED_MOUNTS", os.readlink("/proc/self/ns/mnt"))
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS.parents[1]))
    done = in_own_mounts(f'python "$PROGRAMS/full_tmp.py" {lack} run s.yaml --out out --num-cpus 1')
    (stage,) = result_in("out")["jobs"][0]["stages"]
    assert (done.returncode, stage["status"], stage["attempt_log"]) == (3, "error", []), done.stdout
    # If the raylet dies before any stage is due, it is the whole run that reports it.
    said = done.stdout + done.stderr
    assert f"no {lack}" in said and "the disk at /tmp, which holds the temporary folder" in said, said

"""A user's project that holds the programs, driven through the installed `farm` command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

FARM = Path(sys.executable).with_name("farm")
PROGRAMS = Path(__file__).with_name("programs")
yaml = YAML(typ="safe", pure=True)


class Project:
    def __init__(self, folder, python):
        self.folder, self.python, self.home = folder, python, folder / ".farm"
        shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)

    def farm(self, *arguments, fault=False):
        # A checkpoint that an earlier command left must not stand in for one that this command should write.
        shutil.rmtree(self.folder / "output", ignore_errors=True)
        return subprocess.run(
            [FARM, *arguments],
            cwd=self.folder,
            env={**os.environ, "FARM_HOME": str(self.home), "FAULT": "1" if fault else "0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def init(self, case):
        return self.farm("init", "--suite", f"{case.name}.yaml", "--", self.python, *case.arguments)

    def written_job(self, case):
        suite = yaml.load(self.folder / f"{case.name}.yaml")
        assert suite.keys() == {"name", "jobs"}, "the jobs share one suite here, which would lose any other key"
        (job,) = suite["jobs"]
        return job

    def run(self, jobs, *options, fault=False):
        """Run each case's job in one suite, so that Ray starts once. Return each case's stages in each run."""
        if not jobs:
            return {}
        yaml.dump({"name": "field", "jobs": list(jobs.values())}, self.folder / "farm.yaml")
        earlier = set(self.home.glob("runs/*/result.json"))
        done = self.farm("run", "farm.yaml", *options, fault=fault)
        paths = sorted(set(self.home.glob("runs/*/result.json")) - earlier)
        assert paths and done.returncode in (0, 1, 3), done.stdout
        runs = [read_stages(path) for path in paths]
        return {case: [run[job["name"]] for run in runs] for case, job in jobs.items()}


def read_stages(path):
    """Each job's stages by name, with the full path of their folders."""
    return {
        job["name"]: {
            stage["name"]: {**stage, "folder": path.parent / (stage["folder"] or "")} for stage in job["stages"]
        }
        for job in json.loads(path.read_text())["jobs"]
    }

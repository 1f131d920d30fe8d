"""Makes a repository whose `src/` package is installed in editable mode, and is run through a console script."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

TRAINER = """
import math, os, time
from toy.settings import FACTOR

def main():
    for step in range(1, int(os.environ.get("STEPS", 60)) + 1):
        time.sleep(float(os.environ.get("PACE", 0.02)))
        loss = (1 + 3 * math.exp(-step / 15)) * (FACTOR if step >= 10 else 1) * float(os.environ.get("SHIFT", 1))
        print(f"step={step} loss={loss:.5f}", flush=True)
"""
PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "toy"
version = "1"
scripts = {toy-train = "toy.train:main"}
"""
SUITE = """
name: toy
jobs:
  - name: toy
    python: env/bin/python
    resources: {gpus: 0.5}
    stages:
      - {kind: train, run: toy-train, checks: {speed: false}}
      - {kind: command, run: "true"}
"""


class Repository:
    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always"]
        return subprocess.run(
            ["git", *who, *arguments], cwd=self.path, check=True, capture_output=True, text=True
        ).stdout.strip()

    def commit(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", f"Change {', '.join(files)}")
        return self.git("rev-parse", "HEAD")

    def state(self):
        index = (self.path / ".git/index").read_bytes()
        files = {each: each.read_bytes() for each in self.path.glob("src/**/*.py")}
        return index, files, self.git("for-each-ref"), self.git("rev-parse", "HEAD"), self.git("worktree", "list")


def toy(path):
    """One good commit, installed."""
    repository = Repository(path)
    suite = SUITE.replace("env/bin", f"{repository.path}/env/bin")
    sources = {"src/toy/__init__.py": "", "src/toy/train.py": TRAINER, "src/toy/settings.py": "FACTOR = 1.0\n"}
    repository.commit(
        {".gitignore": "env\n*.egg-info\n__pycache__\n", "pyproject.toml": PROJECT, "suite.yaml": suite, **sources}
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], cwd=path, check=True)
    tools = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    install = "env/bin/python -m pip install --quiet --no-index --no-build-isolation --editable ."
    subprocess.run(install.split(), cwd=path, env=tools, check=True)
    return repository


def sixty_four_commits(repository):
    """Adds 63: one that does not run, and a merged branch on which the loss rises by 1%. Gives that commit."""
    for number in range(1, 36):
        broken = {32: {"src/toy/__init__.py": "raise ImportError\n"}, 33: {"src/toy/__init__.py": ""}}
        repository.commit({"notes": str(number)} | broken.get(number, {}))
    repository.git("checkout", "--quiet", "-b", "side")
    side = [
        repository.commit({"side": str(n)} | ({"src/toy/settings.py": "FACTOR = 1.01\n"} if n == 5 else {}))
        for n in range(9)
    ]
    repository.git("checkout", "--quiet", "main")
    for number in range(18):
        repository.commit({"notes": f"later {number}"})
        if number == 7:
            repository.git("merge", "--quiet", "--no-edit", "side")
    assert repository.git("rev-list", "--count", "HEAD") == "64"
    return side[5]

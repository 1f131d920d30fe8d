import json
import shutil
import subprocess
import sys

from typer.testing import CliRunner

from farm.api import run
from farm.cli.app import app
from tests.revisions.repository import Repository

MODEL = """\
import torch


class Gate(torch.nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


model = torch.nn.Sequential(torch.nn.Linear(4, 8), Gate(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(32, 4)
for step in range(1, 31):
    optimizer.zero_grad()
    loss = (model(x) - x[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step={step} loss={loss.item()}")
"""
SUITE = """
defaults: {secrets: [DATA_PASS], seed: 0, checks: {speed: false}}
jobs:
  - {name: net, stages: [{kind: train, run: cd app && python train.py}]}
  - {name: plain, stages: [{kind: train, run: python fake.py}]}
"""


def explain(*words, exit_status=0):
    done = CliRunner().invoke(app, ["explain", *words])
    assert done.exit_code == exit_status, done.exception
    return (
        str(done.exception) if exit_status else json.loads(done.stdout)["stages"] if "--json" in words else done.stdout
    )


def test_from_an_edit_to_its_explanation_with_and_without_the_runs_folder(cluster, fake, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_PASS", "plum-4242")
    repository = Repository(tmp_path)
    repository.commit({".gitignore": "home\n", "app/train.py": MODEL, "suite.yaml": SUITE})
    good = run("suite.yaml", repeat=3)
    assert "bit-identical in the first 3 updates, and every loss is equal up to step 30" in explain("-k", "net")
    assert "has no record of its first updates" in explain("-k", "plain")

    commit = repository.commit({"app/train.py": MODEL.replace("x * x.sigmoid()", "0.1 * x.sigmoid()  # plum-4242")})
    bad = run("suite.yaml")
    [stage] = explain("--json")
    cause = stage["causes"][0]
    assert (stage["job"], stage["outcome"], cause["part"], cause["commit"]) == ("net", "different", "forward", commit)
    assert cause["change"] == f"Its source, app/train.py:5, changed in {commit[:7]}."
    assert [row["type"] for row in stage["modules"] if row["state"] == "parts"] == ["Gate"]
    assert f"changed in {commit[:7]}." in (text := explain()) and "+        return 0.1 * x.sigmoid()" in text
    # A new process has not learned the secrets from the run.
    anew = [sys.executable, "-m", "farm", "explain", "-k", "net", "--against", good.run, "--json"]
    assert json.loads(subprocess.check_output(anew))["stages"][0]["causes"][0] == cause
    assert "x.sigmoid()  # ***" in cause["hunk"]

    shutil.rmtree(tmp_path / "home/runs")
    assert explain(bad.run, "--json")[0]["causes"][0] == cause
    assert explain(bad.run, "-k", "net", "--against", good.run, "--json")[0]["causes"][0] == cause
    assert "did you mean 'net'" in explain("-k", "nett", exit_status=1)
    assert "the same run" in explain("--against", bad.run, exit_status=1)
    assert "the history has no run 'nope'" in explain("nope", exit_status=1)

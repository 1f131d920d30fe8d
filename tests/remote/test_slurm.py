"""One sweep on real Slurm. tests/field/test_slurm.py has the longer cases."""

from tests.helpers.commands import farm, result_in
from tests.helpers.slurm import slurm  # noqa: F401

SUITE = """
    jobs:
      - name: both-nodes
        resources: {nodes: 2, gpus: 1}
        stages:
          - kind: train
            run: env > seen-${{ node.rank }}; cat data; python fake.py
            steps: 30
      - name: nan
        stages: [{kind: train, run: python fake.py nan=5 pace=0.05 steps=600}]
"""


def test_a_sweep_runs_on_two_nodes_and_gives_its_verdict(slurm, fake, write, tmp_path):  # noqa: F811
    write("suite.yaml", SUITE)
    # Only nodes that work in the user's own folder can see what git ignores.
    write(".gitignore", "data")
    write("data", "the data\n")
    out = tmp_path / "100%j out"
    # Another job has each node's first GPU.
    other = slurm("sbatch", "--parsable", "-N2", "--gres=gpu:1", "--output=/dev/null", "--wrap=sleep 600")
    done = farm("run", "suite.yaml", "--slurm", "--out", out, env=slurm.env | {"OMP_NUM_THREADS": "3"})
    slurm("scancel", other)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "--nodes=2 --mincpus=1 --gres=gpu:1" in done.stdout and done.stdout.count("regressed: 1 passed") == 1
    both, nan = (job["stages"][0] for job in result_in(out)["jobs"])
    assert both["status"] == "passed" and len(set(both["attempt_log"][0]["nodes"])) == 2
    assert nan["findings"][0]["check"] == "finite" and (out / "report.html").exists()
    for rank in (0, 1):
        seen = (tmp_path / f"seen-{rank}").read_text().splitlines()
        assert not [line for line in seen if line.startswith(("SLURM", "RAY_AUTH"))]
        assert {"CUDA_VISIBLE_DEVICES=1", "OMP_NUM_THREADS=3", f"RANK={rank}", f"HOME={tmp_path.home()}"} <= set(seen)
    assert "the data" in (out / both["folder"] / "log.node1.txt").read_text()
    slurm.wait_until_empty()

    refused = farm("run", "suite.yaml", "--slurm", "--out", out, "--", "--partition=none", env=slurm.env)
    assert refused.returncode == 2 and "Invalid partition name specified" in refused.stderr
    assert farm("status", env=slurm.env).returncode == 1

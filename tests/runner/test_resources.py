"""What a stage gets of its node's CPUs, and what is said when it makes no use of its GPUs or has too few CPUs."""

import pytest
import torch

from farm.backends.ray.pool import RayPool
from farm.events import Metrics
from farm.events.resources import Unplaced
from farm.runner.private_ray import PlacementWatch


def test_gpus_bring_their_share_of_the_cpus_and_ranks_divide_it(run_suite, write, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write("show.py", "import os; print('threads', os.environ['OMP_NUM_THREADS'])")
    ran = run_suite("""
        jobs:
          - name: j
            resources: {gpus: 3}
            stages:
              - {name: share, kind: command, run: python show.py}
              - {name: copies, kind: command, run: python show.py, processes: 2}
              - {name: torchrun, kind: command, run: LOCAL_WORLD_SIZE=3 python show.py}
              - {name: deepspeed, kind: command, run: LOCAL_SIZE=2 python show.py}
              - {name: own, kind: command, run: LOCAL_WORLD_SIZE=3 python show.py, env: {OMP_NUM_THREADS: 6}}
              - {name: written, kind: command, run: python show.py, resources: {cpus: 1}}
              - {name: none, kind: command, run: python show.py, resources: {gpus: 0}}
    """)
    threads = {each.name: int(ran.log(f"j/{each.name}").split()[-1]) for each in ran.result.jobs[0].stages}
    assert threads == {"share": 6, "copies": 3, "torchrun": 2, "deepspeed": 3, "own": 6, "written": 1, "none": 1}


def test_a_private_ray_that_can_place_no_worker_is_an_error_that_says_why(run_suite):
    ran = run_suite("""
        jobs:
          - name: held
            resources: {gpus: 1, cpus: 1}
            stages: [{kind: train, run: python $PROGRAMS/ray_workers.py, timeout: 4m}]
    """)
    assert ran["held"].status == "error", ran.log("held")
    assert ran["held"].findings[0].code == "cannot-place" and ran["held"].attempts == 1
    assert "needs {CPU: 1, GPU: 1}, and has {CPU: 1, GPU: 1}, of which the actor that" in ran.says("held")


@pytest.mark.parametrize(
    ("hopeless", "stepped", "at_once", "at_a_stall"),
    [(True, False, True, True), (True, True, False, True), (False, False, False, True), (False, True, False, False)],
)
def test_when_waiting_work_explains_a_hang(hopeless, stepped, at_once, at_a_stall):
    watch = PlacementWatch()
    watch.note([Metrics(step=1, values={})] * stepped + [Unplaced(message="x", hopeless=hopeless)], 0)
    assert not watch.blame(5, has_stalled=False)
    assert (bool(watch.blame(60, has_stalled=False)), bool(watch.blame(60, has_stalled=True))) == (at_once, at_a_stall)
    watch.note([Unplaced()], 61)
    assert not watch.blame(200, has_stalled=True)


def test_torch_on_the_cpu_fails_a_stage_whose_gpus_are_real(run_suite, write, monkeypatch):
    """Other tests run torch on logical GPUs, and pass. Here the cluster names their type, as cluster.yaml does."""
    monkeypatch.setattr(RayPool, "hardware", lambda *_: "A10G GPU")
    torch.save(torch.nn.Linear(2, 2).eval(), "whole.pt")
    write("infer.py", "import torch\n(lambda: torch.load('whole.pt', weights_only=False)(torch.ones(2)))()")
    write(
        "train.py",
        """
        import time, torch
        model = torch.nn.Linear(2, 2).to("cuda" if torch.cuda.is_available() else "cpu")
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            optimizer.zero_grad()
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
            time.sleep(0.1)
        """,
    )
    ran = run_suite("""
        defaults: {resources: {gpus: 1}, timeout: 4m}
        jobs:
          - {name: train, stages: [{kind: train, run: CUDA_VISIBLE_DEVICES= python train.py}]}
          - {name: infer, stages: [{kind: infer, run: CUDA_VISIBLE_DEVICES= python infer.py}]}
    """)
    for name in ("train", "infer"):
        assert (ran[name].status, ran[name].findings[0].code) == ("regressed", "cpu-fallback"), ran.log(name)
        assert ran[name].causes[0].part == "environment"
    assert ran["train"].stopped_early

"""A hook that fails costs only its own signals, and leaves nothing behind that fails a healthy job."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import farm
from farm import channel
from farm.events import Metrics
from farm.events.codec import read_events
from farm.events.probe import Fingerprint, HookFailed, Unstepped
from farm.probe.hooks import STEP_SIGNALS
from tests.helpers.judging import judge

ODD = Path(__file__).parents[1] / "programs" / "odd.py"
CASES = {
    "healthy": None,
    "steps": ("optimizer step", set(STEP_SIGNALS)),
    "loss": ("loss", {"loss"}),
    "scaling": ("loss scaling", {"loss", "backwards", "grad_norm", "fingerprints"}),
    "clip": ("gradient clipping", {"grad_norm"}),
    "norm": ("gradient norm", {"grad_norm"}),
    "memory": ("memory", {"memory"}),
    "model": ("model discovery", {"parameters", "replicas", "fingerprints"}),
    "parameters": ("parameter watch", {"parameters"}),
    "early": ("parameter watch", {"parameters"}),
    "fingerprints": ("fingerprints", {"fingerprints"}),
    "loads": ("state dict loading", {"loads"}),
}


def probed(folder, *args, python=sys.executable, **settings):
    """Runs Python with the probe and no runner. Returns the finished process and its events."""
    os.mkfifo(folder / channel.WAKEUP_PIPE)
    (folder / channel.EVENTS_FILE).touch()
    stage = {"probe": True, "from_step": None, "resumed_at": [10], "devices": [], "cpus": 1, "nodes": 1, "copy": None}
    stage |= {"resumes": False, "is_resumed": False, "record_seconds": 60} | settings
    env = {"FARM_STAGE": json.dumps(stage), channel.FOLDER_VARIABLE: str(folder), "OMP_NUM_THREADS": "1"}
    env |= {"PYTHONPATH": str(Path(farm.__file__).with_name("probe") / "boot"), "PYTHONUNBUFFERED": "1"}
    process = subprocess.run([python, *args], env=os.environ | env, cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process, list(read_events(folder / channel.EVENTS_FILE))


def failures(events):
    return [(event.hook, set(event.signals)) for event in events if isinstance(event, HookFailed)]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    process, events = probed(tmp_path_factory.mktemp("odd"), ODD, ",".join(CASES))
    by_case = {case: [dataclasses.replace(e, rank=None) for e in events if e.rank == n] for n, case in enumerate(CASES)}
    return process, by_case


@pytest.mark.parametrize("case", CASES)
def test_a_failed_hook_costs_only_its_signals_and_a_healthy_job_passes(odd, case):
    events = odd[1][case]
    assert failures(events) == ([CASES[case]] if CASES[case] else [])
    lost = CASES[case][1] if CASES[case] else set()
    metrics = [event.values for event in events if isinstance(event, Metrics)]
    assert len(metrics) == {"steps": 3, "scaling": 39}.get(case, 40)
    if "steps" not in lost:
        series = {"loss": "loss", "grad_norm": "grad_norm", "backwards": "backwards", "host_memory": "memory"}
        assert all(
            {signal for name, signal in series.items() if name not in each} == lost & {*series.values()}
            for each in metrics[:12]
        )
    assert any(isinstance(event, Fingerprint) for event in events) == ("fingerprints" not in lost)
    assert any(isinstance(event, Unstepped) for event in events) == ("backwards" not in lost)
    # Without HookFailed, the checks see the events that remain just as they would see a whole run's.
    script = [Metrics(step=step, values={"loss": 9 / step}) for step in range(1, 41)]
    remaining = [event for event in events if not isinstance(event, HookFailed)]
    assert not judge([*remaining, *script], {"grad_sync": {"every": 2}} if "backwards" not in lost else {}).findings


def test_the_job_is_unchanged_and_each_failure_prints_one_line(odd):
    process, _ = odd
    outputs = dict(zip(CASES, process.stdout.split("the job's own error reached it\n")[:-1], strict=True))
    assert {case for case, output in outputs.items() if output != outputs["healthy"]} == {"scaling", "clip"}
    lines = [line for line in process.stderr.splitlines() if line.startswith("farm: ")]
    assert len(lines) == len(CASES) - 1
    assert "farm: the probe's loss hook failed and is now off (RuntimeError: not for you)" in lines


def test_a_framework_that_renamed_a_method_loses_that_hook_alone(write, tmp_path):
    write("lightning/__init__.py", "")
    write(
        "lightning/pytorch/trainer/connectors/logger_connector/logger_connector.py",
        """
        from types import SimpleNamespace

        class _LoggerConnector:
            trainer, _callback_metrics = SimpleNamespace(training=True, global_step=1), {"loss": 2.5}

            def on_batch_start(self):
                pass

            def on_batch_end(self):
                return "the job's result"
        """,
    )
    script = """if True:
        import sys
        assert not [name for name in sys.modules if "adapters" in name]
        from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
        print(_LoggerConnector().on_batch_end(), [name for name in sys.modules if "adapters." in name or name == "torch"])
    """
    process, events = probed(tmp_path, "-c", script)
    assert process.stdout == "the job's result ['_farm.probe.adapters.lightning']\n"
    assert failures(events) == [("Lightning epoch end", {"script_metrics"})]
    assert (events[-1].step, events[-1].values) == (1, {"loss": 2.5})


def test_a_torch_whose_backward_cannot_be_hooked_reports_no_backward_passes(write, tmp_path):
    script = """
        import sys
        from _farm.probe.imports import _callbacks

        hidden = []
        _callbacks["torch"].insert(0, lambda torch: hidden.append(vars(torch.autograd).pop("backward")))
        import torch

        torch.autograd.backward = hidden[0]
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(10):
            weight.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    _, events = probed(tmp_path, write("train.py", script))
    assert failures(events) == [("backward", {"loss", "backwards", "grad_norm"})]
    metrics = [event.values for event in events if isinstance(event, Metrics)]
    assert len(metrics) == 10 and not any({"loss", "backwards", "grad_norm"} & each.keys() for each in metrics)


def test_the_stage_names_the_check_that_lost_its_signal_and_another_catches_a_fault(run_suite):
    ran = run_suite("jobs: [{name: j, stages: [{kind: train, run: python $PROGRAMS/odd.py early nan}]}]")
    assert ran["j"].status == "regressed" and "probe/loss is NaN at step 20" in ran.says("j")
    (notice,) = ran["j"].notices
    assert "parameter watch hook failed" in notice and notice.endswith("these checks lost a signal: weights")


def test_no_hook_trips_over_the_scripts_globals_or_changes_them(tmp_path):
    _, events = probed(tmp_path, ODD.with_name("loose_globals.py"))
    assert [event for event in events if isinstance(event, HookFailed)] == []
    assert sum(isinstance(event, Metrics) for event in events) == 40


def test_a_failed_recorder_is_said_to_cost_causes():
    verdict = judge([HookFailed(time=0.0, hook="recorder", signals=["record"], error="ValueError")])
    assert any("causes may be missing" in notice for notice in verdict.notices)

import json

import pytest

from farm.events import Notice
from farm.events.codec import read_events
from farm.events.probe import HookFailed
from tests.helpers.judging import judge, report, said

RANKS = dict.fromkeys(["ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero2-bf16", "zero3"], 2)
RANKS |= dict.fromkeys(["trainer", "lightning", "scaler", "compile"])
CHECKS = {"grad_sync": {"every": 2}}


def job(name, command, processes=None, **stage):
    run = f"{command} {name}.json"
    checks = {"weights": False, "state_keys": False}
    return {
        "name": name,
        "processes": processes,
        "stages": [{"kind": "train", "run": run, "checks": checks, "timeout": "5m", **stage}],
    }


def assert_seen(ran, name):
    """The run itself ignores the dead layer, so that it reaches its end; its events are then judged with it."""
    assert ran[name].status == "passed", ran.says(name) + ran.log(name)
    events = list(read_events(ran.folder / ran[name].folder / "events.jsonl"))
    assert not [event for event in events if isinstance(event, Notice | HookFailed)]
    verdict = judge(events, CHECKS | {"weights": {"ignore": "*dead.weight"}, "state_keys": False}, steps=12)
    assert verdict.status == "passed", verdict.findings
    assert not [each.message for each in verdict.warnings if each.check in ("loop", "weights")]
    assert ("an engine" if "zero" in name else "examined the gradients of 6") in report(verdict, "loop").note
    truth = json.loads((ran.folder.parent / f"{name}.json").read_text())
    for series in ("loss", "grad_norm"):
        assert verdict.trace.curves[f"probe/{series}"].values == pytest.approx(
            truth[series], rel=0.01 if "bf16" in name else 1e-4
        )
    again = judge(read_events(ran.folder / ran[name].folder / "events.jsonl"))
    assert "1 trainable parameter had no gradient" in said(again, "weights") and "dead.weight" in said(again, "weights")
    return again


@pytest.mark.parametrize("mode", RANKS)
def test_the_probe_sees_the_true_loss_the_norm_before_clipping_and_a_dead_layer(run_suite, mode):
    verdict = assert_seen(
        run_suite(json.dumps({"jobs": [job(mode, f"python $PROGRAMS/frameworks.py {mode}", RANKS[mode])]})), mode
    )
    replicated = RANKS[mode] and mode not in ("fsdp1", "fsdp2", "zero3")
    assert report(verdict, "rank_sync").status == ("passed" if replicated else "not run")
    assert ("nothing was loaded" in said(verdict, "state_keys")) == (mode == "zero1")


def test_two_accelerate_jobs_of_two_processes_side_by_side(run_suite):
    launch = "accelerate launch --multi_gpu --num_processes 2 --main_process_port ${{ stage.port }}"
    jobs = [
        job(name, f"{launch} $PROGRAMS/frameworks.py accelerate", resources={"gpus": 2, "cpus": 2}) for name in "ab"
    ]
    ran = run_suite(json.dumps({"jobs": jobs}))
    for name in "ab":
        assert_seen(ran, name)
    first, second = (ran[name].attempt_log[0] for name in "ab")
    assert first.started < second.ended and second.started < first.ended


@pytest.mark.parametrize(("mode", "processes"), [("scaler", None), ("zero3", 1)])
def test_the_probe_changes_no_result(run_suite, tmp_path, mode, processes):
    command = f"python $PROGRAMS/frameworks.py {mode}"
    ran = run_suite(json.dumps({"jobs": [job("on", command, processes), job("off", command, processes, probe=False)]}))
    assert (tmp_path / "on.json").read_text() == (tmp_path / "off.json").read_text()
    assert ran["on"].status == "passed" and "gave no loss" in ran.says("off")

from dataclasses import replace

import pytest

from farm.driver.stage import _are_real
from farm.events.resources import Device
from farm.judging.judge import Judge
from farm.model.context import Context, Ending, StageInfo
from farm.runner.messages import Prepared

NO_CUDA = Device(problem="torch was built without CUDA")


def codes(*events, real=True, checks=None):
    judge = Judge(Context(stage=StageInfo(kind="infer"), has_real_gpus=real, checks=checks or {}))
    judge.feed(events)
    verdict = judge.finish(Ending())
    return [[each.code for each in found if each.check == "device"] for found in (verdict.findings, verdict.warnings)]


def test_a_fallback_fails_and_an_unused_gpu_warns():
    assert codes(NO_CUDA) == [["cpu-fallback"], []]
    assert codes(Device()) == [[], ["gpu-unused"]]


def test_a_rank_that_trains_on_the_cpu_fails_beside_one_that_has_its_gpu():
    assert codes(Device(on_gpu=True, rank=0), replace(NO_CUDA, rank=1, trains=True)) == [["cpu-fallback"], []]
    assert codes(NO_CUDA, Device(on_gpu=True)) == [[], []]


def test_a_helper_on_the_cpu_and_logical_gpus_are_no_fault():
    assert codes(Device(on_gpu=True), NO_CUDA) == codes(Device(), Device(on_gpu=True)) == [[], []]
    assert codes(NO_CUDA, real=False) == codes(real=False, checks={"device": True}) == [[], []]


@pytest.mark.parametrize(
    ("devices", "files", "hardware", "real"),
    [("01", 0, "unnamed", False), ("01", 0, "A10G", True), ("01", 2, "unnamed", True), ("12", 2, "A10G", False), ("", 2, "A10G", False)],
)  # fmt: skip
def test_which_gpus_are_real(devices, files, hardware, real):
    assert _are_real(Prepared(devices=list(devices), gpu_files=files), f"{hardware} GPU") == real

"""The probe's GPU branches, on a stand-in device. `make test-gpu` runs the same tests on a real one."""

import dataclasses
import json
from pathlib import Path

import pytest

from farm.events import Metrics
from farm.events.loop import Misstep
from farm.events.probe import Fingerprint, OpposedOptimizers
from farm.events.record import Recorded
from farm.model.context import Baseline
from tests.helpers.judging import findings, judge, report, said, steps
from tests.probe.test_hook_failures import failures, probed

PROGRAM = Path(__file__).parents[1] / "programs" / "gpu" / "train.py"
LONG = ["language_model", "master_weights", "dead_layer", "not_cleared_later", "teacher", "gan", "many_micro_batches"]
CASES = [*LONG, "overflow_at_once", "peak", "exits_at_once", "is_killed"]
EARLY_UPDATES, MIB = 12, 1 << 20
# The embedding and the head, in bfloat16.
PARAMETER_BYTES = 8191 * 33 * 2


class Runs:
    def __init__(self, folder, device, cases=CASES):
        self._folder, self._cases = folder, cases
        _, self._events = probed(folder, "-B", PROGRAM, device, *cases, is_resumed=True, resumed_at=[])
        assert not failures(self._events), [each for each in self._events if hasattr(each, "hook")]

    def events(self, case, kind=object):
        own = (each for each in self._events if each.rank == self._cases.index(case) and isinstance(each, kind))
        return [dataclasses.replace(each, rank=None) for each in own]

    def series(self, case, name):
        return [each.values[name] for each in self.events(case, Metrics) if each.source == "probe"]

    def meter(self, case):
        return json.loads((self._folder / f"{case}.json").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("stand-in"), "stand-in")


@pytest.mark.parametrize("case", LONG)
def test_only_the_first_updates_wait_for_the_device(runs, case):
    waits = runs.meter(case)["waits"]
    assert waits, "the meter saw nothing"
    assert not [wait for wait in waits if wait[0] > EARLY_UPDATES]


@pytest.mark.parametrize("case", ["language_model", "master_weights"])
def test_no_temporary_is_nearly_as_large_as_a_parameter(runs, case):
    size, where = runs.meter(case)["largest"]
    assert 0 < size < PARAMETER_BYTES / 2, where


def test_every_watcher_was_at_work_and_found_nothing(runs):
    verdict = judge(runs.events("language_model"), {"loss_drop": False}, steps=40)
    assert not verdict.findings and not verdict.warnings
    assert {report(verdict, name).status for name in ("loop", "weights", "data", "modes", "memory")} == {"passed"}
    assert verdict.trace.curves["probe/loss"].steps == list(range(1, 41))
    assert runs.series("language_model", "loss") == pytest.approx(runs.meter("language_model")["losses"])
    assert len([each for each in runs.events("language_model", Recorded) if each.part == "update"]) == 3
    assert [each.step for each in runs.events("language_model", Fingerprint)] == [0, 5, 40]


def test_faults_are_found_from_late_readings(runs):
    assert "had no gradient in 6 updates: dead" in said(judge(runs.events("dead_layer")), "weights")
    assert {each.kind for each in runs.events("not_cleared_later", Misstep)} == {"not-cleared"}
    assert len(runs.events("gan", OpposedOptimizers)) == 1


@pytest.mark.parametrize("case", ["exits_at_once", "is_killed"])
def test_the_last_update_is_reported_without_atexit(runs, case):
    assert "is NaN at step 14" in said(judge(runs.events(case)), "finite")


def test_an_overflow_that_is_logged_before_the_probe_has_read_the_scale_is_a_skipped_step(runs):
    events = runs.events("overflow_at_once")
    assert next(each for each in events if isinstance(each, Metrics)).source == "report"
    assert not findings(judge(events), "finite")
    assert findings(judge(runs.events("overflow_at_once"), {"finite": {"loss_scaling": False}}), "finite")


def test_gpu_memory_is_the_peak_and_the_scripts_own_counter_is_left_alone(runs):
    peaks, held = runs.series("peak", "gpu_memory"), runs.series("peak", "gpu_memory_held")
    above = [round((peak - now) / MIB) for peak, now in zip(peaks, held, strict=True)]
    assert above[1:] == [8, 8, 8, 1, 1]
    assert runs.meter("peak")["peaks"][1:] == pytest.approx(peaks[1:], abs=MIB / 2)


def memory_events(peak, held):
    return steps(source="probe", gpu_memory=[each * MIB for each in peak], gpu_memory_held=[x * MIB for x in held])


def test_a_higher_peak_fails_and_an_early_peak_hides_no_leak():
    usual = Baseline(recent=[judge(memory_events([900] * 40, [100] * 40)).trace] * 3)
    assert not said(judge(memory_events([900] * 40, [100] * 40), baseline=usual), "memory")
    assert "GPU memory reaches" in said(judge(memory_events([1800] * 40, [100] * 40), baseline=usual), "memory")
    assert "between steps grows" in said(judge(memory_events([900] * 40, range(100, 500, 10))), "memory")


def test_a_peak_is_not_compared_with_what_the_first_release_stored():
    old = judge([]).trace
    old.facts["memory"] = {"probe/gpu_memory": 100 * MIB}
    assert not said(judge(memory_events([900] * 9, [100] * 9), baseline=Baseline(recent=[old] * 3)), "memory")
    assert said(judge(memory_events([900] * 9, [300] * 9), baseline=Baseline(recent=[old] * 3)), "memory")

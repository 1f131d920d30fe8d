"""Runs the programs in tests/programs/stacks, and judges what the probe saw of each case."""

import json
from pathlib import Path

import pytest

from farm.events import Metrics
from farm.events.codec import read_events
from tests.helpers.judging import judge, report, said
from tests.probe.test_hook_failures import failures, probed

PROGRAMS = Path(__file__).parents[1] / "programs" / "stacks"
STEPS, SAVED_AT, EVERY = 8, 4, {"grad_sync": {"every": 2}}
FAULTS = {
    "dead": ("no-gradient", ["gain.weight"]),
    "left_out": ("not-in-optimizer", ["head.weight", "head.bias"]),
    "not_copied": ("never-moved", ["body.weight"]),
}


class Cases:
    def __init__(self, folder, program, *cases, **options):
        self.folder = folder
        probed(folder, "-B", PROGRAMS / program, *cases, resumed_at=[], **options)

    def resume(self, original, *cases):
        (folder := self.folder / "resumed").mkdir()
        (folder / original).symlink_to(self.folder / original)
        resumed, trace = Cases(folder, "titan.py", *cases, resumes=True, from_step=SAVED_AT), self.judge(original).trace
        return [resumed.judge(case, kind="resume", from_step=SAVED_AT, original=trace) for case in cases]

    def events(self, case):
        events = list(read_events(self.folder / case / "events"))
        assert not failures(events), [each for each in events if hasattr(each, "hook")]
        return events

    def judge(self, case, checks=None, **stage):
        return judge(self.events(case), {"loss_drop": False} | (checks or {}), **{"steps": STEPS} | stage)

    def series(self, case, name, rank=0):
        return [each.values[name] for each in self.events(case) if isinstance(each, Metrics) and each.rank == rank]

    def truth(self, case):
        return json.loads((self.folder / case / "truth.json").read_text())


def assert_quiet(verdict, *passed, steps=STEPS):
    messages = [each.message for each in (*verdict.findings, *verdict.warnings)]
    assert not messages, messages
    assert verdict.last_step == steps
    assert {name: report(verdict, name).status for name in passed} == dict.fromkeys(passed, "passed")


def assert_followed(mixed, case):
    """A healthy case of mixed_precision.py passes with every check at work, and a faulty one names its parameters."""
    verdict, fault = mixed.judge(case, EVERY), case.partition("-")[2]
    assert verdict.trace.facts["weights"]["trainable"] == 168
    if fault:
        assert [(each.code, each.observed) for each in verdict.findings] == [FAULTS[fault]]
    else:
        assert_quiet(verdict, "weights", "rank_sync", "grad_sync", "grad_norm", "loop", "data", "modes")
        assert all(0.5 < loss < 3 for loss in mixed.series(case, "loss"))


def assert_steps_seen(engines, case, *passed):
    verdict = engines.judge(case, EVERY)
    assert_quiet(verdict, "weights", "grad_sync", "grad_norm", *passed)
    assert said(engines.judge(case, {"grad_sync": {"every": 1}}), "grad_sync")
    assert verdict.trace.curves["probe/loss"].values == pytest.approx(engines.truth(case), rel=1e-4)

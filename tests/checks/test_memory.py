import math

import pytest

from farm.events import Metrics
from farm.model.context import Baseline
from tests.helpers.judging import falling, judge, said, steps

MIB = 1 << 20


def verdict_of(mebibytes, baseline=None):
    memory = [each * MIB for each in mebibytes]
    return judge(steps(loss=falling(len(memory)), host_memory=memory, source="probe"), baseline=baseline)


@pytest.mark.parametrize(("rate", "by"), [(50, 25), (0.2, 1200)])
def test_a_leak_is_stopped_long_before_the_end(rate, by):
    verdict = verdict_of([1000 + rate * step + 30 * (step % 3) for step in range(3000)])
    assert "grows by" in said(verdict, "memory") and verdict.findings[0].step < by


@pytest.mark.parametrize(
    "shape",
    [
        lambda step: 500 * min(step, 4),
        lambda step: 900 * (step > 100),
        lambda step: 40 * (step % 10),
        lambda step: 300 * math.log(step + 1),
        lambda step: 2000 * (1 - math.exp(-step / 20)),
    ],
    ids=["warm-up", "one jump", "sawtooth", "allocator", "cache"],
)
def test_growth_that_levels_off_passes(shape):
    assert verdict_of([1000 + shape(step) for step in range(1000)]).status == "passed"


def test_the_peak_against_the_baseline():
    history = Baseline(recent=[verdict_of([1000] * 20).trace] * 3)
    assert verdict_of([1200] * 20, history).status == "passed"
    assert "highest in past runs is 1000 MiB" in said(verdict_of([1400] * 20, history), "memory")


@pytest.mark.parametrize(("rate", "says"), [(50, "host memory on rank 1 grows"), (0, "")])
def test_every_rank_is_watched(rate, says):
    rows = [(step, rank) for step in range(1, 60) for rank in (0, 1)]
    events = [
        Metrics(step=s, rank=r, source="probe", values={"host_memory": (999 + rate * r * s) * MIB}) for s, r in rows
    ]
    found = said(judge(events), "memory")
    assert says in found and bool(found) == bool(says)

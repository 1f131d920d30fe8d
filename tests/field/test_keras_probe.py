"""The probe sees the updates of Keras's own optimizers."""

import dataclasses
from pathlib import Path

import pytest

from farm.model.context import Baseline
from tests.field.test_frameworks import PYTHON
from tests.helpers.judging import judge, report, said
from tests.probe.test_hook_failures import failures, probed

pytestmark = pytest.mark.timeout(600)
UPDATES = {"plain": 40, "scaled": 40, "scheduled": 40, "accumulating": 20, "frozen": 40, "fine-tuned": 80}
CASES = [*UPDATES, "detached"]


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    program = Path(__file__).parents[1] / "programs" / "keras_cases.py"
    _, seen = probed(tmp_path_factory.mktemp("keras"), program, ",".join(CASES), python=PYTHON)
    assert not failures(seen)
    return {case: [dataclasses.replace(e, rank=None) for e in seen if e.rank == n] for n, case in enumerate(CASES)}


def judged(events, **options):
    return judge(map(dataclasses.replace, events), {"loss_drop": False}, **options)


@pytest.mark.parametrize("case", UPDATES)
def test_each_update_is_seen(events, case):
    verdict = judged(events[case])
    assert (verdict.findings, verdict.last_step, report(verdict, "weights").status) == ([], UPDATES[case], "passed")


def test_the_loss_and_norm_are_unscaled_and_unclipped(events):
    plain, scaled, scheduled = (judged(events[case]).trace.curves for case in ("plain", "scaled", "scheduled"))
    for name in ("probe/loss", "probe/grad_norm"):
        assert scaled[name].values == pytest.approx(plain[name].values, rel=1e-3)
        assert scheduled[name].values[0] == pytest.approx(plain[name].values[0])
    assert scheduled["probe/lr"].values[::20] == pytest.approx([0.01, 0.005])


def test_a_frozen_or_detached_layer_is_named(events):
    frozen = judged(events["frozen"], baseline=Baseline(recent=[judged(events["plain"]).trace]))
    assert "newly frozen: net/body/bias, net/body/kernel" in said(frozen, "weights")
    assert "net/body/kernel" in said(judged(events["detached"]), "weights")

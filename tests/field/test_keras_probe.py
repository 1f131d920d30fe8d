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
UPDATES |= {"several-steps": 40, "halved": 40}
CASES = [*UPDATES, "detached", "detached-sgd", "detached-decayed"]


@pytest.fixture(scope="module", params=["torch", "jax"])
def events(request, tmp_path_factory):
    program = Path(__file__).parents[1] / "programs" / "keras_cases.py"
    _, seen = probed(tmp_path_factory.mktemp("keras"), program, ",".join(CASES), request.param, python=PYTHON)
    assert not failures(seen)
    return {case: [dataclasses.replace(e, rank=None) for e in seen if e.rank == n] for n, case in enumerate(CASES)}


def judged(events, **options):
    return judge(map(dataclasses.replace, events), {"loss_drop": False}, **options)


@pytest.mark.parametrize("case", UPDATES)
def test_each_update_is_seen(events, case):
    verdict = judged(events[case])
    updates = verdict.trace.curves["probe/lr"].steps[-1]
    assert (verdict.findings, updates, report(verdict, "weights").status) == ([], UPDATES[case], "passed")


def test_the_logs_are_seen_with_no_progress_bar(events):
    curves = judged(events["plain"]).trace.curves
    assert curves["loss"].steps == curves["mae"].steps == [1, 10, 20, 30, 40]
    assert curves["val_loss"].steps == [10, 20, 30, 40]
    assert curves["loss"].values[1] == pytest.approx(sum(curves["probe/loss"].values[:10]) / 10, rel=1e-4)
    assert judged(events["fine-tuned"]).last_step == 80


def test_the_loss_and_norm_are_unscaled_and_unclipped(events):
    plain, scaled, scheduled = (judged(events[case]).trace.curves for case in ("plain", "scaled", "scheduled"))
    # On JAX the gradients stay inside the compiled step.
    for name in {"probe/loss", "probe/grad_norm"} & {"probe/loss", *plain}:
        assert scaled[name].values == pytest.approx(plain[name].values, rel=1e-3)
        assert scheduled[name].values[0] == pytest.approx(plain[name].values[0])
    assert scheduled["probe/lr"].values[::20] == pytest.approx([0.01, 0.005])
    assert judged(events["halved"]).trace.curves["probe/lr"].values[9:11] == pytest.approx([0.005, 0.0025])


def test_a_frozen_or_detached_layer_is_named(events):
    frozen = judged(events["frozen"], baseline=Baseline(recent=[judged(events["plain"]).trace]))
    assert "newly frozen: net/body/bias, net/body/kernel" in said(frozen, "weights")
    for case in ("detached", "detached-sgd", "detached-decayed"):
        assert "net/body/kernel" in said(judged(events[case]), "weights")
        assert "net/head" not in said(judged(events[case]), "weights")

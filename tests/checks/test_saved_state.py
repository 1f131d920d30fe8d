"""`weights` and `resume` where only the checkpoints show what happened. tests/field runs them on real JAX."""

import json

import numpy as np
import pytest

from farm.artifacts.job_reader import summarise
from farm.events.artifacts import Snapshot
from farm.events.probe import Optimized, Parameters
from farm.judging.judge import Judge
from farm.model.context import Baseline, Context, StageInfo
from tests.helpers.judging import falling, findings, judge, report, said, steps

LAYERS = ("body.kernel", "body.bias", "head.kernel", "head.bias")
BODY = ["params.body.bias", "params.body.kernel"]


def values(name, step, shape=(6, 5)):
    rng = np.random.default_rng(list(name.encode()))
    return (rng.normal(size=shape) + step * 0.01 * rng.normal(size=shape)).astype("float32")


def state(step, frozen="none", held=LAYERS, count=None, decay=0.0, layers=LAYERS):
    """A Flax TrainState with Adam. The optimizer holds `held`, and `frozen` begins the names that get no gradient."""
    arrays = {"step": np.int32(step), "key": np.array([0, 1], "uint32"), "batch_stats.norm.mean": values("mean", 0)}
    for name in layers:
        is_frozen = name.startswith(frozen)
        arrays[f"params.{name}"] = values(name, 0) * (1 - decay) ** step if is_frozen else values(name, step)
        for slot in ("mu", "nu") if name in held else ():
            arrays[f"opt_state.0.{slot}.{name}"] = values(slot + name, step) * (not is_frozen)
    return arrays | ({"opt_state.0.count": np.int32(step if count is None else count)} if held else {})


def snapshot(number, arrays, **fields):
    summaries = json.loads(json.dumps({name: summarise(np.asarray(each)) for name, each in arrays.items()}))
    return Snapshot(path=f"out/{number}", number=number, arrays=summaries, **fields)


def trained(make, numbers=(20, 60), events=(), checks=None, **options):
    saved = [snapshot(number, make(number)) for number in numbers]
    return judge([*steps(loss=falling(60)), *events, *saved], checks, **options)


def copy_as(tree):
    return lambda step: state(step) | {f"{tree}.{name}": values(name, 0) for name in LAYERS}


HEALTHY = {
    "statistics, keys and counters": state,
    "no optimizer": lambda step: state(step, held=()),
    "a mask": lambda step: state(step, "body", held=LAYERS[2:]),
    "a table that no optimizer holds": lambda step: state(step) | {"params.positions": values("p", 0)},
    "a target network": copy_as("target_params"),
    "a reference model of any name": copy_as("other.params"),
    "a bias that cancels": lambda step: state(step, held=()) | {"params.score.bias": np.zeros(1, "float32")},
    "a number that no optimizer holds": lambda step: state(step) | {"best_loss": np.float32(1)},
    "a cleared accumulator": lambda step: state(step) | {f"opt_state.acc_grads.{n}": np.zeros(3) for n in LAYERS},
    "a tuple": lambda step: {
        name.replace("opt_state", "1").replace("params", "0"): x for name, x in state(step).items()
    },
}


@pytest.mark.parametrize("case", HEALTHY)
def test_arrays_that_need_not_move(case):
    verdict = trained(HEALTHY[case])
    assert (verdict.status, verdict.warnings, report(verdict, "weights").status) == ("passed", [], "passed")


@pytest.mark.parametrize("pace", [0, 0.01])
def test_a_single_number_that_the_optimizer_holds_must_move(pace):
    def make(step):
        return state(step) | {"model.temperature": np.float32(1 + pace * step)}

    verdict = trained(make, events=[Optimized(names=["temperature"], frozen=False)])
    assert [each.observed for each in verdict.findings] == [["model.temperature"]] * (not pace)


@pytest.mark.parametrize(("window", "status"), [(2, "failed"), (30, "not run")])
def test_under_accumulation_the_updates_are_counted_and_not_the_steps(window, status):
    def make(step):
        counts = {"opt_state.mini_step": step % window, "opt_state.gradient_step": step // window}
        return state(step, "body", held=()) | counts

    assert report(trained(make), "weights").status == status


@pytest.mark.parametrize("decay", [0, 1e-4])
@pytest.mark.parametrize("held", [LAYERS, ()], ids=["adam", "no optimizer"])
def test_a_frozen_layer_is_named(held, decay):
    def make(step):
        return state(step, "body", held, decay=decay)

    (found,) = trained(make).findings
    assert (found.code, found.observed) == ("never-moved", BODY)
    assert ("except by weight decay" in found.message, "no gradient" in found.message) == (bool(decay), bool(held))
    assert trained(make, checks={"weights": {"ignore": "*body*"}}).status == "passed"


@pytest.mark.parametrize("layer", ["init_conv", "target_embedding", "mean", "key", "opt", "mu"])
def test_a_layer_is_judged_whatever_it_is_called(layer):
    layers = (*LAYERS, f"{layer}.kernel")
    assert trained(lambda step: state(step, layer, layers, layers=layers)).findings[0].observed == [
        f"params.{layer}.kernel"
    ]


def test_the_probe_tells_a_mask_from_a_fault_where_the_optimizer_has_no_state():
    def verdict(*told):
        return trained(lambda step: state(step, "body", held=()), events=told)

    everything = Optimized(names=list(LAYERS))
    assert verdict(everything).findings[0].observed == BODY
    for told in ([everything, Optimized(names=list(LAYERS[:2]), frozen=True)], [Optimized(names=list(LAYERS[2:]))]):
        assert verdict(*told).status == "passed"
        assert "frozen or constant: params.body.kernel" in report(verdict(*told), "weights").note


def test_a_new_mask_fails_against_the_last_trusted_run():
    masked, baseline = HEALTHY["a mask"], Baseline(recent=[trained(state).trace])
    assert f"newly frozen: {', '.join(BODY)}" in said(trained(masked, baseline=baseline), "weights")
    assert trained(masked, baseline=Baseline(recent=[trained(masked).trace])).status == "passed"


@pytest.mark.parametrize(
    ("numbers", "make", "reason"),
    [
        ((60,), state, "only one checkpoint"),
        ((60, None), lambda _: state(60), "of the same step"),
        ((59, 60), lambda _: state(60), "too few updates apart"),
    ],
)
def test_one_step_is_not_judged_however_often_it_is_saved(numbers, make, reason):
    verdict = trained(make, numbers)
    assert (verdict.status, report(verdict, "weights").status) == ("passed", "not run")
    assert reason in report(verdict, "weights").note


def test_a_state_that_is_saved_unchanged_at_every_step_fails():
    assert len(trained(lambda _: state(0, held=())).findings[0].observed) == len(LAYERS)


def test_one_checkpoint_shows_a_layer_with_no_gradient():
    (found,) = trained(lambda step: state(step, "body"), (60,)).findings
    assert (found.code, found.observed) == ("no-gradient", BODY)


def test_idle_experts_and_unfamiliar_arrays_are_warnings():
    layers = (*LAYERS, "experts_0.kernel", "experts_1.kernel")
    some, every = (trained(lambda step, n=n: state(step, n, layers, layers=layers)) for n in ("experts_0", "experts"))
    assert ([each.code for each in some.warnings], some.status, every.status) == (
        ["idle-experts"],
        "passed",
        "regressed",
    )
    unfamiliar = trained(lambda step: state(step, held=()) | {"model.table": values("t", 0)})
    assert (unfamiliar.status, unfamiliar.warnings[0].observed) == ("passed", ["model.table"])


def test_checkpoints_are_left_alone_where_the_probe_saw_the_parameters():
    seen = Parameters(update=60, learning_updates=60)
    assert trained(lambda step: state(step, "body"), events=[seen]).status == "passed"


def resumed(make, numbers=(40, 60), off=1.0, original=state, checks=None, from_step=20, **options):
    trace = trained(original, (20, 40, 60), is_resumed=True).trace
    losses = [off * each for each in (falling(60) + [1.07] * 20)[from_step : from_step + 20]]
    saved = [snapshot(number, make(number)) for number in numbers]
    events = [*steps(from_step + 1, loss=losses), *saved]
    return judge(events, checks, kind="resume", from_step=from_step, original=trace, **options)


def moved(step, **options):
    return state(step, **options) | {"params.head.kernel": values("head.kernel", step + 5)}


def test_a_resume_with_the_same_checkpoints_passes():
    verdict = resumed(state)
    assert (verdict.status, verdict.warnings) == ("passed", [])
    assert "checkpoint of step 40 equal" in report(verdict, "resume").note
    assert resumed(lambda number: state(number + 20), (20, 40)).warnings == [], "it numbers them from its own start"


@pytest.mark.parametrize("off", [1.0, 1.1], ids=["the loss hides it", "the loss differs too"])
def test_a_dropped_optimizer_is_named(off):
    verdict = resumed(lambda step: moved(step, count=step - 20), off=off)
    (found,) = verdict.findings
    assert "not restored: the optimizer's state (opt_state.0.count is 20, and was 40" in found.message
    assert verdict.causes[0].where == "the optimizer"


def test_past_the_originals_end_the_optimizers_count_must_go_on():
    assert resumed(state, (70, 80), from_step=60).status == "passed"
    dropped = resumed(lambda step: state(step, count=step - 60), (70, 80), from_step=60)
    assert "opt_state.0.count is 20, and would be 80" in said(dropped, "resume")


def test_other_weights_fail_with_what_the_checkpoints_show():
    def bare(step):
        return state(step, held=())

    assert "holds no optimizer state" in said(resumed(lambda s: moved(s, held=()), off=1.1, original=bare), "resume")

    def momentum(make):
        return lambda step: {name: each for name, each in make(step).items() if not name.endswith("count")}

    assert "the optimizer's state may be" in said(resumed(momentum(moved), off=1.1, original=momentum(state)), "resume")
    other_key = resumed(lambda step: moved(step) | {"key": np.array([5, 5], "uint32")}, off=1.1)
    assert "the random keys differ too: key" in said(other_key, "resume")
    assert [each.code for each in resumed(moved).warnings] == ["not-exact"]
    assert resumed(moved, checks={"resume": {"exact": True}}).status == "regressed"
    assert resumed(moved, checks={"resume": {"exact": False}}).warnings == []


def test_a_moving_average_that_was_not_restored_fails():
    def with_average(lag):
        return lambda step: state(step) | {f"ema_params.{name}": values(name, step - lag) for name in LAYERS}

    assert resumed(with_average(3), original=with_average(3)).status == "passed"
    assert "not restored: ema_params.body.kernel" in said(resumed(with_average(9), original=with_average(3)), "resume")


@pytest.mark.parametrize("ending", ["finished", "stopped", "timeout"])
def test_a_loss_that_differs_still_fails_if_no_checkpoint_comes(ending):
    assert [each.code for each in findings(resumed(state, (), 1.1, ending=ending), "resume")] == [
        "differs-from-original"
    ]


def test_only_the_baseline_waits_for_the_checkpoint():
    original, past = trained(state, is_resumed=True).trace, judge(steps(21, loss=falling(60)[20:])).trace
    stage = StageInfo(kind="resume", from_step=20)
    judging = Judge(Context(stage=stage, original=original, baseline=Baseline.of([past] * 3)))
    judging.feed(steps(21, loss=[1.1 * each for each in falling(60)[20:50]]))
    assert ([each.check for each in judging.findings], judging.must_stop) == (["baseline"], False)
    judging.feed(steps(51, loss=[float("nan")]))
    assert judging.must_stop

import pytest

from farm.events.probe import Parameters, Replica, Unstepped
from farm.model.context import Baseline
from tests.helpers.judging import falling, judge, said, steps


def state(updates=10, **facts):
    return Parameters(
        **{"update": updates, "learning_updates": updates, "settled_for": updates - 1, "trainable": 9} | facts
    )


def problems(*events, baseline=None, **settings):
    return said(judge(events, {"weights": settings}, baseline=baseline), "weights")


@pytest.mark.parametrize("fault", ["no_gradient", "no_optimizer", "unmoved"])
def test_an_idle_parameter_is_named_unless_it_is_ignored(fault):
    assert "layer.3.weight" in problems(state(**{fault: ["layer.3.weight"]}))
    assert not problems(state(**{fault: ["layer.3.weight"]}), ignore="layer.*")


def test_nothing_is_expected_while_the_rate_is_zero():
    assert not problems(state(learning_updates=0, settled_for=0, no_gradient=["a"]))


def test_an_expert_may_wait_for_ever_only_while_its_fellows_train():
    assert not problems(state(12, no_gradient=["experts.3.w"]))
    assert not problems(state(64, no_gradient=["experts.3.w"], unpicked={"experts.3.w": "experts.3"}))
    assert problems(state(20, no_gradient=["moe.2.experts.3.w"], intermittent=["moe.1.experts.3.w"]))
    assert not problems(state(20, no_gradient=["heads.3.w"], intermittent=["heads.1.w"]))
    assert problems(state(64, no_gradient=["experts.3.w"]))


def test_a_sharded_parameter_is_idle_only_if_it_is_so_on_every_rank():
    idle, busy = state(rank=0, world=2, sharded=True, no_gradient=["a"]), state(rank=1, world=2, sharded=True)
    assert not problems(idle, busy)
    assert problems(idle, state(rank=1, world=2, sharded=True, no_gradient=["a"]))


def test_an_optimizer_that_never_steps():
    assert "never steps" in problems(Unstepped(update=0, backwards=40))
    assert not problems(Unstepped(update=0, backwards=64), state())


def test_count_and_dtypes_against_the_baseline():
    usual = state(dtypes={"optimizer state": ["float32"]})
    history = Baseline(recent=[judge([usual]).trace])
    assert not problems(usual, baseline=history)
    assert "baseline has 9; newly frozen: ln.w" in problems(state(trainable=8, frozen=["ln.w"]), baseline=history)
    assert "is bfloat16" in problems(state(dtypes={"optimizer state": ["bfloat16"]}), baseline=history)


@pytest.mark.parametrize(
    ("group", "start", "later", "fails"),
    [("0-1", 5, 6, False), ("0-1", 5, 7, True), ("", 5, 7, True), ("", 4, 7, False)],
)
def test_replicas_must_agree_and_shards_need_not(group, start, later, fails):
    rows = [(0, 0, 5), (0, 1, start), (1, 0, 6), (1, 1, later)]
    events = [Replica(update=update, rank=rank, group=group, checksums={"w": x}) for update, rank, x in rows]
    assert ("after step 1, in w" in said(judge(events), "rank_sync")) == fails


def test_an_occasional_head_excuses_other_layers_only_for_a_while():
    facts = {"no_gradient": ["encoder.w"], "intermittent": ["aux.w"]}
    assert not problems(state(12, **facts)) and "encoder.w" in problems(state(24, **facts))


def test_an_optimizer_that_stops_stepping_and_backward_passes_that_are_not_training():
    def trained():
        return [state(), *steps(loss=falling(10)), *steps(backwards=[1] * 10, source="probe")]

    unstepped = Unstepped(update=10, backwards=30)
    assert "has not stepped since step 10" in problems(*trained(), *steps(11, loss=falling(30)), unstepped)
    assert "has not stepped since step 10" in problems(*trained(), unstepped, *steps(11, loss=falling(30)))
    assert not problems(*trained(), unstepped)
    assert not problems(Unstepped(update=0, backwards=3, cleared=3), *trained())


def timed(events, *times):
    for event, time in zip(events, times, strict=True):
        event.time = time
    return events


def test_backward_passes_between_updates_pass_however_the_log_and_the_probe_overtake_each_other():
    def updates(start):
        return steps(start, backwards=[1] * 4, source="probe")

    def fisher():
        return Unstepped(update=4, backwards=64, cleared=64, time=5.0)

    ahead, behind = timed(steps(5, loss=falling(4)), 6, 7, 8, 9), timed(steps(loss=falling(4)), 4, 4, 4, 4)
    assert not problems(state(), *steps(loss=falling(4)), *updates(1), *ahead, fisher(), *updates(5))
    assert not problems(state(), *updates(1), *behind, fisher(), *updates(5))
    during = timed(steps(5, loss=falling(4)), 1, 2, 3, 4)
    assert "has not stepped since step 4" in problems(state(), *updates(1), *during, fisher(), *updates(5))


def test_a_script_that_reads_its_gradients_may_clear_thousands_before_an_update():
    def cleared(count, **facts):
        return problems(Unstepped(update=0, backwards=count, cleared=count, **facts), state())

    assert not cleared(1024, reads_gradients=True)
    assert "never steps" in cleared(8192, reads_gradients=True) and "never steps" in cleared(20)


def test_passes_at_the_end_are_training_only_if_the_logs_steps_count_them():
    def ended(logged, log_first):
        at_once = timed(steps(loss=falling(logged)), *[9.0] * logged)
        updates, last = steps(backwards=[1] * 10, source="probe"), Unstepped(update=10, backwards=30, time=8.0)
        return problems(state(), *([*at_once, *updates, last] if log_first else [*updates, last, *at_once]))

    for log_first in (True, False):
        assert not ended(10, log_first) and "has not stepped since step 10" in ended(40, log_first)


def test_an_accumulation_may_grow_but_not_for_ever():
    def kept(count):
        before = [state(), *steps(backwards=[1] * 10, source="probe"), *steps(11, loss=falling(30))]
        return problems(*before, Unstepped(update=10, backwards=count), *steps(11, backwards=[count], source="probe"))

    assert not kept(64) and "has not stepped since step 10" in kept(512)

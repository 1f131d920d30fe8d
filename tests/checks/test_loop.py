import pytest

from farm.events.loop import Misstep, Schedule, StoppedTraining
from tests.helpers.judging import falling, findings, judge, report, steps


def wiped(counts, certain=True):
    """One misstep for each update that lost any backward passes."""
    return [
        Misstep(kind="passes-wiped", update=update, nth_step=update, count=count, certain=certain)
        for update, count in enumerate(counts, 1)
        if count
    ]


def warned(verdict):
    return [each.code for each in verdict.warnings if each.check in ("loop", "weights")]


@pytest.mark.parametrize(
    ("events", "failures", "warnings"),
    [
        (wiped([3, 3, 3]), 1, 0),
        (wiped([3, 3, 3], certain=False), 0, 1),
        (wiped([3, 2, 4, 3, 1, 2]), 0, 1),
        (wiped([1, 2, 1, 0, 1, 1, 0, 1]), 0, 0),
    ],
)
def test_lost_passes_fail_only_if_every_update_loses_the_same(events, failures, warnings):
    verdict = judge(events)
    assert (len(findings(verdict, "loop")), len(warned(verdict))) == (failures, warnings)


def test_a_resumed_stage_counts_its_steps_on():
    (finding,) = findings(judge(wiped([3, 3, 3]), kind="resume", from_step=100), "loop")
    assert (finding.step, finding.cause.step) == (103, 101)


def test_it_is_not_run_without_the_probe_and_is_left_out_for_a_saved_log():
    log = steps(loss=falling(20), lr=[0.1] * 5 + [0] * 15)
    unseen = report(judge(log), "loop")
    assert (unseen.status, unseen.note) == ("not run", "the probe saw no optimizer step")
    assert "loop" not in [each.name for each in judge(log, caller="check").checks]
    assert findings(judge(log, {"loop": True}, caller="check"), "loop")[0].code == "nothing-judged"


def paced(pace, logged_per_update=1, **facts):
    """Eight updates of a run whose scheduler takes `pace` steps for each."""
    for update in range(1, 9):
        known = {"pace": pace if update > 2 else None, "position": pace * (update - 1), "ending": "zero"}
        yield Schedule(update=update, updates=update, kind="LambdaLR", moved=update > 1, **known, **facts)
        yield from steps(update, source="probe", lr=[0.1])
        yield from steps((update - 1) * logged_per_update + 1, loss=[1.0] * logged_per_update)


def test_accelerate_steps_once_for_each_process_and_the_length_must_allow_for_it():
    assert not warned(judge(paced(4, length=400, for_each_process=True), steps=100, ending="bounded"))
    (warning,) = judge(paced(4, length=100, for_each_process=True), steps=100, ending="bounded").warnings
    assert "run its course after 25 updates; multiply its length" in warning.message


def test_a_stage_whose_steps_are_micro_batches_may_step_its_scheduler_for_each():
    assert not warned(
        judge(paced(4, logged_per_update=4, length=100, passes=4, mid_update=True), steps=100, ending="bounded")
    )
    assert warned(judge(paced(4, length=100, passes=4, mid_update=True), steps=100, ending="bounded")) == [
        "scheduler-too-fast"
    ]


def test_two_steps_after_an_update_are_not_one_for_each_of_two_micro_batches():
    assert warned(judge(paced(2, passes=2))) == ["scheduler-too-fast"]
    assert not warned(judge(paced(2, passes=2, mid_update=True)))


def test_a_limit_on_the_steps_is_not_taken_for_a_count_of_epochs():
    assert not warned(judge(paced(1, length=50, epochs=100, long_epochs=True), ending="bounded"))
    assert warned(judge(paced(1, length=95, epochs=100, long_epochs=True), ending="bounded")) == ["scheduler-too-fast"]


def test_a_stop_is_not_reported_for_experts_or_ignored_parameters():
    def stopped(*names):
        return [StoppedTraining(update=20, since=17, reason="no-gradient", names=list(names))]

    (cause,) = judge(stopped("encoder.0.w", "encoder.1.w", "experts.3.w")).causes
    assert (cause.part, cause.where, cause.step) == ("backward", "encoder", 17)
    assert not warned(judge(stopped("experts.3.w", "aux.w"), {"weights": {"ignore": "aux.*"}}))

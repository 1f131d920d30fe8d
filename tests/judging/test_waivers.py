"""Nights of one stage, through the real judge and a real history."""

from copy import deepcopy
from math import nan
from operator import mul

import pytest

from farm.events import Load
from farm.history.records import StageKey
from farm.history.store import History
from farm.judging.judge import Judge
from farm.model.context import Context, Ending
from farm.model.result import RunResult, StageResult
from farm.reports.summary import remarks
from farm.util.errors import InputError
from tests.helpers.judging import falling, judge, steps

KEY = StageKey(suite="s", job="j", stage="train", hardware="CPU", run="x", processes=1, gpus=0)
FLAT = [2.0, 2.1] * 20


@pytest.fixture
def history():
    return History()


@pytest.fixture
def night(history):
    def night(events, checks=None, **options):
        result, stage = RunResult(suite="s"), StageResult(name="train")
        verdict = judge(events, checks, baseline=history.look_up_baseline(KEY).baseline, **options)
        stage.apply_verdict(verdict)
        history.start_run(result)
        history.record(result.run, KEY, stage, verdict.trace, {}, 1.0)
        return stage

    return night


def test_the_accepted_run_passes_night_after_night_and_says_what_was_waived(night, history):
    assert night(steps(loss=FLAT)).status == "regressed"
    (accepted,) = history.accept("last").stages
    for _ in range(12):
        stage = night(steps(loss=FLAT))
        assert (stage.status, [each.code for each in stage.waived]) == ("passed", ["no-drop"])
    assert remarks(stage)[0].startswith(f"waived (loss_drop, accepted in run {accepted.run}): loss went from")
    assert night(steps(loss=[1.3 * value for value in FLAT])).findings[0].check == "baseline"


def test_a_waiver_ends_when_a_run_no_longer_needs_it(night, history):
    faulty, healthy = ([Load(missing=missing), *steps(loss=falling())] for missing in (["head.bias"], []))
    night(faulty)
    history.accept("last")
    assert [night(events).status for events in (faulty, healthy, faulty)] == ["passed", "passed", "regressed"]


def test_only_the_accepted_names_are_waived_and_acceptances_add_up(night, history):
    def loading(*missing, loss=None):
        return [Load(missing=list(missing)), *steps(loss=loss or falling())]

    night(loading("a", loss=FLAT)[:3], ending="stopped")
    history.accept("last")
    assert night(loading("a", "b", loss=FLAT)).findings[0].code == "keys-differ"
    assert [each.check for each in night(loading("a", loss=FLAT)).findings] == ["loss_drop"]
    history.accept("last")
    stage = night(loading("a", loss=FLAT))
    assert stage.status == "passed" and len(stage.waived) == 2


def test_an_assertion_is_waived_only_about_as_far_as_it_was_missed(night, history):
    def scoring(score, bound="score >= 0.7"):
        return night(steps(loss=falling(), score=[score] * 40), {"assert": [bound]}).status

    assert scoring(0.66) == "regressed"
    history.accept("last")
    assert [scoring(0.655), scoring(0.3), scoring(0.66, "score >= 0.68")] == ["passed", "regressed", "regressed"]
    assert scoring(nan) == "regressed"


def test_a_run_that_was_stopped_passes_what_the_same_fault_leads_to(night, history):
    rising = [1.0 + step for step in range(60)]
    stopped = night(steps(loss=rising[:25]), ending="stopped")
    assert stopped.findings[0].code == "diverged"
    history.accept("last")
    for _ in range(2):
        stage = night(steps(loss=rising))
        assert stage.status == "passed" and {each.code for each in stage.waived} == {"diverged", "no-drop"}


@pytest.mark.parametrize(("later", "code"), [([30.0] * 10, None), ([1e6] * 10, "above-max"), ([0.0] * 10, "zero-norm")])
def test_a_waiver_does_not_cover_another_fault_or_a_far_worse_one(night, history, later, code):
    norms, checks = [1.0] * 9 + [11.0], {"grad_norm": {"max": 10}}
    night(steps(loss=falling()[:10], grad_norm=norms), checks, ending="stopped")
    history.accept("last")
    stage = night(steps(loss=falling()[:20], grad_norm=norms + later), checks)
    assert [each.code for each in stage.findings] == [code] * bool(code)


def test_accepting_a_run_that_is_one_step_short_does_not_pass_a_much_shorter_one(night, history):
    night(steps(loss=falling()[:39]), steps=40)
    history.accept("last")
    assert night(steps(loss=falling()[:39]), steps=40).status == "passed"
    assert "ended-early" in [each.code for each in night(steps(loss=falling()[:20]), steps=40).findings]


def test_a_stage_with_nothing_to_judge_cannot_be_accepted(night, history):
    night([])
    with pytest.raises(InputError, match="could not see what it was to judge"):
        history.accept("last")


def test_accepting_a_shift_does_not_waive_the_next_one(night, history):
    for _ in range(3):
        night(steps(loss=falling()))
    shifted = [steps(loss=[factor * value for value in falling()]) for factor in (1.1, 1.3)]
    assert night(shifted[0]).status == "regressed"
    history.accept("last")
    assert [night(events).status for events in shifted] == ["passed", "regressed"]


@pytest.mark.parametrize(
    ("losses", "ending", "says"), [([*falling(), nan], "stopped", "NaN"), (falling(), "crashed", "a crash is never")]
)
def test_a_nan_or_a_crash_cannot_be_accepted(night, history, losses, ending, says):
    night(steps(loss=losses), ending=ending)
    with pytest.raises(InputError, match=says):
        history.accept("last")
    assert not history.look_up_baseline(KEY).baseline.recent


def test_a_waiver_never_hides_a_nan_and_distrust_takes_it_back(night, history):
    night(steps(loss=FLAT))
    (accepted,) = history.accept("last").stages
    assert night(steps(loss=[*FLAT, nan])).findings[0].check == "finite"
    history.distrust(accepted.run)
    assert night(steps(loss=FLAT)).status == "regressed"


@pytest.fixture
def live(history):
    """Like `night`, but it stops the stage at its first finding, as the monitor does."""

    def live(events, checks=None, code="first", stops=True):
        baseline = history.look_up_baseline(KEY).baseline
        judging = Judge(Context(checks=checks or {}, baseline=baseline, code=code))
        for event in deepcopy(events):
            judging.feed([event])
            if judging.findings and stops:
                break
        result, stage = RunResult(suite="s"), StageResult(name="train")
        verdict = judging.finish(Ending("stopped" if judging.findings and stops else "finished"))
        stage.apply_verdict(verdict)
        history.start_run(result)
        history.record(result.run, KEY, stage, verdict.trace, {}, 1.0)
        return stage

    return live


def rising(rate):
    return [rate ** max(step - 20, 0) for step in range(60)]


def peaking(peak):
    return steps(loss=falling(), grad_norm=[1] * 10 + [20] + [1] * 10 + [peak] + [1] * 18)


FAULTS = {
    "a second finding": lambda worse: steps(loss=falling(60), grad_norm=[1] * 10 + [0] * 5 + rising(1.5 * worse)[15:]),
    "a diverging loss": lambda worse: steps(loss=list(map(mul, falling(60), rising(1.4 * worse)))),
    "an exploding norm": lambda worse: steps(loss=falling(60), grad_norm=rising(2 * worse)),
    "a flat loss after a shift": lambda worse: steps(loss=[6 * worse, 6.1 * worse] * 30),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stops", [True, False])
@pytest.mark.parametrize("trusted", [0, 3])
def test_the_same_code_passes_whatever_the_accepted_run_did_not_reach(live, history, fault, stops, trusted):
    for _ in range(trusted):
        live(steps(loss=falling(60)))
    assert live(FAULTS[fault](1), stops=stops).status == "regressed"
    history.accept("last")
    for code in ("first", "first", "second", "third", "third"):
        stage = live(FAULTS[fault](1), code=code)
        assert (stage.findings, bool(stage.waived)) == ([], True)
    assert live(FAULTS[fault](1.2), code="third").status == "regressed"


@pytest.mark.parametrize("checks", [{"assert": ["max(grad_norm) < 10"]}, {"grad_norm": {"max": 10}}])
def test_a_waiver_shows_the_worst_value_and_other_code_may_not_exceed_it(live, history, checks):
    live(peaking(150), checks)
    history.accept("last")
    (finding,) = live(peaking(150), checks, code="second").findings
    assert finding.observed == 150 and "the code has changed since" in finding.message
    assert [each.observed for each in live(peaking(150), checks).waived] == [150]
    assert [live(peaking(peak), checks).status for peak in (1, 150, 300)] == ["passed", "passed", "regressed"]


@pytest.mark.parametrize("code", ["first", ""])
def test_a_whole_run_fixes_how_far_a_waiver_reaches(live, history, code):
    checks = {"assert": ["max(grad_norm) < 10"]}
    live(peaking(1), checks, code)
    history.accept("last")
    assert [live(peaking(peak), checks, code).status for peak in (1, 150)] == ["passed", "regressed"]


def test_the_same_code_is_not_excused_a_nan_or_what_the_accepted_run_saw(live, history):
    checks = {"grad_norm": {"max": 10}}
    live(peaking(1), checks)
    history.accept("last")
    assert live(peaking(nan), checks).status == "regressed"
    assert live([Load(missing=["a"]), *peaking(1)], checks).status == "regressed"


def test_the_same_code_is_not_excused_a_worse_result_than_a_whole_accepted_run_had(live, history):
    def scoring(score):
        return live(steps(loss=falling(), score=[score] * 40), {"assert": ["score >= 0.7"]}, stops=False).status

    scoring(0.66)
    history.accept("last")
    assert [scoring(0.3), scoring(0.66)] == ["regressed", "passed"]

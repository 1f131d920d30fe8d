import random
from statistics import fmean

import pytest

from farm.model.context import Baseline
from tests.helpers.judging import falling, findings, judge, report, said, steps

QUIET = falling(100, 0.02)


def past(*runs):
    return Baseline.of([judge(run).trace for run in runs])


def scaled(values, factor, onset=0):
    return [value * factor if index >= onset else value for index, value in enumerate(values)]


IDENTICAL = past(*[steps(loss=QUIET, grad_norm=QUIET, lr=QUIET)] * 3)
SAME = {"grad_norm": QUIET, "lr": QUIET}


def test_under_three_runs_it_is_learning():
    verdict = judge(steps(loss=scaled(QUIET, 2)), baseline=past(steps(loss=QUIET), steps(loss=QUIET)))
    assert (verdict.status, report(verdict, "baseline").status) == ("passed", "learning")


def test_half_a_percent_is_stopped_within_steps_and_fourth_digit_drift_passes():
    finding = findings(judge(steps(loss=scaled(QUIET, 1.005, 30)), baseline=IDENTICAL), "baseline")[0]
    assert finding.step == 33 and "0.50% above" in finding.message
    assert judge(steps(loss=scaled(QUIET, 1.0009), **SAME), baseline=IDENTICAL).status == "passed"


def test_a_slightly_better_loss_passes_and_an_implausible_one_fails():
    assert judge(steps(loss=scaled(QUIET, 0.99), **SAME), baseline=IDENTICAL).status == "passed"
    assert "implausibly good" in said(judge(steps(loss=scaled(QUIET, 0.9)), baseline=IDENTICAL), "baseline")


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("name", ["grad_norm", "lr"])
def test_norm_and_rate_are_two_sided(name, factor):
    assert said(judge(steps(loss=QUIET, **{name: scaled(QUIET, factor)}), baseline=IDENTICAL), "baseline").startswith(
        name
    )


def noisy(count, seed, offset, factor=1.0):
    own = 1 + random.Random(-seed).gauss(0, offset)
    norms = [random.Random(seed * 999 + step).lognormvariate(0, 0.3) for step in range(count)]
    return steps(loss=scaled(falling(count, 0.03, seed), own * factor), grad_norm=norms)


@pytest.mark.parametrize("offset", [0, 0.005, 0.03])
@pytest.mark.parametrize("count", [8, 40, 300])
def test_three_noisy_runs_do_not_fail_a_fourth(count, offset):
    def alarm(seed):
        history = past(*(noisy(count, seed + n, offset) for n in (1, 2, 3)))
        return bool(findings(judge(noisy(count, seed + 4, offset), baseline=history), "baseline"))

    assert sum(map(alarm, range(0, 400, 4))) <= 1


def test_noise_averages_out_over_a_dense_series():
    history = past(*(noisy(300, seed, 0) for seed in range(1, 11)))
    assert findings(judge(noisy(300, 11, 0, factor=1.025), baseline=history), "baseline")


def test_a_single_value_in_its_good_direction():
    history = past(*(steps(loss=QUIET) + steps(100, **{"eval/score": [x]}) for x in (0.70, 0.701, 0.702, 0.701, 0.70)))
    for score, status in ((0.699, "passed"), (0.9, "passed"), (0.6, "regressed")):
        assert judge(steps(loss=QUIET) + steps(100, **{"eval/score": [score]}), baseline=history).status == status


def test_a_named_metric():
    history, checks = past(*[steps(loss=QUIET, gap=QUIET)] * 3), {"baseline": {"metrics": {"gap": "lower"}}}
    assert judge(steps(loss=QUIET, gap=scaled(QUIET, 0.5)), checks, baseline=history).status == "passed"
    assert findings(judge(steps(loss=QUIET, gap=scaled(QUIET, 1.1)), checks, baseline=history), "baseline")
    assert "never gave 'gap'" in said(judge(steps(loss=QUIET), checks, baseline=history), "baseline")


def logged(values, every, averaged):
    chunks = [values[end - every : end] for end in range(every, len(values) + 1, every)]
    return steps(every, every, loss=[fmean(chunk) if averaged else chunk[-1] for chunk in chunks])


@pytest.mark.parametrize(("then", "now", "averaged"), [(1, 5, False), (5, 1, False), (1, 10, True), (10, 1, True), (4, 7, False), (10, 4, False)])  # fmt: skip
def test_another_logging_interval(then, now, averaged):
    history = past(*[logged(QUIET, then, averaged)] * 3)
    assert judge(logged(QUIET, now, averaged), baseline=history).status == "passed"
    assert findings(judge(logged(scaled(QUIET, 1.25), now, averaged), baseline=history), "baseline")


def test_creep_is_caught_against_the_earliest_runs():
    traces = []
    for night in range(8):
        verdict = judge(steps(loss=scaled(QUIET, 1.001**night)), baseline=Baseline.of(traces))
        if verdict.findings:
            break
        traces.append(verdict.trace)
    assert night <= 5 and "crept" in said(verdict, "baseline")


def test_after_accepting_a_stopped_run_its_steps_are_judged_and_the_rest_learned():
    accepted = judge(steps(loss=scaled(QUIET, 1.05)[:30])).trace
    history = Baseline(recent=[accepted], anchor=[accepted], accepted=accepted, earlier=IDENTICAL.recent)
    assert judge(steps(loss=scaled(scaled(QUIET, 1.05), 1.1, 30)), baseline=history).status == "passed"
    assert findings(judge(steps(loss=scaled(QUIET, 1.06)), baseline=history), "baseline")


@pytest.mark.parametrize(
    ("finals", "passes", "fails"),
    [((1.0, 1.2, 1.1), 0.96, 0.94), ((-1.0, -2.0, -1.5), -2.09, -2.11), ((0, 0, 0), 0, -0.01)],
)
def test_the_envelope_rule(finals, passes, fails):
    history = past(*(steps(reward=[final]) for final in finals))
    for final, status in ((passes, "passed"), (fails, "regressed")):
        assert (
            judge(steps(reward=[final]), {"baseline": {"rule": "envelope"}}, baseline=history, profile="rl").status
            == status
        )


def test_a_watched_metric_that_turns_nan_fails():
    history = past(*[steps(loss=QUIET, eval_acc=[0.9] * 100)] * 3)
    assert "eval_acc is NaN at step 1" in said(
        judge(steps(loss=QUIET, eval_acc=[float("nan")] * 100), baseline=history), "baseline"
    )


@pytest.mark.parametrize(("factor", "code"), [(1.1, "above-band"), (0.9, "below-band")])
def test_a_finding_has_the_value_and_the_band(factor, code):
    (finding,) = findings(judge(steps(loss=scaled(QUIET, factor)), baseline=IDENTICAL), "baseline")
    low, high = finding.expected
    assert (finding.code, finding.series, finding.observed) == (code, "loss", QUIET[finding.step - 1] * factor)
    assert low < QUIET[finding.step - 1] < high and not low <= finding.observed <= high


@pytest.mark.parametrize("runs", [3, 10])
@pytest.mark.parametrize("name", ["loss", "grad_norm", "lr"])
def test_with_no_tolerance_identical_runs_pass_and_one_changed_digit_fails(name, runs):
    printed = [round(value, 4) for value in QUIET]
    series, checks = dict.fromkeys(("loss", "grad_norm", "lr"), printed), {"baseline": {"tolerance": 0}}
    history = past(*[steps(**series)] * runs)
    assert judge(steps(**series), checks, baseline=history).status == "passed"
    for change in (1e-4, -1e-4):
        changed = steps(**series | {name: [*printed[:50], printed[50] + change, *printed[51:]]})
        assert judge(changed, baseline=history).status == "passed"
        assert [(each.series, each.step) for each in judge(changed, checks, baseline=history).findings] == [(name, 51)]


def test_three_final_scores_get_students_t_at_two_degrees_of_freedom():
    history = past(*(steps(loss=QUIET) + steps(100, eval_score=[x]) for x in (0.99, 1.0, 1.01)))
    (finding,) = judge(steps(loss=QUIET) + steps(100, eval_score=[0.1]), baseline=history).findings
    spread = 0.01 * (1 + 1 / 8) * (1 + 1 / 3) ** 0.5
    assert (1 - finding.expected[0]) / spread == pytest.approx(46.34, abs=0.01)


def test_a_run_that_falls_behind_and_catches_up_passes_and_one_that_stays_behind_fails():
    def run(offsets):
        return steps(
            every=100, start=100, val_loss=[x * (1 + y / 100) for x, y in zip(falling(12), offsets, strict=True)]
        )

    history = past(*(run(random.Random(seed).choices((-0.05, 0, 0.05), k=12)) for seed in range(9)))
    assert (
        judge(run([0, 0.1, 0.23, 0.23, 0.23, 0.23, 0.2, 0.15, 0.1, 0.1, 0.1, 0.1]), baseline=history).status == "passed"
    )
    assert findings(judge(run([0, 0.1, *[0.23] * 10]), baseline=history), "baseline")


def logged_now_and_then(seed, change=lambda losses: losses, every=50, noise=0.15):
    """The probe sees the loss of 200 updates, and the script prints a few of them."""
    losses = change(falling(200, noise, seed))
    events = steps(source="probe", loss=losses) + steps(every, every, loss=losses[every - 1 :: every])
    return sorted(events, key=lambda event: event.step)


SPARSE = past(*map(logged_now_and_then, (1, 2, 3)))


def test_the_probes_loss_is_judged_where_the_script_logs_few_values():
    worse = logged_now_and_then(4, lambda losses: scaled(losses, 1.6, 60))
    assert said(judge(worse, baseline=SPARSE), "baseline").startswith("probe/loss is")
    assert not any(findings(judge(logged_now_and_then(seed), baseline=SPARSE), "baseline") for seed in range(4, 14))


def test_a_huge_loss_between_two_log_lines_fails():
    spiked = logged_now_and_then(4, lambda losses: [*losses[:70], 5000, *losses[71:]])
    assert [(each.code, each.step) for each in findings(judge(spiked, baseline=SPARSE), "baseline")] == [("spike", 71)]


@pytest.mark.parametrize(
    "settings",
    [{"metrics": {"loss": "off"}}, {"metrics": {"probe/loss": "off"}}, {"tolerance": 0.9}, {"rule": "envelope"}],
)
def test_the_settings_for_the_loss_hold_for_the_probes_too(settings):
    worse = logged_now_and_then(4, lambda losses: [*scaled(losses, 1.6, 60)[:-1], 1.0])
    assert findings(judge(worse, baseline=SPARSE), "baseline")
    assert not findings(judge(worse, {"baseline": settings}, baseline=SPARSE), "baseline")


def test_single_batches_of_a_seeded_run_may_move_while_its_logged_values_stay():
    def nudged(losses):
        return [value * (1 if step % 50 == 0 else 1.03) for step, value in enumerate(losses, 1)]

    history = past(*(logged_now_and_then(1) for _ in range(3)))
    assert not findings(judge(logged_now_and_then(1, nudged), baseline=history), "baseline")


@pytest.mark.parametrize(("seed", "is_within"), [(11, False), (13, True)])
def test_a_message_quotes_no_limit_that_its_value_is_within(seed, is_within):
    history = past(*(noisy(300, each, 0) for each in range(1, 11)))
    finding = findings(judge(noisy(300, seed, 0, factor=1.025), baseline=history), "baseline")[0]
    low, high = finding.expected
    assert ("±" in finding.message) == (not low <= finding.observed <= high) == (not is_within)

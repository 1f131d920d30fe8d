"""Runs that show less than their trusted runs, huge losses, and the healthy runs that look like them."""

from dataclasses import replace
from math import nan

import pytest

from farm.events import Metrics, Tick
from farm.events.probe import HookFailed
from farm.model.context import Baseline
from tests.helpers.judging import falling, judge, steps
from tests.readers.test_log import read


def run(last=100, every=1, loss="loss", score="eval_acc", scored_until=999, factor=1, changed=None):
    """`changed` maps steps to the loss that they print, which may be None."""
    events = []
    for step in range(1, last + 1):
        value = (changed or {}).get(step, factor * (1 + 4 * 0.97**step))
        if step % every == 0 and value is not None:
            events.append(Metrics(step=step, values={loss: value}))
        if score and step % 25 == 0 and step <= scored_until:
            events.append(Metrics(step=step, values={score: step / 200}))
    return events


def past(*runs, **stage):
    return Baseline.of([judge(each, **stage).trace for each in runs])


def codes(events, baseline=None, **stage):
    return [
        each.code for each in judge(events, baseline=baseline or FULL, **stage).findings if each.check != "loss_drop"
    ]


def from_step(first, value, last=100):
    return dict.fromkeys(range(first, last + 1), value)


FULL = past(run(), run(), run())
FAULTS = {
    "half": (run(50), "fewer-steps"),
    "one step": (run(1), "fewer-steps"),
    "None": (run(changed=from_step(51, None)), "series-stopped"),
    "None midway": (run(changed=from_step(41, None, 60)), "series-stopped"),
    "-1": (run(changed=from_step(51, -1.0), score=None), "series-stopped"),
    "0 at the end": (run(changed={100: 0.0}), "constant"),
    "-1 at every other step": (run(changed=dict.fromkeys(range(1, 100, 2), -1.0)), "series-stopped"),
    "no score": (run(score=None), "series-missing"),
    "score stops": (run(scored_until=75), "series-stopped"),
    "renamed and worse": (run(loss="train_loss", factor=1.2), "above-band"),
    "unknown name and worse": (run(loss="objective", factor=1.2), "series-missing"),
    "huge": (run(changed={60: 5000}), "spike"),
}
HEALTHY = {
    "renamed": run(loss="train_loss", score="holdout"),
    "new metric": run() + steps(100, val_loss=[9]),
    "sparser": run(every=7),
    "longer": run(150),
    "ordinary spike": run(changed={60: 10}),
    "pipeline": [each for event in run() for each in (replace(event, values={"loss": -1.0}), event)],
}


@pytest.mark.parametrize("name", FAULTS)
def test_seeing_less_fails(name):
    assert FAULTS[name][1] in codes(FAULTS[name][0])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_passes_and_is_trusted(name):
    verdict = judge(HEALTHY[name], baseline=FULL)
    assert (verdict.findings, verdict.untrusted) == ([], "")


def log(name="val_acc", every=20, otherwise="", blank_every=20):
    lines = []
    for step in range(1, 101):
        lines.append(f"step={step} loss={1 + 4 * 0.97**step:.4f}")
        if step % every == 0 and name:
            lines.append(f"step={step} {name}={step / 200}")
        elif otherwise and step % blank_every == 0:
            lines.append(f"step={step} {name}={otherwise}")
    return read("\n".join(lines))


@pytest.mark.parametrize("word", ["None", "null", "N/A"])
def test_a_score_that_turns_blank_now_and_then_fails(word):
    assert codes(log(every=40, otherwise=word) + log()[-1:], past(log(), log(), log())) == ["series-stopped"]


def test_blanks_between_evaluations_pass():
    padded = {"otherwise": "None", "blank_every": 1}
    assert codes(log(**padded), past(log(), log(), log())) == []
    assert codes(log(every=50, **padded), past(*(log(**padded) for _ in range(3)))) == []


@pytest.mark.parametrize("name", ["wer", "mAP", "bleu4", "f1"])
def test_a_score_that_does_not_name_its_data_may_not_vanish(name):
    history = past(log(name), log(name), log(name))
    assert codes(log(None), history) == ["series-missing"]
    assert codes(log(f"val_{name}"), history) == []


@pytest.mark.parametrize("name, every", [("acc", 1), ("best_acc", 20), ("tokens", 20)])
def test_other_names_may_vanish(name, every):
    assert codes(log(None), past(*(log(name, every) for _ in range(3)))) == []


def test_a_log_with_no_steps_is_said_to_be_matched_by_order():
    def stepless(every):
        return [replace(event, step=None) for event in run(every=every, score=None)]

    verdict = judge(stepless(5), baseline=past(stepless(1), stepless(1), stepless(1)))
    assert "matched by order" in verdict.findings[0].message
    assert "matched by order" not in judge(run(factor=1.2), baseline=FULL).findings[0].message


def test_a_placeholder_is_stopped_live():
    assert codes(run(75, changed=from_step(51, -1.0)), ending="stopped") == ["series-stopped"]


def test_a_constant_fails_inside_a_wide_band():
    history = past(*(run(factor=factor) for factor in (0.9, 1, 1.1)))
    assert codes(run(changed=from_step(51, 1.8)), history) == ["constant"]


def test_a_renamed_metric_is_still_guarded():
    history = Baseline.of([*FULL.recent, judge(run(score="holdout"), baseline=FULL).trace])
    assert codes(run(score="holdout"), history) == []
    assert codes(run(score=None) + steps(25, 25, holdout=[0.1] * 4), history) == ["below-band"]


def test_lengths_that_have_always_varied():
    history = past(run(80), run(100), run(90))
    assert (codes(run(65), history), codes(run(10), history)) == ([], ["fewer-steps"])


@pytest.mark.parametrize(("runs", "stage"), [(3, {"exit_after": 20}), (3, {"steps": 20}), (1, {}), (2, {})])
def test_a_short_run_that_passes_is_not_trusted(runs, stage):
    verdict = judge(run(20), baseline=Baseline.of(FULL.recent[:runs]), **stage)
    assert verdict.status == "passed" and "ends at step 20" in verdict.untrusted


def test_an_unchanged_steps_is_no_excuse_and_an_unchanged_exit_after_is_trusted():
    assert codes(run(50), past(run(), run(), run(), steps=50), steps=50) == ["fewer-steps"]
    verdict = judge(run(40), baseline=past(*[run(48)] * 3, exit_after=40), exit_after=40)
    assert (verdict.status, verdict.untrusted) == ("passed", "")


@pytest.mark.parametrize("last", [30, 100])
def test_the_run_after_accepting_a_short_one(last):
    accepted = judge(run(30)).trace
    verdict = judge(run(last), baseline=Baseline(recent=[accepted], accepted=accepted, earlier=FULL.recent))
    assert (verdict.status, verdict.untrusted) == ("passed", "")


def test_a_spike_that_thinning_dropped_from_trusted_runs_is_known():
    def long(spike_at):
        return steps(loss=[5000 if index == spike_at else x for index, x in enumerate(falling(5000, 0.01))])

    history = Baseline.of([judge(long(4502)).trace] * 3)
    assert max(history.recent[0].loss.values) < 5 and codes(long(3001), history) == []


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [([1, 2, nan, 3], ["not-finite"]), ([nan] * 4, ["not-finite"]), ([nan, 1, nan, 2], [])],
)
def test_a_reward_may_be_nan_only_while_no_episode_has_ended(rewards, expected):
    assert codes(steps(reward=rewards), Baseline(), profile="rl") == expected


@pytest.mark.parametrize(("source", "signal"), [("probe", "steps"), ("framework", "script_metrics")])
def test_a_dead_hook_is_no_regression(source, signal):
    def begun():
        first = [replace(event, time=1) for event in steps(loss=falling()[:4], source=source)]
        return [*first, HookFailed(hook="h", signals=[signal], error="E")]

    history = past(*(steps(loss=falling(), source=source) for _ in range(3)))
    blind = judge([*begun(), Tick(time=9999)], baseline=history, steps=40)
    assert (blind.status, [each.code for each in blind.findings]) == ("error", ["hook-failed"])
    logged = judge([*begun(), *steps(loss=falling())], baseline=history, steps=40)
    assert (logged.status, logged.last_step) == ("passed", 40)
    assert "ended-early" in codes([*begun(), *steps(loss=falling()[:20])], history, steps=40)

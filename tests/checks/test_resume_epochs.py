"""A script that loops over epochs, of ten updates each, resumes after its fourth."""

import pytest

from farm.events import Metrics
from tests.helpers.judging import findings, judge, said
from tests.helpers.resuming import Script

SCRIPT = Script(lr=lambda update: 0.01)
LOGS = ("steps and epochs", "epochs", "steps", "nothing")


def train(log, epochs, done=0, stop=None):
    events, update = [], done
    for epoch in epochs:
        for batch in range(10):
            if update == stop:
                return events
            update += 1
            loss = {"loss": SCRIPT.loss(update)}
            events.append(Metrics(source="probe", step=update - done, values=loss | {"lr": 0.01}))
            if "steps" in log or (log == "epochs" and batch == 9):
                values = loss | ({"epoch": epoch} if "epochs" in log else {})
                events.append(Metrics(step=update if "steps" in log else None, values=values))
        if not done:
            events.append(SCRIPT.fingerprint(update, labels=[epoch]))
    return events


def resume(log, epochs, from_step=40, original=8, stop=None, **options):
    trace = judge([SCRIPT.fingerprint(0), *train(log, range(original))]).trace
    events = [SCRIPT.fingerprint(40, step=from_step), *train(log, epochs, 40, stop)]
    return judge(events, original=trace, kind="resume", from_step=from_step, **options)


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("steps", [None, 80])
@pytest.mark.parametrize("from_step", [3, 40])
@pytest.mark.parametrize(("first", "says"), [(3, "repeats 1 epoch"), (5, "skips 1 epoch")])
def test_a_repeated_or_skipped_epoch_fails(log, steps, from_step, first, says):
    assert says in said(resume(log, range(first, 8), from_step, steps=steps), "resume")


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("original", [4, 8])
def test_a_longer_run_hides_no_repeated_epoch(log, original):
    steps = None if "epochs" in log else 100
    assert "repeats 1 epoch" in said(resume(log, range(3, 10), original=original, steps=steps), "resume")


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("original", [4, 8])
@pytest.mark.parametrize("end", [6, 7, 8, 9, 12])
def test_a_run_may_be_longer_or_shorter_on_purpose(log, original, end):
    assert not resume(log, range(4, end), original=original, steps=10 * end).findings
    if "epochs" in log or abs(end - original) != 1:
        assert not resume(log, range(4, end), original=original).findings


@pytest.mark.parametrize("log", LOGS)
def test_a_run_may_stop_within_an_epoch_or_count_its_epochs_again(log):
    assert not resume(log, range(4, 8), stop=75).findings
    assert not resume(log, range(4)).findings
    assert not findings(resume(log, range(4), original=4), "resume")


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("checks", [None, {"resume": False}])
def test_steps_counts_updates_though_from_step_is_an_epoch(log, checks):
    verdict = resume(log, range(4, 8), from_step=3, steps=80, checks=checks)
    assert (verdict.findings, verdict.last_step) == ([], 80)
    short = resume(log, range(4, 8), from_step=3, steps=80, checks=checks, stop=75)
    assert "ended at step 75; expected it to reach step 80" in said(short, "progress")


def test_steps_that_count_epochs_are_not_reached_by_counting_updates():
    script = Script(label=lambda update: [update // 20], printed=lambda update: None if update % 20 else update // 20)
    assert not findings(script.resume(1, stage={"steps": 3}), "progress")
    assert findings(script.resume(1, updates=40, stage={"steps": 3}), "progress")

from tests.helpers.commands import farm

SUITE = "jobs: [{name: j, stages: [{kind: train, run: python fake.py steps=80, steps: 80, checks: {speed: false}}]}]"


def baseline_of(ran):
    return next(check.status for check in ran["j"].checks if check.name == "baseline")


def test_four_quiet_nights_then_a_subtle_fault_then_accept(run_suite, monkeypatch):
    assert run_suite(SUITE, require_baseline=True).result.exit_status == 3
    assert baseline_of(run_suite(SUITE, repeat=2)) == "learning"
    quiet = run_suite(SUITE, require_baseline=True)
    assert (quiet.result.exit_status, baseline_of(quiet)) == (0, "passed")

    for name, value in (("SHIFT", "1.005"), ("ONSET", "20"), ("PACE", "0.05")):
        monkeypatch.setenv(name, value)
    fault = run_suite(SUITE)
    assert fault["j"].stopped_early and fault["j"].findings[0].step == 22 and fault["j"].last_step < 40
    assert "0.50% above its baseline of 4 runs" in fault.says("j") and fault["j"].last_good_run == quiet.result.run

    assert f"accepted j / train of run {fault.result.run}" in farm("accept", fault.folder).stdout
    monkeypatch.setenv("PACE", "0")
    accepted = run_suite(SUITE, record=False)
    assert baseline_of(accepted) == "passed" and any("were not judged" in each.note for each in accepted["j"].checks)
    monkeypatch.setenv("SHIFT", "1.01")
    assert baseline_of(run_suite(SUITE, record=False)) == "failed"

    shown = farm("history").stdout
    assert (shown.count("trusted"), shown.count("accepted")) == (4, 1)
    assert farm("history", "--distrust", fault.result.run).returncode == 0
    monkeypatch.setenv("SHIFT", "1")
    assert baseline_of(last := run_suite(SUITE)) == "passed"
    assert f"still trusted: {last.result.run}\n" in farm("history", "--distrust", quiet.result.run).stdout


def test_limits_keep_a_baseline_and_another_command_resets_it(run_suite):
    run_suite(SUITE, repeat=3)
    assert baseline_of(run_suite(SUITE.replace("steps: 80", "steps: 70, timeout: 5m"))) == "passed"
    changed = run_suite(SUITE.replace("steps=80", "steps=81"))
    assert (baseline_of(changed), changed["j"].notices) == (
        "learning",
        ["the baseline starts afresh: the command changed"],
    )


def test_a_run_that_exit_after_cuts_short_is_not_trusted(run_suite, monkeypatch):
    run_suite(SUITE)
    monkeypatch.setenv("PACE", "0.05")
    short = run_suite(SUITE.replace("steps: 80", "exit_after: 10"))["j"]
    assert short.status == "passed" and "does not join the baseline" in short.notices[-1]
    assert farm("history").stdout.count("trusted") == 1

from tests.helpers.commands import farm

SUITE = """
    jobs:
      - {name: nan, resources: {gpus: 1}, stages: [{kind: train, run: "echo step=1 loss=nan; sleep 600"}]}
      - {name: flaky, retry_failures: 1, stages: [{kind: command, run: "test -e tried || { touch tried; exit 7; }"}]}
"""


def test_farm_log_has_the_placement_the_retries_the_stops_and_the_choice_of_series(run_suite):
    first = run_suite(SUITE)
    text = (first.folder / "farm.log").read_text()
    for line in (
        "nan / train: attempt 1 is placed on",
        f"(GPU ids {first['nan'].attempt_log[0].devices[0][0]})",
        "nan / train: stopped at step 1 by the finite check",
        "flaky / command: attempt 1 ends: crashed the command exited with status 7",
        "flaky / command: retry 1 of the 1",
    ):
        assert line in text
    assert any("nan / train" in line and "as the loss" in line for line in text.splitlines()), text
    second = run_suite(SUITE)
    text = (second.folder / "farm.log").read_text()
    assert second.result.run in text and first.result.run not in text


def test_a_farm_log_of_the_users_own_is_kept(run_suite, write):
    write("out/farm.log", "mine\n")
    ran = run_suite("jobs: [{name: j, stages: [{kind: command, run: 'true'}]}]")
    assert (ran.folder / "farm.log").read_text().startswith("mine\n")


def test_the_log_reaches_the_terminal_only_with_v(write):
    write("a.log", "step=1 loss=2\nstep=2 loss=1\n")
    assert farm("check", "a.log").stderr == ""
    for words in (["-v", "check", "a.log"], ["check", "-v", "a.log"], ["-v", "check", "-v", "a.log"]):
        assert farm(*words).stderr.count("as the loss") == 1

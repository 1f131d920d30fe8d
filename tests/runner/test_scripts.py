"""Runs real scripts under a real supervisor, without Ray."""

import os
from pathlib import Path

import pytest

from farm.events import Notice
from farm.model.context import StageInfo
from farm.model.plan import JobPlan, StagePlan
from farm.readers.follower import FileFollower
from farm.runner.channel_reader import ChannelReader
from farm.runner.disk_watch import DiskWatch
from farm.runner.execution import EventSources, Execution
from farm.runner.messages import AttemptSpec
from farm.runner.output import Log
from farm.runner.processes import Processes
from farm.runner.stop_control import StopControl

PROGRAMS = {
    "train": 'for i in 1 2 3; do echo "step=$i loss=0.$i"; done; exit ${1:-0}',
    "endless": "i=0; while :; do echo step=$((++i)) loss=1.5; touch began; sleep 0.05; done",
    "flaky": "test -e again && exec ./train; touch again; ./train 1",
    "quiet": 'echo \'{"step": 1, "loss": 2.0}\' >> metrics.jsonl; exit ${1:-0}',
    "server": "exec sleep 600",
    "fails": "exit 1",
    "segfault": "kill -SEGV $$",
    "detach": "./endless &",
}
BEGAN = "until test -e began; do sleep 0.05; done"


@pytest.fixture(scope="module")
def processes():
    started = Processes()
    yield started
    started.connection.close()


@pytest.fixture
def execute(processes, fake, write, tmp_path):
    for name, text in PROGRAMS.items():
        write(name, f"#!/bin/bash\n{text}\n").chmod(0o755)

    def execute(script, kind="train", ranks=({},)):
        stage = StagePlan(name=kind, run=script, info=StageInfo(kind=kind), timeout=60, grace=0.1)
        job = JobPlan(name="job", stages=(stage,))
        spec = AttemptSpec(key="k", run="r", job=job, stage=stage, generation=0, node_rank=0, local=None)
        (tmp_path / "channel").mkdir()
        events, log, reader = [], Log(tmp_path / "log.txt"), ChannelReader(tmp_path / "channel", None)
        files = FileFollower([str(tmp_path / "metrics.jsonl")], step_name=None, from_step=None)
        sources = EventSources(reader, files, events.extend, lambda: None)
        execution = Execution(spec, processes, StopControl(processes, 0.1), log, sources, DiskWatch({}, tmp_path))
        outcome = execution.run("the command", script, dict(os.environ), tmp_path, list(ranks))
        log.close()
        reader.close()
        return outcome, [each.message for each in events if isinstance(each, Notice)]

    return execute


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo start\npython fake.py crash=9\necho done", "`python fake.py crash=9` (line 2 of the command) exited with status 1 (ValueError: planted)"),
        ("python fake.py crash=1; echo done", "ValueError: planted"),
        ("python fake.py crash=9 2>&1 | tee out.log; echo done", "ValueError: planted"),
        ("python fake.py crash=9 && echo ok\necho done", "ValueError: planted"),
        ("python fake.py crash=9; cp missing there", "ValueError: planted"),
        ("python fake.py crash=9 || { echo failed; exit 4; }", "ValueError: planted"),
        ("python fake.py crash=9 &\nwait\necho done", "ValueError: planted"),
        ("./train; python -c 'raise KeyError(1)'; echo done", "KeyError"),
        ("./train $(echo 3); echo status $?", "status 3"),
        ("rm x || true; ./train 3; true", "status 3"),
        ("for s in 3 0; do ./train $s; done; echo done", "status 3"),
        ("until true; do :; done; for s in 3 0; do ./train $s; done; exit 0", "status 3"),
        ("for i in 1 2; do ./train 3 && break; done; echo done", "status 3"),
        ("(cd .; ./train 3); echo done", "status 3"),
        ("(cd . && ./train 3); echo done", "status 3"),
        ("(echo a; ./server) & ./train 3; echo done", "status 3"),
        ("./train 3; (echo a; echo b); echo done", "status 3"),
        ("f() {\n ./train 3\n echo in\n}\nf\necho done", "(line 2 of the command) exited with status 3"),
        ("{ ./train 3; echo in; } | cat; echo done", "status 3"),
        ("trap 'echo bye' EXIT; ./train 3; echo done", "status 3"),
        ("./train 3 & ./train & wait", "status 3"),
        ("python fake.py crash=9 pace=0.1 | cat & wait", "ValueError: planted"),
        ("python fake.py crash=9 | cat & tail --pid $! -s 0.05 -f /dev/null; sleep 0; wait", "ValueError: planted"),
        ("cd . && ./train 3 &\nwait", "status 3"),
        ("./train 3 & wait $!; echo done", "status 3"),
        ("trap 'echo bye' EXIT; ./train 3 & tail --pid $! -s 0.05 -f /dev/null", "status 3"),
        ("./server & ./train 3; echo done", "`./train 3`"),
        ("./quiet 3; ./fails; echo done", "`./quiet 3`"),
        ("./train 3 > out.log; cat out.log", "status 3"),
        ("./train; ./segfault; echo done", "SIGSEGV"),
        (f"./endless &\n{BEGAN}", "`./endless` (line 1 of the command) was still running"),
        (f"./server & nohup ./endless & {BEGAN}", "still running"),
        (f"(./endless &); {BEGAN}", "still running"),
        (f"./detach; {BEGAN}", "still running"),
        ("./endless &", "still running"),
    ],
)  # fmt: skip
def test_a_trainer_that_dies_or_is_left_running_is_a_crash(execute, script, said):
    outcome, _ = execute(script)
    assert outcome.how == "crashed" and said in outcome.message


@pytest.mark.parametrize(
    ("script", "note"),
    [
        ("mkdir .\n./train", "`mkdir .` (line 1 of the command) exited with status 1"),
        ("./train; rm missing; echo done", "`rm missing`"),
        ("./train | tee out.log; cat out.log | grep nan; echo done", "`cat out.log | grep nan`"),
        ("./train > out.log; cat out.log missing; echo done", "`cat out.log missing`"),
        ("no-such-tool; git describe; ./train", "status 127"),
        ("python -c 'import no_such_module'; ./train", "import no_such_module"),
        ("./quiet; ./fails; echo done", "`./fails`"),
        ("./train 3 || echo failed; echo done", "allows for"),
        ("./train 3 ||\n  ./train\necho done", "allows for"),
        ("if ./train 3; then echo a; else echo b; fi; ! ./train 3; echo done", "allows for"),
        ("f() { ./train 3; }; f || true; echo done", "allows for"),
        ("./train 3; rc=$?; if [ $rc = 3 ]; then ./train; fi", "allows for"),
        ("for i in 1 2 3; do ./flaky && break; done; echo done", "allows for"),
        ("f() { ./flaky; }; until f; do sleep 0; done", "allows for"),
        ("for i in 1 2; do ./flaky && exit 0; done; exit 1", "allows for"),
        ("until ./flaky; do sleep 0; done", "allows for"),
        ("./train 3 & wait $! || true", "allows for"),
        (f"./endless & {BEGAN}; kill $!; wait; ./train", "allows for"),
        ("./server &\n./train", "taken for a helper"),
        ("./server & ./train & wait $!", "taken for a helper"),
        ("./train; ./server &", "taken for a helper"),
        ("touch out.log; ./server & tail -f out.log & ./train > out.log", "taken for a helper"),
        ("exec > >(tee out.log) 2>&1; ./server & ./train; sleep 0.1", "taken for a helper"),
        ("python -c '1 / 0' & tail --pid $! -s 0.05 -f /dev/null; ./train", "status 1"),
        ("./server & trap 'kill $!; rm missing' EXIT; ./train", None),
        ("./server & ./train; kill -9 $!; wait", None),
        ("./train & wait", None),
        ("./train; (cd .; rm missing); echo done", "`rm missing`"),
        ("(cd . && ./train 3) || true; (./train 3) || echo failed; echo done", "allows for"),
        ("./train 3 || (echo failed; echo again); echo done", "allows for"),
    ],
)  # fmt: skip
def test_harmless_and_deliberate_failures_and_helpers_pass(execute, script, note):
    outcome, notes = execute(script)
    assert outcome.how == "finished", outcome.message
    assert note is None or note in "\n".join(notes)


@pytest.mark.parametrize(
    ("script", "how"),
    [
        ("./fails; echo done", "crashed"),
        ("python missing.py; echo done", "crashed"),
        ("./server & echo done", "crashed"),
        ("./fails; python fake.py steps=0; echo done", "finished"),
        ("./server & python fake.py steps=0", "finished"),
        ("python -c 'import no_such_module; print(1)'; ls missing; echo done", "finished"),
    ],
)
def test_without_steps_the_last_of_the_users_programs_is_the_work(execute, script, how):
    assert execute(script, kind="convert")[0].how == how


def test_a_rank_that_dies_before_its_last_line_stops_the_others(execute):
    script = "if [ $RANK = 0 ]; then ./server; fi; python fake.py crash=1; echo done"
    outcome, _ = execute(script, ranks=[{"RANK": "0"}, {"RANK": "1"}])
    assert outcome.how == "crashed" and "rank 1" in outcome.message


def test_the_script_behaves_as_it_does_in_plain_bash(execute):
    script = """set -u; trap 'echo err $?' ERR; trap 'echo exit $?' EXIT
        false; echo $?; true | false | true; echo ${PIPESTATUS[@]}; : word; echo $_
        f() { false; echo in; }; f; read line || echo no input
        cat <<END\n$((1 + 1)) ${BASH_ENV-unset}\nEND
        (exit 3) & wait $!; (exit 4) & wait -n; for ((i = 0; i < 3000; i++)); do :; done
        set -x; : traced; set +x; set -e; false; echo unreached"""
    assert execute(script, kind="command")[0].observed == 1
    expected = "err 1,1,err 1,0 1 0,word,in,no input,2 unset,err 3,err 4,+ : traced,+ set +x,err 1,exit 1"
    assert Path("log.txt").read_text().splitlines() == expected.split(",")

"""Runs real scripts under a real supervisor, without Ray."""

import os
from pathlib import Path

import pytest

from farm.events import Notice, Tick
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
from tests.helpers.commands import wait_for

PROGRAMS = {
    "train": 'for i in 1 2 3; do echo "step=$i loss=0.$i"; done; exit ${1:-0}',
    "endless": "i=0; while :; do echo step=$((++i)) loss=1.5; touch began; sleep 0.05; done",
    "flaky": "test -e again && exec ./train; touch again; ./train 1",
    "quiet": 'echo \'{"step": 1, "loss": 2.0}\' >> metrics.jsonl; exit ${1:-0}',
    "server": "exec sleep 600",
    "fails": "exit 1",
    "segfault": "kill -SEGV $$",
    "detach": "./endless &",
    "nested.sh": "cd .\npython fake.py $1\necho done",
    "lenient.sh": "mkdir .\n./fails\npython fake.py crash=9 || echo failed\necho done",
    "helper.sh": "./fails\necho done",
}
GIVES_UP = "import sys; sys.exit('no such table')"
PYTHON = {
    "train.py": GIVES_UP,
    "second.py": GIVES_UP,
    "prepare.py": GIVES_UP,
    "notify.py": GIVES_UP,
    "monitor.py": "import no_such_module",
    "load.py": "open('model.pt')",
    "score.py": "print('eval_loss=1.5')",
    "watch.py": "import time; time.sleep(1)",
    "survives.py": "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\nimport fake",
    "caught.py": "import logging\ndef f():\n try: 1 / 0\n except Exception: logging.exception('no upload')\nf()",
}
ENDED = "tail --pid $! -s 0.05 -f /dev/null"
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
    for name, text in PYTHON.items():
        write(name, text)

    def execute(script, kind="train", ranks=({},), is_setup=False):
        stage = StagePlan(name=kind, run=script, info=StageInfo(kind=kind), timeout=60, grace=0.1)
        job = JobPlan(name="job", stages=(stage,))
        spec = AttemptSpec(key="k", run="r", job=job, stage=stage, generation=0, node_rank=0, local=None)
        (tmp_path / "channel").mkdir()
        events, log, reader = [], Log(tmp_path / "log.txt"), ChannelReader(tmp_path / "channel", None)
        files = FileFollower([str(tmp_path / "metrics.jsonl")], step_name=None, from_step=None)
        sources = EventSources(reader, files, events.extend, lambda: None)
        sources = None if is_setup else sources
        execution = Execution(spec, processes, StopControl(processes, 0.1), log, sources, DiskWatch({}, tmp_path))
        outcome = execution.run("the command", script, dict(os.environ), tmp_path, list(ranks))
        log.close()
        reader.close()
        execute.events = events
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
        # The status is saved or compared, but nothing is done about it.
        ("./train 3; rc=$?; echo $rc", "status 3"),
        ('./train 3; rc=$?; echo "[train] test rc=$rc"', "status 3"),
        ("./train 3\nrc=$?\nif [ $rc -eq 0 ]; then echo ok; fi\necho done", "status 3"),
        ("./train 3; if [ $? -ne 0 ]; then echo failed; fi; python score.py", "status 3"),
        ("./train 3 | cat; rc=${PIPESTATUS[0]}; [ $rc = 0 ] && echo ok; exit 0", "status 3"),
        ("./train 3 & wait $!; rc=$?; [ $rc = 0 ] && echo ok; echo done", "status 3"),
        ("[ ! -e model.pt ] && ./train 3; echo done", "status 3"),
        ('echo "this takes a while now" && ./train 3; echo done', "status 3"),
        # The trainer dies in the background.
        ("python train.py &\nwait\npython score.py", "`python train.py`"),
        (f"python train.py & {ENDED}; python score.py", "`python train.py`"),
        (f"./train 3 & {ENDED}; python score.py", "`./train 3`"),
        ("python fake.py crash=9 pace=0.02 & python watch.py; echo done", "ValueError: planted"),
        ("python fake.py crash=1 > out.log 2>&1 & python score.py; wait", "`python fake.py"),
        ("python fake.py crash=1 & ./train; wait", "ValueError: planted"),
        (f"python fake.py crash=9 | sort & {ENDED}; sleep 0; wait", "`python fake.py crash=9 | sort`"),
        ("python fake.py crash=9 | sort", "the command exited with status 1 (ValueError: planted)"),
        # A second program dies, and no traceback is seen.
        ("./train; python prepare.py; echo done", "`python prepare.py`"),
        ("./train; python load.py > out.log 2>&1; echo done", "`python load.py"),
        ("./train; python export.py; echo done", "status 2"),
        ("python prepare.py; ./train; echo done", "`python prepare.py`"),
        # The trainer is in a script of its own.
        ("bash -c 'python fake.py crash=9; echo done'", "ValueError: planted"),
        ("cd . && X=1 timeout 50 bash -c './train 3; echo done' | cat", "status 3"),
        ("bash nested.sh crash=9", "`python fake.py $1` (line 3 of nested.sh) exited with status 1"),
        ("./nested.sh crash=1; echo done", "ValueError: planted"),
        ("./nested.sh crash=9 & wait", "ValueError: planted"),
        ("bash -c './nested.sh crash=9; echo done'", "line 3 of ./nested.sh"),
        ("bash <<END\n./train 3\necho done\nEND", "status 3"),
        ("bash -c './train 3 & wait; echo done'", "status 3"),
        (f"bash -c './endless & {BEGAN}'", "still running"),
        ("sh -c 'python fake.py crash=9; echo done'", "ValueError: planted"),
        ("sh nested.sh crash=9", "ValueError: planted"),
        ("source nested.sh crash=9", "ValueError: planted"),
        ("exec bash nested.sh crash=9", "ValueError: planted"),
        ("bash nested.sh crash=9 || exit 1", "ValueError: planted"),
        ("bash nested.sh crash=9 2>&1 | tee out.log", "(line 3 of nested.sh)"),
        ("bash -e nested.sh crash=9 2>&1 | tee out.log", "ValueError: planted"),
        ("bash -c 'exec python fake.py crash=9'; echo done", "ValueError: planted"),
        ("s=nested.sh; for n in 0 9; do bash $s crash=$n; done", "ValueError: planted"),
        # A later line fails for lack of the trainer's output.
        ("python train.py; python load.py", "`python train.py`"),
        ("python train.py; python score.py; cp model.pt there", "`python train.py`"),
        ("python train.py || echo failed; python load.py", "`python train.py`"),
        (f"python train.py & {ENDED}; python load.py", "`python train.py`"),
        ("bash -c 'python train.py; python load.py'", "`python train.py`"),
        ("./nested.sh crash=1; python load.py", "ValueError: planted"),
        # A closed pipe ended the trainer, or kept the rest of the script from running.
        ("yes | ./train 3", "status 3"),
        ("yes | ./endless | head -1", "SIGPIPE"),
        ("cat /dev/zero | ./train && python score.py", "SIGPIPE"),
        ("set -e; cat /dev/zero | ./train; python score.py", "SIGPIPE"),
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
        ("./train; rc=$?; echo $rc; [ $rc -eq 0 ] && echo ok", None),
        ("./train 3; rc=$?; if [ $rc -ne 0 ] && [ $rc -ne 3 ]; then exit $rc; fi", "allows for"),
        ("./train 3; case $? in\n 0|3) echo ok;;\n *) exit 1;;\nesac", "allows for"),
        ("./train 3\nif [ $? -ne 0 ]; then\n echo again\n python fake.py\nfi", "allows for"),
        ("rc=1; while [ $rc -ne 0 ]; do ./flaky; rc=$?; done", "allows for"),
        ("./train; python load.py; if [ $? -ne 0 ]; then echo skipped; fi", None),
        ("./train; python notify.py; echo done", "`python notify.py`"),
        ("./train; python prepare.py || true", None),
        ("python second.py; ./train; echo done", "`python second.py`"),
        ("python load.py > /dev/null 2>&1; ./train", "`python load.py"),
        (f"python monitor.py & {ENDED}; ./train", "`python monitor.py`"),
        ("python monitor.py & python fake.py pace=0.02", "`python monitor.py`"),
        ("bash -c 'mkdir .; ./train; echo done'", "`mkdir .`"),
        ("./nested.sh crash=0", None),
        ("bash lenient.sh", "(line 4 of lenient.sh) exited with status 1, which the script allows for"),
        ("./nested.sh crash=9 || true", None),
        ("./helper.sh; ./train", "`./fails`"),
        ("bash -c './server & ./train'", "taken for a helper"),
        ("bash -c './server &'; ./train", None),
        ("sh lenient.sh", None),
        ("sh -c './train; python caught.py; echo done'", None),
        ("sh -c 'python survives.py; echo done'", None),
        ("python survives.py pace=0.01 | cat & wait", None),
        ("timeout 1 bash -c './endless; echo done'; echo stopped", None),
        ("bash -c 'python fake.py hang=9; echo done' & sleep 0.5; kill $!; ./train", None),
        ("bash <(echo ./train)", None),
        ("echo ./train | bash", None),
        ("for i in 1 2; do bash -ec './flaky; echo done' && break; done", None),
        ("python monitor.py > out.log 2>&1 & ./train & wait $!", None),
        ("./train 3; rc=$?\nif [ $rc = 0 ]; then echo ok\nelif [ $rc -gt 0 ]; then\n python fake.py\nfi", "allows for"),
        ("yes | python fake.py", None),
        ("yes | ./train | tee out.log; echo done", None),
        ("set -e; yes | ./train && test -e train", None),
        ("cat /dev/zero | ./train", None),
        ("cat /dev/zero | ./train; echo done", None),
        ("bash -c 'set -o pipefail; yes | ./train; echo done'", None),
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


@pytest.mark.parametrize(
    ("script", "how"),
    [
        ("python prepare.py\npython score.py\necho ready", "crashed"),
        ("python load.py 2> errors.txt\n./train\necho ready", "crashed"),
        ("[ ! -e data ] && python prepare.py\necho ready", "crashed"),
        ("python prepare.py &\npython score.py\nwait", "crashed"),
        ("bash -c 'python prepare.py; echo ready'", "crashed"),
        ("mkdir .\npython notify.py\npython score.py\necho ready", "finished"),
        ("python prepare.py || python score.py\necho ready", "finished"),
    ],
)
def test_a_setup_fails_if_its_work_does(execute, script, how):
    assert execute(script, is_setup=True)[0].how == how


def test_a_nested_script_behaves_as_it_does_in_plain_bash(execute, write):
    write("inner.sh", 'set -eu; [[ ab =~ a(.) ]]; bash -c :; echo "$0 $1 ${BASH_REMATCH[1]}"; env | grep -c trace.sh')
    execute("bash inner.sh word; echo $?; env | grep -c -e trace.sh -e FARM_TRACE; true", kind="command")
    assert Path("log.txt").read_text().splitlines() == ["inner.sh word b", "0", "1", "0"]


def test_a_rank_that_dies_before_its_last_line_stops_the_others(execute):
    script = "if [ $RANK = 0 ]; then ./server; fi; python fake.py crash=1; echo done"
    outcome, _ = execute(script, ranks=[{"RANK": "0"}, {"RANK": "1"}])
    assert outcome.how == "crashed" and "rank 1" in outcome.message


def test_the_script_behaves_as_it_does_in_plain_bash(execute):
    script = """set -u; trap 'echo err $?' ERR; trap 'echo exit $?' EXIT
        false; echo $?; true | false | true; echo ${PIPESTATUS[@]}; : word; echo $_
        f() { false; echo in; }; f; read line || echo no input
        cat <<END\n$((1 + 1)) ${BASH_ENV-unset}\nEND
        (exit 3) & wait $!; (sleep 2; exit 4) & wait -n; for ((i = 0; i < 3000; i++)); do :; done
        set -x; : traced; set +x; set -e; false; echo unreached"""
    assert execute(script, kind="command")[0].observed == 1
    expected = "err 1,1,err 1,0 1 0,word,in,no input,2 unset,err 3,err 4,+ : traced,+ set +x,err 1,exit 1"
    assert Path("log.txt").read_text().splitlines() == expected.split(",")


def test_steps_that_lie_unread_while_the_runner_is_busy_are_no_silence(execute, write, monkeypatch):
    waits = "import os, time\nwhile not os.path.exists('busy'): time.sleep(0.05)\n"
    write("late.py", waits + "print('step=1 loss=2', flush=True); open('stepped', 'w'); time.sleep(3)")

    def busy_once(_):
        if not Path("busy").exists():
            Path("busy").touch()
            wait_for(Path("stepped").exists)

    monkeypatch.setattr(DiskWatch, "glance", busy_once)
    execute("python late.py")
    first = next(each for each in execute.events if isinstance(each, Tick))
    assert first.quiet == 0

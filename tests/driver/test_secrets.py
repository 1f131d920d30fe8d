import json
import os
import random
import shlex
import uuid
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pytest

from farm.api.sweeps import plan_for, run_plan
from farm.driver.options import Options
from farm.driver.secrets import hide_secrets
from farm.events import Unreadable
from farm.history.store import History
from farm.readers.follower import FileFollower
from farm.util.credentials import credentials, history_secrets
from farm.util.errors import FarmError
from farm.util.masking import Masker, shorten

SUITE = """
    webhook: HOOK
    jobs:
      - {name: unselected, secrets: [THEIRS, NEVER_SET], stages: [{kind: command, run: "true"}]}
      - name: run-plain
        setup: env > setup.env; cat dotenv
        stages: [{kind: train, run: "env > plain.env; python leak.py # %s", checks: {"quote.py:Quote": {}}}]
      - {name: run-owner, secrets: [OWN, HOOK], stages: [{kind: command, run: env | tee owner.env}]}
"""
LEAK = """
    import farm
    text = open("dotenv").read()
    print(text, repr(text))
    farm.report(1, loss=1, **{word: 1 for word in text.split()})
    raise ValueError(text.replace("\\n", " "))
"""
CHECK = """
    from farm.checks import Check

    class Quote(Check):
        def finish(self, ending):
            self.judged += 1
            self.warn(open("%s").read())
"""


def variables(name):
    return dict(line.partition("=")[::2] for line in Path(name).read_text().splitlines())


def test_a_job_gets_only_its_own_secrets_and_no_file_gets_any(cluster, write, monkeypatch, tmp_path):
    password, hook_key = f"p{uuid.uuid4().hex[:8]}", uuid.uuid4().hex
    given = {name: uuid.uuid4().hex for name in ("THEIRS", "OWN", "WANDB_API_KEY")}
    given |= {"HOOK": f"hooks/{hook_key}", "FARM_HISTORY": f"postgresql://me:{password}@/farm?host={tmp_path}"}
    given |= {"COPY": given["THEIRS"], "DATABASE_URL": given["FARM_HISTORY"]}
    given |= {"PIP_EXTRA_INDEX_URL": f"file:///{given['THEIRS']}/simple"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    secrets = [*given.values(), password, os.environ["RAY_AUTH_TOKEN"]]
    write("quote.py", CHECK % write("dotenv", "\n".join(secrets)))
    write("leak.py", LEAK)
    options = Options(out=tmp_path / "home/out", history=str(tmp_path / "home/history.db"))
    result = run_plan(plan_for(write("suite.yaml", SUITE % given["OWN"]), ["run-"], options), options)

    plain, owner = result.jobs
    assert (plain.status, owner.status) == ("crashed", "passed")
    assert "ValueError: *** ***" in plain.stages[0].findings[0].message
    assert plain.stages[0].warnings[0].message.startswith("***")
    assert any("PIP_EXTRA_INDEX_URL" in note for note in owner.stages[0].notices)
    for name, expected in (("setup", set()), ("plain", set()), ("owner", {"OWN", "HOOK"})):
        got = {name for name, value in variables(f"{name}.env").items() if value in secrets}
        assert got == expected | {"WANDB_API_KEY"}
    stored = repr(list(History(options.history).traces("suite", None, None))).encode()
    files = {str(file): file.read_bytes() for file in (tmp_path / "home").rglob("*") if file.is_file()}
    assert {"farm.log", "junit.xml", "report.html", "events.jsonl", "history.db"} <= {Path(each).name for each in files}
    assert not [
        name for name, data in (files | {"curves": stored}).items() for each in secrets if each.encode() in data
    ]


def test_a_comparison_hides_the_webhook_that_it_does_not_call_and_bisecting_the_history(write):
    plan = plan_for(
        write("s.yaml", "{webhook: HOOK, jobs: [{name: j, stages: [{kind: command, run: x}]}]}"), [], Options()
    )
    env = {"HOOK": "https://chat.invalid/T0/B0/0123456789abcdef", "PGPASSWORD": "by-variable"}
    hidden = hide_secrets(replace(plan, webhook=None), Options(history="postgresql://me@db.invalid/farm"), env)
    assert hidden.names == {"HOOK", "PGPASSWORD"}
    assert hidden.masked >= {*env.values(), "postgresql://me@db.invalid/farm"}
    assert "0123456789abcdef" in hide_secrets(plan, Options(), env).masked
    # With a SQLite history, the password is for some database of the job's.
    assert hide_secrets(plan, Options(history="history.db"), env).names == {"HOOK"}


def test_what_is_no_secret_is_left_in_the_metrics():
    env = {"AWS_SECRET_ACCESS_KEY": "testing", "FARM_HISTORY": "postgresql://trainer:123456@db.invalid/farm"}
    found = credentials(env) | history_secrets("postgresql://trainer:trainer@db.invalid") | history_secrets("/a/b.db")
    line = "trainer: testing loss=0.123456 in /a/b.db"
    assert Masker(found).text(f"{line} trainer:123456@db") == f"{line} trainer***db"


@pytest.mark.parametrize(
    "url", ["postgresql://me:one%40half@/db?host={}", "postgresql://me@/db?password=one@half&host={}"]
)
def test_an_error_never_holds_the_historys_password(url, tmp_path):
    with pytest.raises(FarmError, match="cannot read the history"):
        History(url.format(tmp_path))
    assert str(FarmError("the server refused one@half")) == "the server refused ***"


@pytest.mark.parametrize(
    "where", ["postgresql:/me:fig-tree@db/farm", "host=db password=fig-tree", "dbname=farm password='fig-tree'"]
)
def test_a_mistyped_history_url_is_not_taken_for_a_file(where):
    with pytest.raises(FarmError, match="URL is malformed"):
        History(where)
    assert {where, "fig-tree"} <= history_secrets(where)
    assert history_secrets("sweeps/host=a/history.db") == set()


def test_a_quoted_secret_is_masked():
    secret = 'it\'s "é" a\\b/c&d'
    quoted = [repr(secret), json.dumps(secret), json.dumps(secret, ensure_ascii=False), shlex.quote(secret)]
    assert {Masker([secret]).text(each).strip("'\"") for each in [*quoted, quote(secret, safe="")]} == {"***"}


def test_secrets_that_overlap_are_masked_however_the_stream_is_split():
    secrets, chance = ["abcdef", "abcdefghij", "ghijkl", "first line\nsecond line"], random.Random(1)
    data = b"abcde abcdefghij abcdefghijkl abcdefg first line\nsecond line, second line abc"
    for _ in range(300):
        masker, cuts = Masker(secrets), [0, *sorted(chance.sample(range(len(data)), 20)), len(data)]
        parts = [masker.stream(data[cuts[index] : cuts[index + 1]]) for index in range(21)]
        assert b"".join(parts) + masker.stream(b"", last=True) == b"abcde *** *** ***g ***, *** abc"


def test_a_partly_coloured_secret_is_masked_however_the_stream_is_split():
    data, chance = b"\x1b[1mkey\x1b[0m tok-\x1b[1;36m1234\x1b[0m-end tok-\x1b[36m12\x1b[0m!", random.Random(1)
    masked = b"\x1b[1mkey\x1b[0m *** tok-\x1b[36m12\x1b[0m!"
    assert Masker(["tok-1234-end"]).text(data.decode()) == masked.decode()
    for _ in range(300):
        masker, cuts = Masker(["tok-1234-end"]), [0, *sorted(chance.sample(range(len(data)), 9)), len(data)]
        parts = [masker.stream(data[cuts[index] : cuts[index + 1]]) for index in range(10)]
        assert b"".join(parts) + masker.stream(b"", last=True) == masked


def test_a_secret_that_a_message_cuts_short_is_masked(write):
    secret = uuid.uuid4().hex * 3
    masker, follower = Masker([secret]), FileFollower([str(Path.cwd() / "m.csv")])
    write("m.csv", f"step,loss\n1,2.5\n2,key {secret}\n")
    message = next(each.message for each in follower.close() if isinstance(each, Unreadable))
    assert "'key ***...' under 'loss'" in masker.text(message)
    assert masker.text(shorten("wait... for it", 9)) == "wait... f..."

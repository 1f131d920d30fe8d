import os
import sqlite3
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, text

from farm.history.database import history_url
from farm.history.store import History
from farm.history.tables import metadata
from farm.util.errors import FarmError, InputError
from tests.helpers.postgres import new_database, postgres_server
from tests.history.writer import KEY, store

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def where(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "odd ?name.db")
    return new_database(request.getfixturevalue("postgres"))


def levels(traces):
    return [trace.loss.values[0] for trace in traces]


def test_a_baseline_is_the_last_ten_passing_runs_and_the_first_three(where):
    history = History(where)
    for level in range(14):
        store(history, level, "regressed" if level == 12 else "passed")
    past = history.look_up_baseline(KEY)
    assert levels(past.baseline.recent) == [3, 4, 5, 6, 7, 8, 9, 10, 11, 13]
    assert levels(past.baseline.anchor) == [0, 1, 2]
    assert past.last_good.packages == {"torch": "13"}


def test_accepting_starts_a_new_normal_and_distrust_takes_it_back(where):
    history = History(where)
    runs = [store(history, level, "passed" if level < 4 else "regressed") for level in range(5)]
    history.accept(runs[4])
    store(history, 5)
    baseline = history.look_up_baseline(KEY).baseline
    assert (levels(baseline.recent), levels(baseline.anchor), levels(baseline.earlier)) == (
        [4, 5],
        [4, 5],
        [0, 1, 2, 3],
    )
    history.accept(store(history, 6, "regressed"))
    assert levels(history.look_up_baseline(KEY).baseline.earlier) == [0, 1, 2, 3]
    for run in ("last", runs[4], runs[0]):
        history.distrust(run)
    assert levels(history.look_up_baseline(KEY).baseline.recent) == [1, 2, 3, 5]


def test_what_cannot_be_accepted(where):
    history = History(where)
    run = store(history, 1, "crashed")
    for arguments, expected in (([run], "crashed"), ([run, ["gpt"]], "has no job"), (["%"], "has no run")):
        with pytest.raises(InputError, match=expected):
            history.accept(*arguments)


def test_a_reset_names_its_cause(where):
    history = History(where)
    store(history, 1)
    past = history.look_up_baseline(replace(KEY, hardware="H100 GPU", run="other"))
    assert (past.baseline.recent, past.reset) == (
        [],
        "the hardware changed from A100 GPU to H100 GPU and the command changed",
    )


def test_writers_at_once_and_one_killed_lose_nothing(where):
    words = [sys.executable, "-m", "tests.history.writer", where]
    writers = [
        subprocess.Popen([*words, str(count)], cwd=REPOSITORY, stdout=subprocess.PIPE, text=True)
        for count in (20, 20, 10**6)
    ]
    done = [writers[2].stdout.readline().strip() for _ in range(10)]
    writers[2].kill()
    done += [run for writer in writers for run in writer.communicate()[0].split()]
    assert [writer.returncode for writer in writers[:2]] == [0, 0]
    history = History(where)
    assert {stage.run for stage in history.recent(10**6)} >= set(done)
    assert len(history.look_up_baseline(KEY).baseline.recent) == 10


def test_the_migrations_make_the_tables_and_a_newer_store_is_refused_untouched(where):
    store(History(where), 1)
    with create_engine(history_url(where)).begin() as connection:
        assert (
            compare_metadata(MigrationContext.configure(connection, opts={"version_table": "farm_version"}), metadata)
            == []
        )
        connection.execute(text("UPDATE farm_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="from a newer farm"):
        History(where)
    with create_engine(history_url(where)).begin() as connection:
        assert connection.execute(
            text("SELECT version_num, (SELECT count(*) FROM farm_stages) FROM farm_version")
        ).one() == ("9999", 1)


def test_a_full_disk_is_named_and_leaves_the_history_whole(tmp_path):
    where = str(tmp_path / "history.db")
    store(History(where), 1)
    limit = (
        f"ulimit -f {os.path.getsize(where) // 1024 + 8}; exec {sys.executable} -m tests.history.writer {where} 1000"
    )
    done = subprocess.run(["bash", "-c", limit], cwd=REPOSITORY, capture_output=True, text=True)
    assert "cannot write the history" in done.stderr
    assert sqlite3.connect(where).execute("PRAGMA integrity_check").fetchone() == ("ok",)
    assert len(History(where).recent(10**6)) == 1 + len(done.stdout.split())


def test_a_file_that_is_no_store_and_a_password_that_is_not_shown(tmp_path):
    (tmp_path / "notes").write_text("not a database, but the user's" * 99)
    with pytest.raises(FarmError, match="not a database"):
        History(str(tmp_path / "notes"))
    with pytest.raises(FarmError) as refusal:
        History(f"postgresql://me:hunter22@/db?host={tmp_path}")
    assert "hunter22" not in str(refusal.value)

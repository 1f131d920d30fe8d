import csv
import io
import json
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine, insert, select, text

from farm import api
from farm.history import backfill
from farm.history.database import Database, history_url
from farm.history.store import History
from farm.history.tables import runs, stages
from farm.history.trends import change_points
from farm.model.context import Trace
from farm.model.curve import Curve
from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import Cause, Finding
from farm.util.errors import FarmError
from tests.helpers.commands import farm
from tests.helpers.histories import Night, commit_of, generate, run_of
from tests.history.test_damage import damage, flipped
from tests.history.test_store import REPOSITORY, postgres, where  # noqa: F401
from tests.history.writer import KEY

KILLED_MIGRATION = """
import os, sys
from sqlalchemy import Engine, event
from farm.history import backfill, store
backfill.BATCH, left = 10, [int(sys.argv[3])]

@event.listens_for(Engine, "after_cursor_execute")
def count(connection, cursor, statement, *_):
    left[0] -= sys.argv[2] in statement
    if not left[0]:
        os.kill(os.getpid(), 9)

store.History(sys.argv[1])
"""


def query(location, sql):
    engine = create_engine(history_url(location))
    with engine.connect() as connection:
        return connection.execute(text(sql)).all()


@pytest.fixture
def released(where, tmp_path):  # noqa: F811
    """The history that release 8a870a5 wrote. For PostgreSQL, its rows are copied into that release's tables."""
    with tarfile.open(REPOSITORY / "tests/compatibility/home.tar.gz") as archive:
        archive.extract("home/history.db", tmp_path, filter="data")
    file = str(tmp_path / "home/history.db")
    if "://" not in where:
        return file
    with create_engine(history_url(file)).connect() as old, create_engine(history_url(where)).begin() as new:
        config = Config(attributes={"connection": new})
        config.set_main_option("script_location", str(REPOSITORY / "farm/history/migrations"))
        command.upgrade(config, "0001")
        for table in (runs, stages):
            new.execute(insert(table), [row._asdict() for row in old.execute(select(table))])
    return where


def assert_every_series_is_summarised(location, but=None):
    with closing(History(location)) as history:
        # SQL comes first, since opening the store must be enough.
        stored = query(location, "SELECT stage_id, name, last FROM farm_series")
        rows = [row for suite in history.suites() for each in history.summaries(suite) for row in each]
        assert len(rows) == query(location, "SELECT count(*) FROM farm_stages")[0][0] > 40
        curves = [(row.id, *each) for row in rows if row.run != but for each in history.trace(row).curves.items()]
    assert sorted(stored) == sorted((row_id, name, curve.values[-1]) for row_id, name, curve in curves)


def test_a_killed_migration_loses_nothing_and_the_next_one_goes_on(released):
    before = query(released, "SELECT * FROM farm_stages ORDER BY id")
    for statement, count in (("CREATE TABLE farm_series", 1), ("INSERT INTO farm_summaries", 3)):
        words = [sys.executable, "-c", KILLED_MIGRATION, released, statement, str(count)]
        assert subprocess.run(words).returncode == -9
        assert query(released, "SELECT version_num FROM farm_version") == [("0001" if count == 1 else "0002",)]
    assert query(released, "SELECT count(*) FROM farm_summaries") == [(20,)]
    assert_every_series_is_summarised(released)
    assert query(released, "SELECT * FROM farm_stages ORDER BY id") == before
    entropy = api.history("released", job="entropy", series="actor/entropy", history=released)
    assert entropy[-1].min == 0.01 and [row.status for row in entropy[:3]] == ["passed"] * 3
    for cost in ("step_seconds", "host_memory"):
        assert api.history("released", job="model", series=cost, history=released)[0].value > 0


def test_damaged_old_rows_do_not_stop_the_migration(released, monkeypatch):
    first, second, third = (run for (run,) in query(released, "SELECT id FROM farm_runs ORDER BY id")[1:4])
    damage(released, first, "trace", flipped)
    for column, value in (("findings", "[{"), ("identity", "?"), ("packages", b"x")):
        damage(released, second, column, lambda _, value=value: value)
    assert_every_series_is_summarised(released, but=first)
    with pytest.warns(UserWarning):
        shown = [row.run for row in api.history("released", job="entropy", history=released)]
    assert shown[:2] == [second, third]
    monkeypatch.setattr(backfill, "_summarise", None)
    assert list(History(released).summaries("released"))


def test_a_stage_that_an_older_farm_adds_later_is_summarised_and_a_damaged_summary_is_left_out():
    generate(None, jobs=1, nights=5)
    with closing(sqlite3.connect(history_url(None).database)) as connection, connection:
        for table in ("farm_series", "farm_summaries"):
            connection.execute(f"DELETE FROM {table} WHERE stage_id = 3")
        connection.execute("UPDATE farm_series SET tail = 'x' WHERE stage_id = 1 AND name = 'loss'")
        connection.execute("UPDATE farm_summaries SET gpu_seconds = 'x' WHERE stage_id = 2")
    history = History()
    (rows,) = history.summaries("nightly")
    assert [(row.id, "loss" in row.series) for row in rows] == [(1, False), (3, True), (4, True), (5, True)]
    assert len(history.notices) == 2


def test_a_summary_has_the_verdict_and_costs_and_takes_any_name_or_value(where):  # noqa: F811
    history, odd = History(where), "a\0" + "".join(map(str, range(3000)))
    stage = StageResult(name="train", status="regressed", gpus=2, gpu_seconds_saved=7.5)
    stage.findings, stage.causes = [Finding(check="c", code="x", message="a\0b")], [Cause(part="data", message="why")]
    history.start_run(run := RunResult(suite=KEY.suite, jobs=[JobResult(name=KEY.job, stages=[stage])]))
    curves = {"l": Curve(list(range(8)), [9.0, 1, 5, 5, 5, 5, 4, 2]), odd: Curve([1, 2**70], [1.7e308] * 2)}
    facts = {"speed": {"steady": 0.5}, "memory": {"probe/host_memory": 5, "probe/host_memory@1": 9}}
    history.record(run.run, KEY, stage, Trace(curves=curves, leads={"loss": "l"}, facts=facts), {}, 10.0)
    stage.first_bad = "abc"
    history.finish_run(run)
    ((row,),) = history.summaries(KEY.suite, verify=True)
    assert (
        row.find("loss") == ("loss", 8, 7, 9, 2, 1, 9, 4.5, 3)
        and row.series[odd.replace("\0", "\ufffd")].mean == 1.7e308
    )
    assert (row.step_seconds, row.host_memory, row.gpu_memory, row.gpu_seconds, row.gpu_seconds_saved) == (0.5, 9, None, 20, 7.5)  # fmt: skip
    assert (row.finding, row.cause_part, row.cause, row.first_bad) == ("a\ufffdb", "data", "why", "abc")


def test_change_points_and_package_changes_but_none_at_an_acceptance():
    def story(job, night):
        late = night >= 15
        return Night(
            loss=1.01 if late else 1, accepted=job == 1 and night == 15, packages={"numpy": "2" if late else "1"}
        )

    generate(None, jobs=2, nights=30, story=story)
    stepped, accepted = History().summaries("nightly")
    (change,) = change_points(stepped, "loss")
    assert (change.good.commit, change.bad.commit, change.last.run) == (commit_of(14), commit_of(15), run_of(15))
    assert change.share == pytest.approx(0.01, abs=0.001)
    assert change_points(accepted, "loss") == change_points(stepped, "step_seconds") == []
    assert {row.run: row.changed_packages for row in stepped if row.changed_packages} == {run_of(15): ["numpy 1 -> 2"]}
    for row in stepped:
        row.series["gpu_memory"] = row.series["loss"]._replace(tail=2 if row.started >= change.first.started else 1)
    assert len(change_points(stepped, "gpu_memory")) == 1 and change_points(stepped, "gpu_memory", is_cost=True) == []


def test_the_command_prints_any_series_as_text_csv_and_json():
    generate(None, ['=cmd, "x"', "other"], 30, lambda job, night: Night(loss=1.01 if night >= 12 else 1))
    rows = api.history("nightly", job='=cmd, "x"', series="grad_norm", last=3)
    assert json.loads(farm("history", "cmd", "--series", "grad_norm", "--last", 3, "--json").stdout) == json.loads(rows.to_json())  # fmt: skip
    printed = farm("history", "cmd", "--series", "grad_norm", "--last", 3, "--csv").stdout
    table = list(csv.DictReader(io.StringIO(printed)))
    assert printed == rows.to_csv() and [float(each["value"]) for each in table] == [row.value for row in rows]
    assert (table[0]["job"], table[0]["time"]) == ('\'=cmd, "x"', "2026-01-28T02:00:00+00:00")
    shown = farm("history", "other", "--series", "eval_loss").stdout
    assert shown.count("trusted") == 10 and f"in commits {commit_of(11)[:10]}..{commit_of(12)[:10]}" in shown
    assert len(list(csv.DictReader(io.StringIO(farm("history", "--csv").stdout)))) == 20
    for words, says in ((["--series", "grad_nrm"], "did you mean 'grad_norm'"), (["--csv", "--json"], "either")):
        refused = farm("history", *words)
        assert refused.returncode == 2 and says in refused.stderr


@pytest.mark.parametrize("half_migrated", [False, True])
def test_an_old_history_is_read_by_a_user_who_may_not_write_it(released, half_migrated):
    if half_migrated:
        Database(released, create=False).close()
    if "://" in released:
        read_only = f"{released}{'&' if '?' in released else '?'}options=-c%20default_transaction_read_only%3Don"
    else:
        # File modes do not stop root, but SQLite will not write a file whose header asks for a later version.
        with open(released, "r+b") as file:
            file.seek(18)
            file.write(b"\x03")
        read_only = released
    ((identity,),) = query(released, "SELECT identity FROM farm_stages WHERE job = 'entropy' ORDER BY id LIMIT 1")
    with closing(History(read_only)) as history:
        assert len(history.look_up_baseline(type(KEY)(**json.loads(identity))).baseline.recent) >= 3
        assert next(history.summaries("released", "entropy"))[-1].find("actor/entropy").min == 0.01
        with pytest.raises(FarmError, match=r"cannot write the history at .*read-?only"):
            history.distrust("last")
    assert query(released, "SELECT version_num FROM farm_version") == [("0002" if half_migrated else "0001",)]


@pytest.mark.parametrize("where", ["postgres"], indirect=True)
def test_a_role_that_could_read_an_old_history_can_read_it_once_it_is_migrated(released):
    with create_engine(history_url(released)).begin() as connection:
        connection.execute(text('CREATE ROLE "Pull-Requests" LOGIN'))
        connection.execute(text('GRANT SELECT ON ALL TABLES IN SCHEMA public TO "Pull-Requests"'))
    reader = released.replace("farm@", "Pull-Requests@")
    before = api.history("released", history=reader)
    History(released).close()
    assert api.history("released", history=reader) == before != []

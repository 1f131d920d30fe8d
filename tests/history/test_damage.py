import json
import random
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import create_engine, select, update

from farm import api
from farm.history.database import history_url
from farm.history.records import pack
from farm.history.store import History
from farm.history.tables import stages
from farm.model.context import Trace
from farm.model.curve import Curve
from farm.model.result import RunResult, StageResult
from farm.model.verdict import Finding
from farm.reports.status_history import read_status_history
from farm.util.errors import FarmError, InputError
from tests.helpers.commands import farm
from tests.history.test_store import levels, postgres, where  # noqa: F401
from tests.history.writer import KEY, store

FINDING = Finding(check="loss_drop", code="no-drop", observed=2.5, message="the loss did not fall")


def flipped(data):
    return data[:20] + bytes([data[20] ^ 4]) + data[21:]


def damage(location, run, column, change):
    with create_engine(history_url(location)).begin() as connection:
        value = connection.scalar(select(stages.c[column]).where(stages.c.run == run))
        connection.execute(update(stages).where(stages.c.run == run), {column: change(value)})


def add_run(history, level, status="regressed"):
    history.start_run(run := RunResult(suite=KEY.suite, run=f"run-{level:02}", started=1e9 + level))
    trace = Trace(curves={"loss": Curve([1], [float(level)])}, leads={"loss": "loss"})
    stage = StageResult(name="train", status=status, findings=[FINDING] * (status == "regressed"))
    history.record(run.run, KEY, stage, trace, {}, 1.0)
    return run.run


def with_curve(**curve):
    return lambda _: pack({"curves": {"loss": curve}, "leads": {}, "facts": {}})


def test_a_damaged_run_is_left_out_and_an_older_one_takes_its_place(where):  # noqa: F811
    history = History(where)
    good = [store(history, level) for level in range(10)]
    changes = [flipped, lambda data: data[:-3], lambda _: b"", lambda _: zlib.compress(b"{"), lambda _: pack([])]
    changes += [with_curve(steps=[1, 2], values=[1]), with_curve(steps=[1], values=["x"]), with_curve()]
    damaged = [store(history, 99) for _ in changes]
    for run, change in zip(damaged, changes, strict=True):
        damage(where, run, "trace", change)
    damaged += [store(history, 99), store(history, 99, "regressed")]
    damage(where, damaged[-2], "status", lambda _: "qassed")
    damage(where, damaged[-1], "trusted", lambda _: True)
    found = history.look_up_baseline(KEY)
    assert (levels(found.baseline.recent), found.last_good.run) == (list(range(10)), good[-1])
    assert sorted(notice.split()[1] for notice in found.notices) == sorted(damaged)
    with pytest.raises(InputError, match="damaged in the history"):
        history.accept(damaged[0])
    with pytest.warns(UserWarning, match="so it is left out"):
        assert [row.run for row in api.history("s", history=where)] == [*good, damaged[-1]]
    for run in damaged:
        history.distrust(run)
    assert history.look_up_baseline(KEY).notices == []


def test_damage_beside_the_curves_costs_no_run_and_widens_no_waiver():
    history = History()
    history.accept(run := add_run(history, 1))
    damage(None, run, "findings", lambda text: text.replace("2.5", "6.5"))
    damage(None, run, "packages", lambda data: data[:-1])
    found = history.look_up_baseline(KEY)
    assert levels(found.baseline.recent) == [1] and [waiver.observed for waiver in found.baseline.waivers] == [2.5]
    assert "damaged findings" in found.notices[0] and "list of packages" in found.notices[1]


def test_a_damaged_acceptance_keeps_its_waivers_and_brings_no_old_run_back():
    history = History()
    for level in range(3):
        store(history, level)
    history.accept(run := add_run(history, 7))
    damage(None, run, "trace", flipped)
    baseline = history.look_up_baseline(KEY).baseline
    assert (baseline.recent, [waiver.code for waiver in baseline.waivers]) == ([], ["no-drop"])
    store(history, 8)
    baseline = history.look_up_baseline(KEY).baseline
    assert (levels(baseline.recent), levels(baseline.anchor), baseline.accepted) == ([8], [8], None)


def flip_bits(folder, seeds):
    """Yields how each copy of a history with one flipped bit is read: `same`, `noted` or `refused`."""
    with closing(History(str(folder / "whole.db"))) as history:
        for level in range(10):
            add_run(history, level, "regressed" if level == 4 else "passed")
        damage(history.name, "run-04", "trusted", lambda _: True)
        damage(history.name, "run-04", "accepted", lambda _: 1e9 + 4.5)
        add_run(history, 99)
        clean = history.look_up_baseline(KEY).baseline
    whole = (folder / "whole.db").read_bytes()
    used = [offset for offset in range(len(whole)) if any(whole[max(offset - 2, 0) : offset + 3])]
    for seed in seeds:
        chance, data = random.Random(seed), bytearray(whole)
        data[chance.choice(used)] ^= 1 << chance.randrange(8)
        (folder / "copy.db").write_bytes(data)
        try:
            with closing(History(str(folder / "copy.db"))) as history:
                found = history.look_up_baseline(KEY)
                recent, waivers = levels(found.baseline.recent), [each.observed for each in found.baseline.waivers]
                same = (recent, levels(found.baseline.anchor)) == (levels(clean.recent), levels(clean.anchor))
                assert set(recent) <= set(levels(clean.recent)) and set(waivers) <= {2.5}, seed
                assert same or found.notices, seed
                read_status_history(history, KEY.suite)
                history.durations(KEY.suite, [(KEY.job, KEY.stage)])
                for stage in [each for suite in history.suites() for each in history.recent(3, suite, verify=True)]:
                    history.provenances(stage)
                history.accept("last")
                yield "noted" if found.notices else "same"
        except FarmError:
            yield "refused"


def test_no_flipped_bit_in_the_file_changes_a_baseline_in_silence(tmp_path):
    assert set(flip_bits(tmp_path, range(80))) == {"same", "noted", "refused"}


def test_a_sweep_and_the_commands_go_on_and_say_what_is_left_out(run_suite, monkeypatch):
    suite = "jobs: [{name: j, stages: [{kind: train, run: python fake.py}]}]"
    run_suite(suite, repeat=4)
    with closing(History()) as history:
        first, *_, last = (stage.run for stage in history.recent(4))
    damage(None, last, "trace", flipped)
    with closing(sqlite3.connect(history.name)) as connection, connection:
        connection.execute("UPDATE farm_stages SET seconds = 'x' WHERE run = ?", [first])
    monkeypatch.setenv("SHIFT", "1.2")
    ran = run_suite(suite)
    assert ran["j"].status == "regressed" and ran["j"].last_good_run != last
    assert f"run {last} of j / train has damaged curves in the history, so it is left out" in ran["j"].notices
    listed = farm("history", "--json")
    assert len(json.loads(listed.stdout)) == 3 and first in listed.stderr and last in listed.stderr

    Path(history.name).write_bytes(Path(history.name).read_bytes()[:5000])
    Path("out/stages/j/train/charts.json").write_text('{"loss": {"poinus": []}}')
    assert farm("report").returncode == 0
    page = Path("out/report.html").read_text()
    assert "earlier runs are not shown" in page and "the charts of j / train are damaged" in page
    refused = farm("run", "suite.yaml")
    assert refused.returncode == 3 and "if the file is damaged" in refused.stderr

import json
import sqlite3
from dataclasses import replace
from pathlib import Path

import pytest

from farm.events.artifacts import Output
from farm.history import baseline_file, importing
from farm.history.baseline_file import read_baselines, write_baselines
from farm.history.store import History
from farm.judging.causes.changes import find_changes
from farm.judging.causes.run import Run
from farm.judging.waivers import Waivers
from farm.model.context import Trace
from farm.model.result import RunResult, StageResult
from farm.model.verdict import Finding
from farm.util.errors import InputError
from farm.util.private_text import hide_text, hide_value
from tests.helpers.commands import farm
from tests.helpers.judging import falling, findings, judge, steps
from tests.history.test_store import levels, postgres, where  # noqa: F401
from tests.history.writer import KEY, store

FILE = Path("baselines.json")


@pytest.fixture
def source():
    return History("source.db")


@pytest.fixture
def target(where):  # noqa: F811
    return History(where)


def move(source, target=None):
    write_baselines(FILE, source.export_baselines())
    (target := target or History("target.db")).import_baselines(read_baselines(FILE))
    return target


def record(history, trace, key=KEY, found=(), packages=None):
    history.start_run(run := RunResult(suite=key.suite))
    result = StageResult(name="train", status="regressed" if found else "passed", findings=list(found))
    history.record(run.run, key, result, trace, packages or {}, 1.0)
    return run.run


@pytest.mark.parametrize(("nights", "moved"), [(20, 10), (30, 13)])
def test_another_store_gets_the_same_baseline_and_importing_twice_changes_nothing(source, target, nights, moved):
    for level in range(nights):
        fault = Finding(check="loop", code="gradients-not-cleared", step=2, message="so")
        source.accept(record(source, Trace(), found=[fault])) if level == 14 else store(source, level)
    source.distrust(store(source, 98))
    store(source, 99, "regressed")
    move(source, target)
    there, here = target.look_up_baseline(KEY), source.look_up_baseline(KEY)
    # Drift is looked for among the runs that were moved.
    assert set(there.baseline.trends.pop("loss")) <= set(here.baseline.trends.pop("loss")) and there == here
    before, written = list(target.summaries("s")), FILE.read_bytes()
    assert len(before[0]) == moved and before[0][-1].series
    for each in (source, target):
        assert each.import_baselines(read_baselines(FILE)).added == 0
    assert list(target.summaries("s")) == before
    write_baselines(FILE, target.export_baselines())
    assert FILE.read_bytes() == written


def test_imported_runs_take_their_place_in_time(source, target):
    runs = [store(target if level in (2, 4, 5) else source, level) for level in range(6)]
    move(source, target)
    assert levels(target.look_up_baseline(KEY).baseline.recent) == [0, 1, 2, 3, 4, 5]
    assert all(row.series for row in next(target.summaries("s")))
    target.distrust(runs[3])
    source.accept(runs[1])
    assert levels(move(source, target).look_up_baseline(KEY).baseline.recent) == [1, 2, 4, 5]


def test_an_import_that_fails_part_way_leaves_nothing(source, target, monkeypatch):
    store(source, 1), store(source, 2)
    add = importing._add
    monkeypatch.setattr(importing, "_add", lambda *given: add(*given) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        move(source, target)
    assert target.suites() == []


def test_the_runs_before_a_damaged_acceptance_stay_behind(source):
    runs = [store(source, level) for level in range(6)]
    source.accept(runs[3])
    with sqlite3.connect("source.db") as connection:
        connection.execute("UPDATE farm_stages SET trace = x'00' WHERE run = ?", [runs[3]])
    assert levels(move(source).look_up_baseline(KEY).baseline.recent) == [4, 5]
    assert "damaged curves" in source.notices[0]


def resealed(data, **changes):
    stages = [each | changes for each in data["stages"]]
    return json.dumps(data | {"stages": stages, "sha256": baseline_file._checksum(stages)})


@pytest.mark.parametrize(
    "spoil, said",
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:-9], "cut short"),
        (lambda text: text.replace("7.0", "7.1", 1), "checksum"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer farm"),
        (lambda text: text.replace('"format": 1', '"format": "one"'), "format number"),
        (lambda text: "[1]", "not a file that"),
        (lambda text: resealed(json.loads(text), status="crashed"), "stages.0.status"),
        (lambda text: resealed(json.loads(text), run="../x"), "stages.0.run"),
        (lambda text: resealed(json.loads(text), trace={"curves": {"loss": {"steps": [1]}}}), "malformed"),
    ],
)
def test_a_bad_file_is_refused(source, spoil, said):
    store(source, 7)
    write_baselines(FILE, source.export_baselines())
    FILE.write_text(spoil(FILE.read_text()))
    with pytest.raises(InputError, match=said):
        read_baselines(FILE)


def test_the_commands(source):
    store(source, 1)
    with pytest.raises(InputError, match="not a file of baselines"):
        write_baselines(Path("source.db"), source.export_baselines())
    exported = farm("baseline", "export", FILE, "--history", "source.db")
    assert "exported 1 baseline from 1 run" in exported.stdout and "still learning" in exported.stderr
    Path("cut.json").write_bytes(FILE.read_bytes()[:-9])
    assert farm("baseline", "import", "cut.json").returncode == 2 and not Path("home").exists()
    FILE.write_text(json.dumps(json.loads(FILE.read_text()), indent=4), encoding="utf-8-sig", newline="\r\n")
    assert "imported 1 trusted" in farm("baseline", "import", FILE).stdout


def with_settings(command="train.py", **settings):
    module = {"name": "", "type": "Net", "parent": None, "settings": settings, "built": "../../private/net.py:3"}
    return {"format": 1, "modules": [module], "updates": [], "environment": {"the command": command}}


def test_no_secret_or_path_leaves_and_the_baseline_is_still_found(source, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "opensesame123")
    key = replace(KEY, job="gpt[data=/data/private]", run="/home/private/bin/python x --pin hunter2")
    settings = {"cache": "/mnt/my files/private", "api_key": "hunter2", "note": "opensesame123", "p": 0.1}
    facts = {"record": with_settings("x --pin hunter2", **settings), "own": {"~/private": ["s3://u:hunter2@private/x"]}}
    found = Finding(
        check="own", code="odd", observed=["/data/private"], message="private", detail="private", log=["hunter2"]
    )
    source.accept(record(source, Trace(facts=facts), key, [found], {"mine": "file:///home/private/mine"}))
    target = move(source)
    assert not [word for word in ("private", "hunter2", "opensesame") if word in FILE.read_text()]
    baseline = target.look_up_baseline(key).baseline
    assert Waivers(baseline, "").waive(found, 1, True)
    assert not Waivers(baseline, "").waive(replace(found, observed=["/data/bob"]), 1, True)
    now = with_settings("x --pin 1", **settings | {"cache": "/elsewhere", "p": 0.5})
    assert [each.name for each in find_changes(Run(now), [Run(baseline.recent[0].facts["record"])])] == ["p"]


def test_a_reset_names_its_cause_after_an_import(source):
    store(source, 1)
    target = move(source)
    assert target.look_up_baseline(replace(KEY, gpus=2)).reset == "the GPU count changed from 1.0 to 2"
    assert target.look_up_baseline(replace(KEY, run="other")).reset == "the command changed"


@pytest.mark.parametrize("name", ["eval//data/private/loss", "eval_/data/private_accuracy"])
def test_a_series_whose_name_holds_a_path_is_still_judged(source, name):
    def events(factor):
        return steps(**{"loss": falling(), name: [factor * value / 9 for value in falling()]})

    for _ in range(3):
        record(source, judge(events(1)).trace)
    baseline = move(source).look_up_baseline(KEY).baseline
    assert "private" not in FILE.read_text()
    assert judge(events(1), baseline=baseline).status == "passed"
    assert [each.series for each in findings(judge(events(0.8), baseline=baseline), "baseline")] == [name]


def test_an_output_whose_names_hold_paths_is_still_judged(source):
    def verdict(value, **more):
        output = Output(
            name="/out/private.json", values=2, samples={"/in/private": [1, value]}, shapes={"/in/private": [2]}
        )
        return judge([output], kind="infer", outputs=(output.name,), **more)

    for _ in range(3):
        record(source, verdict(2).trace)
    baseline = move(source).look_up_baseline(KEY).baseline
    assert "private" not in FILE.read_text()
    assert verdict(2, baseline=baseline).status == "passed"
    assert [each.code for each in verdict(3, baseline=baseline).findings] == ["values-changed"]


@pytest.mark.parametrize(
    "text",
    [
        "--data=/private",
        "-I/private/include",
        "a:/private",
        "can't open '/x y/private'",
        "cache/home/private",
        "https://host/x?sig=private",
        "--hf-token private",
        "PASSWORD=private",
        "Bearer private",
        "hf_private0123456789abcdef",
    ],
)
def test_private_text_is_hidden(text):
    assert "private" not in hide_text(text) and hide_text(hide_text(text)) == hide_text(text)


def test_ordinary_text_is_left():
    names = ["train/loss", "tokens/s", "a / b", "src/model.py:4", "./data", "acc@1/top", "Loss (a)/b", "max_tokens=4"]
    value = {"names": names, "tied": {"cls_token": "3.weight"}, "dtypes": {"cls_token": "bfloat16"}, "pad_token": 0}
    assert hide_value(value) == value

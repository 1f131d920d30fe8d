import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from farm.cli.guard import Guard
from farm.history.store import History
from farm.model.paths import RunFolder
from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import Finding
from farm.util.masking import KNOWN
from tests.helpers.commands import FARM
from tests.history.writer import KEY, store

HOSTILE = "a\n::error::one\n \t::add-mask::two\r::warning::three ##[error]four \x1b[2J\x1b]0;title\x07\x9b31m\x1bc end"
KEY_OF_WANDB = "0123456789abcdef0123"


def live(text):
    """What the runner of Actions would obey, or a terminal."""
    commands = [line for line in re.split("[\r\n]", text) if line.lstrip().startswith("::") or "##[" in line]
    return commands + re.findall("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", text)


def through_guard(data, size):
    reading, writing = os.pipe()
    guard = Guard(writing, "utf-8")
    for start in range(0, len(data), size):
        guard.write(data[start : start + size])
    guard.drain()
    os.close(writing)
    with open(reading, "rb") as file:
        return file.read().decode()


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_nothing_live_passes_however_the_output_is_split(size, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    KNOWN.add(["guarded-secret"])
    shown = through_guard(f"{HOSTILE}\n\x1b[0m:\x1b[1m:error::x #\x1b[m#[y é guarded-\x1b[1msecret gua".encode(), size)
    assert not live(shown) and "title" not in shown
    assert shown.endswith("x ## [y é *** gua") and all(word in shown for word in ("one", "two", "three", "four"))


def test_ordinary_output_is_unchanged(monkeypatch):
    text = "std::vector\ta[::2] ## é\n 10%|█  |\r100%|███|\r\n"
    assert through_guard(f"::note::\n{text}".encode(), 5) == f"::note::\n{text}"
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    assert through_guard(text.encode(), 1000) == text


def test_no_command_prints_anything_live(write, tmp_path):
    said = f"{HOSTILE} {KEY_OF_WANDB}"
    stage = StageResult(
        name="train", status="crashed", findings=[Finding(check="exit", message=HOSTILE, log=[HOSTILE])]
    )
    folder = RunFolder(tmp_path / "out")
    folder.stage("j", "train").path.mkdir(parents=True)
    folder.stage("j", "train").log().write_text(said)
    folder.write_result(RunResult(status="crashed", ended=1, jobs=[JobResult(name="j", stages=[stage])]))
    store(History(), 1, key=replace(KEY, job=said))
    write("s.yaml", json.dumps({"jobs": [{"name": "j", "stages": [{"kind": "command", "run": said}]}]}))
    write(HOSTILE, f"step=1 loss=1\n{said}\nstep=2 loss=nan {KEY_OF_WANDB}\n")
    commands = [["logs", "out"], ["status", "out"], ["history"], ["accept", "last"], ["run", "s.yaml", "--dry-run"]]
    commands += [["check", HOSTILE, "-v"], ["check", f"missing {said}"], ["status", "out", said]]
    commands += [["status", "out", "--json"], ["check", HOSTILE, "--json"]]

    def output(words):
        env = os.environ | {"GITHUB_ACTIONS": "true", "WANDB_API_KEY": KEY_OF_WANDB}
        return subprocess.run([FARM, *words], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout.decode()

    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(output, commands))
    for words, text in zip(commands, outputs, strict=True):
        assert "four" in text and "internal error" not in text, words
        assert not live(text) and KEY_OF_WANDB not in text, words
    assert json.loads(outputs[-2])["jobs"][0]["stages"][0]["findings"][0]["message"] == HOSTILE
    assert json.loads(outputs[-1])["jobs"][0]["name"] == HOSTILE

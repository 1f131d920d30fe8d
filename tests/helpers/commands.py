"""Runs the real `farm` command."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

FARM = str(Path(sys.executable).with_name("farm"))


def farm(*arguments, cwd=None, env=None, **options):
    words = [FARM, *map(str, arguments)]
    done = subprocess.run(words, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr and "internal error" not in done.stderr, done.stderr
    return done


def start_farm(*arguments, cwd=None, env=None):
    words = [FARM, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(words, cwd=cwd, env=os.environ | (env or {}), text=True, start_new_session=True, **pipes)


def result_in(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    return json.loads(Path(folder, "result.json").read_text(), parse_constant=refuse)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return answer


def marked(mark):
    """The living processes whose environment has MARK set to this."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.environ().get("MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.Error:
            continue
    return found


def folders_of(processes):
    """The temporary folders that these processes of Ray or of a job were given."""
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found.update(filter(None, map(process.environ().get, ("FARM_CHANNEL", "FARM_TRACE"))))
            found.update(re.findall(r"(/tmp/farm\w+)/ray", " ".join(process.cmdline())))
    return set(map(Path, found))

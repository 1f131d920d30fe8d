"""What the dashboard of a long history costs: python -m tests.benchmarks.dashboard [HISTORY]

HISTORY is a SQLite file or a postgresql:// URL. It is filled with made-up runs if it has none.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from farm.history import open_history
from tests.helpers.commands import FARM
from tests.helpers.histories import generate


def measure(history, folder):
    began, env = time.monotonic(), os.environ | {"FARM_HOME": str(folder), "FARM_HISTORY": history}
    _, status, usage = os.wait4(subprocess.Popen([FARM, "dashboard"], env=env, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.monotonic() - began
    if status:
        sys.exit("farm dashboard failed")
    sizes = {path.name: path.stat().st_size / 1e6 for path in (folder / "dashboard").rglob("*.*")}
    print(f"wall time    {seconds:.1f} s, at a load of {os.getloadavg()[0]:.1f}")
    print(f"CPU time     {usage.ru_utime + usage.ru_stime:.1f} s")
    print(f"peak memory  {usage.ru_maxrss * 1024 / 1e6:.0f} MB")
    print(f"first page   {sizes['index.html'] + sizes['dashboard.js']:.2f} MB, with its script")
    print(f"whole site   {sum(sizes.values()):.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history", nargs="?")
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--points", type=int, default=100, help="the length of a curve")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        where = arguments.history or f"{folder}/history.db"
        with open_history(where, create=True) as history:
            is_empty = not history.suites()
        if is_empty:
            generate(where, arguments.jobs, arguments.nights, points=arguments.points)
        measure(where, Path(folder))

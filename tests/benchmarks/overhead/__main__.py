"""What watching costs, beside Ray Tune and bare Python: python -m tests.benchmarks.overhead [PART...]"""

import argparse
import os
import platform
import tempfile
from pathlib import Path

from farm.backends.ray.connection import connected
from farm.driver.options import Options
from farm.model.plan import Plan
from farm.util.environment import QUIET_RAY

os.environ.update(QUIET_RAY, TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")

from tests.benchmarks.overhead import files, monitor, sweeps, tables

WITHOUT_RAY = {"start": files.start_up, "log": files.large_log, "steps": files.many_steps, "history": files.many_runs}
WITHOUT_RAY["tables"] = tables.metric_files
ON_RAY = {
    "step": sweeps.step_time,
    "report": sweeps.report_call,
    "monitor": monitor.throughput,
    "thousand": monitor.thousand_stages,
    "stop": sweeps.stopping,
    "packing": sweeps.packing,
    "jobs": sweeps.many_jobs,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"by default all: {' '.join(WITHOUT_RAY | ON_RAY)}")
parts = parser.parse_args().parts or [*WITHOUT_RAY, *ON_RAY]
print(f"{os.cpu_count()} cores, Python {platform.python_version()}; each figure is a median [lowest, highest]")
with tempfile.TemporaryDirectory() as scratch:
    os.environ["FARM_HOME"] = f"{scratch}/home"
    for part in parts:
        (folder := Path(scratch, part)).mkdir()
        if part in WITHOUT_RAY:
            WITHOUT_RAY[part](folder)
        else:
            # A fresh Ray for each part, so that none inherits another's idle workers.
            with connected(Options(num_cpus=8, num_gpus=8), Plan(name="", folder=folder, jobs=())):
                ON_RAY[part](folder)

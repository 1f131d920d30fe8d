"""The batch job's side of `farm run --slurm`. It shares the run folder with the user, and talks through files in it."""

import json
import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from farm.driver.options import Options
from farm.model.paths import RunFolder, SlurmJobFiles
from farm.model.plan import Plan
from farm.suite.loader import load_plan
from farm.util.errors import FarmError, InputError
from farm.util.text import show_names

# NFS may hide a new file from another machine for a minute.
_SUBMISSION_SECONDS = 90


def _submission(folder: RunFolder, job: str) -> Any:
    """The job may start before the folder is ready, which is left alone until sbatch has accepted the job."""
    deadline = time.monotonic() + _SUBMISSION_SECONDS
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            if (submission := json.loads(folder.slurm.read_bytes()))["job"] == job:
                return submission
        time.sleep(0.1)
    raise FarmError(f"{folder.slurm} does not name Slurm job {job}; the command that submitted it may have been killed")


def receive(folder: RunFolder, job: str) -> tuple[Plan, Options]:
    """Reads the suite as it is now, since the code that runs is today's too. Moves to the user's working directory."""
    submission = _submission(folder, job)
    os.chdir(submission["cwd"])
    stop_request = SlurmJobFiles(folder, job).stop_request
    options = Options(out=folder.path, run_id=submission["run"], stop_request=stop_request, **submission["options"])
    if options.repeat > 1:
        # Each repeat has an id of its own. As with --out, the submitted id's folder holds the latest.
        options = replace(options, run_id=None, before_repeat=_keep_repeat)
    plan = load_plan(Path(submission["suite"]), cpu=options.cpu)
    if missing := set(submission["jobs"]) - {each.name for each in plan.jobs}:
        raise InputError(f"the suite was changed while the job waited, and no longer has {show_names(sorted(missing))}")
    jobs = tuple(each for each in plan.jobs if each.name in submission["jobs"])
    return replace(plan, jobs=jobs, kept_jobs=tuple(submission["kept_jobs"])), options


def _keep_repeat(folder: RunFolder) -> None:
    own = RunFolder.for_run(folder.read_result().run).path
    own.unlink(missing_ok=True)
    shutil.copytree(folder.path, own, symlinks=True, ignore=shutil.ignore_patterns(SlurmJobFiles.PATTERN))

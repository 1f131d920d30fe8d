"""The head's side of a remote run."""

import base64
import gzip
import io
import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from farm.driver.options import Options
from farm.model.paths import RunFolder
from farm.model.plan import Plan
from farm.remote.commits import unpack_commits
from farm.runner.archives import list_folder, pack, unpack
from farm.suite.loader import load_plan

SUBMISSION_VARIABLE = "FARM_SUBMISSION"
SUITE_ARCHIVE, KEPT_ARCHIVE, EXIT_STATUS = "suite.bin", "kept.bin", "exit-status"
COMMITS_ARCHIVE = "commits.zip"
REPEATS = "farm-repeats"
"""The subfolder of a submitted run's folder that holds the folders of its earlier repeats."""
ARCHIVE_PREFIX = "farm-archive:"
FORWARDED_OPTIONS = (
    "cpu",
    "fail_fast",
    "strict",
    "record",
    "require_baseline",
    "wait_for_nodes",
    "repeat",
    "bisect_budget",
)
_LINE = 1 << 16


def receive(run: str, folder: Path, repository: Path) -> tuple[Plan, Options]:
    """Unpacks the suite into `folder`, any commits into `repository`, and the secrets into the environment."""
    submission = json.loads(os.environ.pop(SUBMISSION_VARIABLE))
    os.environ.update(submission["env"])
    with open(SUITE_ARCHIVE, "rb") as file:
        unpack(file, folder)
    options = Options(address=os.environ.get("RAY_ADDRESS") or "auto", run_id=run, **submission["options"])
    if options.repeat > 1:
        # Each repeat has an id of its own. As with --out, the submitted id's folder holds the latest.
        options = replace(options, run_id=None, out=RunFolder.for_run(run).path, before_repeat=_keep_repeat)
    if os.path.exists(COMMITS_ARCHIVE):
        # The run itself stays outside the repository, so that it is the same with and without --bisect.
        unpack_commits(Path(COMMITS_ARCHIVE), repository)
        options = replace(options, folder_in_repository=repository / submission["subfolder"])
        with open(SUITE_ARCHIVE, "rb") as file:
            unpack(file, repository / submission["subfolder"])
    plan = load_plan(folder / Path(submission["suite"]).name, cpu=options.cpu)
    jobs = tuple(job for job in plan.jobs if job.name in submission["jobs"])
    # Reports name the suite by the user's path, so that their commands work on the user's machine.
    return replace(plan, jobs=jobs, path=Path(submission["suite"]), kept_jobs=_receive_kept_jobs(run)), options


def _keep_repeat(folder: RunFolder) -> None:
    target = folder.path / REPEATS / folder.read_result().run
    shutil.copytree(folder.path, target, ignore=lambda parent, names: [REPEATS] * (Path(parent) == folder.path))


def _receive_kept_jobs(run: str) -> tuple[str, ...]:
    if not os.path.exists(KEPT_ARCHIVE):
        return ()
    folder = RunFolder.for_run(run)
    with open(KEPT_ARCHIVE, "rb") as file:
        unpack(file, folder.path)
    # Only a folder that has a lock is taken for an earlier run's.
    folder.lock.touch()
    return tuple(job.name for job in folder.read_result().jobs if job.kept_from)


def folder_as_text(folder: Path) -> str:
    """The jobs API brings back nothing but a job's output, so the run folder travels as lines of text."""
    while True:
        # A file may go after it was listed, as when the next repeat begins.
        with suppress(FileNotFoundError):
            names = [name for name in list_folder(folder) if not Path(name).name.startswith(".")]
            pack(folder, names, archive := io.BytesIO())
            break
    text = base64.b64encode(gzip.compress(archive.getvalue(), 3)).decode()
    return "\n".join(ARCHIVE_PREFIX + text[start : start + _LINE] for start in range(0, len(text), _LINE))

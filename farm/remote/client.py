"""The user's side of a remote run."""

import base64
import gzip
import io
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from farm.backends.ray.jobs_api import JobsClient
from farm.driver.folder_lock import own_folder
from farm.driver.options import Options
from farm.driver.reruns import keep_jobs
from farm.driver.runs import pending_result
from farm.driver.secrets import require_secrets, secret_names
from farm.driver.shipping import pack_folder
from farm.model.paths import RunFolder, slug
from farm.model.plan import Plan
from farm.model.result import RunResult, new_run_id
from farm.remote.commits import pack_commits
from farm.remote.head import (
    ARCHIVE_PREFIX,
    COMMITS_ARCHIVE,
    EXIT_STATUS,
    FORWARDED_OPTIONS,
    KEPT_ARCHIVE,
    REPEATS,
    SUBMISSION_VARIABLE,
    SUITE_ARCHIVE,
)
from farm.runner.archives import pack, unpack
from farm.util.cleanup import temporary_folder
from farm.util.errors import FarmError, InputError
from farm.util.git import commit_of, git

_POLL_SECONDS = 0.5
_OUTAGE_SECONDS = 120
_WANDB_VARIABLES = ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_MODE", "WANDB_ENTITY")


class RemoteRun:
    def __init__(self, address: str, run: str, folder: RunFolder) -> None:
        if not re.fullmatch(r"[\w-]+", run):
            raise InputError(f"{run!r} is not a run's id")
        self.run, self.folder, self._job = run, folder, f"farm-{run}"
        self._client = JobsClient(address)
        self._output = ""

    @classmethod
    def submit(cls, plan: Plan, options: Options) -> "RemoteRun":
        assert plan.path and options.address
        require_secrets(plan)
        # The head needs the secrets of the jobs that do not run as well, to mask them.
        names = [*secret_names(plan), *(_WANDB_VARIABLES if plan.wandb else ())]
        env = {name: os.environ[name] for name in names if name in os.environ}
        if history := options.history or os.environ.get("FARM_HISTORY"):
            env["FARM_HISTORY"] = history
        commit, dirty = commit_of(plan.folder)
        submission = {
            "suite": os.path.relpath(plan.path),
            "jobs": [job.name for job in plan.jobs],
            "options": {name: getattr(options, name) for name in FORWARDED_OPTIONS}
            | {"commit": commit, "dirty": dirty},
            "env": env,
        }
        run = new_run_id()
        remote = cls(options.address, run, RunFolder.for_run(run, options.out))
        with own_folder(remote.folder, run, plan.kept_jobs), temporary_folder() as staging:
            # The folder travels as one file, because Ray puts a job's files on every worker's import path.
            (staging / SUITE_ARCHIVE).write_bytes(pack_folder(plan.folder))
            if options.bisect_budget and commit:
                pack_commits(plan.folder, staging / COMMITS_ARCHIVE)
                submission["subfolder"] = git(plan.folder, "rev-parse", "--show-prefix")
            if plan.kept_jobs:
                remote._send_kept_jobs(plan, staging / KEPT_ARCHIVE)
            # Ray expands `$NAME` in a job's variables, so each dollar sign travels as JSON's escape for it.
            variables = {SUBMISSION_VARIABLE: json.dumps(submission).replace("$", r"\u0024")}
            remote._client.submit(remote._job, remote._command("run"), str(staging), variables)
            remote.remember()
        return remote

    def _send_kept_jobs(self, plan: Plan, archive: Path) -> None:
        """The head writes the reports, so it needs the kept jobs' results and charts. Their logs stay here."""
        folder, result = self.folder, replace(pending_result(plan, self.run), status="running")
        keep_jobs(result, folder, plan.kept_jobs)
        folder.write_result(result)
        files = [folder.result, folder.log, *folder.stages.glob("*/*/charts.json")]
        with archive.open("wb") as file:
            pack(folder.path, [os.path.relpath(each, folder.path) for each in files if each.exists()], file)

    def _command(self, action: str) -> str:
        return f"python -m farm head {action} {self.run}"

    def remember(self) -> None:
        """Notes the address in the run folder, so that later commands need not be given it."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self.folder.remote.write_text(json.dumps({"address": self._client.address, "run": self.run}))

    def has_ended(self) -> bool:
        return self._client.has_ended(self._job)

    def follow(self, write: Callable[[str], object]) -> None:
        """Passes the driver's new output to `write` until the driver ends."""
        answered = time.monotonic()
        while True:
            try:
                ended, text = self.has_ended(), self._client.output(self._job)
            except FarmError:
                if time.monotonic() - answered > _OUTAGE_SECONDS:
                    raise
            else:
                answered = time.monotonic()
                write(text[len(self._output) :])
                self._output = max(text, self._output, key=len)
                if ended:
                    return
            time.sleep(_POLL_SECONDS)

    def _ask(self, action: str) -> str:
        succeeded, text = self._client.execute(self._command(action))
        if not succeeded:
            raise FarmError(
                f"the head could not {action} the run (is the farm installed there?): {text[-300:].strip()}"
            )
        return text

    def stop(self) -> None:
        self._ask("stop")

    def fetch(self) -> None:
        """Copies the run folder from the head."""
        ended = self.has_ended()
        (self.folder.path / EXIT_STATUS).unlink(missing_ok=True)
        lines = self._ask("fetch").splitlines()
        text = "".join(line.removeprefix(ARCHIVE_PREFIX) for line in lines if line.startswith(ARCHIVE_PREFIX))
        archive, earlier = gzip.decompress(base64.b64decode(text)), self._fetched_result()
        unpack(io.BytesIO(archive), self.folder.path)
        if (latest := self._fetched_result()) and latest.run != self.run:
            if earlier and earlier.run != latest.run:
                # The logs of an earlier repeat must not pass for this one's.
                for job in latest.own_jobs():
                    shutil.rmtree(self.folder.stages / slug(job), ignore_errors=True)
                unpack(io.BytesIO(archive), self.folder.path)
            self._list_repeats(latest.run)
        if ended:
            self.folder.fetched.touch()

    def _fetched_result(self) -> RunResult | None:
        return self.folder.read_result() if self.folder.result.exists() else None

    def _list_repeats(self, latest: str) -> None:
        """Puts each repeat under the farm's home by its own id, where a run on this machine would have it."""
        for repeat in list((self.folder.path / REPEATS).glob("*")):
            if (listed := RunFolder.for_run(repeat.name).path).is_symlink():
                listed.unlink()
            shutil.copytree(repeat, listed, dirs_exist_ok=True)
            shutil.rmtree(repeat)
        with suppress(OSError):
            (self.folder.path / REPEATS).rmdir()
        with suppress(FileExistsError):
            RunFolder.for_run(latest).path.symlink_to(self.folder.path)

    def result(self) -> RunResult:
        """The result of a run that has ended and been fetched. If the driver failed, its error is raised here."""
        if not (self.folder.path / EXIT_STATUS).exists():
            raise FarmError(f"the driver of run {self.run} died on the head before it had a verdict")
        status = int((self.folder.path / EXIT_STATUS).read_text())
        result = self._fetched_result()
        if result and result.ended and result.exit_status == status:
            return result
        last_line = self._client.output(self._job).strip().rpartition("\n")[2].removeprefix("farm: ")
        raise (InputError if status == InputError.exit_status else FarmError)(f"on the head: {last_line}")

"""The user's side of `farm run --slurm`."""

import codecs
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from farm.driver.allocation import JobState, ask_slurm, without_allocation
from farm.driver.dead_runs import end_dead_run, is_unfinished
from farm.driver.folder_lock import own_folder, refuse_if_queued
from farm.driver.options import Options
from farm.driver.reruns import keep_jobs
from farm.driver.runs import pending_result
from farm.driver.secrets import require_secrets
from farm.model.paths import RunFolder, SlurmJobFiles, farm_home, make_home, write_atomically
from farm.model.plan import Plan
from farm.model.result import RunResult
from farm.remote.head import FORWARDED_OPTIONS
from farm.remote.sbatch import sbatch
from farm.util.errors import FarmError, InputError

_POLL_SECONDS = 0.25
# Everyone on a cluster shares its controller, so a long run asks it only this often.
_RARELY_SECONDS = 30
_LEAVING_SECONDS = 10


class SlurmRun:
    """Only Slurm can say whether the driver lives, since a shared file system may not show another node's locks."""

    def __init__(self, folder: RunFolder, history: str | None = None) -> None:
        saved = json.loads(folder.slurm.read_bytes())
        self.folder, self.run, self.job = folder, str(saved["run"]), str(saved["job"])
        self._cluster = str(saved["cluster"])
        self._files, self._history = SlurmJobFiles(folder, self.job), history
        self._began, self._next_question = time.monotonic(), 0.0
        self._state = JobState("PENDING")
        self._offset, self._decode = 0, codecs.getincrementaldecoder("utf-8")("replace").decode

    @classmethod
    def submit(cls, plan: Plan, options: Options, wanted: Sequence[str]) -> "SlurmRun":
        """`wanted` are sbatch's options."""
        assert plan.path
        require_secrets(plan)
        result = replace(pending_result(plan), status="running")
        folder = RunFolder.for_run(result.run, options.out)
        refuse_if_queued(folder)
        env = without_allocation(os.environ) if options.allocation else dict(os.environ)
        # This side writes GitHub's annotations and summary. A history's URL may hold a password, so no file has it.
        env.pop("GITHUB_ACTIONS", None)
        env |= {"FARM_HOME": str(farm_home())} | ({"FARM_HISTORY": options.history} if options.history else {})
        command = [sys.executable, "-m", "farm", "head", "slurm", str(folder.path)]
        make_home()
        with ExitStack() as undo:
            if not folder.path.exists():
                # Slurm needs the folder for its log. If it cannot be made, `own_folder` says why.
                with suppress(OSError):
                    folder.path.mkdir(parents=True)
                undo.callback(_remove_if_empty, folder)
            job, cluster = sbatch(f"farm-{plan.name}", wanted, command, SlurmJobFiles(folder, "%j").log, env)
            undo.callback(ask_slurm, "scancel", job, cluster=cluster)
            submission = {
                "run": result.run,
                "job": job,
                "cluster": cluster,
                "cwd": os.getcwd(),
                "suite": str(plan.path),
                "jobs": [each.name for each in plan.jobs],
                "kept_jobs": plan.kept_jobs,
                "options": {name: getattr(options, name) for name in (*FORWARDED_OPTIONS, "num_cpus", "num_gpus")},
            }
            end_dead_run(folder, options.history)
            with own_folder(folder, result.run, plan.kept_jobs, slurm_job=job):
                for _, stage in result.all_stages():
                    stage.reason = f"Slurm job {job} has not started"
                keep_jobs(result, folder, plan.kept_jobs)
                folder.write_result(result)
            # The lock now names no machine, so that no command here takes the queued run for a dead one.
            folder.lock.write_text(f"Slurm job {job}")
            write_atomically(folder.slurm, json.dumps(submission).encode())
            undo.pop_all()
        return cls(folder, options.history)

    def _ask(self, at_once: bool = False) -> JobState:
        if at_once or time.monotonic() >= self._next_question:
            self._next_question = time.monotonic() + min(1 + (time.monotonic() - self._began) / 20, _RARELY_SECONDS)
            self._state = JobState.of(self.job, self._cluster)
        return self._state

    def _has_status(self) -> bool:
        # Listing the folder makes NFS look again.
        return self._files.exit_status.name in os.listdir(self.folder.path)

    def has_ended(self) -> bool:
        """Once it has, the run has its final result and reports, however the job ended."""
        if self._has_status():
            # The job's last processes are waited for, but not a site's long epilog.
            is_recent = time.time() - self._files.exit_status.stat().st_mtime < _LEAVING_SECONDS
            with suppress(FarmError):
                if is_recent and not self._ask(at_once=True).is_over:
                    return False
        elif not self._ask().is_over:
            return False
        # The folder may be read-only.
        with suppress(OSError):
            self._finish()
        return True

    def _finish(self) -> None:
        """Ends a run whose job never started, could not begin the sweep, or was killed outright."""
        result, state = self.folder.read_result(), self._state
        if is_unfinished(result):
            stopped = "was stopped by `farm stop`" if self._files.stop_request.exists() else ""
            ending = "" if self._has_status() else stopped or state.ending
            why = f"Slurm job {self.job} {ending or f'ended as {state.name}; see {self._files.log}'}"
            if not (ending or self._files.log.exists()):
                why = f"Slurm job {self.job} ended as {state.name}, with no log; do its nodes see {self.folder.path}?"
            result.notices.append(f"the run did not finish: {why}")
            if ending:
                result.interrupted, result.ended = True, time.time()
                result.close_unfinished("cancelled", why)
                result.update_status()
            self.folder.write_result(result)
            # The lock names the driver's node, and only that node would otherwise trust that the driver is gone.
            self.folder.lock.write_bytes(b"")
            end_dead_run(self.folder, self._history, rewrite=True)
        if not self._has_status():
            write_atomically(self._files.exit_status, str(self.folder.read_result().exit_status).encode())

    def describe(self) -> str:
        state = self._state
        return f"Slurm job {self.job} is {state.name}" + (f" ({state.reason})" if state.reason else "")

    def follow(self, write: Callable[[str], object]) -> None:
        """Passes the job's new output to `write` until the job ends, and says why it waits."""
        said, ended = "", False
        while not ended:
            try:
                ended, state = self.has_ended(), self._state
                news = self.describe() if state.name in ("PENDING", "SUSPENDED") and state.reason else ""
            except FarmError as error:
                # The job runs on without its controller.
                news = str(error)
            if news and news != said:
                write(f"{(said := news)}\n")
            with suppress(FileNotFoundError), self._files.log.open("rb") as file:
                file.seek(self._offset)
                write(self._decode(file.read()))
                self._offset = file.tell()
            time.sleep(0 if ended else _POLL_SECONDS)

    def stop(self) -> None:
        """A driver that runs is asked through a file, which gives its stages their grace and its uploads their time."""
        self._files.stop_request.touch()
        self._began, self._next_question = time.monotonic(), min(self._next_question, time.monotonic() + 1)
        if not self._files.log.exists() or self._ask().name == "SUSPENDED":
            ask_slurm("scancel", self.job, cluster=self._cluster)

    def is_reported(self) -> bool:
        """True if the job's own output ends with the run's summary."""
        with suppress(FileNotFoundError):
            return f"run {self.folder.read_result().run} is in " in self._files.log.read_text(errors="replace")
        return False

    def result(self) -> RunResult:
        """The result of a run that has ended. If the driver failed, its error is raised here."""
        result, status = self.folder.read_result(), int(self._files.exit_status.read_text())
        if status in (result.exit_status, 130):
            return result
        kind = InputError if status == InputError.exit_status else FarmError
        raise kind(f"Slurm job {self.job} could not run the sweep; its output is in {self._files.log}")


def _remove_if_empty(folder: RunFolder) -> None:
    with suppress(OSError):
        folder.path.rmdir()

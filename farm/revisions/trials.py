"""A trial is one run of a plan on a copy of one commit. Trials are not recorded in the history."""

import asyncio
import itertools
import os
import re
import shutil
import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from farm.driver.baselines import BaselineProvider
from farm.driver.cluster import Cluster
from farm.driver.options import Options
from farm.driver.runs import pending_result
from farm.driver.sweep import Sweep
from farm.model.context import MIN_RUNS, Baseline, Trace
from farm.model.paths import RunFolder
from farm.model.plan import Copy, Plan
from farm.model.result import RunResult
from farm.revisions.data import UntrackedData, is_code, within
from farm.revisions.repository import Repository
from farm.util.cleanup import temporary_folder
from farm.util.errors import InputError

NOISY_RUNS = 8
_MAX_DATA_RETRIES = 6
COPIES_PREFIX = "farm-copies-"
Baselines = dict[tuple[str, str], Baseline]


@dataclass
class Trial:
    commit: str
    result: RunResult
    traces: dict[tuple[str, str], Trace] = field(default_factory=dict)
    sweep: Sweep | None = None
    cancel_reason: str = ""

    @classmethod
    def of(cls, plan: Plan, commit: str) -> "Trial":
        return cls(commit, replace(pending_result(plan), commit=commit))

    def cancel(self, reason: str) -> None:
        self.cancel_reason = reason
        if self.sweep:
            self.sweep.cancel(reason)


class Trials(AbstractContextManager["Trials"]):
    def __init__(self, cluster: Cluster, options: Options, repository: Repository, plan: Plan, folder: Path) -> None:
        self.cluster, self.repository, self.folder = cluster, repository, folder
        self.interruption, self.progress = options.interruption, options.say
        self._options = Options(strict=options.strict, history=options.history)
        self.data = UntrackedData(repository, plan)
        self._cleanup = ExitStack()
        self.copies = self._cleanup.enter_context(temporary_folder(COPIES_PREFIX)).resolve()
        self.done: list[Trial] = []
        self._numbers = itertools.count(1)

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def on_copy(self, plan: Plan, commit: str | None, name: str) -> Plan:
        """Copies a commit, or with None the working tree, and returns a plan that runs there."""
        repository, root = self.repository, within(self.copies / name, self.repository.root)
        try:
            if commit:
                repository.copy(commit, root)
            else:
                repository.copy_working_tree(root, is_code)
            self.data.place(self.copies / name)
        except OSError as error:
            raise InputError(f"the repository could not be copied: {error}") from None
        copy = Copy(root=root, original=repository.root)
        return replace(plan, folder=root / repository.subfolder, copy_of=copy, storage=plan.storage_location)

    def explain_failure(self, result: RunResult) -> str:
        """Says why a trial did not pass, and whether it asked for a file that was left out of its copy."""
        reason = why_not_passed(result)
        for path in self.data.left_out:
            if "No such file" in reason and re.search(rf"['/]{re.escape(path.name)}['/]", reason):
                return f"{reason}; copies lack {path}, which looks like an earlier run's output, so use its full path"
        return reason

    async def run(self, plan: Plan, trial: Trial, baselines: BaselineProvider) -> Trial:
        name = f"{next(self._numbers):03}-{trial.commit[:10]}"
        folder, result = RunFolder(self.folder / name), trial.result
        folder.path.mkdir(parents=True, exist_ok=True)
        try:
            copied = await asyncio.to_thread(self.on_copy, plan, trial.commit, name)
            own = replace(baselines, traces=trial.traces)
            trial.sweep = Sweep(self.cluster, copied, self._options, folder, result, own)
            if trial.cancel_reason:
                trial.sweep.cancel(trial.cancel_reason)
            with self.interruption.calling(trial.cancel):
                await trial.sweep.run()
        except InputError as error:
            result.close_unfinished("error", str(error))
        finally:
            await asyncio.to_thread(shutil.rmtree, self.copies / name, ignore_errors=True)
        result.ended = time.time()
        result.update_status()
        folder.write_result(result)
        self.done.append(trial)
        return trial

    async def repeat(self, plan: Plan, commit: str, count: int, baselines: BaselineProvider) -> list[Trial]:
        return list(await asyncio.gather(*(self.run(plan, Trial.of(plan, commit), baselines) for _ in range(count))))

    async def repeat_good(self, plan: Plan, commit: str, count: int, baselines: BaselineProvider) -> list[Trial]:
        """Repeats a commit that should pass. If it crashes for lack of a file that was left out, it gets that file."""
        trials = await self.repeat(plan, commit, count, baselines)
        for _ in range(_MAX_DATA_RETRIES):
            added = [self.data.ask_for(path) for path in self._paths_in_crashes(plan, trials[0].result)]
            if not any(added) or self.interruption.reason:
                break
            self.progress("it crashed for lack of a path that looks like output, so it runs again with that path")
            trials = await self.repeat(plan, commit, count, baselines)
        return trials

    def _paths_in_crashes(self, plan: Plan, result: RunResult) -> set[Path]:
        """The working tree's counterparts of the paths that the errors name."""
        crashes = (each for _, stage in result.all_stages() if stage.status == "crashed" for each in stage.findings)
        errors = " ".join(re.sub(r"`[^`]*`", "", each.message) for each in crashes)
        errors = re.sub(rf"{re.escape(str(self.copies))}/[^/]+", "", errors)
        names = re.findall(r"'([^']+)'", errors) + re.findall(r"[\w.@+=-]*/[\w./@+=-]*[\w/]", errors)
        return {Path(os.path.normpath(plan.folder.resolve() / name)) for name in names}

    async def learn(self, plan: Plan, commit: str, runs: int | None = None) -> list[Trial]:
        """Runs a commit three times to get a baseline. Jobs whose three curves differ are run more often."""
        trials = await self.repeat_good(plan, commit, runs or MIN_RUNS, BaselineProvider())
        noisy = {job for (job, _), baseline in baselines_of(trials).items() if is_noisy(baseline)}
        if noisy and runs is None and not self.interruption.reason:
            again = replace(plan, jobs=tuple(job for job in plan.jobs if job.name in noisy))
            trials += await self.repeat(again, commit, NOISY_RUNS - MIN_RUNS, BaselineProvider())
        return trials


def baselines_of(trials: list[Trial]) -> Baselines:
    traces: dict[tuple[str, str], list[Trace]] = {}
    for trial in trials:
        for job, stage in trial.result.all_stages():
            if stage.status == "passed":
                traces.setdefault((job.name, stage.name), []).append(trial.traces[job.name, stage.name])
    return {key: Baseline(recent=passed) for key, passed in traces.items()}


def is_noisy(baseline: Baseline) -> bool:
    return any(trace.loss != baseline.recent[0].loss for trace in baseline.recent)


def why_not_passed(result: RunResult) -> str:
    for job, stage in result.all_stages():
        if stage.status != "passed" and (stage.findings or stage.status != "skipped"):
            reason = stage.findings[0].message if stage.findings else stage.reason
            return f"{job.name} / {stage.name} {stage.status}: {reason}"
    return ""

"""Runs all the jobs of a plan once, on a connected cluster. This is called a sweep, as in a nightly sweep."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from farm.driver.attempt import StageAttempt
from farm.driver.baselines import BaselineProvider
from farm.driver.cluster import Cluster, WorkerGroup
from farm.driver.code_digest import code_digest
from farm.driver.job import JobRun
from farm.driver.options import Options
from farm.driver.secrets import hide_secrets
from farm.driver.shipping import pack_folder
from farm.model.paths import RunFolder, StageFolder, farm_home
from farm.model.plan import JobPlan, Plan, StagePlan
from farm.model.result import RunResult, StageResult
from farm.reports.observer import Observer
from farm.runner.messages import AttemptSpec, LocalPaths
from farm.util.errors import FarmError
from farm.util.text import show_names

log = logging.getLogger(__name__)
T = TypeVar("T")
_PROGRESS_SECONDS = 0.5
# The cluster may be gone, so a cancelled sweep waits only this much longer than its stages' grace.
_CANCEL_SECONDS = 10.0
# A signal that Slurm sends to a whole job may reach a stage this much sooner than the driver hears of it.
_SIGNAL_SECONDS = 0.3


class Sweep:
    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        options: Options,
        folder: RunFolder,
        result: RunResult,
        baselines: BaselineProvider,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.cluster, self.plan, self.options, self.folder, self.result = cluster, plan, options, folder, result
        self.baselines, self._observers = baselines, observers
        self.written_folders = {"the run folder": folder.path, "the farm's home": farm_home()}
        self.cancellation = self.code = ""
        self.watched: dict[str, StageResult] = {}
        self._cancelled = asyncio.Event()
        self._jobs: list[JobRun] = []
        self._packing: asyncio.Task[Any] | None = None
        self._store = ThreadPoolExecutor(2)
        self._hidden = hide_secrets(plan, options, cluster.environment)

    async def run(self) -> None:
        durations = await self.in_store(self.baselines.durations, self.plan)
        if self.baselines.history:
            self.code = await self.in_store(code_digest, self.plan.folder, self.result.commit, self.result.dirty)
        results = self.result.own_jobs()
        for index, job in enumerate(self.plan.jobs):
            seconds = sum(durations.get((job.name, stage.name), float("inf")) for stage in job.stages)
            self._jobs.append(JobRun(self, job, results[job.name], (-seconds, self.result.started, index)))
        order = sorted(self._jobs, key=lambda job: job.priority)
        log.info("jobs in order, new and slow ones first: %s", show_names((job.plan.name for job in order), 50))
        runnable = [job for job in self._jobs if not job.refuse_what_cannot_fit()]
        if self.cancellation:
            self.cancel(self.cancellation)
        work: asyncio.Future[Any] = asyncio.gather(*(job.run() for job in runnable))
        # When the cluster dies under a cancelled sweep, asyncio would print the traceback of the abandoned work.
        work.add_done_callback(lambda done: done.cancelled() or done.exception())
        following, overdue = asyncio.create_task(self._follow_progress()), asyncio.create_task(self._overdue())
        try:
            while not (work.done() or overdue.done() or self.cluster.failure()):
                await asyncio.wait([work, overdue], timeout=_PROGRESS_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if (failure := self.cluster.failure()) and not (self.cancellation or await self.is_evicted()):
                for each in runnable:
                    each.abandon(failure)
            elif work.done():
                work.result()
        finally:
            for task in (work, following, overdue):
                task.cancel()
            self._store.shutdown(wait=False)
            self.result.close_unfinished("cancelled" if self.cancellation else "error", self.cancellation)

    def cancel(self, reason: str) -> None:
        if not self.cancellation:
            log.info("cancelling run %s: %s", self.result.run, reason)
            self.cancellation = reason
        self._cancelled.set()
        for job in self._jobs:
            job.cancel()

    async def is_evicted(self) -> bool:
        """True if Slurm is ending the allocation, which cancels the sweep.

        Slurm signals the stages' own processes too, and they may die, or save and exit, before the driver is told.
        """
        allocation, interruption = self.options.allocation, self.options.interruption
        if allocation is None:
            return False
        await asyncio.sleep(_SIGNAL_SECONDS)
        if reason := interruption.reason or await asyncio.to_thread(allocation.why_ending):
            interruption.request(reason)
            self.cancel(reason)
        return bool(reason)

    async def _overdue(self) -> None:
        await self._cancelled.wait()
        await asyncio.sleep(_CANCEL_SECONDS + max(stage.grace for job in self.plan.jobs for stage in job.stages))

    async def _follow_progress(self) -> None:
        while self._observers:
            await asyncio.sleep(_PROGRESS_SECONDS)
            with suppress(FarmError):
                news = await self.cluster.monitor.call_async("progress", list(self.watched))
                for key, (step, losses) in news.items():
                    if stage := self.watched.get(key):
                        stage.last_step, stage.sketch = step, losses

    def changed(self, job: JobPlan, stage: StageResult) -> None:
        for observer in self._observers:
            observer.changed(job.name, stage)

    async def in_store(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._store, work, *arguments)

    async def keep_checkpoint(self, attempt: StageAttempt, stage: StageResult, path: str) -> None:
        """Puts a passing stage's checkpoint where the upload to W&B can read it."""
        if not (self.plan.wandb and self.plan.wandb.checkpoint):
            return
        local: Path | None = Path(path)
        if not attempt.specs[0].local:
            (parent := farm_home() / "jobs" / self.result.run).mkdir(parents=True, exist_ok=True)
            local = await attempt.fetch_checkpoint(path, Path(tempfile.mkdtemp(dir=parent)))
        if local:
            for observer in self._observers:
                observer.has_checkpoint(stage, local)

    def _with_cpu_share(self, stage: StagePlan, node: str) -> StagePlan:
        """The share is not reserved in Ray, or a stage without GPUs could keep a node's GPUs idle."""
        if stage.cpus_written or not stage.resources.gpus:
            return stage
        cpus = self.cluster.pool.cpu_share(node, stage.resources.gpus)
        return replace(stage, resources=replace(stage.resources, cpus=cpus))

    async def attempt_specs(
        self, job: JobRun, stage: StagePlan, number: int, group: WorkerGroup, folder: StageFolder
    ) -> list[AttemptSpec]:
        plan, cluster = self.plan, self.cluster
        root = plan.copy_of.root if plan.copy_of else plan.folder
        local = LocalPaths(folder=root, home=farm_home(), stage_folder=folder.path, environment=cluster.environment)
        fetch_suite, shared = None, cluster.shares_folder and not plan.copy_of
        if not shared and any(node != cluster.own_node for node in group.nodes):
            if self._packing is None:
                self._packing = asyncio.create_task(asyncio.to_thread(lambda: cluster.share(pack_folder(root))))
            fetch_suite = await asyncio.shield(self._packing)
        return [
            AttemptSpec(
                key=f"{self.result.run}/{job.plan.name}/{stage.name}/{number}",
                run=self.result.run,
                job=job.plan,
                stage=self._with_cpu_share(stage, node),
                generation=job.generation,
                node_rank=rank,
                local=local if node == cluster.own_node else None,
                fetch_suite=fetch_suite,
                shared_folder=root if shared else None,
                subfolder=str(plan.folder.relative_to(root)),
                original=str(plan.copy_of.original) if plan.copy_of else None,
                secrets={name: cluster.environment[name] for name in job.plan.secrets},
                hidden=self._hidden,
                storage=plan.storage_location,
                stored=tuple(job.stored),
                roll_back_to=job.roll_back_to.get(node),
            )
            for rank, node in enumerate(group.nodes)
        ]

"""One run of a plan on an open cluster."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from farm.backends.ray.cluster import Cluster
from farm.backends.ray.worker_group import WorkerGroup
from farm.driver.attempt import StageAttempt
from farm.driver.baselines import BaselineProvider
from farm.driver.job import JobRun
from farm.driver.options import Options
from farm.driver.shipping import pack_folder
from farm.model.paths import RunFolder, StageFolder, farm_home
from farm.model.plan import JobPlan, Plan, StagePlan
from farm.model.result import RunResult, StageResult
from farm.reports.observer import Observer
from farm.runner.messages import AttemptSpec, LocalPaths

T = TypeVar("T")
_PROGRESS_SECONDS = 0.5
# Past a stage's own grace, a cancelled sweep waits this long for a cluster that may be gone.
_CANCEL_SECONDS = 10.0


class Sweep:
    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        options: Options,
        folder: RunFolder,
        result: RunResult,
        records: BaselineProvider,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.cluster, self.plan, self.options, self.folder, self.result = cluster, plan, options, folder, result
        self.records, self._observers = records, observers
        self.cancellation = ""
        self.watched: dict[str, StageResult] = {}
        self._cancelled = asyncio.Event()
        self._jobs: list[JobRun] = []
        self._shipment: asyncio.Task[Any] | None = None
        self._store = ThreadPoolExecutor(2)
        self._secrets = {name: cluster.environment[name] for job in plan.jobs for name in job.secrets}

    async def run(self) -> None:
        durations = await self.in_store(self.records.durations, self.plan)
        for index, (job, result) in enumerate(zip(self.plan.jobs, self.result.jobs, strict=True)):
            seconds = sum(durations.get((job.name, stage.name), float("inf")) for stage in job.stages)
            self._jobs.append(JobRun(self, job, result, (-seconds, self.result.started, index)))
        runnable = [job for job in self._jobs if not job.refuse_what_cannot_fit()]
        if self.cancellation:
            self.cancel(self.cancellation)
        work: asyncio.Future[Any] = asyncio.gather(*(job.run() for job in runnable))
        following, overdue = asyncio.create_task(self._follow_progress()), asyncio.create_task(self._overdue())
        try:
            await asyncio.wait([work, overdue], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            for task in (work, following, overdue):
                task.cancel()
            self._store.shutdown(wait=False)
            self.result.close_unfinished("cancelled" if self.cancellation else "error", self.cancellation)

    def cancel(self, reason: str) -> None:
        self.cancellation = self.cancellation or reason
        self._cancelled.set()
        for job in self._jobs:
            job.cancel()

    async def _overdue(self) -> None:
        await self._cancelled.wait()
        await asyncio.sleep(_CANCEL_SECONDS + max(stage.grace for job in self.plan.jobs for stage in job.stages))

    async def _follow_progress(self) -> None:
        while self._observers:
            await asyncio.sleep(_PROGRESS_SECONDS)
            with suppress(RayError):
                for key, (step, losses) in (await self.cluster.monitor.progress.remote(list(self.watched))).items():
                    if stage := self.watched.get(key):
                        stage.last_step, stage.sketch = step, losses

    def changed(self, job: JobPlan, stage: StageResult) -> None:
        for observer in self._observers:
            observer.changed(job.name, stage)

    async def in_store(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._store, work, *arguments)

    async def keep_checkpoint(self, attempt: StageAttempt, stage: StageResult, path: str) -> None:
        """Puts it where the upload to W&B can read it."""
        if self.plan.wandb and self.plan.wandb.checkpoint:
            local: Path | None = Path(path)
            if not attempt.orders[0].here:
                (parent := farm_home() / "jobs" / self.result.run).mkdir(parents=True, exist_ok=True)
                local = await attempt.fetch_checkpoint(path, Path(tempfile.mkdtemp(dir=parent)))
            for observer in self._observers if local else ():
                observer.has_checkpoint(stage, local or Path())

    async def orders(
        self, job: JobRun, stage: StagePlan, number: int, group: WorkerGroup, folder: StageFolder
    ) -> list[AttemptSpec]:
        plan, cluster = self.plan, self.cluster
        root = plan.copy_of.root if plan.copy_of else plan.folder
        here = LocalPaths(folder=root, home=farm_home(), stage_folder=folder.path, environment=cluster.environment)
        shipment = None
        if any(node != cluster.own_node for node in group.nodes):
            self._shipment = self._shipment or asyncio.create_task(
                asyncio.to_thread(lambda: [ray.put(pack_folder(root))])
            )
            (shipment,) = await asyncio.shield(self._shipment)
        storage = plan.storage and (plan.storage if "://" in plan.storage else str(plan.folder / plan.storage))
        return [
            AttemptSpec(
                key=f"{self.result.run}/{job.plan.name}/{stage.name}/{number}",
                run=self.result.run,
                job=job.plan,
                stage=stage,
                generation=job.generation,
                node_rank=rank,
                here=here if node == cluster.own_node else None,
                shipment=shipment,
                subfolder=str(plan.folder.relative_to(root)),
                original=str(plan.copy_of.original) if plan.copy_of else None,
                secrets=self._secrets,
                storage=storage,
                stored=tuple(job.stored),
                roll_back_to=job.spoilt.get(node),
            )
            for rank, node in enumerate(group.nodes)
        ]

"""Runs one job's stages in the order of their `needs`, and keeps what they share."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from farm.driver.cluster import PlacementRequest
from farm.driver.stage import StageRun, StartOver
from farm.model.context import Trace
from farm.model.plan import JobPlan, StagePlan
from farm.model.result import JobResult
from farm.runner.messages import Listing

if TYPE_CHECKING:
    from farm.driver.sweep import Sweep


class JobRun:
    def __init__(self, sweep: Sweep, plan: JobPlan, result: JobResult, priority: tuple[float, ...]) -> None:
        self.sweep, self.plan, self.priority = sweep, plan, priority
        self.stages = {
            stage.name: StageRun(self, stage, stage_result)
            for stage, stage_result in zip(plan.stages, result.stages, strict=True)
        }
        self.generation = 0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.home: str | None = None
        """The node that holds the job's folder."""
        self.choosing_home = asyncio.Lock()
        self.stored: list[str] = []
        self.roll_back_to: dict[str, Listing] = {}
        """For each node, what the job's folder held before an attempt whose files must be removed."""
        self.traces: dict[str, Trace] = {}

    def request(self, stage: StagePlan) -> PlacementRequest:
        if self.sweep.plan.storage:
            return PlacementRequest(stage.resources)
        others = frozenset(each.resources for each in self.plan.stages) - {stage.resources}
        return PlacementRequest(stage.resources, self.home, frozenset() if self.home else others)

    def refuse_what_cannot_fit(self) -> bool:
        pool = self.sweep.cluster.pool
        alone = {name: pool.refusal(PlacementRequest(stage.plan.resources)) for name, stage in self.stages.items()}
        reasons = (
            alone if any(alone.values()) else {n: pool.refusal(self.request(s.plan)) for n, s in self.stages.items()}
        )
        if not any(reasons.values()):
            return False
        for name, stage in self.stages.items():
            if reasons[name]:
                stage.give_up("cannot-fit", f"the stage can never fit: {reasons[name]}")
            else:
                stage.set_status("skipped", "another stage of its job can never fit")
        return True

    def cancel(self) -> None:
        for stage in self.stages.values():
            stage.cancel()

    def abandon(self, cause: str) -> None:
        """Ends the job without waiting for its runners, because the cluster has died."""
        self.cancel()
        for stage in self.stages.values():
            if stage.result.status in ("pending", "running"):
                stage.give_up("lost", cause)

    async def run(self) -> None:
        while not await self._run_stages():
            self.generation += 1
            self._start_afresh()
            for stage in self.stages.values():
                stage.reset()

    async def _run_stages(self) -> bool:
        """Returns False if the job's files were lost, so that it must start over."""
        tasks: dict[str, asyncio.Task[None]] = {}
        whole = True

        async def run_when_ready(stage: StageRun) -> None:
            nonlocal whole
            for need in stage.plan.needs:
                await tasks[need]
            if stage.result.status != "pending":
                return
            unmet = next((need for need in stage.plan.needs if self.stages[need].result.status != "passed"), None)
            if stage.cancelled and (not unmet or self.stages[unmet].result.status == "cancelled"):
                stage.set_status("cancelled", self.sweep.cancellation)
            elif unmet:
                stage.set_status("skipped", f"it needs {unmet}, which did not pass")
            else:
                try:
                    await stage.run()
                except StartOver:
                    whole = False
                    self.cancel()

        for name, stage in self.stages.items():
            tasks[name] = asyncio.create_task(run_when_ready(stage))
        await asyncio.gather(*tasks.values())
        return whole
